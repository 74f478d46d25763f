"""W&B's client, configured to be silent and to send no error reports."""

import os
import re
from functools import cache
from typing import Any

DEFAULT_PROJECT = "embscale"
"""The project of runs that name none. W&B would otherwise name it after one of the user's directories."""

OFFLINE_MODES = ("offline", "dryrun", "disabled")


@cache
def import_wandb() -> Any:
    """Return the `wandb` module, imported after setting its environment variables."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_SILENT", "true")
    os.environ.pop("WANDB_SERVICE", None)  # an inherited service may be on another node, and holds timed-out run ids
    import wandb

    return wandb


def format_error(error: Exception) -> str:
    """Return the message of `error` on one line, without the client's advice about its Python API."""
    return " ".join(re.split("Consider increasing|For further information", str(error))[0].split()) or repr(error)

"""Checking, before training, the W&B settings that would make every run fail."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from embscale.config.schema import LoggerConfig
from embscale.runtime.errors import UserError
from embscale.tracking import offline
from embscale.tracking.client import DEFAULT_PROJECT, OFFLINE_MODES, format_error, import_wandb

API_TIMEOUT_SECONDS = 5


def check_settings(loggers: Sequence[LoggerConfig], study: Path) -> None:
    """Raise a `UserError` if W&B would reject a name, key or entity in `loggers`, and let `study` go online again.

    An outage is not an error. The request is made in a subprocess, since the caller may be using W&B too.
    """
    if loggers:
        offline.clear_reason(study)
    for project, entity in {
        (logger.project or DEFAULT_PROJECT, logger.entity or "") for logger in loggers if logger.is_wandb
    }:
        _check_names(project, entity)
        if os.environ.get("WANDB_MODE") in OFFLINE_MODES:
            continue
        script = f"import sys, {__name__} as account; print(account.get_account_error(*sys.argv[1:]))"
        command = [sys.executable, "-P", "-c", script, project, entity]
        with suppress(subprocess.SubprocessError):
            message = subprocess.check_output(
                command, stderr=subprocess.DEVNULL, text=True, timeout=6 * API_TIMEOUT_SECONDS
            )
            if message.strip():
                raise UserError(f"{message.strip()}. To train without W&B's server, set WANDB_MODE=offline")


def get_account_error(project: str, entity: str) -> str:
    """Return why W&B definitely rejects the login, `project` or `entity`, or "". Other failures are raised."""
    wandb = import_wandb()
    try:
        if not wandb.login(prompt=False, verify=False):
            return ""
    except (wandb.Error, ValueError) as error:
        return f"W&B cannot use its own settings: {format_error(error)}"
    try:
        api = wandb.Api(timeout=API_TIMEOUT_SECONDS)
    except wandb.errors.AuthenticationError as error:
        if getattr(getattr(error.__cause__, "response", None), "http_status", None) != 401:
            raise
        return "W&B does not accept your API key: correct WANDB_API_KEY, or run `wandb login --relogin`"
    if not (entity := entity or api.settings["entity"]):
        return ""
    entities = sorted({*filter(None, [api.viewer.entity, api.viewer.username]), *api.viewer.teams})
    if entity.casefold() in map(str.casefold, entities):
        return ""
    try:
        api.project(project, entity).id  # noqa: B018 (an open project accepts runs from any user)
    except ValueError as error:
        if error.__cause__:
            raise
        return f"W&B has no entity {entity!r} that you belong to: choose from {', '.join(entities)}"
    return ""


def _check_names(project: str, entity: str) -> None:
    for key, name in {"project": project, "entity": entity}.items():
        if len(name) > 128 or re.search(r"[/\\#?%:]", name):
            hint = ". Give the entity and the project as two settings" * ("/" in name)
            raise UserError(f"W&B's {key} cannot be {name!r}: use up to 128 characters, and none of / \\ # ? % :{hint}")

"""The runs under `STUDY/wandb` that are not uploaded yet, and the reason.

The reason is stored in a file, so that workers, Slurm jobs and the launch share it.
"""

import shlex
import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from embscale.runtime.files import write_text
from embscale.runtime.terminal import format_count, shorten_path

PAUSE_SECONDS = 900
"""How long new runs stay offline after a failure."""

_REASON_FILE = "wandb/why-offline.txt"


def record_reason(study: Path, reason: str) -> None:
    """Store `reason` as the cause of the offline runs in `study`, which pauses online runs."""
    with suppress(OSError):
        (study / _REASON_FILE).parent.mkdir(exist_ok=True)
        write_text(study / _REASON_FILE, reason)


def clear_reason(study: Path) -> None:
    """Remove the stored reason, so that new runs in `study` try to go online."""
    (study / _REASON_FILE).unlink(missing_ok=True)


def is_paused(study: Path) -> bool:
    """Return whether a reason was stored in `study` within the last `PAUSE_SECONDS`."""
    try:
        return time.time() - (study / _REASON_FILE).stat().st_mtime < PAUSE_SECONDS
    except FileNotFoundError:
        return False


def list_offline_runs(study: Path, prefix: str = "") -> list[Path]:
    """Return the directories of the runs in `study` whose ids begin with `prefix` and that are not uploaded."""
    directories = study.glob(f"wandb/offline-run-*-{prefix}*")
    return [directory for directory in directories if not any(directory.glob("*.wandb.synced"))]


def discard_offline_runs(study: Path, prefix: str) -> None:
    """Delete the directories that `list_offline_runs` returns."""
    for directory in list_offline_runs(study, prefix):
        shutil.rmtree(directory)


def get_sync_warning(study: Path, run_ids: Iterable[str]) -> str:
    """Return why some of the runs `run_ids` in `study` did not reach W&B and how to upload them, or ""."""
    ids = set(run_ids)
    pending = _parse_run_ids(list_offline_runs(study)) & ids
    try:
        reason = (study / _REASON_FILE).read_text()
    except FileNotFoundError:
        reason = ""
    if not pending:
        is_lost = ids and reason and not _parse_run_ids(study.glob("wandb/*run-*-*")) & ids
        return f"W&B logged nothing: {reason}" if is_lost else ""
    # The `wandb` script may not be on the PATH, and it would send its path to W&B.
    command = shlex.join([shorten_path(Path(sys.executable)), "-m", "wandb", "sync", shorten_path(study / "wandb")])
    cause = f" ({reason})" if reason else ""
    return f"{format_count(len(pending), 'W&B run')} stayed offline{cause}. To upload:\n  {command}"


def _parse_run_ids(directories: Iterable[Path]) -> set[str]:
    """Return the ids in names of the form [offline-]run-TIME-ID[-ATTEMPT]."""
    return {directory.name.removeprefix("offline-").split("-")[2] for directory in directories}

"""The directories of the data cache: private to their owner, removed on failure, and bounded in number and size."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from embscale.runtime.files import get_cache_directory

MAX_ENTRIES = 32
MAX_BYTES = 8 * 2**30
MAX_IDLE_SECONDS = 30 * 86_400

_SECTIONS = ("datasets", "frames")
_COMPLETE_MARKER = "complete"


def get_entry_path(section: str, name: str) -> Path:
    """Return the directory of the entry `name` in `section` (`datasets` or `frames`), and mark it as recently used.

    Entries whose names share the text before a hyphen are versions of the same input, and only the newest is kept.
    """
    directory = get_cache_directory() / section / name
    with suppress(OSError):
        if (directory / _COMPLETE_MARKER).exists():
            (directory / _COMPLETE_MARKER).touch()
    return directory


@contextmanager
def lock_entry(directory: Path, timeout: float = -1) -> Iterator[None]:
    """Hold the lock of the entry `directory`, which protects it from pruning. On exit, remove it if incomplete."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    directory.parent.chmod(0o700)
    with FileLock(lock_path := directory.with_suffix(".lock"), timeout=timeout, mode=0o600):
        try:
            yield
        finally:
            if not (directory / _COMPLETE_MARKER).exists():
                shutil.rmtree(directory, ignore_errors=True)
                lock_path.unlink(missing_ok=True)


def reset_entry(directory: Path) -> None:
    """Make the locked entry `directory` empty, and prune the others."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(mode=0o700)
    _prune_entries(directory)


def commit_entry(directory: Path) -> None:
    """Mark the locked entry `directory` as complete."""
    for path in directory.iterdir():
        path.chmod(0o600)
    (directory / _COMPLETE_MARKER).touch(0o600)


def remove_entry(directory: Path) -> None:
    """Remove the entry `directory`, unless a process holds its lock. Memory-mapped arrays stay valid."""
    with suppress(Timeout), lock_entry(directory, timeout=0):
        (directory / _COMPLETE_MARKER).unlink(missing_ok=True)


def _prune_entries(current: Path) -> None:
    """Remove the entries that are incomplete, superseded by `current`, idle, or least recently used beyond a limit."""
    usage = {}
    for directory in (path for section in _SECTIONS for path in (current.parents[1] / section).glob("*/")):
        if directory != current:
            usage[directory] = 0.0, 0  # a killed process leaves no marker
            with suppress(OSError):
                size = sum(path.stat().st_size for path in directory.iterdir())
                usage[directory] = (directory / _COMPLETE_MARKER).stat().st_mtime, size
    count, total_bytes = 1, 0
    for directory, (used_at, size) in sorted(usage.items(), key=lambda entry: entry[1], reverse=True):
        is_superseded = directory.name.partition("-")[0] == current.name.partition("-")[0]
        is_stale = is_superseded or used_at < time.time() - MAX_IDLE_SECONDS
        if is_stale or count >= MAX_ENTRIES or (count > 1 and total_bytes + size > MAX_BYTES):
            remove_entry(directory)
        else:
            count, total_bytes = count + 1, total_bytes + size

"""Paths, checksums and atomic file writes."""

import codecs
import csv
import os
import re
import shutil
import stat
import tempfile
import uuid
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import platformdirs

FORMULA_PATTERNS = r"^[=+\-@\t\r]", r"^-\d+$"
"""A spreadsheet evaluates text that matches the first pattern and not the second."""


class Verbatim(str):
    """Text that `write_csv` does not escape, because the user typed it into the file that is being rewritten."""


def to_absolute_path(path: str | Path) -> Path:
    """Return `path` as an absolute path, with `~` expanded."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (pathlib's raises on a name such as ~draft)


def get_cache_directory() -> Path:
    """Return the cache directory: `EMBSCALE_CACHE`, the user's cache, or a private temporary directory if that is
    read-only.
    """
    if configured := os.environ.get("EMBSCALE_CACHE"):
        return to_absolute_path(configured)
    with suppress(OSError):
        if os.access(directory := platformdirs.user_cache_path("embscale", ensure_exists=True), os.W_OK):
            return to_absolute_path(directory)
    (directory := Path(tempfile.gettempdir(), f"embscale-cache-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
    if (status := directory.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:  # code is loaded from it
        raise PermissionError(f"{directory} is accessible to other users: set EMBSCALE_CACHE to a writable directory")
    return directory


@contextmanager
def open_atomically(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` on success, after an fsync if `durable`.

    A symbolic link is followed. A pipe, a device or this process's standard output is written directly.
    """
    if _is_stream(path):
        with path.open("ab") as file:
            yield file
        return
    path = path.resolve()
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open("wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary_path)
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _is_stream(path: Path) -> bool:
    try:
        status = path.stat()
        return not stat.S_ISREG(status.st_mode) or os.path.samestat(status, os.fstat(1))
    except OSError:
        return False


def is_intact(archive: Path) -> bool:
    """Return whether the zip file `archive`, as torch.save and numpy.savez write, is complete and matches its
    checksums.
    """
    try:
        with zipfile.ZipFile(archive) as opened:
            return bool(opened.namelist()) and opened.testzip() is None
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile):
        return False


def compute_checksum(path: Path) -> int:
    """Return the CRC-32 of the file at `path`."""
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            total = zlib.crc32(chunk, total)
    return total


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with open_atomically(path) as file:
        file.write(text.encode(errors="backslashreplace"))


def write_csv(path: Path, rows: Iterable[Mapping[str, Any]], header: Sequence[str] | None = None) -> None:
    """Write `rows` to `path` atomically as CSV, escaping formulas. `header` defaults to the first row's keys."""
    if header is None:
        rows = list(rows)
        header = list(rows[0])
    with open_atomically(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row.values()) for row in rows)


def _escape_formula(value: Any) -> Any:
    """Return `value`, with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    is_text = isinstance(value, str) and not isinstance(value, Verbatim)
    return (
        f"'{value}"
        if is_text and re.match(FORMULA_PATTERNS[0], value) and not re.match(FORMULA_PATTERNS[1], value)
        else value
    )

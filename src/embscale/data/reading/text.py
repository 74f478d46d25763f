"""Text files, and their copies in UTF-8 with LF line endings for Arrow's parsers."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TextIO

from embscale.data.reading.limits import MAX_LINE, check_limit
from embscale.runtime.errors import UserError

_HEAD_CHARACTERS = 2**17


class NoRowsError(UserError):
    """A file has no rows, which is acceptable for one of several part files."""


def open_text(path: Path, encoding: str) -> TextIO:
    """Open `path` in `encoding`. Undecodable bytes become escapes such as \\xe9, so they never merge two ids."""
    return path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding, errors="backslashreplace")


def read_head(path: Path, encoding: str, setting: str = "dataset.encoding") -> str:
    """Return the first lines of `path`. Raise, naming `setting`, unless it is `encoding` text within the limits."""
    try:
        with open_text(path, encoding) as file:
            head = _read_whole_lines(file, _HEAD_CHARACTERS, path)
            head += _read_whole_lines(file, 1, path)  # a very long header still needs a row
    except LookupError:
        raise UserError(f"{setting}: {encoding} is not an encoding; try utf-16 or cp1252") from None
    except UnicodeError:
        head = "\0"
    if "\0" in head or head.count("\\x") > len(head) / 6:
        raise UserError(
            f"{path.name} is in a binary format that is not read, or in an encoding other than {encoding}. Save it as "
            f"CSV or Parquet, or name its encoding with {setting} (utf-16 for Excel's Unicode text)"
        )
    if not head.strip():
        raise NoRowsError(f"{path.name} is empty")
    # Later lines may be longer, so the estimated row count must exceed the limit threefold.
    check_limit(path.name, path.stat().st_size * head.count("\n") / len(head.encode()) / 3, "rows")
    return head


class Utf8Copy(NamedTuple):
    """A copy of the file `name`, without its first `skipped` lines."""

    name: str
    path: Path
    skipped: int
    quoted_lines: int
    """The line count if the copy contains a quote, and otherwise 0."""


def write_utf8_copy(
    path: Path, encoding: str, temporary_directory: Path, normalize: Callable[[str], str], skip: int = 0
) -> Utf8Copy:
    """Copy `path` from line `skip` on into `temporary_directory`, applying `normalize` to blocks of whole lines."""
    target, has_quotes = temporary_directory / "utf-8", False
    with open_text(path, encoding) as source, target.open("w+b") as copy:
        for _ in range(skip):
            source.readline()
        while text := _read_whole_lines(source, 2**20, path):
            has_quotes |= '"' in text
            copy.write(normalize(text if text.endswith("\n") else text + "\n").encode())
        copy.seek(0)
        chunks = iter(lambda: copy.read(2**20), b"") if has_quotes else ()
        return Utf8Copy(path.name, target, skip, sum(chunk.count(b"\n") for chunk in chunks))


def _read_whole_lines(file: TextIO, size: int, path: Path) -> str:
    """Return the next `size` characters and the rest of their last line, which must be within the limit."""
    text = file.read(size) + file.readline(MAX_LINE + 1)
    check_limit(path.name, len(text[text.rfind("\n", 0, -1) + 1 :].encode()) / 2**20, "MiB in a line")
    return text

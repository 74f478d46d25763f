"""The detection of file formats by signature, and the unpacking of compressed files and archives."""

import bz2
import gzip
import lzma
import re
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from embscale.data.reading.limits import MAX_ARRAY_BYTES, MAX_LINE, check_expansion, check_limit
from embscale.data.reading.parts import FileSelection, select_files
from embscale.runtime.errors import UserError

COMPRESSED: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh\d(1AY|\x17rE)",
    "xz": rb"\xfd7zXZ",
    "zip": rb"PK(\x03\x04|\x05\x06)",
    "tar": rb"(?s).{257}ustar(\0|  \0)",
    "workbook": rb"\xd0\xcf\x11\xe0",
    "Parquet": rb"PAR1[\x15\x19]",
    "Feather": rb"ARROW1\0",
    "Matrix Market": rb"%%MatrixMarket",
}


def detect_format(path: Path) -> str:
    """Return the format of `path` by its content, since exports often have no suffix."""
    with path.open("rb") as file:
        if (file_format := _match_signature(file.read(512))) != "zip":
            return file_format
    with zipfile.ZipFile(path) as archive:
        names, n_bytes = archive.namelist(), sum(member.file_size for member in archive.infolist())
    is_workbook = any(re.fullmatch(r"(?i)xl/workbook\.\w+|content\.xml", name) for name in names)
    if not is_workbook and not (path.suffix == ".npz" or "format.npy" in names):
        return "zip"
    check_expansion(path, n_bytes)  # both are decoded whole
    return "workbook" if is_workbook else "a SciPy matrix"


def unpack_archive(path: Path, file_format: str, member: str | None, temporary_directory: Path) -> FileSelection:
    """Extract the files that `member` selects from `path` into `temporary_directory`, and return their paths."""
    if file_format in COMPRESSED:
        with COMPRESSED[file_format](path) as source:
            return FileSelection({"all": [_copy_stream(source, temporary_directory / path.stem)]}, [], member)
    with zipfile.ZipFile(path) if file_format == "zip" else tarfile.open(path) as archive:
        if isinstance(archive, zipfile.ZipFile):
            sizes = {info.filename: info.file_size for info in archive.infolist() if not info.is_dir()}
        else:
            sizes = {info.name: info.size for info in archive if info.isfile()}
        extract: Any = archive.open if isinstance(archive, zipfile.ZipFile) else archive.extractfile
        chosen = select_files(path.name, list(sizes), member)
        check_limit(path.name, sum(sizes[name] for names in chosen.parts.values() for name in names) / 2**30, "GiB")
        targets = {name: temporary_directory / str(number) / Path(name).name for number, name in enumerate(sizes)}
        copies = {
            part: [_copy_stream(extract(name), targets[name]) for name in names] for part, names in chosen.parts.items()
        }
    return replace(chosen, parts=copies)


def _match_signature(start: bytes) -> str:
    return next((file_format for file_format, signature in _SIGNATURES.items() if re.match(signature, start)), "text")


def _copy_stream(source: IO[bytes], target: Path) -> str:
    """Write `source` to `target` and return its path. Raise as soon as a limit is exceeded."""
    target.parent.mkdir(exist_ok=True)
    chunk, lines, unbroken = source.read(MAX_LINE), 0, 0
    has_lines = _match_signature(chunk) == "text" and b"[" not in chunk[:100]  # a JSON array may be one line
    with target.open("wb") as file:
        while chunk:
            ends = chunk.count(b"\n") or chunk.count(b"\r")
            lines, unbroken = lines + ends * has_lines, 0 if ends else unbroken + len(chunk)
            if has_lines and len(chunk) == MAX_LINE and not chunk.strip(b"\0"):
                raise UserError(f"{target.name} unpacks to a long run of zero bytes: export it again")
            if has_lines or unbroken > MAX_ARRAY_BYTES:
                check_limit(target.name, unbroken / 2**20, "MiB in a line")
            check_limit(target.name, lines, "rows")
            check_limit(target.name, (file.tell() + len(chunk)) / 2**30, "GiB")
            file.write(chunk)
            chunk = source.read(MAX_LINE)
    return str(target)

"""The selection of files in a directory or an archive: one table, its part files, or a predefined split."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from os.path import commonpath
from pathlib import Path

from embscale.data.reading.names import is_label
from embscale.runtime.errors import UserError

_PARTS = {
    "train": r"train|training|trn|(?<=\.)base",
    "test": "test|testing|tst",
    "valid": "valid|val|validation|vali|validate|dev|eval|tune|tuning",
}
_NAMINGS = (  # the strictest first, so that train.txt is preferred to train_old.txt
    r"(?i)(^|[._/=-])({})([./]|$)",
    r"((?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:({})(set|data|file)?)(?![a-z])",
)
_NOT_DATA = re.compile(  # documentation, scripts, and the metadata of Spark and Athena
    r"(?i)(^|/)(\.[^./]|__MACOSX|~\$|readme|licen[sc]e\b|_(success|started|committed|temporary|\w*metadata))"
    r"|\.(crc|metadata|md|sh|pl|py)$|manifest(\.\w+)?$"
)
_SIDE_FILE = re.compile(  # sampled negatives, and tables that describe users or items
    r"(?i)[._-]neg(atives?)?\b|\.(item|user|kg|link|net)$"
    r"|(^|/|BX-)((user|customer|item|product|article|movie|book|artist|link|tag|genre)s|genome-\w+)(\.\w+)+$"
)
_PART_FILE = re.compile(r"((?<![a-z])part[-_.]\d|(?<!\d)(00\d\d|\d{8}_\d{6}_\d{5}_))(?![^/]*(?i:train|test|val))[^/]*$")
"""The end of a part file's name: from Spark's `part-`, a counter padded with zeros, or Athena's query id."""
_PARTITION = re.compile(rf"=(?!({'|'.join(_PARTS.values())})/)[^/]*/")


@dataclass(frozen=True)
class FileSelection:
    """The files to read: those of `train`, `test` and perhaps `valid`, or those of `all`."""

    parts: dict[str, list[str]]
    notes: list[str]
    member: str | None
    """`dataset.member`, if it remains to select a sheet or a member of the single file."""


def select_files(name: str, files: Sequence[str], member: str | None) -> FileSelection:
    """Return the selection from `files`, the paths in the directory or archive `name`, by `dataset.member`."""
    if named := [file for file in files if member and f"/{file}".endswith(f"/{member}")]:
        if len(named) > 1 and member not in named:
            raise UserError(f"{name} contains {_format_file_list(named)}. Pass one of them in full as dataset.member")
        return FileSelection({"all": [min(named, key=len)]}, [], None)
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|\.metadata\.json$", file) for file in files):
        raise UserError(
            f"{name} is a Delta, Hudi or Iceberg table, whose files may contain deleted rows: export it first"
        )
    if not member and (labelled := re.search(r"(\w+)=(0|-1|false)/", "\n".join(files))) and is_label(labelled[1]):
        raise UserError(f"{name} has negatives in {labelled[0]}. Pass the directory of the positives as dataset.path")
    files = sorted(file for file in files if not _NOT_DATA.search(file))
    matching = [file for file in files if member and (fnmatchcase(file, member) or fnmatchcase(file, f"*/{member}"))]
    if member and not matching and len(files) != 1:
        raise UserError(f"{name} has no {member}; it contains {_format_file_list(files)}. Check dataset.member")
    tables: dict[str, list[str]] = {}
    candidates = [file for file in matching or files if not _SIDE_FILE.search(file)] or matching or files
    for file in candidates:
        tables.setdefault(_PARTITION.sub("=*/", _PART_FILE.sub("*", file)), []).append(file)
    if not tables:
        raise UserError(f"{name} contains no data file. Check dataset.path")
    depth = min(table.count("/") for table in tables)
    top = [table for table in tables if table.count("/") == depth]
    is_single_table = len(top) == 1 and not any("*" in table for table in tables if table not in top)
    split = _find_split(name, top) or _find_split(name, list(tables))
    if split and is_single_table:
        raise UserError(
            f"{name} contains both {top[0]} and a split. Pass dataset.member={top[0]} for the one, or "
            f"'dataset.member={split['train'].partition('/')[0]}/*' for the other"
        )
    if split:
        parts = {part: tables[table] for part, table in split.items()}
    elif matching or is_single_table:
        parts = {"all": candidates if matching else tables[top[0]]}
    else:
        patterns = {re.sub(r"\d+", "*", file) for file in candidates}  # only numbered files are surely one table
        example = f"'dataset.member={patterns.pop()}'" if len(patterns) == 1 else "a pattern"
        raise UserError(
            f"{name} contains {_format_file_list(list(tables))}, and their names do not say which part of a split is "
            "which. Name them train.*, valid.* and test.*; or pass dataset.member=FILE to read one, or "
            f"{example} to read several interaction files as one"
        )
    unread = sorted({*files}.difference(*parts.values()))
    return FileSelection(
        parts, [f"{name}: not read: {_format_file_list(unread)}"] * bool(unread), None if matching else member
    )


def _find_split(name: str, tables: list[str]) -> dict[str, str]:
    """Return the table of each part if the names of `tables` form a split, and otherwise an empty dict."""
    shared = len(commonpath(tables))
    names, paths = {table: Path(table).name for table in tables}, {table: table[shared:] for table in tables}
    candidates: dict[str, list[str]] = {}
    for part, words in _PARTS.items():
        named = (
            [table for table, text in texts.items() if re.search(form.format(words), text)]
            for texts in (names, paths)
            for form in _NAMINGS
        )
        if (options := next(filter(None, named), None)) and options not in candidates.values():
            candidates[part] = options
    if "train" not in candidates or "test" not in candidates:
        return {}
    for part, options in candidates.items():
        if len(options) > 1:
            raise UserError(
                f"{name} has several {part} files ({_format_file_list(options)}). Pass dataset.member=FILE to "
                "read one file, or select a split's files with a pattern such as 'dataset.member=u1.*'"
            )
    return {part: candidates[part][0] for part in ("train", "valid", "test") if part in candidates}


def _format_file_list(files: Sequence[str]) -> str:
    return ", ".join(files[:20]) + (f" and {len(files) - 20:,} more" if len(files) > 20 else "")

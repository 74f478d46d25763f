"""The readers of JSON and of spreadsheets."""

import csv
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
from python_calamine import CalamineWorkbook

from embscale.data.reading.columns import LISTS_REMEDIATION, RawTable, resolve_layout
from embscale.data.reading.limits import MAX_ARRAY_BYTES, MAX_LINE
from embscale.data.reading.names import has_user_and_item
from embscale.data.reading.sniff import SAMPLE_ROWS
from embscale.data.reading.text import open_text, read_head, write_utf8_copy
from embscale.data.settings import TEXT_SETTINGS, ReadSettings, reject_settings
from embscale.runtime.errors import UserError

_NOT_JSON = re.compile(r":\s*(NaN|-?Infinity)(?=\s*[,}])")  # invalid JSON that Python's json module writes
_RECORDS = "Save one object per interaction and line: in pandas, to_json(FILE, orient='records', lines=True)"


def read_json(path: Path, config: ReadSettings, temporary_directory: Path, is_array: bool) -> RawTable:
    """Read `path`, which contains JSON lines or, with `is_array`, an array of objects."""
    reject_settings(config, f"{path.name} is JSON", "separator", "quotes", format="table", header=True)
    if is_array:
        path = _convert_array_to_lines(path, config, temporary_directory)
        config = config.model_copy(update={"encoding": "utf-8"})
    objects = list(_parse_objects(path.name, read_head(path, config.encoding).split("\n")))
    nesting = [isinstance(value, list | dict) for value in objects[0].values()]
    if len(objects) == 1 and any(nesting) and nesting.count(False) < 2:
        raise UserError(f"{path.name} is one object of lists or columns, not a row per interaction. {_RECORDS}")
    header = list({key: None for row in objects for key in row}) or [""]

    def sample_column(position: int) -> list[str]:
        values = [row.get(header[position]) for row in objects[:SAMPLE_ROWS]]
        is_nested = any(isinstance(value, list | dict) for value in values)
        return [] if is_nested else ["" if value is None else str(value) for value in values]

    layout = resolve_layout(path.name, "JSON lines", header, sample_column, config)
    positions = layout.positions
    keys = sorted({header[position] for position in positions.values()})
    # Quote the numbers under those keys, so that ids stay as typed however long they are.
    spellings = "|".join(re.escape(json.dumps(key, ensure_ascii=ascii)) for key in keys for ascii in (True, False))
    bare = re.compile(rf"((?:{spellings})\s*:\s*)(-?\d[\d.eE+-]*|true|false)")
    schema = pa.schema([(key, pa.string()) for key in keys])
    copy = write_utf8_copy(
        path, config.encoding, temporary_directory, lambda text: bare.sub(r'\1"\2"', _NOT_JSON.sub(":null", text))
    )
    try:
        table = pyarrow.json.read_json(
            copy.path,
            pyarrow.json.ReadOptions(block_size=MAX_LINE),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid as error:
        if nested := re.search(r"Column\(/(.+)\) changed from string to (array|object)", str(error)):
            raise UserError(
                f"the column {nested[1]} of {path.name} contains lists or objects. {LISTS_REMEDIATION}"
            ) from None
        if "too deeply nested" in str(error):
            raise RecursionError from error  # as Python's parser does
        with copy.path.open(encoding="utf-8") as file:  # Arrow does not name the line
            deque(_parse_objects(path.name, file), 0)
        raise
    return RawTable(pa.table({role: table[header[position]] for role, position in positions.items()}), layout)


def _parse_objects(name: str, lines: Iterable[str]) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                yield {**json.loads(line.strip(), strict=False, parse_int=str)}
        except (ValueError, TypeError):
            raise UserError(f"line {number} of {name} is not a JSON object. {_RECORDS}") from None


def _convert_array_to_lines(path: Path, config: ReadSettings, temporary_directory: Path) -> Path:
    if path.stat().st_size > MAX_ARRAY_BYTES:
        raise UserError(f"{path.name} is a JSON array of over {MAX_ARRAY_BYTES >> 20} MiB: save one object per line")
    try:
        with open_text(path, config.encoding) as file:
            objects = json.load(file, parse_int=str, parse_float=str)
    except ValueError as error:
        raise UserError(f"{path.name} is not valid JSON: {error}") from None
    (target := temporary_directory / path.name).write_text("\n".join(map(json.dumps, objects)), encoding="utf-8")
    return target


def write_sheets_as_text(path: Path, config: ReadSettings, target: Path) -> list[str]:
    """Write the interaction sheets of the workbook `path` to `target` as TSV. Return a note on the unread sheets."""
    reject_settings(config, f"{path.name} is a workbook", *TEXT_SETTINGS)
    with path.open("rb") as file:
        book = CalamineWorkbook.from_filelike(file)
    names, member = book.sheet_names, config.member
    if member:
        names = [member] if member in names else [name for name in names if fnmatchcase(name, member)]
    if not names:
        raise UserError(f"{path.name} has no sheet {member}, only {', '.join(book.sheet_names)}. Check dataset.member")
    cells = {name: book.get_sheet_by_name(name, load_merged_cells=False).to_python() for name in names}
    sheets = {name: rows for name, rows in cells.items() if rows}
    headers = {
        name: index
        for name, rows in sheets.items()
        for index, row in reversed([*enumerate(rows[:30])])
        if has_user_and_item(list(map(str, row)), config)
    }
    widths = {len(sheets[name][0]) for name in headers}
    selected = [  # a sheet that starts with data of the same width may continue one that has a header
        name
        for name, rows in sheets.items()
        if not headers or name in headers or (len(rows[0]) in widths and re.search(r"\d", str(rows[0])))
    ]
    if (len(selected) > 1 and not member) or len({str(sheets[name][i]) for name, i in headers.items()}) > 1:
        raise UserError(
            f"{path.name} has rows in the sheets {', '.join(selected)}. Pass dataset.member=SHEET to read one or, if "
            "their columns are the same, 'dataset.member=*' to read them as one table"
        )
    with target.open("w", encoding="utf-8", newline="") as text:
        for number, name in enumerate(selected):
            rows = sheets[name][headers.get(name, -1) + 1 if number else 0 :]
            csv.writer(text, "excel-tab").writerows(map(_format_cell, row) for row in rows)
    unread = [name for name in sheets if name not in selected]
    return [f"{path.name}: sheets not read: {', '.join(unread)}"] if unread else []


def _format_cell(value: Any) -> str:
    if isinstance(value, float | int) and value == int(value):
        return str(int(value)) if abs(value) < 1e15 else f"{value:E}"  # a spreadsheet keeps 15 digits
    return str(value)

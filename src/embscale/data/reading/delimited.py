"""The reader of delimited text: CSV, TSV and the like, and adjacency lists."""

import csv
import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embscale.data.checks import check_adjacency_lists
from embscale.data.reading.columns import LISTS_REMEDIATION, MATRIX_REMEDIATION, FileLayout, RawTable, resolve_layout
from embscale.data.reading.limits import LIMITS, MAX_LINE, check_limit
from embscale.data.reading.names import NAMES, find_matching_columns, has_user_and_item, normalize_name
from embscale.data.reading.sniff import Dialect, TextSample, sniff_dialect
from embscale.data.reading.text import NoRowsError, Utf8Copy, read_head, write_utf8_copy
from embscale.data.settings import COLUMN_SETTINGS, ReadSettings, reject_settings
from embscale.data.values import MISSING, widen_offsets
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count


def read_delimited(path: Path, config: ReadSettings, temporary_directory: Path, hint: str | None) -> RawTable:
    """Read the text file `path`. `hint` is the format of the earlier input, which decides if this one is ambiguous."""

    def is_header(row: list[str]) -> bool:
        return config.header is not False and len(row) <= LIMITS["columns"][0] and has_user_and_item(row, config)

    head = read_head(path, config.encoding)
    if re.search(r"^\d+:\n[^:\n]+(,.*)?$", head, re.MULTILINE):
        raise UserError(
            f"{path.name} has blocks of rows under `ITEM:` lines, as Netflix's files do. Put the item in each row: "
            """awk -F, -v OFS=, '/:/ && NF == 1 {item = $1 + 0; next} {$1 = $1 OFS item} 1' FILE > pairs.csv"""
        )
    if not (sniffed := sniff_dialect(head, config.separator, config.quotes, is_header)):
        raise UserError(
            f"{path.name} has a single column, and an interaction needs a user and an item, separated by a comma, "
            "semicolon, tab, space, | or ::"
        )
    sample, header_index = sniffed
    lists_expected = (config.format or hint) == "adjacency"
    check_limit(path.name, 0 if lists_expected else sample.width, "columns")
    top = _find_first_row(sample, config) if header_index is None else header_index
    first, *below = (line.fields for line in sample.lines[top:])
    has_header = config.header
    if has_header is None:
        has_header = header_index is not None or (not sample.is_ragged and _is_probable_header(first, below, config))
    header, rows = (first, below) if has_header else (None, [first, *below])
    if header and rows and {len(row) for row in rows} == {len(header) + 1} and all(row[-1] for row in rows):
        if not all(row[0] == str(number) for number, row in enumerate(rows, 1)):
            raise UserError(f"the rows of {path.name} have one more column than its header: give that column a name")
        header = ["", *header]  # R's row numbers
    if not rows:
        raise NoRowsError(f"{path.name} has a header but no rows")
    skip, dialect = sample.lines[top].end if header else sample.lines[top].start, sample.dialect
    copy = write_utf8_copy(path, config.encoding, temporary_directory, dialect.normalize_text, skip)

    fields, notes = None, [f"{path.name}: skipped {format_count(top, 'title row')}"] if top else []
    spaced = dialect.delimiter == " " and '"' not in head
    if spaced or config.format == "adjacency" or (not header and (sample.is_ragged or lists_expected)):
        fields = _split_lines(copy, dialect)
        check_adjacency_lists(path.name, fields[:100].to_pylist())
        if (config.format or ("table" if header else _infer_format(path, fields, hint))) == "adjacency":
            return _from_lists(path, fields, header or sample.lines[max(top - 1, 0)].fields, config, notes)
    width = len(header) if header else sample.width
    names = header or (width if fields is None else max(map(len, rows)))

    def sample_column(position: int) -> list[str]:
        return [row[position] if position < len(row) else "" for row in rows]

    layout = resolve_layout(path.name, f"{dialect.name}-separated", names, sample_column, config)
    if fields is None:
        table = _parse_table(copy, dialect, width, layout.positions, notes)
    else:
        table = _from_fields(path, fields, layout.positions, width if header else None)
    if header:  # concatenated files repeat the header
        repeats = pc.and_(*(pc.equal(table[role], header[layout.positions[role]]) for role in ("user", "item")))
        table = table.filter(pc.invert(repeats.fill_null(False))) if pc.any(repeats).as_py() else table
    layout.notes += notes
    return RawTable(table, layout)


def _get_column(rows: list[list[str]], position: int) -> list[str]:
    return [row[position] for row in rows if position < len(row) and row[position]]


def _is_probable_header(row: list[str], below: list[list[str]], config: ReadSettings) -> bool:
    """Return whether `row` differs from the rows `below` it: by a known name, or by a word above numbers or codes."""
    if any(isinstance(setting, str) for setting in (config.user, config.item)):
        return True
    # Tools write `V1, V2` and the like for columns without names. A bare `0, 1` can also be a row of ids.
    names = [normalize_name(name) for name in row[not row[0] :]]
    stem = re.match(r"(v|x|c|col|column|field|var)?", names[0])[0]  # type: ignore[index]
    is_sequence = any(names == [f"{stem}{start + i}" for i in range(len(names))] for start in (0, 1))
    if is_sequence and (stem or not row[0] or not any(value.isdigit() for value in _get_column(below, 0))):
        return True
    for position, name in enumerate(row):
        if name and not re.search(r"\d", name) and (values := _get_column(below, position)) and name not in values:
            known = any(normalize_name(name) in tier for tiers in NAMES.values() for tier in tiers)
            if known or (name.lower() not in MISSING and all(re.search(r"\d", value) for value in values)):
                return True
    return False


def _find_first_row(sample: TextSample, config: ReadSettings) -> int:
    """Return the index of the first row below comments and titles, which have another width and start with a word."""
    last = sample.lines[-1].fields[0]
    any_width = sample.is_ragged or config.format == "adjacency"
    for index, line in enumerate(sample.lines):
        first, filled = line.fields[0], sum(map(bool, line.fields))
        if any_width:
            is_title = not re.search(r"\d", first) and bool(re.search(r"\d", last))
        else:
            is_title = (filled < 2 or len(line.fields) != sample.width) and not re.fullmatch(r"\S*\d\S*", first)
        if not is_title and not (first.startswith(("#", "%")) and first[0] != last[:1]):
            return index
    return 0


def _read_csv(copy: Utf8Copy, width: int, column_names: list[str], **parsing: Any) -> pa.Table:
    return pyarrow.csv.read_csv(
        copy.path,
        pyarrow.csv.ReadOptions(column_names=[str(i) for i in range(width)], block_size=MAX_LINE),
        pyarrow.csv.ParseOptions(**parsing),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(column_names, pa.string()), include_columns=column_names, check_utf8=False
        ),
    )


def _parse_table(copy: Utf8Copy, dialect: Dialect, width: int, positions: dict[str, int], notes: list[str]) -> pa.Table:
    uneven: list[str] = []

    def collect_uneven_row(row: Any) -> str:
        uneven.append(row.text)
        return "skip"

    column_names, spanning = [str(i) for i in sorted({*positions.values()})], dialect.quotes and copy.quoted_lines > 0
    try:
        parsing = {"delimiter": dialect.delimiter, "quote_char": dialect.quotes and '"', "newlines_in_values": spanning}
        table = _read_csv(copy, width, column_names, **parsing, invalid_row_handler=collect_uneven_row)
    except pa.ArrowInvalid:
        _check_quotes(copy, dialect)
        raise
    if spanning and len(table) + len(uneven) < copy.quoted_lines and (merged := _check_quotes(copy, dialect)):
        notes.append(
            f"{copy.name}: {format_count(merged, 'line break')} inside quotes; dataset.quotes=false ends rows there"
        )
    table = _strip_decoration_rows(table, str(positions["user"]), notes)
    rows: list[list[str]] = [next(dialect.create_reader(io.StringIO(text)), []) for text in uneven]
    for row in rows:
        if any(field.strip() for field in row[width:]):
            raise _create_width_error(copy.name, row, width)
    rest = {name: ["".join(row[int(name) : int(name) + 1]) for row in rows] for name in column_names}
    table = pa.concat_tables([table, pa.table(rest, table.schema)])
    return pa.table({role: table[str(position)] for role, position in positions.items()})


def _strip_decoration_rows(table: pa.Table, users: str, notes: list[str]) -> pa.Table:
    """Return `table` without leading separator lines or comments, and without trailing separator lines or totals."""
    for index, pattern in ((0, r"[-:=+]{3,}|# .*"), (-1, r"[-:=+]{3,}|(grand )?total:?")):
        while len(table) and re.fullmatch(pattern, user := table[users][index].as_py().strip(), re.IGNORECASE):
            notes.append(f"skipped a row that is not data: {user[:40]}")
            table = table[:-1] if index else table[1:]
    return table


def _check_quotes(copy: Utf8Copy, dialect: Dialect) -> int:
    """Return the number of newlines inside values. Raise for an unclosed quote, which would merge the later rows."""
    with copy.path.open(encoding="utf-8") as file:
        reader, start, rows = dialect.create_reader(file, strict=True), 0, 0
        while True:
            try:
                if next(reader, None) is None:
                    return int(reader.line_num - rows)
            except csv.Error as error:
                if reader.line_num > start + 1 or "end of data" in str(error):
                    raise UserError(
                        f"line {copy.skipped + start + 1} of {copy.name} opens a quote that is never properly closed. "
                        "Fix the file, or pass dataset.quotes=false if quotes are ordinary characters in it"
                    ) from None
            start, rows = reader.line_num, rows + 1


def _split_lines(copy: Utf8Copy, dialect: Dialect) -> pa.ChunkedArray:
    lines = _read_csv(copy, 1, ["0"], delimiter="\x1f", quote_char=False)["0"]
    lines = pc.utf8_rtrim(pc.utf8_trim_whitespace(lines), dialect.delimiter)
    lines = lines.filter(pc.not_equal(lines, ""))
    return pc.ascii_split_whitespace(lines) if dialect.delimiter == " " else pc.split_pattern(lines, dialect.delimiter)


def _infer_format(path: Path, fields: pa.ChunkedArray, hint: str | None) -> str:
    """Return `adjacency` if `fields` has one line per user, of any length, or `table` for rows of one length."""
    lengths = np.bincount(pc.list_value_length(fields).to_numpy())
    users_repeat = pc.count_distinct(widen_offsets(pc.list_element(fields, 0))).as_py() < len(fields)
    longest_is_common = lengths[-1] > 0.8 * len(fields)
    if len(lengths) > 3 and users_repeat == longest_is_common:
        if (inferred := "table" if users_repeat else "adjacency") == (hint or inferred):
            return inferred
        raise UserError(
            f"{path.name} seems to have the format {inferred}, and the earlier input the format {hint}. Save both "
            f"alike, or pass dataset.format={hint} if they are"
        )
    if hint or len(lengths) <= 3:
        return hint or "table"
    raise UserError(
        f"a line of {path.name} such as `{' '.join(fields[0].as_py()[:6])}` could be a user with several items, or "
        f"one user and item with further columns. Pass dataset.format=adjacency or dataset.format=table. "
        f"{MATRIX_REMEDIATION}"
    )


def _from_lists(
    path: Path, fields: pa.ChunkedArray, title: list[str], config: ReadSettings, notes: list[str]
) -> RawTable:
    reject_settings(config, f"without dataset.format=table {path.name} is an adjacency list", *COLUMN_SETTINGS)
    if find_matching_columns(title[:2], "item", None) == [0] and find_matching_columns(title[:2], "user", None) == [1]:
        raise UserError(f"the user column of {path.name} contains lists, one per item. {LISTS_REMEDIATION}")
    items = pa.chunked_array([pc.list_slice(lines, 1) for lines in fields.chunks], fields.type)
    chunks = zip(fields.chunks, items.chunks, strict=True)  # one array of all users could exceed 2 GiB
    users = pa.chunked_array(
        [pc.list_element(lines, 0).take(pc.list_parent_indices(row)) for lines, row in chunks], pa.string()
    )
    notes.insert(0, f"{path.name}: an adjacency list, each line a user and then their items")
    return RawTable(pa.table({"user": users, "item": pc.list_flatten(items)}), FileLayout(notes, "adjacency"))


def _from_fields(path: Path, fields: pa.ChunkedArray, positions: dict[str, int], width: int | None) -> pa.Table:
    if width and len(longer := fields.filter(pc.greater(pc.list_value_length(fields), width))):
        raise _create_width_error(path.name, longer[0].as_py(), width)
    return pa.table({role: pc.binary_join(pc.list_slice(fields, i, i + 1), "") for role, i in positions.items()})


def _create_width_error(name: str, row: list[str], width: int) -> UserError:
    return UserError(
        f"{name} has {width} columns, but the row {str(row)[:200]} has {len(row)}. Put values that contain the "
        "separator in quotes, or pass dataset.format=adjacency if a line lists a user's items"
    )

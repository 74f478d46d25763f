"""The readers of inputs that arrive after a study: a newer log, new users' histories, and lists of ids."""

import csv
import dataclasses
import re
import uuid
from collections.abc import Callable, Container, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from numpy.typing import NDArray

from embscale.config.dataset import Column, DatasetConfig
from embscale.data.cache_entries import get_entry_path, lock_entry, reset_entry
from embscale.data.dataset import Dataset
from embscale.data.event_types import convert_to_type_indices, encode_event_types
from embscale.data.filters import LABEL_PREFIX, build_filter_masks, find_excluded_rows
from embscale.data.prepare import prepare_dataset
from embscale.data.reading.columnar import cast_to_text
from embscale.data.reading.containers import detect_format
from embscale.data.reading.names import NAMES, find_matching_columns, find_schema_columns, is_label
from embscale.data.row_times import join_clock
from embscale.data.schema import IdForm, InputSchema
from embscale.data.settings import ReadSettings
from embscale.data.sources import locate_files
from embscale.data.times import convert_to_elapsed_times, parse_times
from embscale.data.values import encode_column, encode_ids
from embscale.runtime.errors import UserError

_MAX_TITLE_LINES = 6


class Histories(NamedTuple):
    """The rows of new users' histories."""

    users: list[str] | None
    """None if there is no user column, in which case all rows belong to one user."""
    items: list[str]
    is_positive: NDArray[np.bool_]
    """False for the rows that the study's filters remove, such as dislikes."""
    is_excluded: NDArray[np.bool_]
    """True for the removed rows whose items lists must omit, unless the pair also has a positive target row."""
    times: NDArray[np.float64] | None
    """As `Events.times`, if the study used times and the rows have them. A blank counts as the earliest time."""
    types: NDArray[np.int8] | None
    """As `Events.types`, if the study has `dataset.target` and the rows have its column."""


def load_later_dataset(
    config: DatasetConfig, schema: InputSchema, overrides: Mapping[str, Any], data: Any = None
) -> Dataset:
    """Read a log by `schema`, with every user and with all pairs in `train`. Nothing remains in the cache.

    Args:
        config: The study's settings. Its source is read if neither `data` nor `overrides["path"]` is given.
        overrides: Dataset settings that take precedence over `schema`.
        data: A DataFrame, a SciPy sparse matrix or a path.
    """
    directory = get_entry_path("datasets", uuid.uuid4().hex)
    is_frame = data is not None and not isinstance(data, str | PathLike)
    if data is not None:
        overrides = {**overrides, "path": str(directory / "data.parquet" if is_frame else data)}
    source = config.model_dump(include={"name", "path", "origin", "tastes"}) if "path" not in overrides else {}
    if source.get("origin"):
        source |= config.model_dump(include={"format", "header", "member"})
    elif source and not (config.path or config.tastes):
        raise UserError(f"the study's data came from {config.class_path}, not from a file: pass dataset.path=FILE")
    settings = ReadSettings.from_schema(schema, {**source, **overrides})
    with lock_entry(directory):
        reset_entry(directory)
        if is_frame:
            from embscale.data.frames import serialize_used_columns  # pandas is slow to import

            Path(overrides["path"]).write_bytes(serialize_used_columns(data, [settings]))
        name, files = locate_files(settings)
        dataset = prepare_dataset(name, files, settings, directory)
    stats = dataset.stats.model_copy(update={"notes": files.notes + dataset.stats.notes})
    return dataclasses.replace(dataset, stats=stats)


def read_histories(frame: Any, schema: InputSchema | None) -> Histories:
    """Read new users' rows from the DataFrame `frame` by `schema`, in memory. Rows with a missing id are dropped.

    A filter applies if its column is present, so a table of ids alone is all positive.
    """
    from embscale.data.frames import convert_to_frame, convert_to_text  # pandas is slow to import

    schema, frame = schema or InputSchema(), convert_to_frame(frame)
    config, names = ReadSettings.from_schema(schema, {"path": "histories"}), list(frame.columns)
    columns: dict[str, Column | None] = {role: schema.columns.get(role) for role in ("user", "item", "time", "clock")}
    if config.min_rating is not None:
        columns["rating"] = schema.columns.get("rating")
    columns |= {role: schema.columns.get(role, condition.column) for role, condition in config.conditions.items()}
    positions = {role: i for role, c in columns.items() if (i := _find_column(names, role, c, schema)) is not None}
    if schema.labels is None and config.min_rating is None:
        positions |= {LABEL_PREFIX + name: i for i, name in enumerate(names) if is_label(name)}
    for name, rule in (schema.labels or {}).items():
        matches = find_matching_columns(names, "label", name)
        if rule.is_required:
            matches = matches or find_matching_columns(names, "rating", None)
        if matches:
            positions[LABEL_PREFIX + name] = matches[0]
    unknown = [name for i, name in enumerate(names) if i not in positions.values() and not is_label(name)]
    for role in ("item", "user") if unknown else ("item",):
        if role not in positions:
            raise _create_column_error("the DataFrame", names, role, schema)

    unused = () if config.uses_times else ("time", "clock")
    text = {role: convert_to_text(frame.iloc[:, i], role) for role, i in positions.items() if role not in unused}
    times = types = None
    if "time" in text and len(encode_column(text["time"])[1]):
        clocks = text.get("clock") if positions.get("clock") != positions["time"] else None
        parsed = parse_times(join_clock(text["time"], clocks), config, [])
        times = convert_to_elapsed_times(np.nan_to_num(parsed.values, nan=np.nanmin(parsed.values)), parsed.format)
    if "target" in text:
        codes, type_names = encode_event_types(text["target"], config.conditions["target"])
        types = convert_to_type_indices(codes, type_names, schema.event_types or ())
    ids = {role: _normalize_ids(text[role], role, schema) for role in ("user", "item") if role in text}
    has_ids = np.logical_and.reduce([column.is_valid().to_numpy(zero_copy_only=False) for column in ids.values()])
    is_target = np.ones_like(has_ids) if types is None else types == 0
    masks = build_filter_masks(text, config, has_ids, is_target)[0]
    lists = {role: column.filter(has_ids).to_pylist() for role, column in ids.items()}
    is_positive = np.logical_and.reduce([has_ids, *masks.values()])[has_ids]
    times, types = None if times is None else times[has_ids], None if types is None else types[has_ids]
    is_excluded = find_excluded_rows(masks, is_target)[has_ids]
    return Histories(lists.get("user"), lists["item"], is_positive, is_excluded, times, types)


def read_ids(source: Any, role: str, schema: InputSchema | None, known_ids: Container[str]) -> list[str]:
    """Return the distinct `role` ids in `source`, in order of first occurrence.

    Args:
        source: A DataFrame, a Parquet file, or a UTF-8 file that has one id per line or a header that names `role`.
        known_ids: The model's ids, which distinguish an id from a header, a comment or several fields.
    """
    schema = schema or InputSchema()
    read_column: Callable[[int], pa.ChunkedArray] | None = None
    if not isinstance(source, str | PathLike):
        from embscale.data.frames import convert_to_frame, convert_to_text  # pandas is slow to import

        frame = convert_to_frame(source)
        name, names, read_column = "the DataFrame", list(frame), lambda i: convert_to_text(frame.iloc[:, i], role)
    elif detect_format(Path(source)) == "Parquet":
        try:
            table = pyarrow.parquet.read_table(source)
        except pa.ArrowException as error:
            raise UserError(f"{source} is corrupt: {error}") from None
        name, names, read_column = str(source), table.column_names, lambda i: cast_to_text(table[i], role, name)
    if not read_column:
        column = pa.chunked_array([_read_id_lines(Path(source), role, schema, known_ids)], pa.string())
    elif (position := _find_column(names, role, schema.columns.get(role), schema)) is None:
        raise _create_column_error(name, names, role, schema)
    else:
        column = read_column(position)
    return list(_normalize_ids(column, role, schema).drop_null().unique().to_pylist())


def _normalize_ids(column: pa.ChunkedArray, role: str, schema: InputSchema) -> pa.Array:
    """Return each row's id in the form of `schema`, with null for a missing one."""
    notes: list[str] | None = None if schema.settings.get("verbatim_ids") else []
    codes, ids, _ = encode_ids(column, role, notes, schema.id_forms.get(role, IdForm(is_integer=False)))
    return ids.take(pa.array(codes, mask=codes < 0))


def _find_column(names: Sequence[str], role: str, column: Column | None, schema: InputSchema) -> int | None:
    """Return the position of the study's `column` among `names` or, without it, of the conventional one for `role`."""
    is_numbered = list(names) == list(map(str, range(len(names))))
    has_same_layout = len(names) == (schema.headerless_width or len(schema.header))
    matches = []
    if isinstance(column, str) or (column is not None and has_same_layout):
        matches = find_schema_columns(names, not is_numbered, role, column, schema)
    if not matches and role in NAMES:
        # A column that the study's data had for another purpose is no substitute, unless it is the only one.
        conventional = find_matching_columns(names, role, None)
        matches = [i for i in conventional if names[i] not in schema.header or names[i] == role]
    return matches[0] if len(matches) == 1 else None


def _create_column_error(source: str, names: Sequence[str], role: str, schema: InputSchema) -> UserError:
    expected = " or ".join(
        repr(name) for name in dict.fromkeys([schema.columns.get(role), role]) if isinstance(name, str)
    )
    return UserError(f"{source} needs a column {expected}, and has {', '.join(names[:30])}")


def _read_id_lines(path: Path, role: str, schema: InputSchema, known_ids: Container[str]) -> list[str]:
    """Return the `role` field of each record in the text file `path`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line.strip(" \n") for line in file]
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 text: save it in that encoding, with one id on each line") from None
    lines = [line for line in lines if line.strip(",;\t")]
    is_data = [line in known_ids or not line.startswith(("#", "```", "sep=")) for line in lines]

    def parse_records(records: list[str]) -> list[list[str]]:
        reader = csv.reader(records, delimiter=separator, skipinitialspace=True, strict=len(records) > 1)
        return [[field.strip() for field in record] for record in reader]

    for index, line in enumerate(lines[:_MAX_TITLE_LINES]):
        if line in known_ids:
            break
        separator = next((mark for mark in "\t,;" if mark in line), "\0")
        header = parse_records([line])[0]
        column = schema.columns.get(role)
        position = _find_column(header, role, column if isinstance(column, str) else None, schema)
        if is_data[index] and position is not None:
            body = [f"{line}\n" for line in lines[index + 1 :] if not line.startswith("```")]
            if separator == "\0":
                lines, is_data = lines[index + 1 :], is_data[index + 1 :]
                break
            try:
                return [record[position] for record in parse_records(body) if position < len(record)]
            except csv.Error as error:
                raise UserError(f"{path} is not valid CSV, probably from an unclosed quote: {error}") from None
    if spanning := re.search(r'^"[^"]*\n[^"]*"', "\n".join(lines), re.MULTILINE):
        raise UserError(f"the {role} id {spanning[0][:60]!r} in {path} contains a newline. Put one id on each line")
    ids = []
    for line in (line for line, is_record in zip(lines, is_data, strict=True) if is_record):
        separator = "\0" if line in known_ids else next((mark for mark in "\t,;" if mark in line), "\0")
        first, *others = [line] if line in known_ids else parse_records([line])[0]
        if any(others):
            raise UserError(f"{path} has several columns: give it one id on each line, or a header with `{role}`")
        ids.append(first)
    has_title = len(ids) > 1 and ids[0] not in known_ids and not re.search(r"\d", ids[0])
    return ids[1:] if has_title and all(re.search(r"\d", text) for text in ids[1:100]) else ids

"""The resolution of a table's columns from the settings or the schema, the header and the first rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pyarrow as pa

from embscale.config.dataset import Column
from embscale.data.filters import LABEL_PREFIX, MIN_BINARY_FRACTION
from embscale.data.reading.limits import check_limit
from embscale.data.reading.names import (
    MAYBE_LABELS,
    find_matching_columns,
    find_schema_columns,
    is_label,
    normalize_name,
)
from embscale.data.reading.time_columns import Samples, find_clock_column, find_time_columns, is_time_column
from embscale.data.settings import ReadSettings
from embscale.data.values import MISSING, RATING, cast_numbers
from embscale.runtime.errors import UserError

MAX_NARROW_COLUMNS = 8
"""The column count above which a table may be a user-by-item matrix."""
MATRIX_REMEDIATION = (
    "If it is a user-by-item matrix, save a row per filled cell: in pandas, "
    "matrix.stack().loc[lambda cell: cell > 0].rename_axis(['user', 'item']).rename('rating').to_csv('pairs.csv')"
)
LISTS_REMEDIATION = (
    "Save one id per row: in pandas, split text into lists with COLUMN.str.findall(r'[\\w-]+'), then explode(COLUMN)"
)
_MAX_SAMPLED_COLUMNS = 100


@dataclass
class FileLayout:
    """A file's resolved format and columns."""

    notes: list[str]
    format: Literal["table", "adjacency"] = "table"
    names: Sequence[str] = ()
    """The header or, without one, the positions as text."""
    has_header: bool = False
    positions: dict[str, int] = field(default_factory=dict)
    """The position of each column to read: `user`, `item`, `time`, `clock`, `rating`, `label:NAME`, and the keys of
    `DatasetConfig.conditions`."""
    time_candidates: Sequence[int] = ()
    """The columns that could each be the time, if there are several or if they have many blanks."""
    is_guessed: bool = True
    """Whether user and item were taken by position, with neither a header nor settings."""
    spare: Sequence[int] = ()
    """The other columns that could contain ids, if `is_guessed`."""


@dataclass
class RawTable:
    """A reader's result: a text column for each key of `layout.positions`."""

    table: pa.Table
    layout: FileLayout


def resolve_layout(
    file: str, file_format: str, header: Sequence[str] | int, sample: Callable[[int], list[str]], config: ReadSettings
) -> FileLayout:
    """Return the layout of the table in `file`.

    Args:
        header: The column names, or the column count if there is no header.
        sample: Returns the first values of the column at a position, with "" for a blank, or none if it is nested.
    """
    names, has_header = ([str(i) for i in range(header)], False) if isinstance(header, int) else (header, True)
    check_limit(file, len(names), "columns")
    samples = {
        i: ["" if value in MISSING else value for value in map(str.lower, sample(i))]
        for i, name in enumerate(names)
        if (i < _MAX_SAMPLED_COLUMNS or is_label(name) or find_matching_columns([name], "time", None)) and sample(i)
    }
    examples = {i: f" ({next(filter(None, sample(i)), '')[:40]}, ...)" for i in samples}
    titles = names if has_header else [f"column {i}{examples.get(i, '')}" for i in range(len(names))]
    layout = FileLayout([], "table", names, has_header)
    _resolve_roles(file, titles, samples, config, layout)
    positions = layout.positions
    description = ", ".join(f"{role} = {titles[i]}" for role, i in positions.items())
    layout.notes.insert(0, f"{file}: {file_format}, {'' if has_header else 'no header, '}{description}")

    taken = [position for role, position in positions.items() if role != "rating"]
    others = {i: list(filter(None, values)) for i, values in samples.items() if i not in taken}
    if config.min_rating is None:
        positions |= {LABEL_PREFIX + name: i for name, i in _resolve_labels(file, others, config, layout).items()}
    layout.is_guessed = not has_header and (config.user is None or config.item is None)
    layout.spare = [
        i
        for i, values in others.items()
        if layout.is_guessed and i not in layout.time_candidates and not all(map(RATING.fullmatch, values))
    ]
    return layout


def _resolve_roles(
    file: str, titles: Sequence[str], samples: Samples, config: ReadSettings, layout: FileLayout
) -> None:
    """Fill in `layout.positions`. A missing or ambiguous column is an error only where `config` requires it."""
    schema, names, positions, has_header = config.input_schema, layout.names, layout.positions, layout.has_header
    listing = f"{'its' if has_header else 'it has no header, and its'} columns are {', '.join(titles[:30])[:600]}"
    width = schema.headerless_width if schema and config.inherited & {"user", "item"} else None
    if width and not has_header and width != len(names):
        raise UserError(
            f"{file} has {len(names)} columns and the study's data had {width}, so they may have moved; {listing}. "
            "Pass dataset.user=POSITION and dataset.item=POSITION"
        )
    settings: dict[str, Column | None] = {role: getattr(config, role) for role in ("user", "item", "time", "rating")}
    settings |= {role: condition.column for role, condition in config.conditions.items()}
    is_required = {
        "rating": config.min_rating is not None or config.is_explicit("rating"),
        "time": config.split in ("time", "cutoff")
        or any(map(config.is_explicit, ("time", "day_first", "time_format")))
        or bool(schema and schema.requires_time),
    }
    for role, setting in settings.items():
        key = role.split()[0]
        is_id, is_inherited = role in ("user", "item"), schema is not None and key in config.inherited
        if schema and is_inherited and setting is not None:
            candidates = find_schema_columns(names, has_header, role, schema.columns.get(role, setting), schema)
        elif isinstance(setting, int):
            candidates = [setting] if setting < len(names) else []
        elif role == "time" and setting is None:
            candidates, layout.time_candidates, skipped = find_time_columns(names, has_header, samples, positions)
            if skipped:
                skipped_titles = ", ".join(titles[i] for i in skipped)
                layout.notes.append(f"{file}: not taken as the time: {skipped_titles}. dataset.time selects a column")
        elif role == "rating" and setting is None and config.min_rating is None:
            continue
        elif has_header or setting:
            candidates = find_matching_columns(names if has_header else [], role, setting)
        elif is_id:
            candidates = [*range(len(names))][role == "item" :][:1]
        else:
            taken = (*positions.values(), *layout.time_candidates)
            candidates = [i for i in samples if i not in taken and _get_numeric_fraction(samples[i]) == 1]
        override = f"dataset.{key}={'NAME' if has_header else 'POSITION'}"
        override += "=VALUE" if role in config.conditions else ""
        override += "" if has_header else ", counted from 0"
        if len(candidates) > 1 and (is_required.get(role, True) or config.split == "leave_one_out"):
            raise UserError(
                f"in {file} the {role} could be {' or '.join(titles[i] for i in candidates)}. Pass {override}"
            )
        if not candidates and is_required.get(role, True):
            missing = f"{role} column" if setting is None else f"column {setting}"
            missing += f", which is the study's {role} column" if is_inherited else ""
            matrix = f". {MATRIX_REMEDIATION}" if is_id and setting is None and len(names) > MAX_NARROW_COLUMNS else ""
            if role == "rating" and is_inherited:
                override += ", or dataset.min_rating=null if every row is positive"
            raise UserError(f"{file} has no {missing}; {listing}. Pass {override}{matrix}")
        if (
            is_id
            and not has_header
            and setting is None
            and is_time_column(samples.get(candidates[0], []), len(names) > 2)
        ):
            raise UserError(f"column {candidates[0]} of {file} contains dates, not {role}s; {listing}. Pass {override}")
        if len(candidates) == 1:
            positions[role] = candidates[0]
        if role == "time" and candidates:
            layout.time_candidates = candidates if len(candidates) > 1 else ()
    if positions["user"] == positions["item"]:
        raise UserError(f"user and item are the same column of {file}; {listing}. Pass dataset.user and dataset.item")
    is_detected = "time" in positions and not config.is_explicit("time")
    if is_detected and (clock := find_clock_column(names, samples, positions["time"])) is not None:
        positions["clock"] = clock


def _resolve_labels(file: str, samples: Samples, config: ReadSettings, layout: FileLayout) -> dict[str, int]:
    """Return the position of each column that may be a label or a weight, by name. Its full content decides."""
    schema, names = config.input_schema, layout.names
    if schema and schema.labels is not None:
        labels = {}
        for name, rule in schema.labels.items():
            is_positional = isinstance(schema.columns.get("user"), int) and name.isdigit()
            column = int(name) if is_positional else name
            if candidates := find_schema_columns(names, layout.has_header, "label", column, schema):
                labels[name] = candidates[0]
            elif rule.is_required:
                raise UserError(
                    f"{file} has no column {name}, which labels the study's negatives, so they would count as "
                    "interactions. Restore it, or pass dataset.rating=COLUMN if it was renamed"
                )
        return labels
    tested = {role: layout.positions[role] for role in config.conditions}
    if "rating" in layout.positions:
        rating = layout.positions["rating"]
        return {} if rating in tested.values() else {names[rating]: rating}
    numbers = {i: cast_numbers(pa.array(values, pa.string())) for i, values in samples.items() if values}
    binary = [i for i in numbers if np.isin(numbers[i], (-1, 0, 1)).mean() >= MIN_BINARY_FRACTION]
    if any(is_label(names[position]) for role, position in tested.items() if role != "target"):
        return {}
    for i in numbers:
        if is_label(names[i]) and len(words := sorted({*samples[i]})) == 2 and np.isnan(numbers[i]).all():
            raise UserError(
                f"the label column {names[i]} of {file} contains {words[0]!r} and {words[1]!r}, and it is unknown "
                f"which is positive. Pass dataset.where={names[i]}=VALUE, with VALUE|VALUE to keep both"
            )
    # `y` is also a coordinate, so only a binary one counts.
    numeric = [i for i in samples if i in binary or (_get_numeric_fraction(samples[i]) >= 0.5 and names[i] != "y")]
    selected = [i for i in numeric if is_label(names[i])]
    if not {*selected} & {*binary}:
        signed = [i for i in numbers if (numbers[i] < 0).any() and all(map(RATING.fullmatch, samples[i]))]
        if layout.has_header:
            selected += [i for i in binary if normalize_name(names[i]) in MAYBE_LABELS or i in signed]
        else:
            selected += sorted({*binary, *signed[:1]})
        if ignored := [names[i] for i in sorted({*binary, *signed}) if i not in selected and len({*samples[i]}) > 1]:
            layout.notes.append(f"{file}: not taken as a label: {', '.join(ignored)}. dataset.rating selects a column")
    return {names[i]: i for i in selected}


def _get_numeric_fraction(values: list[str]) -> float:
    """Return the fraction of the non-blank `values` that are numbers or booleans, or 0.5 if all are blank."""
    filled = pa.array(filter(None, values), pa.string())
    return float(np.isfinite(cast_numbers(filled)).mean()) if len(filled) else 0.5

"""The time of each row of a table, from its date column and any separate time of day."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.data.reading.columns import FileLayout
from embscale.data.settings import ReadSettings
from embscale.data.times import parse_times
from embscale.runtime.errors import UserError

TIME_SAMPLE_ROWS = 100_000
"""The approximate number of times that are parsed when no setting uses them."""


@dataclass(frozen=True)
class TimeSummary:
    """What was read from the time column, or why it is unusable."""

    column: str | None = None
    format: str | None = None
    latest: float | None = None
    error: str | None = None


def read_times(
    text: dict[str, pa.ChunkedArray], layout: FileLayout, config: ReadSettings, notes: list[str], parse_all: bool
) -> tuple[NDArray[np.float64] | None, TimeSummary]:
    """Remove the time columns from `text`. Return each row's time if `parse_all`, and the summary.

    A random split does not need the times, so an error in them is recorded rather than raised. Unit conversions are
    appended to `notes`.
    """
    columns = {role: text.pop(role) for role in ("time", "clock") if role in text}
    if layout.time_candidates:
        options = " or ".join(layout.names[i] for i in layout.time_candidates)
        return None, TimeSummary(error=f"the time could be column {options}. Pass dataset.time=COLUMN")
    if "time" not in layout.positions or "time" not in columns:
        return None, TimeSummary()
    if not (parse_all or config.input_schema):
        step = len(columns["time"]) // TIME_SAMPLE_ROWS + 1
        columns = {role: _sample_rows(column, step) for role, column in columns.items()}
    column = join_clock(columns["time"], columns.get("clock"))
    name = " + ".join(layout.names[layout.positions[role]] for role in columns if role in layout.positions)
    try:
        times = parse_times(column, config, notes if config.uses_times else [])
    except UserError as error:
        if config.uses_times:
            raise UserError(f"column {name}: {error}") from None
        return None, TimeSummary(name, error=f"column {name}: {error}")
    is_constant = len(column) > 1 and np.nanmin(times.values) == np.nanmax(times.values)
    if is_constant and not (config.uses_times or config.input_schema):
        notes.append(f"not taken as the time: {name}, which has the same value in every row")
        return None, TimeSummary()
    return times.values if parse_all else None, TimeSummary(name, times.format, times.latest)


def join_clock(dates: pa.ChunkedArray, clocks: pa.ChunkedArray | None) -> pa.ChunkedArray:
    """Return the text of `dates`, each followed by its time of day in `clocks`, if there is that column."""
    if clocks is None:
        return dates
    dates = pc.replace_substring_regex(dates, r"[ T]00:00[:.0]*Z?$", "")
    clocks = pc.if_else(pc.match_substring_regex(dates, r"\d"), clocks.fill_null(""), "")
    return pc.binary_join_element_wise(dates, clocks, " ")


def _sample_rows(column: pa.ChunkedArray, step: int) -> pa.ChunkedArray:
    """Return every `step`-th row of `column` and its last row, which is the latest in a sorted log."""
    if step == 1:
        return column
    chunks, start = [], 0
    for chunk in column.chunks:
        chunks.append(chunk.take(np.arange(-start % step, len(chunk), step)))
        start += len(chunk)
    return pa.chunked_array([*chunks, *column[-1:].chunks], column.type)

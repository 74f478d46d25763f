"""The parsing of a time column, with one format for all its rows."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.data.settings import ReadSettings
from embscale.data.values import broadcast_to_rows, encode_column, matches_all, merge_values, parse_numbers
from embscale.runtime.errors import UserError

MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
NUMBER, ISO = "number", "ISO8601"

_TICKS_PER_SECOND = (1.0, 1e3, 1e6, 1e9)
_COMPACT_DATE = r"^[0-3]?\d[0-3]\d(\d\d|(19|20)\d\d(\d{4}|\d{6})?)$"  # year last, so not in numeric order
_DATE_AND_CLOCK = (
    r"(?i)^(?P<before>.*?)(?:(?:^|[T\pZ,:_@]+| at | - )(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d(?:[.,]\d+)?)?)\pZ*"
    r"(?:(?P<half>[ap])\.?m\.?)?\pZ*(?:UTC|GMT|Z)?\pZ*(?P<offset>[-+]\d[\d:]*)?(?P<after>.*))?$"
)
_DATE_REPLACEMENTS = (  # weekdays, zone names in parentheses and ordinal suffixes are redundant
    (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]*|\(.*\)|[][]", ""),
    (rf"({MONTHS})[a-z]*\.?", r"\1"),
    (r"(\d)(st|nd|rd|th)\b", r"\1"),
    (r"\s+", " "),
    (r"^[ ,]+|[ ,]+$", ""),
)


class Times(NamedTuple):
    """A parsed time column."""

    values: NDArray[np.float64]
    """A number per row that sorts chronologically: microseconds for dates, and NaN for a blank."""
    format: str
    latest: float | None
    """The largest time in Unix seconds, or None if the values are not calendar times."""


def parse_times(column: pa.ChunkedArray, config: ReadSettings, notes: list[str]) -> Times:
    """Parse `column` by `config.time_format`, or by the only format that fits. Append unit conversions to `notes`.

    Raises:
        UserError: No format fits every value, or several fit and order the rows differently.
    """
    codes, values = encode_column(column)
    if (missing := pc.match_substring_regex(values, r"^(\D*$|0000-00-00)")).false_count == 0:
        content = f"has no digits, only values such as {values[0].as_py()!r}" if len(values) else "is empty"
        raise UserError(f"the time column {content}. Pass dataset.time=COLUMN for another")
    if missing.true_count:
        codes, values = merge_values(codes, pc.if_else(missing, None, values))
    time_format, is_numeric = config.time_format, matches_all(values, r"^-?\d+([.,]\d+)?([eE]\+?\d+)?$")
    formats: dict[str, np.ndarray] = {}
    if not is_numeric and (time_format == ISO or not config.is_explicit("time_format")):
        formats = {ISO: times} if not np.isnan(times := _convert_to_microseconds(values, ISO)).any() else {}
    if not formats and time_format and re.search("%[HIcX]", time_format):
        formats = {time_format: _require_parsed(_convert_to_microseconds(values, time_format), values, time_format)}
    elif not formats and (not is_numeric or time_format not in (None, NUMBER)):
        formats = _parse_dates(values, time_format, config.day_first)
    elif not formats and not time_format and matches_all(values, _COMPACT_DATE):
        with suppress(UserError):
            formats = _parse_dates(values, None, config.day_first)
    orders = {name: np.argsort(times, kind="stable").tobytes() for name, times in formats.items() if len(formats) > 1}
    if len({*orders.values()}) > 1:
        options = " or ".join(f"dataset.time_format={name}" for name in formats)
        raise UserError(
            f"dates such as {values[0]} fit several formats that order the rows differently. Pass {options}"
        )
    if formats and (time_format or "%y%m%d" not in formats or not is_numeric):
        time_format, times = next(iter(formats.items()))
        return Times(broadcast_to_rows(times, codes, np.nan), time_format, times.max() / 1e6)
    times = _normalize_units(parse_numbers(values, "time"), notes)
    return Times(broadcast_to_rows(times, codes, np.nan), NUMBER, convert_to_seconds(times.max()))


def convert_to_seconds(time: float) -> float | None:
    """Return the Unix seconds of a Unix time in any unit or of a number such as 20240331, and otherwise None."""
    if ticks := _get_ticks_per_second(np.array(time)):
        return float(time / ticks)
    with suppress(ValueError):
        if re.fullmatch(r"(19|20)\d{6}(\d{4}|\d{6})?", digits := f"{time:.0f}"):
            return datetime.strptime(digits.ljust(14, "0"), "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    return None


def convert_to_elapsed_times(times: NDArray[np.float64], time_format: str | None) -> NDArray[np.float64]:
    """Return `times`, as `parse_times` read them by `time_format`, in Unix seconds if they are calendar times.

    Differences are then durations, which those of numbers such as 20240331 are not, and the inputs of one study agree
    in their unit. Other numbers are returned unchanged.
    """
    if time_format != NUMBER:
        return times / 1e6
    if not len(times) or convert_to_seconds(latest := times.max()) is None:
        return times
    if ticks := _get_ticks_per_second(np.array(latest)):
        return times / ticks
    distinct, codes = np.unique(times, return_inverse=True)
    digits = pc.ascii_rpad(pa.array(distinct.astype(np.int64)).cast(pa.string()), 14, "0")
    seconds = _convert_to_microseconds(digits, "%Y%m%d%H%M%S") / 1e6
    return times if np.isnan(seconds).any() or (np.diff(seconds) <= 0).any() else seconds[codes]


def _parse_dates(values: pa.Array, time_format: str | None, day_first: bool | None) -> dict[str, np.ndarray]:
    """Return the microseconds of `values` under each date format that fits them all. A time of day may follow a date.

    The time of day is unambiguous and its precision may vary between rows, so it is parsed separately.
    """
    text = values
    if matches_all(values, r"^\d+$"):  # an integer column loses the day's leading zero
        text = pc.utf8_lpad(values, -(-pc.max(pc.binary_length(values)).as_py() // 2) * 2, "0")
        text = pc.replace_substring_regex(text, r"^(\d{8})(\d\d)(\d\d)(\d\d)?$", r"\1 \2:\3:\4")
        text = pc.utf8_rtrim(text, ":")
    fields = pc.extract_regex(pa.chunked_array([pc.replace_substring(text, "\n", " ")]), _DATE_AND_CLOCK).flatten()
    before, hour, minutes, half, offset, after = (field.cast(pa.large_string()) for field in fields)
    empty, space = (pa.scalar(separator, pa.large_string()) for separator in ("", " "))
    codes, dates = encode_column(pc.binary_join_element_wise(before, after, space))
    if (codes < 0).any():
        raise UserError(f"{values[codes.argmin()]} is a time of day with no date. Pass dataset.time=COLUMN for a date")
    for pattern, replacement in _DATE_REPLACEMENTS:
        dates = pc.replace_substring_regex(dates, f"(?i){pattern}", replacement)

    clock = pc.binary_join_element_wise(hour, pc.replace_substring(minutes, ",", "."), offset, empty)
    clock_times = _convert_to_microseconds(
        pc.utf8_rtrim_whitespace(pc.utf8_replace_slice(clock, 0, 0, "1970-01-01 ")), ISO
    )
    hours, halves = pc.utf8_lpad(hour, 1, "0").cast(pa.int64()).to_numpy(), pc.ascii_lower(half).to_numpy()
    clock_times += 3.6e9 * np.where(halves == "", 0, hours % 12 + 12 * (halves == "p") - hours)

    if time_format:
        candidates = [re.sub(r"%[aA][ ,]*", "", {ISO: "%Y-%m-%d"}.get(time_format, time_format)).replace("%B", "%b")]
    else:
        candidates = _list_date_formats(dates[0].as_py(), day_first)
    parsed = {name: _convert_to_microseconds(dates, name)[codes] + clock_times for name in candidates}
    best = min(parsed, key=lambda name: np.isnan(parsed[name]).sum())
    _require_parsed(parsed[best], values, best)
    return {name: times for name, times in parsed.items() if not np.isnan(times).any()}


def _list_date_formats(date: str, day_first: bool | None) -> list[str]:
    """Return a strptime format for each plausible order of the year, month and day in `date`."""
    template, month_count = re.subn(MONTHS, "%b", date.replace("%", "%%"), flags=re.IGNORECASE)
    literals = re.split(r"\d+", template)
    if len(literals) == 2 and not month_count:
        literals[1:1] = ["", ""]
    year = "Y" if re.search(r"\d{8}|(?<!\d)\d{4}(?!\d)", date) else "y"
    if year == "Y":
        is_year_first = re.match(r"\D*(\d{4}\D|(19|20)\d\d(0\d|1[0-2])\d\d)", date)
        orders = ["Ymd"] if is_year_first else ["dmY", "mdY"]
    else:
        orders = ["dmy", "mdy"] if month_count else ["dmy", "mdy", "ymd"]
    if month_count:
        orders = [orders[0].replace("m", "")]
    elif day_first is not None and len(orders) > 1:
        orders = orders[:1] if day_first else orders[1:]
    if len(literals) != len(orders[0]) + 1:
        return ["%Y-%m-%d"]
    return [
        "".join(f"{text}%{code}" for text, code in zip(literals, order, strict=False)) + literals[-1]
        for order in orders
    ]


def _convert_to_microseconds(values: pa.Array, time_format: str) -> NDArray[np.float64]:
    """Return the Unix microseconds of `values`, with NaN for those that do not match `time_format` exactly."""
    import pandas as pd  # slow to import, and only dates need it

    try:
        parsed = pd.to_datetime(values.to_pandas(), format=time_format, utc=True, errors="coerce").dt.as_unit("us")
    except (ValueError, re.error) as error:
        raise UserError(f"dataset.time_format={time_format} is not a valid strptime format: {error}") from None
    return np.where(parsed.isna(), np.nan, parsed.astype(np.int64))


def _require_parsed(times: NDArray[np.float64], values: pa.Array, time_format: str) -> NDArray[np.float64]:
    if (failed := np.isnan(times)).any():
        raise UserError(
            f"the time {values[failed.argmax()].as_py()[:60]!r} does not match the format {time_format}, and a column "
            "must have one format. Fix the file, or pass dataset.time_format=FORMAT or dataset.time=COLUMN"
        )
    return times


def _get_ticks_per_second(times: np.ndarray) -> NDArray[np.float64]:
    """Return the unit of each Unix time between 1979 and 2103, and 0 for any other number."""
    return np.select([(3e8 * unit <= times) & (times < 4.2e9 * unit) for unit in _TICKS_PER_SECOND], _TICKS_PER_SECOND)


def _normalize_units(times: NDArray[np.float64], notes: list[str]) -> NDArray[np.float64]:
    """Return `times`, converted to seconds if they mix units."""
    if not (gap := _find_unit_gap(times)):
        return times
    if _find_unit_gap(seconds := times / np.maximum(_get_ticks_per_second(times), 1)):
        raise UserError(f"the times {gap} are in different units: write all in one unit")
    notes.append(f"times in different units, such as {gap}, were converted to seconds")
    return seconds


def _find_unit_gap(times: NDArray[np.float64]) -> str | None:
    """Describe two consecutive large times with a ratio above 30, which only a change of unit produces."""
    large = np.sort(times[times > 1e7])
    return next((f"{large[i]:.0f} and {large[i + 1]:.0f}" for i in np.flatnonzero(large[1:] > 30 * large[:-1])), None)

"""The detection of the time column, by its values first and its name second."""

import re
from collections.abc import Mapping, Sequence

from embscale.data.reading.names import NAMES, find_matching_columns, normalize_name
from embscale.data.times import MONTHS

Samples = Mapping[int, list[str]]
"""The first values of each column in lower case, by position. A blank or missing value is ""."""

_DAY, _MONTH_NAME = r"\d\d?(st|nd|rd|th)?", rf"({MONTHS})[a-z]*\.?"
_DATE = re.compile(
    r"\[?([a-z]{3,9}[.,]* |\d\d?:\d\d\S* )?(\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?[-/]\d\d?[-/](\d\d){1,2}"
    r"|\d\d\.\d\d\.\d\d|\d\d?[. ]+\d\d?[. ]+\d{4}|(19|20)\d\d[01]\d[0-3]\d(\d{4}|\d{6})?|[0-3]?\d[0-3]\d(19|20)\d\d"
    rf"|(\d{{4}}|{_DAY})[-/. ]*{_MONTH_NAME}[-/, ]*\d{{2,4}}|{_MONTH_NAME}[-/ ]+{_DAY},?[-/ ]\d{{2,4}})([-t\s,:_z].*)?"
)
_UNIX_TIME = re.compile(r"([89]\d{8}|1\d{9})(\d{3}|\d{6}|\d{9})?([.,]\d+)?|1[.,]\d+e\+?(0?9|12|15|18)")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?")
_NOT_EVENT_TIME = re.compile(r"release|birth|^dob$|signup|regist|joined|publish|launch|expir|since")
_DURATION = re.compile(r"duration|length|watch|play|dwell|spent|elapsed")
_NOT_TIME = re.compile(r"(id|no|nr|number|key|code|hash)$|isbn|sku|phone|version")
_MIN_TIME_FRACTION = 0.8
_MIN_INCOMPLETE_FRACTION = 0.25
_MIN_REPEATS = 20


def is_time_column(values: Sequence[str], includes_unix: bool) -> bool:
    """Return whether all `values` are dates or, with `includes_unix`, Unix times too short to be 64-bit ids."""
    filled = list(filter(None, values))
    return bool(filled) and all(
        _DATE.fullmatch(value) or (includes_unix and len(value) < 16 and _UNIX_TIME.fullmatch(value))
        for value in filled
    )


def find_time_columns(
    names: Sequence[str], has_header: bool, samples: Samples, ids: Mapping[str, int]
) -> tuple[list[int], list[int], list[int]]:
    """Return the positions of the best time candidates, of those with too many blanks, and of all other time columns.

    A column of calendar times outranks one that only has a time's name, such as a duration called `time`. `ids` has
    the positions of the user and the item.
    """
    tiers = NAMES["time"]
    ranks, incomplete, calendar = {}, [], []
    for position, values in samples.items():
        key = normalize_name(names[position])
        tier = next((index for index, spellings in enumerate(tiers) if key in spellings), len(tiers))
        is_named = tier < len(tiers)
        if position in ids.values() or (not is_named and _NOT_TIME.search(key)):
            continue
        count = sum(bool(_DATE.fullmatch(value) or _UNIX_TIME.fullmatch(value)) for value in values)
        if is_calendar := count > 0 and count >= _MIN_TIME_FRACTION * sum(map(bool, values)):
            calendar.append(position)
        if is_named:
            ranks[position] = (not is_calendar and not (tier < 2 and any(map(str.isdigit, values))), tier)
        elif (
            not is_calendar
            or _NOT_EVENT_TIME.search(key)
            or (has_header and any(_is_attribute(values, samples.get(i, [])) for i in ids.values()))
        ):
            continue
        elif count >= _MIN_TIME_FRACTION * len(values):
            ranks[position] = (False, tier)
        elif count >= _MIN_INCOMPLETE_FRACTION * len(values):
            incomplete.append(position)
    best = [position for position, rank in ranks.items() if rank == min(ranks.values())]
    if not best and len(fields := [i for i in samples if normalize_name(names[i]) in ("year", "month", "day")]) == 3:
        return fields, incomplete, calendar
    nested = [i for i in find_matching_columns(names, "time", None) if i not in samples]
    return best, incomplete, [position for position in (*calendar, *nested) if position not in best]


def find_clock_column(names: Sequence[str], samples: Samples, date: int) -> int | None:
    """Return the position of the time of day that completes the dates in column `date`, or None."""
    dates, key = list(filter(None, samples.get(date, []))), normalize_name(names[date])
    if not any(map(_DATE.fullmatch, dates)) or any(
        re.search(r"[1-9]\d?:\d\d|:\d?[1-9]|^\d{12}", text) for text in dates
    ):
        return None
    expected = {re.sub("date|day|dt", "time", key), "time", "timeofday"}
    for position, values in samples.items():
        name = normalize_name(names[position])
        is_paired = name in expected or (position == date + 1 and not _DURATION.search(name))
        if is_paired and any(map(_CLOCK.fullmatch, values)):
            return position
    return None


def _is_attribute(values: list[str], keys: list[str]) -> bool:
    """Return whether `values` vary between `keys` but not within one, as a release date does between items."""
    key_count = len({*keys})
    is_testable = len(keys) - key_count >= _MIN_REPEATS and len({*values}) > key_count / 4 > 1
    return is_testable and len({*zip(keys, values, strict=False)}) == key_count

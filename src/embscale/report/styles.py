"""The colour, marker and dash of each series, and its row of a chart's data."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable
from typing import Any

from embscale.report.figure import Panel, Series

GREY, RED = "#808080", "#d7263d"
CROSS = "M-1,-1L1,1M-1,1L1,-1"

# Okabe and Ito's, which readers with any common colour blindness can tell apart, and then others that suit both themes.
_COLOURS = "0f7bc0 d55e00 009e73 cc79a7 e69f00 56b4e9 8e5bd6 9c6b3c e0359b 8aa516 12b5b5"
_MARKERS = (
    "M-1,0A1,1,0,0,0,1,0A1,1,0,0,0,-1,0Z",
    "M-.9,-.9H.9V.9H-.9Z",
    "M0,-1.2L1.1,.9H-1.1Z",
    "M0,-1.3L1.1,0L0,1.3L-1.1,0Z",
    "M0,1.2L1.1,-.9H-1.1Z",
    "M-.4,-1.2H.4V-.4H1.2V.4H.4V1.2H-.4V.4H-1.2V-.4H-.4Z",
    "M1.2,0L-.9,1.1V-1.1Z",
)
_DASHES = ([1, 0], [6, 3], [2, 2], [8, 2, 2, 2], [12, 3], [2, 5])
_LEVEL_DASHES = (*_DASHES[1:], [6, 2, 1.5, 2, 1.5, 2], [10, 9])  # for the grey lines of the baselines
_LINE = "M-3.6,0H3.6"
_LEGEND_CHARACTERS = 48  # per line, to fit a phone

Row = dict[str, Any]


class Styles:
    """The style of each key, assigned in order of first use.

    The first 11 keys have solid lines. Later keys cycle through 11 colours, 7 markers and 5 dashes. These counts are
    coprime, so keys fewer than 35 apart differ in at least two of the three, and 396 keys have distinct styles.
    """

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._indices = {key: index for index, key in enumerate(dict.fromkeys(keys))}

    def get_style(self, key: str) -> Row:
        """Return the colour, marker, dash and legend symbol of `key`."""
        index, colours = self._indices.setdefault(key, len(self._indices)), _COLOURS.split()
        marker, dash = _MARKERS[index % len(_MARKERS)], _DASHES[1 + index % 5 if index >= len(colours) else 0]
        return _build_style(f"#{colours[index % len(colours)]}", _LINE + marker, marker=marker, dash=dash)

    def build_rows(self, panel: Panel) -> list[Row]:
        """Return a data row per series of `panel`, and one per symbol that its legend must explain.

        Series with the same key differ in dash and opacity.
        """
        keys = [series.name if series.key is None else series.key for series in panel.series]
        counts, seen, rows = Counter(keys), Counter[str](), list[Row]()
        for series, key in zip(panel.series, keys, strict=True):
            is_baseline = not (series.x or series.notes)
            style = self.get_style(key) if key and not is_baseline else _build_style(GREY, _LINE + _MARKERS[0])
            style |= {} if series.notes and series.x else {"symbol": _LINE}
            style |= {} if series.name else {"symbol": "M0,0"}
            seen["" if is_baseline else key] += 1
            if is_baseline:
                style["dash"] = _LEVEL_DASHES[(seen[""] - 1) % len(_LEVEL_DASHES)]
            elif key and (later := counts[key] - seen[key]) + seen[key] > 1:
                style |= {"dash": _DASHES[later % len(_DASHES)], "opacity": 1 - 0.6 * later / counts[key]}
            texts: Row = {"name": sanitize_text(series.name), "notes": [*map(sanitize_text, series.notes)]}
            gaps = [(x, sanitize_text(text)) for x, text in series.gaps]
            rows.append(vars(series) | style | texts | {"key": key, "gaps": gaps})
        for field, name, style in (
            ("flagged", "flagged: limited by its schedule", _build_style(GREY, _MARKERS[0], hollow=True)),
            ("extrapolated", "one seed: interval from other widths", _build_style(GREY, "M0,-2V2", dash=[1, 2])),
            ("gaps", "cells that did not finish", _build_style(RED, CROSS)),
        ):
            if not panel.is_heat_map and any(any(vars(series)[field]) for series in panel.series):
                rows.append(vars(Series(name, [], {"": []})) | style | {"explains": field})
        length = _LEGEND_CHARACTERS // 2 if panel.is_heat_map else _LEGEND_CHARACTERS
        return [row | {"id": index, "lines": textwrap.wrap(row["name"], length)} for index, row in enumerate(rows)]


def sanitize_text(text: str) -> str:
    """Replace the characters of `text` that SVG forbids, on which the renderer would abort the process."""
    return re.sub("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]", "\ufffd", text)


def _build_style(colour: str, symbol: str, **changes: object) -> Row:
    return {"colour": colour, "marker": _MARKERS[0], "dash": _DASHES[0], "opacity": 1, "symbol": symbol} | changes

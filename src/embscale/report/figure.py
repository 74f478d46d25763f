"""The data of a chart. Probes store their figures in this form, and `drawing.py` renders it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from embscale.study.record import TEST

Values = list[float | None]

BYTES_LABEL = "bytes per vector"


@dataclass(frozen=True)
class Series:
    """A line, or a row of a heat map. With no `x`, it is one level across the chart, in grey unless it has `notes`."""

    name: str
    x: list[float]
    y: dict[str, Values]
    """The values by metric. A series that has only the key "" does not change with the metric."""
    margin: dict[str, Values] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """A tooltip per point. A series without them is drawn without markers."""
    flagged: list[bool] = field(default_factory=list)
    chosen: list[bool] = field(default_factory=list)
    """The points to ring, or the cells of a heat map to frame."""
    labels: list[str] = field(default_factory=list)
    gaps: list[tuple[float, str]] = field(default_factory=list)
    """Widths with cells that are not done, and why."""
    key: str | None = None
    """The key of its style in every chart, by default its name. An empty key is grey."""
    extrapolated: list[bool] = field(default_factory=list)
    """The points with one seed, whose margin comes from other widths."""


@dataclass(frozen=True)
class Panel:
    """One chart."""

    title: str
    series: list[Series]
    subtitle: str = ""
    x_label: str = "width"
    y_label: str = ""
    """The label of the y-axis, by default the metric."""
    log_x: bool = True
    is_heat_map: bool = False
    file: str = ""
    """The stem of the files that a report saves it in, if any."""
    metric: str = TEST
    is_annotated: bool = True
    """Whether it has its title and the marks of the advised point. A figure for a paper has neither."""


@dataclass(frozen=True)
class Figure:
    """Charts under one caption."""

    name: str
    title: str
    caption: str
    rows: list[list[Panel]]

    @property
    def panels(self) -> list[Panel]:
        return [panel for row in self.rows for panel in row]


def wrap_panels(panels: Sequence[Panel], columns: int = 3) -> list[list[Panel]]:
    """Split `panels` into rows of `columns`."""
    return [list(panels[start : start + columns]) for start in range(0, len(panels), columns)]


def to_json_values(values: Iterable[float]) -> Values:
    """Round `values` to six significant digits, with None for those that are not finite."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values]

"""One dataset's curves and baselines, arranged as its charts and tables show them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from embscale.analysis.advice import Advice
from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.findings import CurveAnalysis
from embscale.analysis.selection import CellSelection, select_per_width
from embscale.analysis.sentences import format_small_size
from embscale.config.defaults import format_overrides
from embscale.report import names
from embscale.runtime.terminal import format_duration, format_size
from embscale.study.record import TEST

POPULARITY = names.format_model_name("popularity")
MAX_UNGROUPED_CURVES = 8
"""The number of curves above which a dataset's charts start with one line per family."""


def get_curve_key(curve: Curve) -> str:
    """Return a key that is unique within the dataset of `curve`, and equal for the same settings on other data."""
    settings = {k: v for k, v in curve.settings.items() if k in curve.variant or not k.startswith("data")}
    return f"{curve.model} {format_overrides(settings)}".strip()


@dataclass(frozen=True)
class CurvePoint:
    """A curve at one width."""

    analysis: CurveAnalysis
    dim: int

    @property
    def curve(self) -> Curve:
        return self.analysis.curve

    @cached_property
    def runs(self) -> list[CellResult]:
        return self.curve.list_done_runs(self.dim)

    def get_mean(self, key: str) -> float:
        """Return the mean over seeds of the metric or cost `key`, or NaN if it is unknown."""
        return float(self.analysis.estimate_means(key)[0][self.curve.dims.index(self.dim)])

    def get_margin(self, key: str) -> float:
        """Return half the 95% interval of that mean, or NaN for a single seed."""
        return float(self.analysis.estimate_means(key)[1][self.curve.dims.index(self.dim)])

    def format_score(self, key: str) -> str:
        """Return the mean of the metric `key` as text, with its margin over seeds if it has one."""
        return " ± ".join(f"{part:.4f}" for part in (self.get_mean(key), self.get_margin(key)) if math.isfinite(part))

    @property
    def flags(self) -> list[str]:
        return sorted({flag for run in self.runs for flag in run.flags})

    @property
    def costs(self) -> dict[str, str]:
        """The known costs as text, by name."""
        costs = {
            "training time": (self.get_mean("seconds"), lambda s: format_duration(s) if s >= 1 else f"{s:.2f} s"),
            "peak memory": (self.get_mean("peak_bytes"), format_size),
            "served size": (self.get_mean("served_bytes"), format_small_size),
        }
        return {name: format_value(value) for name, (value, format_value) in costs.items() if value > 0}


@dataclass(frozen=True)
class Line:
    """What one legend entry draws: a curve, or a family of `curves` with its best setting at each width."""

    key: str
    name: str
    curves: Sequence[Curve]
    points: Sequence[CurvePoint]
    is_family: bool = False


@dataclass(frozen=True)
class DatasetView:
    """The curves of one dataset."""

    curves: Sequence[Curve]
    advice: Advice | None = None

    @property
    def name(self) -> str:
        return self.curves[0].data

    @cached_property
    def analyses(self) -> dict[str, CurveAnalysis]:
        """The analysis of each curve by key, including curves with no finished cell."""
        return {get_curve_key(curve): CurveAnalysis(curve) for curve in self.curves}

    @cached_property
    def finished(self) -> list[CurveAnalysis]:
        return [analysis for analysis in self.analyses.values() if analysis.curve.done]

    @cached_property
    def shared(self) -> dict[str, str]:
        return names.find_shared_settings(self.curves)

    @cached_property
    def subtitle(self) -> str:
        """What all curves share, and their labels therefore omit."""
        return ", ".join(names.describe_shared(self.curves, bool(self.advice and self.advice.search)))

    @property
    def is_grouped(self) -> bool:
        """Whether charts start with one line per family: among many curves, or after a search."""
        return bool(self.advice and len(self.curves) > (1 if self.advice.search else MAX_UNGROUPED_CURVES))

    @cached_property
    def curve_lines(self) -> dict[str, Line]:
        """A line per curve, by key."""
        labels, lines = names.build_labels(self.curves, self.is_grouped), {}
        for curve, label in zip(self.curves, labels, strict=True):
            key = get_curve_key(curve)
            lines[key] = Line(key, label, [curve], [CurvePoint(self.analyses[key], dim) for dim in curve.dims])
        return lines

    @cached_property
    def default_lines(self) -> list[Line]:
        """The lines that charts start with. A family is a model and loss, less the curves that the advice excluded."""
        if not self.is_grouped:
            return list(self.curve_lines.values())
        lines, compared = [], {*map(get_curve_key, self.ranked)}
        for name in dict.fromkeys(map(names.format_family_name, self.curves)):
            family = [curve for curve in self.curves if names.format_family_name(curve) == name]
            family = [curve for curve in family if get_curve_key(curve) in compared] or family
            points = {point.dim: point for point in self.select_best_points(family)}
            points |= {self.advised.dim: self.advised} if self.advised and self.has_advised(family) else {}
            lacks_refit = self.ranked[0].is_refitted and not any(curve.is_refitted for curve in family)
            lines.append(
                Line(f"best {name}", name + " (not refitted)" * lacks_refit, family, [*points.values()], is_family=True)
            )
        return lines

    @property
    def lines(self) -> list[Line]:
        return [*self.default_lines, *(self.curve_lines.values() if self.is_grouped else ())]

    def select_best_points(self, curves: Sequence[Curve]) -> list[CurvePoint]:
        """Return the point of `curves` that is best on validation at each width."""
        return [*map(self.get_point, select_per_width(curves))]

    def get_point(self, selection: CellSelection) -> CurvePoint:
        """Return the point of the curve and width in `selection`."""
        return CurvePoint(self.analyses[get_curve_key(selection.curve)], selection.cell.dim)

    @cached_property
    def ranked(self) -> list[Curve]:
        """The curves that the advice compared, best first."""
        return self.advice.compared_curves if self.advice else []

    @cached_property
    def frontier(self) -> list[CurvePoint]:
        """The best compared point at each width and type, in ascending order of bytes."""
        return [*map(self.get_point, self.advice.best_per_vector)] if self.advice else []

    @cached_property
    def advised(self) -> CurvePoint | None:
        return CurvePoint(self.analyses[get_curve_key(self.ranked[0])], self.advice.dim) if self.advice else None

    def is_advised(self, point: CurvePoint) -> bool:
        """Return whether `point` is the advised curve and width."""
        return bool(self.advised and point.analysis is self.advised.analysis and point.dim == self.advised.dim)

    def has_advised(self, curves: Sequence[Curve]) -> bool:
        """Return whether the advised curve is one of `curves`."""
        return bool(self.advised and get_curve_key(self.advised.curve) in map(get_curve_key, curves))

    def get_baselines(self, metrics: Iterable[str], curve: Curve | None = None) -> dict[str, dict[str, float]]:
        """Return the scores of the models with no width, by name and metric.

        Popularity is scored for `metrics`, on the data of `curve` or else of the advised curve.
        """
        is_comparable = self.advice and (not curve or curve.is_refitted == self.ranked[0].is_refitted)
        stored = self.advice.baseline_metrics if self.advice and is_comparable else {}
        baselines = {names.format_model_name(name): dict(scores) for name, scores in stored.items()}
        for key in metrics:
            scores = (other.get_popularity_score(key) for other in ([curve] if curve else [*self.ranked, *self.curves]))
            if (score := next((score for score in scores if score is not None), None)) is not None:
                baselines.setdefault(POPULARITY, {})[key] = score
        return baselines

    def format_gains(self, point: CurvePoint) -> dict[str, str]:
        """Return the relative gain in test NDCG@20 of `point` over each baseline."""
        baselines = self.get_baselines([TEST], point.curve)
        return {name: f"{point.get_mean(TEST) / s[TEST] - 1:+.1%}" for name, s in baselines.items() if s[TEST]}

    @property
    def has_comparison_table(self) -> bool:
        """Whether the advice has tuned baselines or outside models to be compared with."""
        return bool(self.advice and (self.advice.search or self.advice.external))


def build_dataset_views(curves: Sequence[Curve], advice: Sequence[Advice] = ()) -> list[DatasetView]:
    """Return a view per dataset of `curves`, starting with those that have `advice`, in its order."""
    advice_by_data = {entry.selection.curve.data: entry for entry in advice}
    datasets = dict.fromkeys([*advice_by_data, *(curve.data for curve in curves)])
    return [DatasetView([c for c in curves if c.data == data], advice_by_data.get(data)) for data in datasets]

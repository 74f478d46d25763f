"""The manual's tables of published curves. Each function yields a header and then rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, product

import numpy as np
import pandas as pd

from embscale.analysis.curves import Curve
from embscale.analysis.findings import REFERENCE_DIM, CurveAnalysis
from embscale.analysis.selection import select_per_width
from embscale.analysis.variance_model import compute_mean_and_margin
from embscale.study.record import TEST
from reproduction import seeds
from reproduction.selections import CAUSES

TableRows = Iterator[Sequence[str]]

_CLEAR_GAIN = 0.05  # a fraction of a smaller gain is mostly one seed's noise


def build_shapes_table(curves: Sequence[Curve]) -> TableRows:
    """Yield the shape and best score of each of `curves`, and its gain over width 128."""
    yield "Data", "Model", "Widths", "Seeds", "Shape", "Best width", "Its test NDCG@20", "Over width 128"
    for curve in curves:
        analysis, counts = CurveAnalysis(curve), np.isfinite(curve.build_grid(TEST)).sum(1)
        (means, margins), best = analysis.test, analysis.best_index
        gain = ""
        if REFERENCE_DIM in curve.dims and len(curve.dims) > 1:
            reference_index = curve.dims.index(REFERENCE_DIM)
            gain = (
                "is the best"
                if reference_index == best
                else _format_percent(*analysis.estimate_relative_change(reference_index, best))
            )
        yield (
            curve.dataset,
            format_label(curve, curves),
            _format_range(curve.dims),
            _format_range(counts.tolist()),
            analysis.shape.label,
            f"{curve.dims[best]:,}",
            _format_interval(means[best], margins[best], ".4f"),
            gain,
        )


def build_falls_table(curves: Sequence[Curve]) -> TableRows:
    """Yield the changes after the best width of each of `curves`. A second peak would need a rise there."""
    yield "Data", "Model", "Best width", "Widest against it", "Largest rise after it"
    for curve in (curve for curve in curves if len(curve.dims) > 1):
        analysis, dims = CurveAnalysis(curve), curve.dims
        top, last = analysis.best_index, len(dims) - 1
        rises = [
            (analysis.estimate_relative_change(*ends)[0] or 0, *ends) for ends in combinations(range(top, len(dims)), 2)
        ]
        rise, start, end = max(rises, default=(0, top, top))
        yield (
            curve.dataset,
            format_label(curve, curves),
            f"{dims[top]:,}",
            "is the best"
            if top == last
            else f"{_format_percent(*analysis.estimate_relative_change(top, last))} at {dims[last]:,}",
            f"{_format_percent(*analysis.estimate_relative_change(start, end))} from {dims[start]:,} to {dims[end]:,}"
            if rise > 0
            else "none",
        )


def build_second_peaks_table(curves: Sequence[Curve]) -> TableRows:
    """Yield how often noise alone gives each of `curves` a second peak, by its prominence."""
    yield "Model", "Stands out by", "Our seeds", "One seed", "Mean of 3", "Mean of 5", "Seeds for under 5%"
    for curve, fraction in product(curves, (0, 0.005, 0.01, 0.02)):
        seen = [seeds.count_peaks(values, fraction) > 1 for _, values in seeds.split_by_seed(curve).values()]
        get_probability = partial(seeds.estimate_second_peak_probability, curve, fraction)
        required_seeds = next((str(n) for n in (1, 2, 3, 4, 5, 7, 10, 15, 20) if get_probability(n) < 0.05), "over 20")
        height = f"{fraction:.1%}" if fraction else "anything"
        yield (
            curve.model,
            height,
            f"{sum(seen)} of {len(seen)}",
            *(f"{get_probability(n):.0%}" for n in (1, 3, 5)),
            required_seeds,
        )


def build_hidden_peaks_table(curves: Sequence[Curve]) -> TableRows:
    """Yield the bound on an undetected second peak of `curves`, where they have several seeds and at all widths."""
    yield "Model", "Widths", "Seeds", "A cell's noise", "Largest second peak that the data allow"
    for curve in curves:
        counts = np.isfinite(curve.build_grid(TEST)).sum(1)
        for n in sorted({int(np.flatnonzero(counts > 1)[-1]) + 1, len(counts)}):
            shares = seeds.estimate_relative_deviation(curve), seeds.estimate_hidden_peak_bound(curve, n)
            yield (
                curve.model,
                _format_range(curve.dims[:n]),
                _format_range(counts[:n].tolist()),
                *(f"{value:.1%}" for value in shares),
            )


def build_changes_table(curves: Sequence[Curve], *dims: int) -> TableRows:
    """Yield the change at `dims` of each of `curves` from the default curve of its dataset and model, if any."""
    yield "Data", "Model", *(f"{dim:,}" for dim in dims)
    defaults = {(curve.dataset, curve.model): curve for curve in curves if not curve.setting}
    for curve in curves:
        if curve.setting and (other := defaults.get((curve.dataset, curve.model))):
            yield (
                curve.dataset,
                curve.label,
                *(_format_mean_change(_compute_relative_changes(curve, other, dim)) for dim in dims),
            )


def build_causes_table(curves: Sequence[Curve], dim: int) -> TableRows:
    """Yield the gain at width `dim` of each of the scaled protocol's changes alone, from `curves`."""
    yield "Data", "Change", "Settings", "Test NDCG@20", "Against the paper's protocol"
    defaults = {curve.dataset: curve for curve in curves if not curve.setting}
    changed = {(curve.dataset, curve.setting): curve for curve in curves}
    for dataset, (setting, name) in product(defaults, CAUSES.items()):
        curve = changed[dataset, setting]
        yield (
            dataset,
            name,
            f"`{setting}`",
            f"{_get_test_score(curve, dim):.4f}",
            _format_mean_change(_compute_relative_changes(curve, defaults[dataset], dim)),
        )


def build_contrasts_table(curves: Sequence[Curve], dim: int) -> TableRows:
    """Yield, for each pair of models in `curves`, the difference of their relative changes at width `dim`."""
    defaults = {curve.model: curve for curve in curves if not curve.setting}
    changed = {(c.model, c.setting): _compute_relative_changes(c, defaults[c.model], dim) for c in curves if c.setting}
    settings = sorted({setting for _, setting in changed})
    yield "Model", "Against", *settings
    for other, model in combinations(defaults, 2):
        yield model, other, *(_format_mean_change((changed[model, s] - changed[other, s]).dropna()) for s in settings)


def build_fitted_table(curves: Sequence[Curve], *dims: int) -> TableRows:
    """Yield the fraction of noisy triples that each of `curves` ranks as trained, at `dims`."""
    return _build_measure_table(curves, dims, "noisy_fit", ".2f")


def build_scores_table(curves: Sequence[Curve], *dims: int) -> TableRows:
    """Yield the test score of each of `curves` at `dims`."""
    return _build_measure_table(curves, dims, TEST, ".4f")


def build_distillation_table(curves: Sequence[Curve], *dims: int) -> TableRows:
    """Yield the gain of the best other model of `curves` over the best at each of `dims`, and the distilled model's."""
    yield "Data", "Width", "Best other model there", "Best at any width", "Width buys", "Distilling buys", "Share"
    for student in (curve for curve in curves if curve.model == "distilled"):
        others = [curve for curve in curves if curve.dataset == student.dataset and curve is not student]
        best = {value.cell.dim: value for value in select_per_width(others)}
        wide = max(best.values(), key=lambda value: value.widths.level)
        top = _get_test_score(wide.curve, wide.cell.dim)
        for dim in dims:
            narrow = _get_test_score(best[dim].curve, dim)
            gain, distilled_gain = top / narrow - 1, _get_test_score(student, dim) / narrow - 1
            models = best[dim].curve.model, f"{wide.curve.model} at {wide.cell.dim:,}"
            fraction = f"{distilled_gain / gain:.0%}" if gain >= _CLEAR_GAIN else ""
            yield student.dataset, str(dim), *models, f"{gain:+.1%}", f"{distilled_gain:+.1%}", fraction


def format_label(curve: Curve, curves: Sequence[Curve]) -> str:
    """Return the label of `curve`, without its settings if all `curves` have the same."""
    return curve.label if len({other.setting for other in curves}) > 1 else curve.model


def _build_measure_table(curves: Sequence[Curve], dims: Sequence[int], key: str, spec: str) -> TableRows:
    """Yield the means and intervals of `key` at `dims`, formatted with `spec`, for the `curves` that have it."""
    yield "Data", "Model", *(f"{dim:,}" for dim in dims)
    for curve in curves:
        intervals = dict(
            zip(
                curve.dims,
                map(partial(_format_interval, spec=spec), *CurveAnalysis(curve).estimate_means(key)),
                strict=True,
            )
        )
        if any(intervals.values()):
            yield curve.dataset, format_label(curve, curves), *(intervals.get(dim, "") for dim in dims)


def _get_test_score(curve: Curve, dim: int) -> float:
    return float(CurveAnalysis(curve).test[0][curve.dims.index(dim)])


def _compute_relative_changes(curve: Curve, other: Curve, dim: int) -> "pd.Series[float]":
    """Return `curve` minus `other` at `dim` for each shared seed, as a fraction of the mean of `other`."""
    first, second = ({run.replicate: run.values[TEST] for run in c.done if run.dim == dim} for c in (curve, other))
    seeds = [seed for seed in first if seed in second]
    after, before = (pd.Series({str(seed): values[seed] for seed in seeds}, dtype=float) for values in (first, second))
    return (after - before) / before.mean()


def _format_mean_change(changes: "pd.Series[float]") -> str:
    if changes.empty:
        return ""
    (change,), (margin,) = compute_mean_and_margin(changes.to_numpy()[None])
    return _format_percent(change, margin if len(changes) > 1 else None)


def _format_range(counts: Sequence[int]) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))


def _format_interval(mean: float, margin: float, spec: str) -> str:
    return " ± ".join(format(part, spec) for part in (mean, margin) if np.isfinite(part))


def _format_percent(change: float | None, margin: float | None) -> str:
    return f"{change:+.1%}" + (f" ± {margin:.1%}" if margin else "")

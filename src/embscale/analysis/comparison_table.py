"""The table of every model that an advice was compared with, for the terminal and the report."""

from collections.abc import Iterator, Mapping
from statistics import fmean

from embscale.analysis.advice import Advice
from embscale.analysis.contrasts import Contrast
from embscale.analysis.curves import Curve
from embscale.runtime.quantization import count_vector_bytes
from embscale.study.record import VALID

CAPTION = "NDCG@20 with 95% intervals. The difference from the advised model is paired over the test users."
TEXT_COLUMNS = ("width", "model", "type")
ADVISED = "advised"
"""The text in the column `difference` of the advised model's row."""

_METRIC_COLUMNS = {
    "valid": (VALID, ".4f"),
    "coverage": ("test_coverage@20", ".1%"),
    "item popularity": ("test_popularity@20", ",.0f"),
}

Row = dict[str, str]


def build_comparison_rows(advice: Advice) -> list[Row]:
    """Return a row for the best model of `advice` at each width and type, each baseline and each outside model."""
    omitted = () if advice.has_byte_sizes else ("type", "bytes")
    return [{column: text for column, text in row.items() if column not in omitted} for row in _iter_rows(advice)]


def _iter_rows(advice: Advice) -> Iterator[Row]:
    """Yield the rows of `build_comparison_rows` for `advice`, with all their columns."""
    advised = advice.selection
    points = [(best.curve, best.cell.dim) for best in advice.best_per_vector]
    if not any(_is_same_point(advised.curve, advice.dim, *point) for point in points):
        points.append((advised.curve, advice.dim))  # it is the best over all widths, and another curve at its own
    for curve, dim in points:
        runs = curve.list_done_runs(dim)
        means = {key: fmean(run.values[key] for run in runs) for key in set.intersection(*({*r.values} for r in runs))}
        row = _build_row(curve.model, advice.compare_with_curve(curve, dim), means)
        row |= _describe_vector(dim, curve.dtype, count_vector_bytes(dim, curve.dtype))
        yield row | ({"difference": ADVISED} if _is_same_point(advised.curve, advice.dim, curve, dim) else {})
    for name, contrast in advice.contrasts_with_baselines.items():
        yield _build_row(name, contrast, advice.baseline_metrics.get(name, advised.cell.popularity_metrics))
    for result, contrast in advice.external:
        row = _build_row(f"{result.name} (outside{', suspect' * bool(result.warnings)})", contrast, result.metrics)
        yield row | _describe_vector(result.dim, result.dtype, result.vector_bytes)


def _is_same_point(curve: Curve, dim: int, other: Curve, other_dim: int) -> bool:
    return (curve.model, curve.settings, dim) == (other.model, other.settings, other_dim)


def _build_row(name: str, contrast: Contrast, metrics: Mapping[str, float]) -> Row:
    """Return the row of the model `name`, with no vector. Its difference is the negative of that in `contrast`."""
    texts = {
        name: format(metrics[key], spec) if key in metrics else "" for name, (key, spec) in _METRIC_COLUMNS.items()
    }
    difference = contrast.difference
    interval = "" if difference.margin is None else f" ± {difference.margin:.4f}"
    return {
        **{"width": "none", "model": name, "type": "", "bytes": "", "valid": texts.pop("valid")},
        "test": str(contrast.score),
        "difference": f"{'tied, ' * bool(difference.is_tie)}{0 - difference.value:+.4f}{interval}",
        **texts,
    }


def _describe_vector(dim: int | None, dtype: str | None, byte_count: int | None) -> Row:
    return {"width": f"{dim:,}", "type": str(dtype), "bytes": f"{byte_count:,}"} if dim else {}

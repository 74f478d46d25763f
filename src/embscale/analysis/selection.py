"""The rule that selects a curve, a width and a cell, for everything that reports a best model or serves one.

1. Keep what is comparable: the least injected noise, the most validation users, refitted cells if there are any, and
   widths on the most common split.
2. The curve is the one with the highest least-squares mean on validation at any width, over the splits that all share.
3. The width is the narrowest within 1% of that curve's best, or the best itself in a study that has a budget.
4. The cell is the best seed at that width.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from embscale.analysis.curves import CODE_KEYS, CellResult, Curve
from embscale.analysis.variance_model import estimate_levels
from embscale.runtime.quantization import count_vector_bytes
from embscale.study.record import TEST, VALID, Record

SUFFICIENT_FRACTION = 0.99
"""The fraction of the best level from which a width is sufficient."""


@dataclass(frozen=True)
class WidthSelection:
    """A curve's best width, and the narrowest that is nearly as good."""

    best: int
    advised: int
    level: float
    """The score at the best width."""
    chosen_on: Literal["validation", "test"]
    """Test only for another tool's table that lacks validation at some width."""


@dataclass(frozen=True)
class CellSelection:
    """The curve, width and cell to use."""

    curve: Curve
    widths: WidthSelection
    cell: CellResult
    alternatives: Sequence[Curve]
    """The other comparable curves, best first."""
    excluded_counts: Counter[str]
    """The number of finished cells that were not compared, by reason."""

    @property
    def record(self) -> Record:
        """The cell's record, for a choice within a study."""
        assert self.cell.record
        return self.cell.record

    @property
    def vector_bytes(self) -> int:
        """The size of one stored vector of the cell."""
        return count_vector_bytes(self.cell.dim, self.curve.dtype)


def select_best(curves: Sequence[Curve], sufficient_fraction: float = SUFFICIENT_FRACTION) -> CellSelection | None:
    """Select among one dataset's `curves`, or return None if no cell is done.

    `sufficient_fraction` is passed to `select_width`.
    """
    if not (curves := [curve for curve in curves if curve.done]):
        return None
    excluded_counts: Counter[str] = Counter()

    def retain_curves(kept: Iterable[Curve], reason: str) -> list[Curve]:
        kept = [curve for curve in kept if curve.done]
        excluded_counts[reason] += sum(len(curve.done) for curve in curves) - sum(len(curve.done) for curve in kept)
        return kept

    exclusion_keys: dict[str, Callable[[Curve], Any]] = {
        "no validation scores": _is_missing_validation,
        "more injected noise": _get_noise_key,
        "fewer validation users": _get_validation_size_key,
        "no protocol.refit=true": lambda curve: not curve.is_refitted,
    }
    for reason, key in exclusion_keys.items():
        least = min(map(key, curves))
        curves = retain_curves([curve for curve in curves if key(curve) == least], reason)
    curves = retain_curves(filter_newest_code(curves), "other or unrecorded code of their model")
    split = find_most_common_split(curves)
    curves = retain_curves([filter_by_split(curve, split) for curve in curves], "another dataset.split_seed")

    shared = set.intersection(*({run.split for run in c.done if run.dim == dim} for c in curves for dim in c.dims))

    def get_sort_key(curve: Curve) -> tuple[float, int]:
        level = select_width(curve.filter_runs(lambda run: run.split in shared)).level
        return -level, count_vector_bytes(1, curve.dtype)

    winner, *alternatives = sorted(curves, key=get_sort_key)
    widths = select_width(winner, sufficient_fraction)
    cell = select_cell(run for run in winner.done if (run.dim, run.split) == (widths.advised, split))
    return CellSelection(winner, widths, cell, alternatives, +excluded_counts)


def select_per_width(curves: Sequence[Curve]) -> list[CellSelection]:
    """Return, for each width, the selection among `curves` restricted to that width."""

    def select_at_width(dim: int) -> CellSelection | None:
        return select_best([curve.filter_runs(lambda run: run.dim == dim) for curve in curves])

    return list(filter(None, map(select_at_width, sorted({dim for curve in curves for dim in curve.dims}))))


def select_per_vector(curves: Sequence[Curve]) -> list[CellSelection]:
    """Return `select_per_width` for the `curves` of each data type, in ascending order of bytes and then of width."""
    dtypes = {curve.dtype for curve in curves}
    selections = (best for dtype in dtypes for best in select_per_width([c for c in curves if c.dtype == dtype]))
    return sorted(selections, key=lambda selection: (selection.vector_bytes, selection.cell.dim))


def select_width(curve: Curve, sufficient_fraction: float = SUFFICIENT_FRACTION) -> WidthSelection:
    """Return the best width of `curve`, and the narrowest that reaches `sufficient_fraction` of its level."""
    curve, on_test = filter_by_split(curve, find_most_common_split([curve])), _is_missing_validation(curve)
    levels = estimate_levels(curve.build_grid(TEST if on_test else VALID))
    best, advised = (
        curve.dims[index] for index in (levels.argmax(), np.argmax(levels >= sufficient_fraction * levels.max()))
    )
    return WidthSelection(best, advised, float(levels.max()), "test" if on_test else "validation")


def select_cell(runs: Iterable[CellResult]) -> CellResult:
    """Return the best on validation of `runs`, finished cells of one width and split, preferring those with weights."""

    def get_sort_key(run: CellResult) -> tuple[bool, float]:
        return not run.record or run.record.config.trainer.keep_weights != "none", run.values.get(VALID, 0)

    return max(runs, key=get_sort_key)


def _is_missing_validation(curve: Curve) -> bool:
    return not np.isfinite(curve.build_grid(VALID)).any(1).all()


def _get_noise_key(curve: Curve) -> tuple[float, bool, str]:
    noise_type = curve.settings.get("noise.kind", "uniform")
    return _get_numeric_setting(curve, "noise.ratio"), noise_type != "uniform", noise_type


def _get_validation_size_key(curve: Curve) -> list[float]:
    keys = "trainer.limit_val_batches", "protocol.valid_users"
    return [-(_get_numeric_setting(curve, key) or math.inf) for key in keys]


def _get_numeric_setting(curve: Curve, key: str) -> float:
    """Return the setting `key` of `curve` as a number, or 0 if it is absent or not numeric."""
    try:
        return float(curve.settings.get(key, 0))
    except ValueError:
        return 0


def filter_newest_code(curves: Sequence[Curve]) -> list[Curve]:
    """Return the `curves` whose model, loss and DataModule each have the code that was launched last."""
    by_time = sorted(curves, key=lambda curve: curve.launched_at)
    for key, owner in CODE_KEYS.items():
        newest = {getattr(curve, owner): curve.settings.get(key) for curve in by_time}
        curves = [curve for curve in curves if curve.settings.get(key) == newest[getattr(curve, owner)]]
    return list(curves)


def find_most_common_split(curves: Sequence[Curve]) -> Hashable:
    """Return the split that the most widths of `curves` have, breaking ties by the lowest split seed."""
    widths = Counter(split for curve in curves for split, _ in {(run.split, run.dim) for run in curve.done})
    seeds = {run.split: run.record.config.dataset.split_seed for curve in curves for run in curve.done if run.record}
    return min(widths, key=lambda split: (-widths[split], seeds.get(split, 0), len(str(split)), str(split)))


def filter_by_split(curve: Curve, split: Hashable) -> Curve:
    """Return `curve` without the finished widths that have no cell on `split`."""
    missing_dims = {*curve.dims} - {run.dim for run in curve.done if run.split == split}
    return curve.filter_runs(lambda run: run.dim not in missing_dims) if missing_dims else curve

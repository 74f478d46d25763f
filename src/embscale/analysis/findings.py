"""The statistics of one curve: its shape, its best width, and the gain over other widths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.differences import estimate_difference
from embscale.analysis.selection import WidthSelection, select_width
from embscale.analysis.shapes import CurveShape, classify_shape
from embscale.analysis.variance_model import (
    Floats,
    LevelEstimates,
    compute_mean_and_margin,
    compute_pooled_mean_and_margin,
    estimate_levels_over_seeds,
    estimate_levels_over_users,
    estimate_robust_variance_components,
)
from embscale.study.record import TEST

REFERENCE_DIM = 128
STAGES = ("clean learning", "noise memorisation", "sweet", "overfitting")
"""The paper's names for the four segments of a double peak."""

_MOVES = {"+": "rise", "-": "fall"}


@dataclass(frozen=True)
class CurveAnalysis:
    """The statistics of a curve that has a finished cell."""

    curve: Curve

    @cached_property
    def estimate_means(self) -> Callable[[str], tuple[Floats, Floats]]:
        """A function from a metric or a cost to its mean at each width, and half that mean's 95% interval."""
        return cache(lambda key: compute_pooled_mean_and_margin(self.curve.build_grid(key)))

    def estimate_cell_margin(self, key: str) -> float:
        """Return half the 95% interval of one seed's metric `key`, from the widths with several seeds, or NaN."""
        components = estimate_robust_variance_components(self.curve.build_grid(key))
        return (components.residual + components.shift).margin if components else np.nan

    @property
    def test(self) -> tuple[Floats, Floats]:
        return self.estimate_means(TEST)

    @cached_property
    def uncertainty(self) -> tuple[str, LevelEstimates | None]:
        """The source of variance that the shape test covers (`seeds`, `users` or `nothing`), and its estimates."""
        if levels := estimate_levels_over_seeds(self.curve.build_grid(TEST)):
            return "seeds", levels
        by_replicate: dict[object, list[CellResult]] = {}
        for run in sorted(self.curve.done, key=lambda run: run.dim):
            by_replicate.setdefault(run.replicate, []).append(run)
        for runs in by_replicate.values():
            if len(runs) == len(self.curve.dims) > 1:
                scores = [run.read_user_ndcg() for run in runs]
                if all(row is not None for row in scores):
                    return "users", estimate_levels_over_users(np.array(scores))
        return "nothing", None

    @cached_property
    def shape(self) -> CurveShape:
        return classify_shape(self.uncertainty[1])

    @cached_property
    def widths(self) -> WidthSelection:
        return select_width(self.curve)

    @property
    def best_index(self) -> int:
        """The index in `curve.dims` of the best width."""
        return self.curve.dims.index(self.widths.best)

    @property
    def turning_indices(self) -> list[int]:
        """The indices in `curve.dims` at which the rises and falls begin and end."""
        return [0, *sorted(self.shape.peaks + self.shape.valleys), len(self.curve.dims) - 1]

    def describe_noisy_fit(self) -> str:
        """Return the change in `noisy_fit` along each rise and fall. The paper's first fall needs it to grow."""
        grid, dims, segments = self.curve.build_grid("noisy_fit"), self.curve.dims, []
        for move, start, end in zip(self.shape.moves, self.turning_indices, self.turning_indices[1:], strict=False):
            (change,), (margin,) = compute_mean_and_margin(grid[None, end] - grid[None, start])
            spread = f" ± {margin:.3f}" if np.isfinite(margin) else ""
            if np.isfinite(change):
                segments.append(f"{change:+.3f}{spread} in the {_MOVES[move]} from {dims[start]} to {dims[end]}")
        return "; ".join(segments)

    def estimate_relative_change(self, start: int, end: int) -> tuple[float | None, float | None]:
        """Return the relative change in test NDCG@20 from the width at index `start` to that at `end`, and its margin.

        Both are over the seeds that the two widths share.
        """
        dims = self.curve.dims
        estimate = estimate_difference(
            self.curve, dims[end], self.curve, dims[start], read_user_scores=None, assume_equal_variances=True
        )
        if not estimate.base:
            return None, None
        return estimate.value / estimate.base, estimate.margin and estimate.margin / estimate.base

    @property
    def flags(self) -> dict[str, list[int]]:
        """The widths at which each flag is raised."""
        raised = sorted({(flag, run.dim) for run in self.curve.done for flag in run.flags})
        return {flag: [dim for other, dim in raised if other == flag] for flag, _ in raised}

    def to_row(self) -> dict[str, Any]:
        """Return the curve's row of `shapes.csv`."""
        curve, shape, dims, (means, margins) = self.curve, self.shape, self.curve.dims, self.test
        gain = (
            self.estimate_relative_change(dims.index(REFERENCE_DIM), self.best_index)
            if REFERENCE_DIM in dims
            else (None, None)
        )
        fall, fall_margin = self.estimate_relative_change(self.best_index, -1)
        turning_dims = [dims[i] for i in self.turning_indices]
        stages = zip(STAGES, turning_dims, turning_dims[1:], strict=False) if shape.name == "double-peak" else ()
        levels, advised_index = self.uncertainty[1], dims.index(self.widths.advised)
        return {
            "dataset": curve.dataset,
            "model": curve.model,
            "loss": curve.loss,
            "settings": curve.setting,
            "shape": shape.name,
            "best_dim": dims[self.best_index],
            "chosen_on": self.widths.chosen_on,
            "smallest_dim_within_1%": self.widths.advised,
            TEST: means[self.best_index],
            f"{TEST}_margin": to_optional(margins[self.best_index]),
            f"within_1%_{TEST}": means[advised_index],
            f"within_1%_{TEST}_margin": to_optional(margins[advised_index]),
            "gain_over_128": gain[0],
            "gain_over_128_margin": gain[1],
            "loss_at_widest": None if fall is None else 0.0 - fall,
            "loss_at_widest_margin": fall_margin,
            "peaks": " ".join(str(dims[i]) for i in shape.peaks),
            "valley": " ".join(str(dims[i]) for i in shape.valleys),
            "moves": " ".join(_MOVES[move] for move in shape.moves),
            "ending": shape.ending,
            "p_value": shape.p_value,
            "resolution": shape.resolution,
            "error_bars_cover": self.uncertainty[0],
            **dict(zip(("log_a", "log_b", "log_r2"), _fit_logarithm(dims, means), strict=True)),
            "stages": "; ".join(f"{name} {start} to {end}" for name, start, end in stages),
            "noisy_fit_change": self.describe_noisy_fit(),
            "widths": len(dims),
            "seeds": curve.build_grid(TEST).shape[1],
            "stalled_cells": int(levels.stalled.sum()) if levels and levels.stalled is not None else 0,
            "unfinished_cells": len(curve.runs) - len(curve.done),
            "flags": "; ".join(f"{flag} at {' '.join(map(str, flag_dims))}" for flag, flag_dims in self.flags.items()),
            "popular_ndcg@20": curve.get_popularity_score(TEST),
        }


def _fit_logarithm(dims: Sequence[int], means: Floats) -> tuple[float | None, float | None, float | None]:
    """Return a, b and R² of the least-squares fit `means` = a + b ln(`dims`)."""
    if len(dims) < 2:
        return None, None, None
    coefficient, intercept = np.polyfit(np.log(dims), means, 1)
    explained = coefficient**2 * np.var(np.log(dims)) / np.var(means) if np.ptp(means) else None
    return intercept, coefficient, explained


def to_optional(value: float) -> float | None:
    """Return `value`, or None if it is not finite."""
    return float(value) if np.isfinite(value) else None

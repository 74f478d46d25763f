"""Test scores and paired differences with their 95% intervals, and their form as text."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.differences import Difference, estimate_difference, estimate_mean_variance
from embscale.analysis.findings import CurveAnalysis, to_optional
from embscale.study.record import TEST


@dataclass(frozen=True)
class Score:
    """A test NDCG@20, and half its 95% interval if that is known."""

    value: float
    margin: float | None = None

    def __str__(self) -> str:
        return f"{self.value:.4f}" + ("" if self.margin is None else f" ± {self.margin:.4f}")


@dataclass(frozen=True)
class Reference:
    """A model that is not a cell: a baseline, the teacher or an outside model."""

    name: str
    test: float
    user_ndcg: NDArray[np.floating] | None
    """Its test NDCG@20 per user, in the order of `CellResult.read_user_ndcg`, if that is stored."""
    split: Hashable
    """The `CellResult.split` that it was tested on."""


@dataclass(frozen=True)
class Contrast:
    """The advised curve and width minus the model `name`, which has the test score `score`."""

    name: str
    score: Score
    difference: Difference
    dim: int | None = None
    """With `dtype`, the vectors of that model, if it is a curve."""
    dtype: str | None = None

    @property
    def is_behind(self) -> bool:
        """Whether the advised model is the worse one, and not within the interval."""
        return self.difference.value < 0 and not self.difference.is_tie

    def format_verdict(self) -> str:
        """Return the difference, its interval and whether it is a tie, as a phrase."""
        difference = self.difference
        if difference.margin is None:
            return f"{difference.value:+.4f}, with no interval"
        verdict = "tied" if difference.is_tie else "behind on test" if self.is_behind else "ahead"
        scope = " and ".join(difference.covers) + " alone" * (difference.covers == ("seeds",))
        return f"{verdict}, {difference.value:+.4f} ± {difference.margin:.4f} over {scope}"

    def format_percentage(self) -> str:
        """Return the absolute difference and its margin as percentages of the subtracted mean, which is not 0."""
        difference = self.difference
        margin = "" if difference.margin is None else f" ± {difference.margin / difference.base:.1%}"
        return f"{abs(difference.value) / difference.base:.1%}{margin}"

    def as_json(self) -> dict[str, Any]:
        """Return the contrast as it is stored in `advice.json`."""
        difference = self.difference
        return {
            **{"model": self.name, "dim": self.dim, "dtype": self.dtype},
            **{TEST: self.score.value, f"{TEST}_margin": self.score.margin},
            **{"difference": difference.value, "margin": difference.margin, "covers": difference.covers},
            "tied": bool(difference.is_tie),
        }


def estimate_user_score(value: float, user_ndcg: NDArray[np.floating] | None) -> Score:
    """Return `value`, the mean of `user_ndcg`, with its interval over users if there are several."""
    if user_ndcg is None or len(user_ndcg) < 2:
        return Score(value)
    return Score(value, estimate_mean_variance(user_ndcg.astype(np.float64)).margin)


def estimate_score(curve: Curve, dim: int) -> Score:
    """Return the mean test score of `curve` at `dim`. Its interval is over seeds, or over users for one seed."""
    mean, margin = (float(part[curve.dims.index(dim)]) for part in CurveAnalysis(curve).test)
    runs = curve.list_done_runs(dim)
    return Score(mean, to_optional(margin)) if len(runs) > 1 else estimate_user_score(mean, runs[0].read_user_ndcg())


def compare_with_curve(curve: Curve, dim: int, other: Curve, other_dim: int, name: str) -> Contrast:
    """Return `curve` at `dim` minus `other` at `other_dim`, which is called `name`."""
    difference = estimate_difference(curve, dim, other, other_dim)
    return Contrast(name, estimate_score(other, other_dim), difference, other_dim, other.dtype)


def compare_with_reference(curve: Curve, dim: int, reference: Reference) -> Contrast:
    """Return `curve` at `dim` minus `reference`, over the seeds that have the reference's split and over users."""
    # The reference has no seed, so it is paired with every seed of the curve as a constant.
    runs = [
        CellResult(dim, run.replicate, "done", {TEST: reference.test}, split=run.split)
        for run in curve.list_done_runs(dim)
        if run.split == reference.split
    ]
    user_ndcg = None if reference.user_ndcg is None else reference.user_ndcg.astype(np.float64)
    difference = estimate_difference(
        curve,
        dim,
        Curve(curve.dataset, reference.name, "default", {}, runs),
        dim,
        read_user_scores=lambda run: run.read_user_ndcg() if run.directory else user_ndcg,
    )
    return Contrast(reference.name, estimate_user_score(reference.test, user_ndcg), difference)

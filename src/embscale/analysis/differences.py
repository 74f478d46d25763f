"""The difference in a test metric between two curves or widths, with an interval over seeds and users.

Seeds and users are crossed random effects, so the variance of a difference is a sum of terms. Each term keeps its own
t quantile, which is Banerjee's bound for the Behrens-Fisher problem: margin² = Σ t² x variance. Satterthwaite's
pooled degrees of freedom give shorter intervals, but with two seeds they reject up to 13% of true null hypotheses at
the 5% level, since two seeds that happen to agree hide their variance.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq
from scipy.special import stdtrit

from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.variance_model import Floats, Variance, estimate_robust_variance_components
from embscale.study.record import TEST

UserScoreReader = Callable[[CellResult], Floats | None]
"""A function from a cell to a score per user, in one order for all cells of a split, or to None if it has none."""

MIN_P_VALUE = 1e-16
_ROUNDING_ERROR = 1e-12  # equal lists have a margin of 0, and means that differ by the order of summation


@dataclass(frozen=True)
class Difference:
    """A difference of two means."""

    value: float
    base: float
    """The mean that was subtracted."""
    variances: Sequence[Variance]
    """The independent terms of the variance of `value`."""
    covers: tuple[str, ...]
    """The sources of variance that those terms cover: `seeds`, `users`, both or neither."""

    @property
    def margin(self) -> float | None:
        """Half the 95% interval, or None if no variance can be estimated."""
        return self._compute_margin(0.05) if self.variances else None

    @property
    def is_tie(self) -> bool:
        return self.margin is not None and bool(abs(self.value) <= self.margin + _ROUNDING_ERROR)

    @property
    def p_value(self) -> float | None:
        """The two-sided p-value, at least `MIN_P_VALUE`: the level at which the interval just reaches zero."""

        def compute_excess(log_alpha: float) -> float:
            return self._compute_margin(math.exp(log_alpha)) - abs(self.value)

        if not self.variances:
            return None
        if compute_excess(0) >= 0:
            return 1.0
        lowest = math.log(MIN_P_VALUE)
        return math.exp(brentq(compute_excess, lowest, 0)) if compute_excess(lowest) > 0 else MIN_P_VALUE

    def _compute_margin(self, alpha: float) -> float:
        return math.sqrt(sum(stdtrit(term.dof, alpha / 2) ** 2 * term.value for term in self.variances))


def estimate_difference(
    curve: Curve,
    dim: int,
    other: Curve,
    other_dim: int,
    metric: str = TEST,
    read_user_scores: UserScoreReader | None = CellResult.read_user_ndcg,
    use_all_seeds: bool = False,
    assume_equal_variances: bool = False,
) -> Difference:
    """Return the mean `metric` of `curve` at `dim` minus that of `other` at `other_dim`.

    The means are over the replicates that both sides have, paired. They are over all replicates, unpaired, if the
    sides share none, or if their replicates differ and `use_all_seeds` is set. `read_user_scores` gives a cell's
    `metric` per user; with None, the interval covers seeds alone.

    The variance between seeds is pooled over widths. Unless `assume_equal_variances` is set, any excess of these
    two widths' own variance over the pooled one is a further term, since a width can be noisier than the others.
    """
    first, second = ({r.replicate: r for r in c.done if r.dim == d} for c, d in ((curve, dim), (other, other_dim)))
    shared = [replicate for replicate in first if replicate in second]
    is_paired = first.keys() == second.keys() if use_all_seeds else bool(shared)
    if is_paired:
        first, second = ({replicate: runs[replicate] for replicate in shared} for runs in (first, second))
    scores, other_scores = (np.array([run.values[metric] for run in runs.values()]) for runs in (first, second))

    seed_terms: list[Variance] = []
    if min(len(scores), len(other_scores)) > 1:
        pooled = [_estimate_cell_variance(*side, metric) for side in ((curve, dim), (other, other_dim))]
        samples = [scores - other_scores] if is_paired else [scores, other_scores]
        if is_paired:
            pooled = [_estimate_paired_variance(curve, other, metric) if all(pooled) else None]
        for variance, values in zip(pooled, samples, strict=True):
            local = estimate_mean_variance(values)
            seed_terms.append(term := variance / len(values) if variance else local)
            if local.value > term.value and not assume_equal_variances:
                seed_terms.append(Variance(local.value - term.value, local.dof))
    user_terms = []
    if read_user_scores:
        seed_variance = sum(term.value for term in seed_terms) if is_paired else 0
        user_terms = _estimate_user_terms([*first.values()], [*second.values()], read_user_scores, seed_variance)
    covers = ("seeds",) * bool(seed_terms) + ("users",) * bool(user_terms)
    return Difference(scores.mean() - other_scores.mean(), other_scores.mean(), seed_terms + user_terms, covers)


def estimate_mean_variance(values: Floats) -> Variance:
    """Return the variance of the mean of the independent samples `values`."""
    return Variance(float(values.var(ddof=1)) / len(values), len(values) - 1)


def _estimate_cell_variance(curve: Curve, dim: int, metric: str) -> Variance | None:
    """Return the variance of one cell's `metric`, pooled over widths, or None if the pool does not describe `dim`."""
    components = estimate_robust_variance_components(curve.build_grid(metric))
    if not components or components.unpooled[curve.dims.index(dim)]:
        return None
    return components.residual + components.shift


def _estimate_paired_variance(curve: Curve, other: Curve, metric: str) -> Variance | None:
    """Return the variance of one replicate's difference in `metric`, pooled over the widths that the curves share.

    An effect of a replicate on both sides alike, such as an easier split, cancels in the difference.
    """
    if curve is other:
        components = estimate_robust_variance_components(curve.build_grid(metric))
        return Variance(2 * components.residual.value, components.residual.dof) if components else None
    other_scores = {(run.dim, run.replicate): run.values.get(metric, np.nan) for run in other.done}
    shared = curve.filter_runs(lambda run: run.status == "done" and (run.dim, run.replicate) in other_scores)
    other_grid = shared.scatter_values([other_scores[run.dim, run.replicate] for run in shared.done])
    components = estimate_robust_variance_components(shared.build_grid(metric) - other_grid)
    return components.residual + components.shift if components else None


def _estimate_user_terms(
    first: Sequence[CellResult], second: Sequence[CellResult], read_user_scores: UserScoreReader, seed_variance: float
) -> list[Variance]:
    """Return the variance that sampling users adds, from the cells of one split, or no term without per-user scores.

    The variance between users includes the user x seed interaction, and so does `seed_variance` for paired cells.
    It is subtracted here, up to `seed_variance`, so that it counts once.
    """

    def read_scores(runs: Sequence[CellResult]) -> dict[Hashable, Floats]:
        scores = {run.replicate: read_user_scores(run) for run in runs if run.split == split}
        return {replicate: row for replicate, row in scores.items() if row is not None and len(row) > 1}

    split = next((run.split for run in first if run.split in {other.split for other in second}), None)
    rows, other_rows = read_scores(first), read_scores(second)
    if not rows or not other_rows:
        return []
    scores, other_scores = np.array([*rows.values()]), np.array([*other_rows.values()])
    total, interaction = estimate_mean_variance(scores.mean(0) - other_scores.mean(0)), 0.0
    if len(rows) > 1 and [*rows] == [*other_rows]:
        interaction = (scores - other_scores).var(0, ddof=1).mean() / scores.size
    return [Variance(max(total.value - min(interaction, seed_variance), 0), total.dof)]

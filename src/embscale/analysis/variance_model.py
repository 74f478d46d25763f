"""The two-way model score = level(width) + shift(seed) + residual, fitted by least squares to a curve.

A `grid` is an array of widths x seeds with NaN for missing cells.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, fdtrc, stdtrit

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

STALL_DEVIATIONS = 6.0
"""A seed has stalled if it is this many standard deviations below the best seed of a narrow width."""
MIN_DOF = 3
"""The degrees of freedom that the shape test needs."""
_UNEQUAL_VARIANCE_ALPHA = 0.001  # the level of the F-test that excludes a width from the pooled variance


@dataclass(frozen=True)
class LevelEstimates:
    """The estimated level at each width, with the covariance that the shape test needs."""

    values: Floats
    covariance: Floats
    dof: float
    stalled: Flags | None = None
    """widths x seeds: the stalled cells, which were excluded."""

    @property
    def errors(self) -> Floats:
        """widths x widths: the standard error of each difference."""
        variances = np.diag(self.covariance)
        return np.sqrt(np.maximum(variances[:, None] + variances - 2 * self.covariance, 1e-24))


@dataclass(frozen=True)
class Variance:
    """An estimate of a variance, with its degrees of freedom."""

    value: float
    dof: float

    def __add__(self, other: "Variance") -> "Variance":
        """Return the variance of a sum of independent terms, with Satterthwaite's degrees of freedom."""
        total, spread = self.value + other.value, sum(v.value**2 / v.dof for v in (self, other) if v.value)
        return Variance(total, total**2 / spread if spread else self.dof)

    def __truediv__(self, n: float) -> "Variance":
        return Variance(self.value / n, self.dof)

    @property
    def margin(self) -> float:
        """Half a 95% interval."""
        return float(stdtrit(self.dof, 0.975) * np.sqrt(self.value))


@dataclass(frozen=True)
class VarianceComponents:
    """The variances of a curve's cells, pooled over its widths."""

    levels: LevelEstimates
    residual: Variance
    """The variance of a cell about its width's level and its seed's shift."""
    shift: Variance
    """The variance of the seeds' shifts."""
    unpooled: Flags
    """A mask of the widths that the pooled variance does not describe: clearly noisier, or with a stalled seed."""


def estimate_levels(grid: Floats) -> Floats:
    """Return the least-squares mean at each width of `grid`: its mean, adjusted for the seeds that it lacks."""
    known = np.isfinite(grid)
    return grid.mean(1) if known.all() else _get_design_matrix(known, min_dof=0)[1][: len(grid)] @ grid[known]


def estimate_variance_components(grid: Floats, min_dof: int = 1) -> VarianceComponents | None:
    """Fit the model to `grid`, or return None if it has fewer than `min_dof` residual degrees of freedom."""
    if _count_residual_dof(grid) < min_dof:
        return None
    stalled = _find_stalled_cells(grid)
    if _count_residual_dof(np.where(stalled, np.nan, grid)) < MIN_DOF:
        stalled[:] = False
    known = np.isfinite(grid) & ~stalled
    rows, values, (design, solver) = np.nonzero(known)[0], grid[known], _get_design_matrix(known, min_dof)
    estimates, widths = solver @ values, len(grid)
    squares = np.bincount(rows, (values - design @ estimates) ** 2)
    dofs = np.bincount(rows, 1 - np.einsum("ij,ji->i", design, solver))

    with np.errstate(invalid="ignore", divide="ignore"):
        rest = (squares.sum() - squares) / (dofs.sum() - dofs)
        noisier = (fdtrc(dofs, dofs.sum() - dofs, squares / dofs / rest) < _UNEQUAL_VARIANCE_ALPHA) & (dofs > 0.5)
        if dofs[~noisier].sum() < MIN_DOF:
            noisier[:] = False
        residual = Variance(squares[~noisier].sum() / dofs[~noisier].sum(), dofs[~noisier].sum())
        variances = np.where(noisier, squares / dofs, residual.value)
    covariance = (solver[:widths] * variances[rows]) @ solver[:widths].T
    levels = LevelEstimates(estimates[:widths], covariance, residual.dof, stalled)

    # The squares that the shifts explain are partly noise (Henderson's third method).
    shift = Variance(0, 1)
    if n_shifts := design.shape[1] - widths:
        explained = ((design @ estimates - _compute_row_means(grid, known)[rows]) ** 2).sum()
        shift = Variance(max(explained - n_shifts * residual.value, 0) / (len(values) - widths), n_shifts)
    return VarianceComponents(levels, residual, shift, noisier | stalled.any(1))


def estimate_levels_over_seeds(grid: Floats) -> LevelEstimates | None:
    """Return the levels of `grid`, or None if it has too little variance between seeds for the shape test."""
    noise = estimate_variance_components(grid, MIN_DOF)
    return noise.levels if noise and not np.array_equal(np.nanmin(grid, 1), np.nanmax(grid, 1)) else None


def estimate_levels_over_users(scores: Floats) -> LevelEstimates | None:
    """Return the levels of `scores`, widths x users. Their covariance covers users, and no variance between seeds."""
    users = scores.shape[1]
    return LevelEstimates(scores.mean(1), np.cov(scores) / users, users - 1) if users > MIN_DOF else None


def compute_mean_and_margin(grid: Floats) -> tuple[Floats, Floats]:
    """Return each row's mean in `grid`, and half its 95% t interval, which is NaN for fewer than two values."""
    known = np.isfinite(grid)
    n, means = known.sum(1), _compute_row_means(grid, known)
    with np.errstate(invalid="ignore", divide="ignore"):
        variances = np.nansum((grid - means[:, None]) ** 2, 1) / (n - 1)
        return means, stdtrit(n - 1, 0.975) * np.sqrt(variances / n)


def compute_pooled_mean_and_margin(grid: Floats) -> tuple[Floats, Floats]:
    """Return the means of `grid`, with margins from the pooled variance, since a few seeds can agree by chance."""
    (means, margins), n = compute_mean_and_margin(grid), np.isfinite(grid).sum(1)
    if noise := estimate_robust_variance_components(grid):
        margins[~noise.unpooled] = (noise.residual + noise.shift).margin / np.sqrt(n[~noise.unpooled])
    return means, margins


def estimate_robust_variance_components(grid: Floats) -> VarianceComponents | None:
    """Fit the model to the widths of `grid` that have several seeds and no outlying variance, if there are two.

    The other widths are `unpooled`. Outliers are tested against the median variance, since stalled seeds at several
    widths would mask each other in a mean.
    """
    known = np.isfinite(grid)
    if (rows := np.flatnonzero(known.sum(1) > 1)).size < 2:
        return None
    dofs = known[rows].sum(1) - 1
    variances = np.nansum((grid[rows] - _compute_row_means(grid, known)[rows, None]) ** 2, 1) / dofs
    if typical := np.median(variances * dofs / chdtri(dofs, 0.5)):
        rows = rows[fdtrc(dofs, dofs.sum() / 2, variances / typical) >= _UNEQUAL_VARIANCE_ALPHA]
    if len(rows) < 2 or not (noise := estimate_variance_components(grid[rows])):
        return None
    return replace(noise, unpooled=~np.isin(np.arange(len(grid)), rows[~noise.unpooled]))


def _get_design_matrix(known: Flags, min_dof: int) -> tuple[Floats, Floats]:
    """Return the design matrix of the `known` cells, and its pseudo-inverse.

    Its columns are the widths, followed by the seeds' shifts if those are identifiable with `min_dof` degrees of
    freedom left.
    """
    return _build_design_matrix(known.tobytes(), len(known), min_dof)


@lru_cache(256)  # every metric of a curve has the same cells
def _build_design_matrix(known: bytes, widths: int, min_dof: int) -> tuple[Floats, Floats]:
    rows, seeds = np.nonzero(np.frombuffer(known, bool).reshape(widths, -1))
    design, shifts = np.eye(widths)[rows], seeds[:, None] == np.unique(seeds)[1:]
    paired = np.hstack([design, shifts - shifts.mean(0)])  # the shifts sum to zero over the cells
    if np.linalg.matrix_rank(paired) == paired.shape[1] <= len(rows) - min_dof:
        design = paired
    return design, np.asarray(np.linalg.pinv(design), float)


def _compute_row_means(grid: Floats, known: Flags) -> Floats:
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(known, grid, 0).sum(1) / known.sum(1))


def _count_residual_dof(grid: Floats) -> int:
    return int(np.isfinite(grid).sum()) - len(grid)


def _find_stalled_cells(grid: Floats) -> Flags:
    """Return a mask of the stalled cells in the narrowest third of `grid`, by the shifts and variance of the rest."""
    narrow = -(-len(grid) // 3)
    stalled, wide = np.zeros(grid.shape, bool), grid[narrow:]
    known = np.isfinite(wide)
    if (dof := _count_residual_dof(wide) - (np.count_nonzero(known.any(0)) - 1)) >= MIN_DOF:
        centred = np.sort(wide - _compute_row_means(wide, known)[:, None], 0)
        counts, seeds = known.sum(0), range(grid.shape[1])
        shifts = np.nan_to_num((centred[(counts - 1) // 2, seeds] + centred[counts // 2, seeds]) / 2)  # the medians
        aligned = wide - shifts
        deviation = np.sqrt(np.nansum((aligned - _compute_row_means(aligned, known)[:, None]) ** 2) / dof)
        heights = grid[:narrow] - shifts
        gap = STALL_DEVIATIONS * deviation * (1 + 3 / dof)  # larger where the deviation has few degrees of freedom
        stalled[:narrow] = heights < np.nanmax(heights, axis=1, keepdims=True) - max(gap, 1e-9)
    return stalled

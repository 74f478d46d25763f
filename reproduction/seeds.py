"""Second peaks on a curve whose mean has one: those that single seeds show by chance, and those that it could hide."""

from collections.abc import Hashable
from itertools import combinations

import numpy as np
from scipy.signal import find_peaks
from scipy.special import stdtrit

from embscale.analysis.curves import Curve
from embscale.analysis.variance_model import Floats, VarianceComponents, estimate_variance_components
from embscale.report.figure import Panel, Series, to_json_values
from embscale.study.record import TEST

_TRIALS = 2000


def split_by_seed(curve: Curve) -> dict[Hashable, tuple[list[int], Floats]]:
    """Return the widths and test scores of each seed of `curve` that has at least five widths."""
    scores_by_seed: dict[Hashable, dict[int, float]] = {}
    for run in sorted(curve.done, key=lambda run: run.dim):
        scores_by_seed.setdefault(run.replicate, {})[run.dim] = run.values[TEST]
    return {
        seed: (list(scores), np.array([*scores.values()]))
        for seed, scores in scores_by_seed.items()
        if len(scores) >= 5
    }


def count_peaks(values: Floats, fraction: float) -> int:
    """Count the local peaks of `values` whose prominence exceeds `fraction` of the highest value."""
    return len(find_peaks(values, prominence=max(fraction * values.max(), 1e-12))[0])


def estimate_relative_deviation(curve: Curve) -> float:
    """Return the residual standard deviation of a cell of `curve`, as a fraction of its highest level."""
    noise = _estimate_variance_components(curve)
    return float(np.sqrt(noise.residual.value) / noise.levels.values.max())


def estimate_second_peak_probability(curve: Curve, fraction: float, seeds: int) -> float:
    """Simulate the probability that the mean of `seeds` seeds has a second peak of prominence `fraction`.

    The levels of `curve` are taken as true, and its residuals as normal.
    """
    levels = _estimate_variance_components(curve).levels.values
    draws = np.random.default_rng(0).normal(
        0, estimate_relative_deviation(curve) * levels.max() / np.sqrt(seeds), (_TRIALS, len(levels))
    )
    return float(np.mean([count_peaks(levels + draw, fraction) > 1 for draw in draws]))


def estimate_hidden_peak_bound(curve: Curve, widths: int) -> float:
    """Return a 95% upper bound on a second peak in the first `widths` widths of `curve`, relative to its top level.

    A second peak is a fall and then a rise, and as large as the lesser. The bound needs no correction for the widths
    that are tried, as it fails only if one of the two bounds on the truly largest does.
    """
    levels = _estimate_variance_components(curve).levels
    gains, margins = levels.values - levels.values[:, None], stdtrit(levels.dof, 0.975) * levels.errors
    dips = (min(margins[a, b] - gains[a, b], margins[b, c] + gains[b, c]) for a, b, c in combinations(range(widths), 3))
    return float(max(dips) / levels.values.max())


def build_seed_panel(curve: Curve) -> Panel:
    """Return the curve of each seed of `curve`, and the levels of all seeds."""
    lines = [
        Series(f"seed {n}", list(dims), {TEST: to_json_values(values)}, notes=[f"width {dim:,}" for dim in dims])
        for n, (dims, values) in enumerate(split_by_seed(curve).values(), 1)
    ]
    mean = Series(
        "all seeds",
        list(curve.dims),
        {TEST: to_json_values(_estimate_variance_components(curve).levels.values)},
        key="",
    )
    return Panel(f"{curve.dataset}: {curve.model}", [*lines, mean])


def _estimate_variance_components(curve: Curve) -> VarianceComponents:
    noise = estimate_variance_components(curve.build_grid(TEST))
    assert noise, "the curve needs several seeds"
    return noise

"""The shape test's calibration, at 16 widths and 5 seeds, with every rise and fall exactly four deviations."""

from collections import Counter

import numpy as np
import pytest

from embscale.analysis.shapes import classify_shape
from embscale.analysis.variance_model import estimate_levels_over_seeds, estimate_levels_over_users

SIGMA, TRIALS = 0.005, 300
LEGS = {"flat": 0, "logarithmic": 1, "single-peak": 2, "double-peak": 4}


def simulate_grid(random, shape, disturbance, height=4):
    turns = [0, *np.sort(random.choice(np.arange(1, 15), max(LEGS[shape] - 1, 0), replace=False)), 15]
    levels = np.interp(np.arange(16), turns, np.arange(len(turns)) % 2 * height * bool(LEGS[shape]))
    grid = 0.3 + SIGMA * (levels[:, None] + random.normal(size=(16, 5)))
    if "shifts" in disturbance:
        grid += random.normal(0, 3 * SIGMA, 5)
    if "stalls" in disturbance:
        for width in range(3):
            stalled = random.choice(5, random.integers(4), replace=False)
            grid[width, stalled] -= random.uniform(0.05, 0.15, len(stalled))
    if "gaps" in disturbance:
        grid[np.arange(16), random.integers(5, size=16)] += np.where(random.random(16) < 0.4, np.nan, 0)
    return grid


@pytest.mark.parametrize(
    "disturbance",
    [
        "shifts stalls",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("none", "shifts", "stalls", "shifts gaps")),
    ],
)
@pytest.mark.parametrize("shape", LEGS)
def test_calibration(shape, disturbance):
    random = np.random.default_rng(1)
    counts = Counter(
        classify_shape(estimate_levels_over_seeds(simulate_grid(random, shape, disturbance))).name
        for _ in range(TRIALS)
    )
    print(f"{counts[shape] / TRIALS:.1%} right, {counts['double-peak'] / TRIALS:.1%} double-peak")
    assert counts[shape] >= 0.9 * TRIALS
    assert shape == "double-peak" or counts["double-peak"] <= 0.05 * TRIALS


def test_a_noisy_width_makes_no_peak():
    random, counts = np.random.default_rng(0), Counter()
    for _ in range(TRIALS):
        grid = simulate_grid(random, "single-peak", "none", height=10)
        grid[-2:] += random.normal(0, 5 * SIGMA, (2, 5))
        counts[classify_shape(estimate_levels_over_seeds(grid)).name] += 1
    assert counts["double-peak"] <= 0.05 * TRIALS


def classify_levels(levels, seeds=5, noise=0.01):
    return classify_shape(
        estimate_levels_over_seeds(
            np.array(levels)[:, None] + np.random.default_rng(0).normal(0, noise, (len(levels), seeds))
        )
    )


def test_peaks_valley_and_evidence():
    shape = classify_levels([0, 1, 3, 2, 1, 2, 4, 0])
    assert (shape.name, shape.peaks, shape.valleys) == ("double-peak", (2, 6), (4,))
    assert shape.p_value < classify_levels([0, 1, 3, 2, 1, 2, 4, 0], noise=0.5).p_value <= 0.05


@pytest.mark.parametrize("levels", [[3, 2, 1, 0], [0, 2, 1, 3], [2, 0, 2, 0], [0, 1, 0, 1, 0, 1, 0]])
def test_other_shapes(levels):
    assert classify_levels(levels).name == "other"


@pytest.mark.parametrize(
    ("levels", "name", "label"),
    [
        ([0, 4, 6, 7, 7.6, 8.1, 8.4], "logarithmic", "logarithmic"),
        ([0, 4, 6, 6, 6, 6, 6], "other", "rises, then levels off"),
    ],
)
def test_only_a_curve_that_keeps_rising_is_logarithmic(levels, name, label):
    random = np.random.default_rng(0)
    grids = np.array(levels)[:, None] + random.normal(0, 0.2, (TRIALS, len(levels), 3))
    counts = Counter((shape.name, shape.label) for shape in map(classify_shape, map(estimate_levels_over_seeds, grids)))
    assert counts[name, label] >= 0.9 * TRIALS


def test_a_fall_that_rests_on_one_seed_is_not_logarithmic():
    grid = np.array([0, 2, 4, 5, 6, 7, 5.2])[:, None] + 0.3 * np.array([[-1, 0, 1], [1, 0, -1]] * 4)[:7]
    grid[-2:, [0, 2]] = np.nan
    shape = classify_shape(estimate_levels_over_seeds(grid))
    assert (shape.moves, shape.name, shape.ending) == ("+", "other", "may fall")


def test_too_little_is_undetermined():
    assert classify_levels([0, 1, 0, 1], seeds=1).name == classify_levels([0, 1]).name == "undetermined"


def test_a_curve_is_flat_only_if_a_large_change_would_have_shown():
    assert [classify_levels([0.2] * 4, 3, noise).name for noise in (0.005, 0.05)] == ["flat", "undetermined"]


def test_seeds_that_no_two_widths_share():
    grid = np.full((4, 12), np.nan)
    grid[np.repeat(np.arange(4), 3), np.arange(12)] = np.repeat([0, 1, 2, 1], 3) + np.tile([-0.01, 0, 0.01], 4)
    assert classify_shape(estimate_levels_over_seeds(grid)).name == "single-peak"


def test_users_are_compared_with_themselves():
    random = np.random.default_rng(0)
    scores = random.random(500) + np.array([0, 0.01, 0.02, 0.01])[:, None] + random.normal(0, 0.02, (4, 500))
    assert classify_shape(estimate_levels_over_users(scores)).name == "single-peak"

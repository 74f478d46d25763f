"""Intervals have their nominal coverage, on simulated curves."""

import numpy as np
import pytest

from embscale.analysis.findings import CurveAnalysis
from embscale.analysis.variance_model import compute_mean_and_margin, compute_pooled_mean_and_margin
from reproduction import published

TRIALS = 250


@pytest.mark.parametrize("seeds", [2, 5])
@pytest.mark.parametrize("shift", [0, 1])
def test_pooled_intervals_cover_the_mean_and_are_steady(seeds, shift):
    random = np.random.default_rng(0)
    grids = random.normal(size=(TRIALS, 10, seeds)) + shift * random.normal(size=(TRIALS, 1, seeds))
    means, margins = np.array(list(map(compute_pooled_mean_and_margin, grids))).transpose(1, 0, 2)
    assert 0.9 < np.mean(np.abs(means) <= margins) < 0.98
    unpooled = np.array([compute_mean_and_margin(grid)[1] for grid in grids])
    assert np.median(np.ptp(margins, axis=1)) == 0 < np.median(np.ptp(unpooled, axis=1))


def test_widths_with_stalled_seeds_keep_their_wide_intervals_to_themselves():
    grid = np.random.default_rng(0).normal(0.3, 0.003, (9, 3))
    grid[[0, 3, 4], [1, 0, 2]] = 0.1
    margins = compute_pooled_mean_and_margin(grid)[1]
    assert margins[[0, 3, 4]].min() > 0.2 > 0.01 > np.delete(margins, [0, 3, 4]).max()


@pytest.mark.parametrize(
    ("query", "start", "end", "change"),
    [
        ("dataset == 'ml-100k' and model == 'bpr' and settings.str.contains('wide_only=false')", 16384, 65536, 0.008),
        ("dataset == 'modcloth-marketbias' and model == 'lightgcn' and settings == ''", 128, 2048, 0.097),
        ("dataset == 'ml-100k' and model == 'bpr' and settings == 'loss=drop'", 1024, 32768, -0.023),
    ],
)
def test_a_change_is_taken_over_the_seeds_that_both_widths_have(query, start, end, change):
    (curve,) = published.select_curves(published.read_cells().query(query))
    assert CurveAnalysis(curve).estimate_relative_change(curve.dims.index(start), curve.dims.index(end))[
        0
    ] == pytest.approx(change, abs=5e-4)

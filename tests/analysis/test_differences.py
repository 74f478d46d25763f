"""The test of a difference keeps its false-positive rate and finds real differences, on simulated scores."""

import numpy as np
import pytest
from scipy import stats

from embscale.analysis.differences import estimate_difference
from embscale.comparison.table import correct_p_values
from tests.analysis.support import build_user_curve

USER_COUNT = 100


def simulate_curves(random, seed_counts, width_count=1, user_sd=0.05, seed_sd=0.01, variance_growth=1):
    """Return a curve for each of `seed_counts`, all with the same expected score.

    `user_sd` and `seed_sd` are those of the method x user and method x seed effects. The latter's variance grows by
    the factor `variance_growth` from the first width to the last.
    """
    shared = random.normal(0, 0.3, USER_COUNT) + random.normal(0, 0.02, (max(seed_counts), 1))
    scales = np.geomspace(1, variance_growth**0.5, width_count)[:, None, None]
    return [
        build_user_curve(
            shared[:count]
            + random.normal(0, user_sd, (width_count, 1, USER_COUNT))
            + random.normal(0, seed_sd, (width_count, count, 1)) * scales
            + random.normal(0, 0.1, (width_count, count, USER_COUNT))
        )
        for count in seed_counts
    ]


def measure_false_positive_rate(trial_count, seed_counts, width_count=1, **effects):
    """Return the fraction of tables with a significant difference from the first curve, at the last width."""
    random, rejections, dim = np.random.default_rng(0), 0, width_count - 1
    for _ in range(trial_count):
        baseline, *curves = simulate_curves(random, seed_counts, width_count, **effects)
        differences = [estimate_difference(curve, dim, baseline, dim, use_all_seeds=True) for curve in curves]
        assert differences[0].covers == ("seeds", "users")
        rejections += min(correct_p_values([difference.p_value for difference in differences])) <= 0.05
    return rejections / trial_count


@pytest.mark.parametrize(("seed_counts", "width_count"), [((2, 2), 1), ((3, 5), 1), ((3, 3), 4)])
def test_the_false_positive_rate_is_at_most_5_percent(seed_counts, width_count):
    assert 0 < measure_false_positive_rate(200, seed_counts, width_count, seed_sd=0.04) <= 0.08


@pytest.mark.slow
@pytest.mark.parametrize(("user_sd", "seed_sd"), [(0.1, 0), (0.05, 0.02), (0, 0.1)])
@pytest.mark.parametrize(
    ("seed_counts", "width_count"), [((2, 2), 1), ((3, 3), 1), ((3, 5), 1), ((5,) * 5, 1), ((3, 3), 4)]
)
def test_false_positive_rates(seed_counts, width_count, user_sd, seed_sd):
    rate = measure_false_positive_rate(500, seed_counts, width_count, user_sd=user_sd, seed_sd=seed_sd)
    print(f"{seed_counts} seeds, {width_count} widths, {user_sd=}, {seed_sd=}: {rate:.1%}")
    assert rate <= 0.07  # 5% and two standard errors


@pytest.mark.slow
@pytest.mark.parametrize("variance_growth", [4, 16])
def test_a_noisier_width_raises_the_rate_little(variance_growth):
    rate = measure_false_positive_rate(500, (3, 3), 4, user_sd=0, seed_sd=0.1, variance_growth=variance_growth)
    print(f"{variance_growth=}: {rate:.1%}")
    assert rate <= 0.08


def test_a_test_over_users_alone_would_fail_that_simulation():
    random = np.random.default_rng(0)
    pairs = (simulate_curves(random, (1, 1), seed_sd=0.04) for _ in range(50))
    assert np.mean([not estimate_difference(first, 0, second, 0).is_tie for first, second in pairs]) > 0.3


def test_a_difference_of_four_standard_errors_is_mostly_detected():
    random, p_values = np.random.default_rng(0), []
    for _ in range(50):
        scores = random.normal(0, 0.1, (2, 1, 5, USER_COUNT))
        scores[0] += 4 * 0.1 * (2 / 5 / USER_COUNT) ** 0.5
        p_values.append(estimate_difference(build_user_curve(scores[0]), 0, build_user_curve(scores[1]), 0).p_value)
    assert np.mean(np.array(p_values) <= 0.05) >= 0.8


@pytest.mark.parametrize("shape", [(1, 1, 30), (1, 4, 1)], ids=["users", "seeds"])
def test_one_source_of_variance_gives_the_paired_t_test(shape):
    first, second = np.random.default_rng(0).normal([[[[0.5]]]] * 2, 0.1, (2, *shape))
    difference = estimate_difference(build_user_curve(first), 0, build_user_curve(second), 0)
    expected = stats.ttest_rel(first.ravel(), second.ravel())
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert difference.value + difference.margin == pytest.approx(expected.confidence_interval().high)


def test_equal_scores_are_a_tie():
    curve = build_user_curve(np.ones((1, 3, 5)))
    assert estimate_difference(curve, 0, curve, 0).p_value == 1


def test_holm_correction():
    assert correct_p_values([0.04, 0.01, 0.6, 0.03]) == pytest.approx([0.09, 0.04, 0.6, 0.09])
    assert correct_p_values([]) == []

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.ranking import metrics
from embscale.runtime.csr import Pairs
from embscale.solvers.matrices import as_csr
from tests.solvers import plain


def test_metrics_of_one_list():
    values = metrics.compute_list_metrics(np.array([[9, 1, 8, 3, 4]]), Pairs(np.array([0, 6]), np.arange(6)), [4])
    gains = 1 / np.log2([2, 3, 4, 5])
    ndcg = (gains[1] + gains[3]) / gains.sum()
    expected = {"ndcg": ndcg, "recall": 2 / 6, "precision": 0.5, "hit": 1, "mrr": 0.5, "map": 0.25}
    assert values == pytest.approx({f"{name}@4": value for name, value in expected.items()})


@given(plain.matrices, st.integers(0, 99))
def test_metrics_from_ranks_equal_metrics_from_lists_for_any_subset_of_targets(matrix, seed):
    rng, targets = np.random.default_rng(seed), Pairs.from_matrix(matrix)
    lists = plain.rank_by_sorting(rng.random(matrix.shape), as_csr(matrix.shape), 12)
    mask = (rng.random(len(targets)) < 0.6) | (np.arange(len(targets)) == 0)
    subset = Pairs.from_ids(targets.users[mask], targets.items[mask], matrix.shape[0])
    users, values = metrics.compute_metrics_from_ranks(targets, metrics.find_target_ranks(lists, targets), [3, 9], mask)
    np.testing.assert_array_equal(users, np.flatnonzero(subset.counts))
    expected = metrics.compute_list_metrics(lists[users], subset.select_rows(users), [3, 9])
    assert {key: column.mean() for key, column in values.items()} == pytest.approx(expected)
    np.testing.assert_allclose(values["ndcg@9"], metrics.compute_ndcg(lists[users, :9], subset.select_rows(users)))

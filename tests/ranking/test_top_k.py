"""Every selection routine against a full sort."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from embscale.ranking.order import TieOrder, get_tie_order
from embscale.ranking.ranker import Ranker
from embscale.ranking.scorer import Scorer
from embscale.ranking.top_k import ItemScores, find_popular_items, rank_items
from embscale.runtime.csr import Pairs
from embscale.solvers.histories import Histories
from embscale.solvers.linear import Linear
from embscale.solvers.matrices import as_csr, count_item_degrees
from tests.solvers import plain

both_selections = pytest.mark.parametrize("use_numba", [True, False])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.integers(1, 600), st.integers(1, 400), st.integers(1, 30), st.integers(1, 3), st.integers(0, 99))
def test_evaluation_search_and_serving_give_the_same_lists(kernels, user_count, item_count, k, thread_count, seed):
    rng, excluded = np.random.default_rng(seed), plain.make_random_matrix(user_count, item_count, 0.3, seed)
    table = rng.integers(-2, 3, (user_count + item_count, 2)).astype(np.float32)  # exact, with many ties and -0.0
    users, pairs = rng.integers(user_count, size=user_count), Pairs.from_matrix(excluded)
    scorer = Scorer([torch.from_numpy(table)], user_count)
    evaluated = Ranker(count_item_degrees(excluded)).rank_items(scorer, users, [pairs], k)
    expected = plain.rank_by_sorting(table[:user_count] @ table[user_count:].T, excluded, k)[users]
    np.testing.assert_array_equal(evaluated[0], expected)
    scores = ItemScores.from_vectors(table[:user_count], table[user_count:])
    for use_numba in (True, False):
        np.testing.assert_array_equal(rank_items(scores, users, pairs, k, thread_count, use_numba=use_numba), evaluated)


@both_selections
@given(st.sampled_from([0, 1, 7, 500]), st.integers(1, 12), st.integers(0, 99))
def test_only_scored_columns_are_listed(use_numba, column_count, k, seed):
    rng, excluded = np.random.default_rng(seed), plain.make_random_matrix(4, 600, 0.1, seed)
    columns, values = rng.permutation(600)[:column_count], [np.nan, -np.inf, np.inf, -0.0, 0.0, -1.5, 2.5]
    dense = rng.choice(values, (4, column_count), p=rng.dirichlet(np.full(7, 0.3))).astype(np.float32)
    scores, all_scores = ItemScores(600, lambda users: dense[users], columns), np.full((4, 600), -np.inf)
    all_scores[:, columns] = np.where(np.isnan(dense), -np.inf, dense)
    lists, list_scores = rank_items(scores, np.arange(4), Pairs.from_matrix(excluded), k, use_numba=use_numba)
    np.testing.assert_array_equal(lists, plain.rank_by_sorting(all_scores, excluded, k))
    np.testing.assert_array_equal(list_scores, np.where(lists < 0, -np.inf, np.take_along_axis(all_scores, lists, 1)))


@both_selections
def test_a_renumbered_subset_of_items_keeps_the_datasets_tie_order(use_numba):
    kept, priorities = np.arange(1, 50, 3), get_tie_order(50).priorities
    scores, tie_order = ItemScores.from_vectors(np.ones((1, 1)), np.ones((len(kept), 1))), TieOrder(priorities[kept])
    lists, _ = rank_items(scores, np.arange(1), None, 5, tie_order=tie_order, use_numba=use_numba)
    assert kept[lists[0]].tolist() == [item for item in np.argsort(-priorities) if item in kept][:5]
    np.testing.assert_array_equal(find_popular_items(np.ones(len(kept)), 5, tie_order), lists[0])
    assert rank_items(scores, np.arange(0), None, 5, use_numba=use_numba)[0].shape == (0, 5)


@given(plain.matrices, st.integers(1, 12), st.sampled_from([0, 0.3, 1]), st.integers(0, 99))
def test_graph_scores_add_to_dense_columns_and_cover_other_items(train, k, fraction, seed):
    rng, items = np.random.default_rng(seed), train.shape[1]
    columns = rng.permutation(items)[: round(fraction * items)]
    inputs, outputs, bias = (
        rng.integers(-2, 3, shape).astype(np.float32) for shape in ((items, 2), (len(columns), 2), len(columns))
    )
    graph = rng.integers(1, 4, (items, items)) * (rng.random((items, items)) < 0.2)
    model, linked = Linear(columns, bias, inputs, outputs, as_csr(graph)), train.toarray() @ graph
    scores = np.where(linked > 0, linked, -np.inf)
    scores[:, columns] = train.toarray() @ inputs @ outputs.T + bias + linked[:, columns]
    np.testing.assert_array_equal(model.score_items(Histories(train), np.arange(train.shape[0])), scores)
    lists = plain.rank_all_users(model.bind_histories(Histories(train)), train, k)
    np.testing.assert_array_equal(lists, plain.rank_by_sorting(scores, train, k))


def test_serving_modules_import_only_numpy_and_the_search_does_not_import_torch():
    code = """
import sys, embscale.ranking.top_k, embscale.ranking.metrics
assert not {"scipy", "numba", "pandas", "torch"} & set(sys.modules)
import embscale.solvers.base, embscale.solvers.matrices
assert "numba" not in sys.modules
import embscale.search.search
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

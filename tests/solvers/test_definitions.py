"""Each model against its dense form, and against irspack 0.5.2."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.runtime.threads import open_thread_pool
from embscale.solvers import products
from embscale.solvers.base import Problem
from embscale.solvers.baselines import EASE, Neighbours, Popularity
from embscale.solvers.blend import Blend
from embscale.solvers.decomposition import compute_decomposition
from embscale.solvers.histories import Histories
from embscale.solvers.ials import IALS
from embscale.solvers.matrices import as_csr, normalize_matrix
from embscale.solvers.products import multiply_sparse
from embscale.solvers.svd import FilteredSVD
from tests.solvers import plain

FILTER = {"user_power": 0.25, "item_power": 0.375, "knee": 3, "sharpness": 2.0, "popularity_power": -0.2}
GRAPH = {"walk_power": 0.5, "source_power": 0.75, "target_power": 0.25}


def to_dense(train):
    return train.toarray().astype(np.float64)


def assert_same_unseen(actual, expected, train, atol=1e-4):
    unseen = (train.toarray() == 0) & train.toarray().any(0)
    np.testing.assert_allclose(actual[unseen], expected[unseen], atol=atol)


@given(plain.matrices)
def test_filtered_svd_at_full_width(train):
    users, items = FilteredSVD(40, **FILTER).fit(Problem(train))
    weights, _ = plain.compute_svd_weights(to_dense(train), 40, **FILTER)
    np.testing.assert_allclose(users @ items.T, to_dense(train) @ weights, atol=1e-4)


@pytest.mark.parametrize("shape", [(300, 150), (150, 300)])
def test_subspace_iteration_finds_the_leading_vectors(shape):
    train = plain.make_planted_split(*shape)[0]
    vectors, values = compute_decomposition(Problem(train), 8, 0.25, 0.25)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(8), atol=1e-5)
    singular = np.linalg.svd(to_dense(normalize_matrix(train, 0.25, 0.25)), compute_uv=False)
    np.testing.assert_allclose(values, singular[:8] ** 2, rtol=1e-2)
    users, items = FilteredSVD(4, rank=8, **FILTER).fit(Problem(train))
    expected = to_dense(train) @ plain.compute_svd_weights(to_dense(train), 4, **FILTER)[0]
    assert np.linalg.norm(users @ items.T - expected) < 0.01 * np.linalg.norm(expected)


def test_a_narrow_svd_is_the_first_columns_of_a_wide_one():
    problem = Problem(plain.make_planted_split()[0])
    for narrow, wide in zip(FilteredSVD(5, rank=16).fit(problem), FilteredSVD(16, rank=16).fit(problem), strict=True):
        np.testing.assert_array_equal(narrow, wide[:, :5])


@given(plain.matrices, st.sampled_from([1, 3, 35]), st.sampled_from([0.0, 1.0]))
def test_ials_alternates_exact_solutions_given_enough_steps(train, dim, frequency_power):
    settings = {"unobserved": 0.3, "l2": 0.1, "frequency_power": frequency_power}
    users, items = IALS(dim, epochs=1, steps=60, **settings).fit(Problem(train))
    np.testing.assert_allclose(users, plain.solve_ials_half_step(to_dense(train), items, **settings), atol=1e-4)
    _, later = IALS(dim, epochs=2, steps=60, **settings).fit(Problem(train))
    np.testing.assert_allclose(later, plain.solve_ials_half_step(to_dense(train).T, users, **settings), atol=1e-4)


@given(plain.matrices, st.sampled_from([1.0, 30.0]))
def test_ease_by_either_gram_matrix(train, l2):
    actual = EASE(l2).fit(Problem(train)).score_items(Histories(train), np.arange(train.shape[0]))
    assert_same_unseen(actual, to_dense(train) @ plain.compute_ease_weights(to_dense(train), l2), train)


@given(plain.matrices, st.integers(1, 40))
def test_neighbours_keep_each_items_strongest_links(train, neighbours):
    graph = Neighbours(neighbours=neighbours, **GRAPH).build_graph(Problem(train)).toarray()
    weights = plain.compute_graph_weights(to_dense(train), **GRAPH)
    np.testing.assert_allclose(graph[graph > 0], weights[graph > 0], rtol=1e-5)
    np.testing.assert_allclose(np.sort(graph)[:, -neighbours:], np.sort(weights)[:, -neighbours:], rtol=1e-5)
    assert ((graph > 0).sum(1) <= neighbours).all()


@given(plain.matrices)
def test_popularity_lists_and_the_popularity_fallback_of_neighbours(train):
    degrees, users = np.where(to_dense(train).any(0), to_dense(train).sum(0), -np.inf), np.arange(train.shape[0])
    lists = plain.rank_all_users(Popularity().fit(Problem(train)).bind_histories(Histories(train)), train, 5)
    np.testing.assert_array_equal(lists, plain.rank_by_sorting(np.tile(degrees, (len(users), 1)), train, 5))
    empty_history = as_csr((1, train.shape[1]))
    lists = plain.rank_all_users(
        Neighbours().fit(Problem(train)).bind_histories(Histories(empty_history)), empty_history, 5
    )
    np.testing.assert_array_equal(lists, plain.rank_by_sorting(degrees[None], empty_history, 5))


def test_the_blend_is_the_sum_of_its_scaled_components():
    train = plain.make_planted_split(100, 60)[0]
    x, blend = to_dense(train), Blend(graph_share=0.4, ials_share=0.25, ials_dim=4, prior=0.3, **FILTER, **GRAPH)
    weights, leverages = plain.compute_svd_weights(x, 60, **FILTER)
    items = blend.ials.fit(Problem(train))[1].astype(np.float64)
    penalty = blend.ials_l2 * (x.sum(1).mean() + blend.ials_unobserved * 60)
    system = items.T * (blend.ials_unobserved + x.mean(0)) @ items + penalty * np.eye(4)
    parts = {
        0.75 * 0.6: x @ weights / (1 - leverages),
        0.75 * 0.4: x @ plain.compute_graph_weights(x, **GRAPH),
        0.25: x @ items @ np.linalg.solve(system, items.T),
    }
    expected = 0.3 * x.sum(0) / x.sum(0).max()
    for weight, part in parts.items():
        expected = expected + weight * part / np.sort(np.where(x > 0, 0, part))[:, -20:].clip(0).mean()
    assert_same_unseen(
        blend.fit(Problem(train)).score_items(Histories(train), np.arange(train.shape[0])), expected, train
    )


def test_against_irspack():
    with np.load(Path(__file__).with_name("irspack.npz")) as stored:
        expected = dict(stored)
    problem = Problem(train := as_csr(expected["train"]))
    users, items = IALS(3, unobserved=0.2, l2=0.02, epochs=500).fit(problem)
    np.testing.assert_allclose(users @ items.T, expected["ials"], atol=1e-4)
    assert_same_unseen(
        EASE(5).fit(problem).score_items(Histories(train), np.arange(train.shape[0])),
        expected["ease"],
        train,
        atol=1e-5,
    )
    graph = Neighbours(walk_power=1, source_power=1, target_power=0.4).build_graph(problem)
    assert_same_unseen((train @ graph).toarray(), expected["rp3beta"], train, atol=1e-5)


@given(plain.matrices)
def test_distinct_rows_represent_every_user(train):
    representatives, indices = Histories(train).distinct_pairs
    np.testing.assert_array_equal(train.toarray()[representatives][indices], train.toarray())
    assert len(representatives) == len(np.unique(train.toarray(), axis=0))


@pytest.mark.parametrize("width", [0, 1, 16, 27, 64, 150])
def test_sparse_product_equals_scipy(width):
    matrix = plain.make_random_matrix(5000, 20, 0.2)
    dense = np.random.default_rng(0).integers(-9, 9, (20, width)).astype(np.float32)
    with open_thread_pool(2) as parallel_map:
        np.testing.assert_array_equal(multiply_sparse(matrix, dense, parallel_map), matrix @ dense)


@pytest.mark.parametrize("pivot_rows", [1, 7, 64])
def test_the_blocked_inverse_equals_the_plain_one(pivot_rows, monkeypatch):
    monkeypatch.setattr(products, "PIVOT_ROWS", pivot_rows)
    x = plain.make_random_matrix(40, 30, 0.3).toarray()
    matrix = x.T @ x + np.eye(30, dtype=np.float32)
    expected = np.linalg.inv(matrix.astype(np.float64))
    with open_thread_pool(2) as parallel_map:
        products.invert_in_place(matrix, parallel_map)
    np.testing.assert_allclose(matrix, expected, atol=1e-6)

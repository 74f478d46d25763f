"""Small inputs, and reference implementations of the models in dense float64."""

import numpy as np
import scipy.sparse as sp
from hypothesis import strategies as st

from embscale.ranking.order import get_tie_order
from embscale.ranking.top_k import rank_items
from embscale.runtime.csr import Pairs
from embscale.runtime.events import Events
from embscale.solvers.base import Problem
from embscale.solvers.matrices import as_csr, build_matrix


def make_random_matrix(users, items, density, seed=0):
    return as_csr(np.random.default_rng(seed).random((users, items)) < density)


matrices = st.builds(
    make_random_matrix, st.integers(1, 30), st.integers(1, 30), st.sampled_from([0.05, 0.3, 0.9]), st.integers(0, 99)
).filter(lambda matrix: matrix.nnz)


def make_planted_split(users=300, items=150, items_per_user=16, seed=0):
    """Return training, validation and test matrices from a rank-4 preference model, with two held-out items in each."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(users, 4)) @ rng.normal(size=(4, items)) + rng.gumbel(size=(users, items))
    chosen = rng.permuted(np.argsort(-scores, axis=1)[:, :items_per_user], axis=1)
    parts = chosen[:, 4:], chosen[:, :2], chosen[:, 2:4]
    rows = (np.repeat(np.arange(users), part.shape[1]) for part in parts)
    return [
        as_csr(sp.coo_array((np.ones(part.size), (row, part.ravel())), shape=(users, items)))
        for part, row in zip(parts, rows, strict=True)
    ]


def rank_by_sorting(scores, excluded, k):
    scores = np.where(excluded.toarray() > 0, -np.inf, scores)
    order = np.lexsort((np.broadcast_to(-get_tie_order(scores.shape[1]).priorities, scores.shape), -scores))[:, :k]
    lists = np.where(np.take_along_axis(scores, order, 1) > -np.inf, order, -1)
    return np.pad(lists, ((0, 0), (0, k - lists.shape[1])), constant_values=-1)


def rank_all_users(scores, excluded, k=20):
    return rank_items(scores, np.arange(excluded.shape[0]), Pairs.from_matrix(excluded), k)[0]


def compute_degree_powers(x, axis, exponent):
    degrees = x.sum(axis, keepdims=True)
    return np.where(degrees > 0, np.maximum(degrees, 1) ** exponent, 0)


def compute_svd_weights(x, dim, user_power, item_power, knee, sharpness, popularity_power):
    _, singular, right = np.linalg.svd(
        x * compute_degree_powers(x, 1, -user_power) * compute_degree_powers(x, 0, -item_power)
    )
    powers = singular[singular > 1e-5] ** (2 * sharpness)
    gains = (powers / (powers + powers[min(knee, len(powers)) - 1]))[:dim]
    smoothing = right[: len(gains)].T * gains @ right[: len(gains)]
    outputs = compute_degree_powers(x, 0, item_power + popularity_power)
    return compute_degree_powers(x, 0, -item_power).T * smoothing * outputs, smoothing.diagonal()


def compute_graph_weights(x, walk_power, source_power, target_power):
    weights = (
        compute_degree_powers(x, 0, -source_power).T
        * (x.T @ (x * compute_degree_powers(x, 1, -walk_power)))
        * compute_degree_powers(x, 0, -target_power)
    )
    np.fill_diagonal(weights, 0)
    return weights


def compute_ease_weights(x, l2):
    inverse = np.linalg.inv(x.T @ x + l2 * np.eye(x.shape[1]))
    return np.eye(x.shape[1]) - inverse / inverse.diagonal()


def solve_ials_half_step(x, other, unobserved, l2, frequency_power):
    other = other.astype(np.float64)
    return np.array(
        [
            np.linalg.solve(
                other.T * (row + unobserved) @ other
                + l2 * (row.sum() + unobserved * len(other)) ** frequency_power * np.eye(other.shape[1]),
                row @ other,
            )
            for row in x
        ]
    )


def make_log(users=300, items=120, rows=6000, repeats=False, has_types=False, seed=0):
    """Return the earlier 90% of a log in which items are popular for a while, and the targets in the rest."""
    rng = np.random.default_rng(seed)
    times, row_users = np.sort(rng.integers(200, size=rows)).astype(float), rng.integers(users, size=rows)
    tastes, peaks = rng.normal(size=(users, 3)) @ rng.normal(size=(3, items)), rng.uniform(0, 220, items)
    scores = tastes[row_users] - np.abs(times[:, None] - peaks) / 15 + rng.gumbel(size=(rows, items))
    types = rng.integers(3, size=rows).astype(np.int8) if has_types else None
    log = Events.from_rows(row_users, scores.argmax(1), users, times, types, repeats)
    if not repeats:
        keys = (log.users.astype(int) * items + log.items) * 3 + (log.types if has_types else 0)
        log = log.filter_rows(np.isin(np.arange(rows), np.unique(keys, return_index=True)[1]))
    earlier = log.filter_rows(log.times < 180)
    targets = log.filter_rows((log.times >= 180) & (earlier.counts > 0)[log.users]).select_targets().to_pairs()
    return Problem(build_matrix(earlier.to_pairs(), items), events=earlier), targets

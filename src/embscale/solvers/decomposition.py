"""Truncated SVD of the degree-normalized training matrix, by subspace iteration."""

import numpy as np
import scipy.sparse as sp

from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import ParallelMap, open_thread_pool, split_range
from embscale.solvers.base import Problem
from embscale.solvers.cache import CacheEntry
from embscale.solvers.matrices import as_csr, normalize_matrix
from embscale.solvers.products import compute_gram, multiply_dense, multiply_sparse

ITERATIONS = 4
OVERSAMPLING = 32
"""Directions iterated beyond the rank. Without them the trailing singular vectors converge slowly."""
PANEL_COLUMNS = 64
"""Columns per sparse product, chosen so that the gathered rows stay in cache."""
_EIGENVALUE_TOLERANCE = 1e-11  # relative to a Gram matrix's largest eigenvalue; smaller ones are float32 rounding error


def compute_decomposition(
    problem: Problem, rank: int, user_power: float, item_power: float
) -> tuple[np.ndarray, np.ndarray]:
    """Decompose `normalize_matrix(problem.train, user_power, item_power)`, or read the cached result.

    Return at most `rank` right singular vectors, as columns, and their squared singular values in descending order.
    """

    def decompose_matrix() -> tuple[np.ndarray, np.ndarray]:
        matrix = normalize_matrix(problem.train, user_power, item_power)
        with open_thread_pool(problem.threads) as parallel_map:
            return _iterate_subspace(matrix, rank, create_rng(problem.seed, "decomposition"), parallel_map)

    vectors, values = get_decomposition_entry(problem, rank, user_power, item_power).get_or_compute(decompose_matrix)
    return vectors, values


def get_decomposition_entry(problem: Problem, rank: int, user_power: float, item_power: float) -> CacheEntry:
    """Return the cache entry of `compute_decomposition` for the same arguments."""
    settings = {"seed": problem.seed, "rank": rank, "user_power": user_power, "item_power": item_power}
    return CacheEntry(problem, "decomposition", settings)


def estimate_decomposition_seconds(rank: int, users: int, items: int, pairs: int) -> float:
    """Estimate the single-core time at `rank`, given the numbers of `users`, `items` and `pairs`."""
    side = min(users, items)
    rank = min(rank + OVERSAMPLING, side)
    return (ITERATIONS + 1) * rank * (4e-10 * pairs + 1e-9 * (users + items) + 5e-11 * side * rank + 2e-10 * rank**2)


def estimate_decomposition_memory(rank: int, users: int, items: int, pairs: int) -> int:
    """Estimate the peak bytes at `rank`, given the numbers of `users`, `items` and `pairs`."""
    rank = min(rank + OVERSAMPLING, users, items)
    return 16 * items * rank + 8 * PANEL_COLUMNS * (users + items) + 160 * rank**2 + 40 * pairs


def _iterate_subspace(
    matrix: sp.csr_array, rank: int, rng: np.random.Generator, parallel_map: ParallelMap
) -> tuple[np.ndarray, np.ndarray]:
    """Iterate on the smaller side of `matrix`. The result is exact if that has at most `rank + OVERSAMPLING` rows."""
    transposed = as_csr(matrix.T)
    has_fewer_users = matrix.shape[0] < matrix.shape[1]
    left, right = (matrix, transposed) if has_fewer_users else (transposed, matrix)

    def multiply_by_gram(basis: np.ndarray) -> np.ndarray:
        image = np.empty_like(basis)
        for panel in split_range(basis.shape[1], PANEL_COLUMNS):
            image[:, panel] = multiply_sparse(left, multiply_sparse(right, basis[:, panel], parallel_map), parallel_map)
        return image

    side = left.shape[0]
    if side <= rank + OVERSAMPLING:
        basis = np.eye(side, dtype=np.float32)
    else:
        basis = rng.random((side, rank + OVERSAMPLING), np.float32) - np.float32(0.5)
        for _ in range(ITERATIONS):
            basis, _ = _compute_left_vectors(multiply_by_gram(basis), parallel_map)
    if has_fewer_users:
        vectors, values = _compute_left_vectors(multiply_sparse(transposed, basis, parallel_map), parallel_map, rank)
    else:
        vectors, squares = _compute_left_vectors(multiply_by_gram(basis), parallel_map, rank)
        values = np.sqrt(squares)
    return vectors, values.astype(np.float32)


def _compute_left_vectors(
    tall: np.ndarray, parallel_map: ParallelMap, max_count: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` left singular vectors of `tall` and their non-zero squared singular values."""
    values, rotation = np.linalg.eigh(compute_gram(tall, parallel_map))
    kept = np.flatnonzero(values > _EIGENVALUE_TOLERANCE * values.max(initial=0))[::-1][:max_count]
    return multiply_dense(tall, rotation[:, kept] / np.sqrt(values[kept]), parallel_map), values[kept]

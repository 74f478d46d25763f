"""Implicit alternating least squares, with the frequency-scaled L2 penalty of Rendle et al. (2021)."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse as sp

from embscale.config.section import NonNegative, Positive, PositiveInt
from embscale.runtime.csr import get_csr_arrays
from embscale.runtime.jit import FAST_OPTIONS, jit
from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import ParallelMap, open_thread_pool, split_range
from embscale.solvers.base import Problem
from embscale.solvers.cache import CachedSolver
from embscale.solvers.folding import LeastSquares, compute_l2_weights
from embscale.solvers.matrices import as_csr, count_item_degrees, count_user_degrees
from embscale.solvers.products import compute_gram, multiply_dense

BLOCK_ROWS = 256


@dataclass(frozen=True)
class IALS(CachedSolver):
    """Minimizes a squared error over all pairs.

    The loss is the sum of `(score - 1)²` over the training pairs, `unobserved * score²` over all pairs, and each
    vector's squared norm times its weight from `compute_l2_weights`.
    """

    dim: int
    unobserved: Positive = 0.03
    l2: Positive = 0.015
    frequency_power: NonNegative = 1.0
    epochs: PositiveInt = 10
    steps: PositiveInt = 3
    """Conjugate-gradient steps per vector and epoch."""

    def compute_vectors(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        train, transposed = problem.train, as_csr(problem.train.T)
        representatives, history_indices = problem.histories.distinct_pairs  # equal histories have equal solutions
        histories, users = train[representatives], np.zeros((len(representatives), self.dim), np.float32)
        items = create_rng(problem.seed, "ials").standard_normal((train.shape[1], self.dim), np.float32)
        items *= (count_item_degrees(train) > 0)[:, None] * np.float32(0.1 / np.sqrt(self.dim))
        with open_thread_pool(problem.threads) as parallel_map:
            for _ in range(self.epochs):
                self._update_table(users, items, histories, parallel_map)
                self._update_table(items, users[history_indices], transposed, parallel_map)
            self._update_table(users, items, histories, parallel_map)
        return users[history_indices], items

    def compute_linear_factors(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """Return two tables with a row per item: its contribution to a user's vector, and its item vector.

        The first approximates every user's linear system by the mean one. The fit to `problem` is cached.
        """
        items = self.get_cache_entry(problem).get_or_compute(lambda: self.compute_vectors(problem))[1]
        user_degrees, item_degrees = count_user_degrees(problem.train), count_item_degrees(problem.train)
        weights = np.sqrt(self.unobserved + item_degrees / len(user_degrees)).astype(np.float32)
        penalty = compute_l2_weights(user_degrees, len(items), self.unobserved, self.l2, self.frequency_power).mean()
        with open_thread_pool(problem.threads) as parallel_map:
            system = compute_gram(items * weights[:, None], parallel_map) + penalty * np.eye(self.dim)
            return multiply_dense(items, np.linalg.inv(system), parallel_map), items

    def fold_in(self, problem: Problem, items: np.ndarray) -> LeastSquares:
        return LeastSquares(self.unobserved, self.l2, self.frequency_power)

    def estimate_fold_in_bytes(self, users: int, items: int, pairs: int) -> int:
        return 0

    def memory(self, users: int, items: int, pairs: int) -> int:
        return super().memory(users, items, pairs) + 4 * self.dim * (
            users + items + 8 * BLOCK_ROWS + 34 * min(self.dim, 4096)
        )

    def seconds(self, users: int, items: int, pairs: int) -> float:
        products = (users + items) * (2e-11 * self.dim * min(self.dim, users + items) + 3e-9 * self.dim)
        return (self.epochs + 0.5) * (self.steps + 1) * (products + pairs * (1e-8 + 3e-10 * self.dim))

    def _update_table(
        self, table: np.ndarray, other: np.ndarray, matrix: sp.csr_array, parallel_map: ParallelMap
    ) -> None:
        """Apply `steps` conjugate-gradient steps to every row of `table` in place, with `other` fixed."""
        offsets, columns, _ = get_csr_arrays(matrix)
        degrees = count_user_degrees(matrix)
        weights = compute_l2_weights(degrees, len(other), self.unobserved, self.l2, self.frequency_power)
        # The term shared by all rows is the Gram matrix of `other`, kept as two factors if those are smaller.
        shared = [other.T, other] if len(other) < self.dim else [compute_gram(other, parallel_map, np.float32)]

        def update_rows(rows: slice) -> None:
            def compute_residuals(vectors: np.ndarray, target: float) -> np.ndarray:
                out = vectors * np.float32(-self.unobserved)
                for factor in shared:
                    out = out @ factor
                _add_errors(offsets[rows.start :], columns, other, vectors, weights[rows], np.float32(target), out)
                return out

            vectors = table[rows]
            residuals = compute_residuals(vectors, 1)
            directions = residuals.copy()
            for _ in range(self.steps):
                _apply_conjugate_step(vectors, residuals, directions, compute_residuals(directions, 0))

        parallel_map(update_rows, split_range(len(table), BLOCK_ROWS))


@jit(**FAST_OPTIONS)
def _add_errors(offsets: Any, columns: Any, other: Any, vectors: Any, penalties: Any, target: Any, out: Any) -> None:
    """Add to `out` the residual terms of the observed pairs, whose scores should be `target`, and of the L2 penalty."""
    for row in range(len(out)):
        vector, total = vectors[row], out[row]
        for column in columns[offsets[row] : offsets[row + 1]]:
            other_vector, error = other[column], target
            for j in range(len(vector)):
                error -= vector[j] * other_vector[j]
            for j in range(len(vector)):
                total[j] += error * other_vector[j]
        for j in range(len(vector)):
            total[j] -= penalties[row] * vector[j]


@jit(**FAST_OPTIONS)
def _apply_conjugate_step(vectors: Any, residuals: Any, directions: Any, changes: Any) -> None:
    """Apply one step in place. `changes` is what a unit step along each direction would add to its residual."""
    for row in range(len(vectors)):
        vector, residual, direction, change = vectors[row], residuals[row], directions[row], changes[row]
        old_square, curvature, new_square = np.float32(0), np.float32(0), np.float32(0)
        for j in range(len(vector)):
            old_square += residual[j] * residual[j]
            curvature -= direction[j] * change[j]
        if min(old_square, curvature) < 1e-20:
            continue
        for j in range(len(vector)):
            vector[j] += old_square / curvature * direction[j]
            residual[j] += old_square / curvature * change[j]
            new_square += residual[j] * residual[j]
        for j in range(len(vector)):
            direction[j] = residual[j] + new_square / old_square * direction[j]

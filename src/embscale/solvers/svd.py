"""The filtered SVD: a low-pass filter on the graph of users and items, in closed form."""

from dataclasses import dataclass

import numpy as np

from embscale.config.section import NonNegative, Positive, PositiveInt
from embscale.runtime.threads import open_thread_pool
from embscale.solvers.base import Problem
from embscale.solvers.cache import CachedSolver
from embscale.solvers.decomposition import (
    compute_decomposition,
    estimate_decomposition_memory,
    estimate_decomposition_seconds,
)
from embscale.solvers.folding import Projection
from embscale.solvers.matrices import compute_degree_power, count_item_degrees
from embscale.solvers.products import multiply_sparse


@dataclass(frozen=True, kw_only=True)
class FilterSettings:
    """The settings of a filtered SVD."""

    rank: PositiveInt = 256
    """The rank of the decomposition."""
    user_power: NonNegative = 0.25
    """The matrix is divided by each user's degree to this power."""
    item_power: NonNegative = 0.25
    """The matrix is divided by each item's degree to this power."""
    knee: PositiveInt = 32
    """The 1-based index of the singular vector whose weight is 0.5."""
    sharpness: Positive = 1.0
    """The steepness of the weights around the knee. 1 is ridge regression."""
    popularity_power: float = -0.1
    """Scores are multiplied by the item's degree to this power."""

    def compute_factors(self, problem: Problem, rank: int, dim: int) -> tuple[np.ndarray, np.ndarray]:
        """Return two tables with a row per item: its contribution to a user's vector, and its item vector.

        They are the first `dim` columns, at most, of the decomposition of `problem` at `rank`.
        """
        vectors, values = compute_decomposition(problem, rank, self.user_power, self.item_power)
        powers = (values / values[:1].astype(np.float64)) ** self.sharpness
        gains = (powers / (powers + powers[: self.knee][-1:])).astype(np.float32)
        degrees = count_item_degrees(problem.train)[:, None]
        inputs = vectors[:, :dim] * gains[:dim]
        inputs *= compute_degree_power(degrees, -self.item_power)
        return inputs, vectors[:, :dim] * compute_degree_power(degrees, self.item_power + self.popularity_power)


@dataclass(frozen=True)
class FilteredSVD(CachedSolver, FilterSettings):
    """The leading singular vectors of the degree-normalized matrix, weighted by a filter.

    One decomposition serves every width up to `rank`. For a wider model the rank is doubled until it reaches `dim`.
    """

    dim: int

    def compute_vectors(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        inputs, items = self._compute_padded_factors(problem)
        with open_thread_pool(problem.threads) as parallel_map:
            return multiply_sparse(problem.train, inputs, parallel_map), items

    def fold_in(self, problem: Problem, items: np.ndarray) -> Projection:
        return Projection(self._compute_padded_factors(problem)[0])

    def estimate_fold_in_bytes(self, users: int, items: int, pairs: int) -> int:
        return 4 * self.dim * items

    def memory(self, users: int, items: int, pairs: int) -> int:
        decomposition = estimate_decomposition_memory(self.required_rank, users, items, pairs)
        return decomposition + 4 * self.dim * (users + 2 * items)

    def seconds(self, users: int, items: int, pairs: int) -> float:
        decomposition = estimate_decomposition_seconds(self.required_rank, users, items, pairs)
        return decomposition + super().seconds(users, items, pairs)

    @property
    def required_rank(self) -> int:
        """The rank of the decomposition that the vectors are truncated from."""
        return self.rank << ((self.dim - 1) // self.rank).bit_length()

    def _compute_padded_factors(self, problem: Problem) -> list[np.ndarray]:
        factors = self.compute_factors(problem, self.required_rank, self.dim)
        return [np.pad(table, ((0, 0), (0, self.dim - table.shape[1]))) for table in factors]

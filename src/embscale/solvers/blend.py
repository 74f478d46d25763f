"""The blend: a teacher with fixed weights, which also supplies the learned teacher's candidates."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from embscale.config.section import NonNegative, Positive, PositiveInt, Rate
from embscale.ranking.top_k import ItemScores, find_popular_items, rank_items
from embscale.runtime.csr import Pairs
from embscale.runtime.randomness import create_rng
from embscale.solvers.base import Problem
from embscale.solvers.baselines import Baseline, GraphSettings
from embscale.solvers.decomposition import estimate_decomposition_memory, estimate_decomposition_seconds
from embscale.solvers.histories import Histories
from embscale.solvers.ials import IALS
from embscale.solvers.linear import Linear
from embscale.solvers.matrices import compute_degree_power, count_item_degrees, count_user_degrees
from embscale.solvers.svd import FilterSettings

CALIBRATION_USERS, CALIBRATION_K = 128, 20
"""The sample of users, and the number of their top scores, from which each component's scale is measured."""
MAX_LEVERAGE = 0.9


@dataclass(frozen=True, kw_only=True)
class BlendSettings(FilterSettings, GraphSettings):
    """The settings of a blend. Each component is first scaled so that its top scores average 1."""

    graph_share: Rate = 0.3
    """The weight of the item graph. The filtered SVD has the remainder."""
    ials_share: Rate = 0.0
    """The weight of iALS. The graph and the filtered SVD together have the remainder."""
    ials_dim: PositiveInt = 128
    ials_unobserved: Positive = IALS.unobserved
    ials_l2: Positive = IALS.l2
    prior: NonNegative = 0.001
    """The bias of the most popular item. Other items' biases are proportional to their degree."""
    half_life: NonNegative = 0.0
    """If positive and the data has times, the biases follow `Events.compute_trend` with this half-life instead."""
    head: PositiveInt = 65536
    """The number of most popular items that every component scores. Only the graph scores the others."""

    @property
    def ials(self) -> IALS:
        """The iALS component."""
        return IALS(self.ials_dim, self.ials_unobserved, self.ials_l2)


@dataclass(frozen=True)
class Blend(Baseline, BlendSettings):
    """A weighted sum of a wide filtered SVD, item neighbours, iALS and popularity."""

    def fit(self, problem: Problem) -> Linear:
        train, degrees = problem.train, count_item_degrees(problem.train)
        has_trend = self.half_life > 0 and problem.histories.has_times
        counts = problem.histories.rows.compute_trend(len(degrees), self.half_life) if has_trend else degrees
        columns = find_popular_items(counts, self.head)
        bias = (self.prior * counts[columns] / counts.max(initial=1)).astype(np.float32)
        users = create_rng(problem.seed, "levels").permutation(np.flatnonzero(count_user_degrees(train)))
        histories, remainder = train[users[:CALIBRATION_USERS]], 1 - self.ials_share

        def scale_factors(weight: float, inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            outputs = outputs[columns]
            scores = Linear(columns, np.zeros_like(bias), inputs, outputs).bind_histories(Histories(histories))
            outputs *= weight / _compute_mean_top_score(scores, histories)
            return inputs, outputs

        svd_weight = remainder * (1 - self.graph_share)
        inputs, outputs = scale_factors(svd_weight, *self._compute_spectral_factors(problem, degrees))
        if self.ials_share:
            ials_inputs, ials_outputs = scale_factors(self.ials_share, *self.ials.compute_linear_factors(problem))
            inputs, outputs = np.hstack([inputs, ials_inputs]), np.hstack([outputs, ials_outputs])
        graph = self.build_graph(problem) if self.graph_share else None
        if graph is not None:
            graph_scores = ItemScores(len(degrees), history=histories, graph=graph)
            graph.data *= remainder * self.graph_share / _compute_mean_top_score(graph_scores, histories)
        return Linear(columns, bias, inputs, outputs, graph)

    def memory(self, users: int, items: int, pairs: int) -> int:
        graph = self.estimate_graph_memory(users, items, pairs) if self.graph_share else 0
        ials = self.ials.memory(users, items, pairs) + 12 * self.ials_dim * items if self.ials_share else 0
        return estimate_decomposition_memory(self.rank, users, items, pairs) + graph + ials

    def seconds(self, users: int, items: int, pairs: int) -> float:
        decomposition = estimate_decomposition_seconds(self.rank, users, items, pairs)
        graph = self.estimate_graph_seconds(users, items, pairs) if self.graph_share else 0
        ials = self.ials.seconds(users, items, pairs) if self.ials_share else 0
        return decomposition + graph + ials + 2e-8 * items * self._width

    def estimate_user_seconds(self, users: int, items: int, pairs: int) -> float:
        dense = min(self.head, items) * (1e-9 + 2e-11 * min(self._width, users, items))
        walk = self.estimate_walk_seconds(users, items, pairs) if self.graph_share else 0
        return super().estimate_user_seconds(users, items, pairs) + dense + walk

    def estimate_fitted_bytes(self, users: int, items: int, pairs: int) -> int:
        graph = 8 * self.estimate_link_count(users, items, pairs) if self.graph_share else 0
        return 4 * min(self._width, users, items) * (items + min(self.head, items)) + graph

    @property
    def _width(self) -> int:
        return self.rank + self.ials_dim * bool(self.ials_share)

    def _compute_spectral_factors(self, problem: Problem, degrees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the filtered SVD's factors, with each item's score divided by 1 minus its leverage, as in EASE."""
        inputs, outputs = self.compute_factors(problem, self.rank, self.rank)
        leverages = np.einsum("ij,ij->i", inputs, outputs) * compute_degree_power(degrees, -self.popularity_power)
        outputs /= 1 - np.minimum(leverages, MAX_LEVERAGE)[:, None]
        return inputs, outputs


def _compute_mean_top_score(scores: ItemScores, histories: sp.csr_array) -> float:
    """Return the mean top score of the users in `histories`, or 1 if the scores are only rounding error."""
    user_count = histories.shape[0]
    _, top_scores = rank_items(scores, np.arange(user_count), Pairs.from_matrix(histories), CALIBRATION_K)
    total = float(top_scores.clip(0).sum())
    return total / (CALIBRATION_K * user_count) if total > 1e-4 else 1.0

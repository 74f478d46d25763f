"""Recommenders with no embedding width: popularity, trending items, buy again, item neighbours and EASE."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np
import scipy.sparse as sp

from embscale.config.section import NonNegative, Positive, PositiveInt
from embscale.ranking.top_k import ItemScores, find_popular_items, rank_items
from embscale.runtime.csr import Pairs, get_csr_arrays
from embscale.runtime.events import DEFAULT_HALF_LIFE
from embscale.runtime.threads import open_thread_pool, split_range
from embscale.solvers.base import Problem
from embscale.solvers.cache import CacheEntry
from embscale.solvers.histories import Distinct, Histories
from embscale.solvers.linear import Linear
from embscale.solvers.matrices import (
    as_csr,
    assemble_matrix,
    build_list_matrix,
    compute_degree_power,
    count_item_degrees,
    count_user_degrees,
    normalize_matrix,
    scale_matrix,
)
from embscale.solvers.products import invert_in_place, multiply_sparse

FALLBACK_ITEMS = 1024
"""The number of popular items scored beyond a user's excluded ones. They also fill a short list of neighbours."""
_MAX_BLOCK_LINKS = 2**24


class FittedBaseline(Protocol):
    """A fitted model with no width."""

    def bind_histories(self, histories: Histories) -> ItemScores:
        """Return the lazily computed scores of the users of `histories`."""


class Baseline(ABC):
    """A model with no width. A subclass takes its settings as keyword arguments, each with a default."""

    uses_exact_times: ClassVar[bool] = False
    """Whether the users in a group of `find_distinct_users` can have slightly different scores."""

    @abstractmethod
    def fit(self, problem: Problem) -> FittedBaseline:
        """Fit to `problem` and return a model that scores any history."""

    def find_distinct_users(self, histories: Histories) -> Distinct:
        """Return the groups of users of `histories` who share a list, and therefore a student's vector."""
        return histories.distinct_rows if histories.allows_history_items else histories.distinct_pairs

    def memory(self, users: int, items: int, pairs: int) -> int:
        """Estimate the peak bytes of a fit, given the numbers of `users`, `items` and training `pairs`."""
        return 32 * (items + pairs)

    def seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time of an uncached fit, given the numbers of `users`, `items` and `pairs`."""
        return 2e-7 * items + 1e-8 * pairs

    def estimate_user_seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time to rank one user, given the numbers of `users`, `items` and `pairs`."""
        return 1.5e-5

    def estimate_fitted_bytes(self, users: int, items: int, pairs: int) -> int:
        """Estimate the size of the fitted model, given the numbers of `users`, `items` and `pairs`."""
        return 12 * items


@dataclass(frozen=True)
class Popularity(Baseline):
    """Scores each item by its number of training pairs."""

    def fit(self, problem: Problem) -> Linear:
        return _build_fixed_list(problem, count_item_degrees(problem.train))


@dataclass(frozen=True)
class Trending(Baseline):
    """Scores each item by its number of target rows, with a weight that halves every `half_life` periods."""

    half_life: Positive = DEFAULT_HALF_LIFE

    def fit(self, problem: Problem) -> Linear:
        return _build_fixed_list(problem, problem.histories.rows.compute_trend(problem.train.shape[1], self.half_life))


@dataclass(frozen=True)
class BuyAgain(Baseline):
    """Scores a user's own items by their rows, with a weight that halves every `half_life` periods.

    Trending items resolve ties and fill a short list.
    """

    half_life: Positive = 3.2

    def fit(self, problem: Problem) -> "DecayedHistory":
        trending = Trending().fit(problem)
        return DecayedHistory(
            Linear(trending.columns, trending.bias * (1e-5 / trending.bias.max(initial=1))), self.half_life
        )


@dataclass(frozen=True)
class DecayedHistory:
    """The fitted form of `BuyAgain`."""

    trending: Linear
    half_life: float

    def bind_histories(self, histories: Histories) -> ItemScores:
        """Return the lazily computed scores of the users of `histories`."""
        rows, item_count = histories.rows, histories.matrix.shape[1]
        weights = np.exp2(-rows.compute_ages() / np.float32(self.half_life)) + np.float32(1e-4)
        history, identity = assemble_matrix(rows.offsets, rows.items, weights, item_count), sp.eye_array(item_count)
        return replace(self.trending.bind_histories(histories), history=history, graph=as_csr(identity))


@dataclass(frozen=True, kw_only=True)
class GraphSettings:
    """The settings of a graph that links each item to the items that share its users."""

    neighbours: PositiveInt = 200
    """The number of links kept per item."""
    walk_power: NonNegative = 0.5
    """A shared user adds `user degree ** -walk_power` to a link."""
    source_power: NonNegative = 0.5
    """A link is divided by the degree of the item in the history to this power."""
    target_power: NonNegative = 0.375
    """A link is divided by the degree of the recommended item to this power."""

    def get_graph_entry(self, problem: Problem) -> CacheEntry:
        """Return the cache entry of the links for `problem`, which is shared by every `source_power`."""
        names = "neighbours", "walk_power", "target_power"
        return CacheEntry(problem, "graph", {name: getattr(self, name) for name in names})

    def build_graph(self, problem: Problem) -> sp.csr_array:
        """Return the items x items link weights for `problem`."""
        train, item_count = problem.train, problem.train.shape[1]

        def compute_links() -> tuple[np.ndarray, ...]:
            transitions = normalize_matrix(train, self.walk_power, self.target_power)
            scores = ItemScores(item_count, history=as_csr(train.T), graph=transitions)
            k, items = min(self.neighbours, item_count), np.arange(item_count)
            self_links = Pairs.from_ids(items, items, item_count)
            blocks = [
                build_list_matrix(*rank_items(scores, items[rows], self_links, k, problem.threads), item_count)
                for rows in split_range(item_count, max(_MAX_BLOCK_LINKS // k, 1))
            ]
            return get_csr_arrays(sp.vstack(blocks, format="csr"))

        offsets, columns, values = self.get_graph_entry(problem).get_or_compute(compute_links)
        source_factors = compute_degree_power(count_item_degrees(train), -self.source_power)
        return scale_matrix(assemble_matrix(offsets, columns, values, item_count), source_factors)

    def estimate_graph_memory(self, users: int, items: int, pairs: int) -> int:
        """Estimate the peak bytes of `build_graph`, given the numbers of `users`, `items` and `pairs`."""
        block_links = min(_MAX_BLOCK_LINKS, items * self.neighbours)
        return 24 * self.estimate_link_count(users, items, pairs) + 32 * pairs + 10 * block_links

    def estimate_graph_seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time of `build_graph`, given the numbers of `users`, `items` and `pairs`."""
        walks = 4 * pairs**2 / users
        return 1e-9 * walks + 1.5e-7 * self.estimate_link_count(users, items, pairs) + 1e-8 * items * self.neighbours

    def estimate_walk_seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time to sum one user's links, given the numbers of `users`, `items` and `pairs`."""
        return 2e-9 * min(self.neighbours, items) * pairs / users

    def estimate_link_count(self, users: int, items: int, pairs: int) -> int:
        """Estimate the number of links, given the numbers of `users`, `items` and `pairs`."""
        return min(items * min(self.neighbours, items), 4 * pairs**2 // users)


@dataclass(frozen=True)
class Neighbours(Baseline, GraphSettings):
    """Scores an item by the sum of its links from the user's items. Cosine and RP3beta are special cases."""

    def fit(self, problem: Problem) -> Linear:
        graph, popular = self.build_graph(problem), Popularity().fit(problem)
        popularity_scale = graph.data.min(initial=1) / 1024 / popular.bias.max(initial=1)  # below every link
        return Linear(popular.columns, popular.bias * popularity_scale, graph=graph)

    def memory(self, users: int, items: int, pairs: int) -> int:
        return self.estimate_graph_memory(users, items, pairs)

    def seconds(self, users: int, items: int, pairs: int) -> float:
        return self.estimate_graph_seconds(users, items, pairs)

    def estimate_user_seconds(self, users: int, items: int, pairs: int) -> float:
        return super().estimate_user_seconds(users, items, pairs) + self.estimate_walk_seconds(users, items, pairs)


@dataclass(frozen=True)
class EASE(Baseline):
    """Ridge regression of each item on all the others (Steck, 2019). It inverts the smaller Gram matrix."""

    l2: Positive = 300.0

    def fit(self, problem: Problem) -> Linear:
        train, columns = problem.train, np.arange(problem.train.shape[1])
        bias = np.zeros(len(columns), np.float32)
        if train.shape[1] <= train.shape[0]:
            weights = _invert_gram(train, self.l2, problem.threads)
            weights /= -weights.diagonal().copy()
            np.fill_diagonal(weights, 0)
            return Linear(columns, bias, inputs=weights)
        # With H = X'(XX' + l2)^-1 X the weights are H / (1 - diag H). Their diagonal only scores excluded items.
        transposed = as_csr(train.T)
        inverse = _invert_gram(transposed, self.l2, problem.threads)
        with open_thread_pool(problem.threads) as parallel_map:
            inputs = multiply_sparse(transposed, inverse, parallel_map)
        del inverse
        items, users = transposed.nonzero()
        leverages = np.bincount(items, inputs[items, users], len(columns))
        return Linear(columns, bias, inputs, scale_matrix(transposed, (1 / (1 - leverages)).astype(np.float32)))

    def memory(self, users: int, items: int, pairs: int) -> int:
        side = min(users, items)
        return 4 * side * (side + items * (users < items)) + 2**14 * side + 32 * pairs

    def seconds(self, users: int, items: int, pairs: int) -> float:
        side = min(users, items)
        return 1e-11 * side**3 + 1e-8 * side * items + 4e-10 * side * pairs

    def estimate_user_seconds(self, users: int, items: int, pairs: int) -> float:
        return super().estimate_user_seconds(users, items, pairs) + 3e-9 * items + 4e-10 * pairs * min(items / users, 2)

    def estimate_fitted_bytes(self, users: int, items: int, pairs: int) -> int:
        return 4 * items * min(users, items) + 8 * pairs * (users < items)


def _build_fixed_list(problem: Problem, counts: np.ndarray) -> Linear:
    """Return the model that gives every user the items with the highest `counts`."""
    columns = find_popular_items(counts, FALLBACK_ITEMS + 2 * int(count_user_degrees(problem.train).max(initial=0)))
    return Linear(columns, counts[columns].astype(np.float32))


def _invert_gram(matrix: sp.csr_array, l2: float, thread_count: int) -> np.ndarray:
    """Return the inverse of `matrix.T @ matrix + l2 * I`, computed in place in one dense array."""
    matrix, transposed, side = as_csr(matrix), as_csr(matrix.T), matrix.shape[1]
    gram = np.empty((side, side), np.float32)
    with open_thread_pool(thread_count) as parallel_map:
        parallel_map(lambda rows: (transposed[rows] @ matrix).toarray(out=gram[rows]), split_range(side, 256))
        gram[np.diag_indices(side)] += l2
        invert_in_place(gram, parallel_map)
    return gram

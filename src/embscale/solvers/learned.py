"""The learned teacher, which learns on a held-out part of its own training data how to rank a blend's candidates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from embscale.config.schema import MAIN_K
from embscale.runtime.csr import Pairs
from embscale.runtime.events import PERIOD_FRACTION
from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import open_thread_pool, split_range
from embscale.solvers import network
from embscale.solvers.base import Problem, get_settings
from embscale.solvers.baselines import Baseline
from embscale.solvers.blend import Blend, BlendSettings
from embscale.solvers.cache import CacheEntry
from embscale.solvers.features import BLEND_CANDIDATES, FeatureModel, count_neighbours
from embscale.solvers.histories import Distinct, Histories
from embscale.solvers.matrices import build_matrix
from embscale.solvers.network import Examples, Network, train_network
from embscale.solvers.reranker import Reranker

MAX_FOLDS, MIN_USERS, MAX_USERS = 3, 8000, 24_000
"""Folds are added, up to `MAX_FOLDS`, until they have `MIN_USERS` users with a target. `MAX_USERS` are used at most."""
_BLOCK_USERS = 256
_USER_BYTES = 4 * 50 * 200  # the features of a user's candidates


@dataclass(frozen=True)
class Learned(Baseline, BlendSettings):
    """A network that ranks the candidates of the blend with these settings, from cheap scores and counts.

    It is trained to predict a held-out tenth of the training rows from features of the rest. The features are then
    computed again on all training rows, so no validation or test pair reaches it.
    """

    uses_exact_times = True

    @property
    def blend(self) -> Blend:
        """The blend that supplies candidates and scores."""
        return Blend(**get_settings(self, Blend))

    def fit(self, problem: Problem) -> Reranker:
        weights = self.get_network_entry(problem).get_or_compute(lambda: self._train_network(problem))
        return Reranker(self._build_feature_model(problem), Network(*weights))

    def find_distinct_users(self, histories: Histories) -> Distinct:
        return histories.distinct_rows

    def get_network_entry(self, problem: Problem) -> CacheEntry:
        """Return the cache entry of the network's weights for `problem`."""
        return CacheEntry(problem, "network", get_settings(self) | {"seed": problem.seed})

    def memory(self, users: int, items: int, pairs: int) -> int:
        examples = 2 * _USER_BYTES * min(MAX_USERS, MAX_FOLDS * users)
        return self.blend.memory(users, items, pairs) + 64 * pairs + examples

    def seconds(self, users: int, items: int, pairs: int) -> float:
        return (
            self.blend.seconds(users, items, pairs) + 4e-7 * pairs + self.estimate_learning_seconds(users, items, pairs)
        )

    def estimate_learning_seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time to train the network, given the numbers of `users`, `items` and `pairs`."""
        fold_users = min(users, 0.5 * PERIOD_FRACTION * pairs)
        fold_count = min(MAX_FOLDS, math.ceil(MIN_USERS / max(fold_users, 1)))
        example_users = min(fold_count * fold_users, MAX_USERS)
        steps = min(network.EPOCHS * example_users / network.BATCH_USERS, network.MAX_STEPS)
        folds = fold_count * (self.blend.seconds(users, items, pairs) + 8e-7 * pairs)
        return (
            folds
            + example_users * self.estimate_user_seconds(users, items, pairs)
            + 6e-3 * network.MEMBER_COUNT * steps
        )

    def estimate_user_seconds(self, users: int, items: int, pairs: int) -> float:
        neighbours = min(count_neighbours(users), 8 * pairs / items)
        features = 2e-4 + 8e-9 * neighbours * (BLEND_CANDIDATES + pairs / users) + 5e-10 * items
        return self.blend.estimate_user_seconds(users, items, pairs) + features

    def estimate_fitted_bytes(self, users: int, items: int, pairs: int) -> int:
        neighbours = 8 * min(pairs, items * count_neighbours(users))
        return self.blend.estimate_fitted_bytes(users, items, pairs) + neighbours + 4 * users + 64 * items

    def _build_feature_model(self, problem: Problem) -> FeatureModel:
        return FeatureModel.from_blend(
            self.blend.fit(problem), self.rank, self.source_power, problem.histories, problem.seed
        )

    def _train_network(self, problem: Problem) -> Sequence[np.ndarray]:
        parts, user_count = list[Examples](), 0
        for fold, targets in split_folds(problem):
            users = create_rng(problem.seed, "examples").permutation(np.flatnonzero(targets.counts))
            users = np.sort(users[: MAX_USERS - user_count])
            parts += _build_examples(self._build_feature_model(fold), fold, targets, users)
            if (user_count := user_count + len(users)) >= MIN_USERS:
                break
        if not parts:  # the features of one user, with no target, give the number of features
            no_targets = Pairs.create_empty(problem.train.shape[0])
            parts = _build_examples(self._build_feature_model(problem), problem, no_targets, np.arange(1))
        examples = Examples.concatenate(parts)
        del parts
        return astuple(train_network(examples, problem.seed, problem.threads))


def split_folds(problem: Problem) -> Iterator[tuple[Problem, Pairs]]:
    """Yield up to `MAX_FOLDS` problems made of a part of the rows of `problem`, each with its held-out targets.

    With times, the targets are one tenth of the rows, from the latest back, and the problem has only earlier rows.
    Otherwise they are a random tenth of the pairs, and the problem has all the others.
    """
    rows = problem.histories.rows
    if rows.times is None:
        keys = np.arange(len(rows)) if rows.repeats else rows.users.astype(np.int64) << 32 | rows.items
        indices = np.unique(keys, return_inverse=True)[1]
        folds = create_rng(problem.seed, "folds").integers(round(1 / PERIOD_FRACTION), size=len(rows))[indices]
    else:
        dates = np.quantile(rows.times, 1 - PERIOD_FRACTION * np.arange(MAX_FOLDS, 0, -1), method="higher")
        folds = MAX_FOLDS - np.searchsorted(dates, rows.times, "right")
    for index in range(MAX_FOLDS):
        kept = rows.filter_rows(folds != index if rows.times is None else folds > index)
        targets = rows.filter_rows((folds == index) & (kept.counts > 0)[rows.users]).select_targets().to_pairs()
        if len(targets):
            train = build_matrix(kept.to_pairs(), problem.train.shape[1])
            yield replace(problem, train=train, events=None if problem.events is None else kept), targets


def _build_examples(model: FeatureModel, fold: Problem, targets: Pairs, users: np.ndarray) -> list[Examples]:
    """Return the examples of those of `users` who have one of `targets` among their candidates."""

    def build_block(block: slice) -> Examples:
        candidates, features = model.compute_features(fold.histories, users[block])
        held_out = targets.select_rows(users[block])
        gains = held_out.contains_items(candidates) / held_out.counts.clip(1, MAIN_K)[:, None]
        has_hit = gains.any(1)
        features = np.ascontiguousarray(features[:, has_hit].transpose(1, 2, 0))
        return Examples(features, candidates[has_hit] >= 0, gains[has_hit].astype(np.float32))

    with open_thread_pool(fold.threads) as parallel_map:
        return parallel_map(build_block, split_range(len(users), _BLOCK_USERS))

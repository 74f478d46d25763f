"""Top-K lists of the models with no width. Students learn from the cached lists of all users."""

from collections.abc import Sequence

import numpy as np

from embscale.ranking.top_k import rank_items
from embscale.runtime.csr import Pairs
from embscale.solvers.base import Problem, get_settings
from embscale.solvers.baselines import Baseline, FittedBaseline
from embscale.solvers.cache import CacheEntry


def get_lists_entry(problem: Problem, teacher: Baseline, length: int) -> CacheEntry:
    """Return the cache entry of `compute_teacher_lists` for `problem`, `teacher` and `length`."""
    settings = get_settings(teacher) | {"teacher": type(teacher).__name__, "length": length, "seed": problem.seed}
    return CacheEntry(problem, "lists", settings)


def compute_teacher_lists(
    problem: Problem, teacher: Baseline, length: int, fitted: FittedBaseline | None = None
) -> np.ndarray:
    """Return the top `length` unseen items by `teacher` for each user of its `find_distinct_users`.

    `fitted` is the result of `teacher.fit(problem)`, if the caller has it. The lists are cached.
    """

    def compute_lists() -> Sequence[np.ndarray]:
        scores = (fitted or teacher.fit(problem)).bind_histories(problem.histories)
        users, _ = teacher.find_distinct_users(problem.histories)
        return rank_items(scores, users, problem.seen, length, problem.threads)[:1]

    return get_lists_entry(problem, teacher, length).get_or_compute(compute_lists)[0]


def rank_users(
    problem: Problem, model: Baseline, users: np.ndarray, k: int, excluded: Pairs, cached_length: int = 0
) -> np.ndarray:
    """Return the `k` best items of each of `users` by `model` fitted to `problem`, padded with -1.

    The lists omit `problem.seen` and `excluded`. They are read from cached lists of `cached_length` where possible.
    """
    lists, is_missing = np.full((len(users), k), -1, np.int32), np.ones(len(users), bool)
    if k <= cached_length and (arrays := get_lists_entry(problem, model, cached_length).read_arrays()):
        representatives, indices = model.find_distinct_users(problem.histories)
        cached = arrays[0][indices[users]]
        is_excluded = excluded.select_rows(users).contains_items(cached)
        lists = np.take_along_axis(cached, np.argsort(is_excluded, axis=1, kind="stable")[:, :k], 1)
        is_missing = is_excluded.sum(1) > cached_length - k
        if model.uses_exact_times and problem.events is not None:  # users who share a list differ in those
            is_missing |= representatives[indices[users]] != users
    if is_missing.any():
        scores = model.fit(problem).bind_histories(problem.histories)
        lists[is_missing] = rank_items(scores, users[is_missing], problem.seen | excluded, k, problem.threads)[0]
    return lists

"""Validation NDCG@20, on one fixed sample of the users."""

import numpy as np
import scipy.sparse as sp

from embscale.config.schema import MAIN_K
from embscale.ranking.metrics import compute_ndcg
from embscale.ranking.top_k import ItemScores, rank_items
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng
from embscale.solvers.base import Problem
from embscale.solvers.matrices import count_user_degrees

MAX_TARGETS = 24_000
MAX_SCORES = 4 * 10**8
MIN_USERS = 3_000
MAX_SCORED_ITEMS = 2**16
"""A larger catalogue does not shrink the sample further, since the teacher scores no more items than this."""


class ValidationSample:
    """The `valid` pairs of a sample of the users of `problem`. The sample depends only on the data."""

    def __init__(self, problem: Problem, valid: sp.csr_array) -> None:
        counts = count_user_degrees(valid)
        order = create_rng(0, "validation users").permutation(np.flatnonzero(counts))
        if not len(order):
            raise UserError("No user has a validation item, so models cannot be compared. The search needs more data")
        limit_by_targets = int(np.searchsorted(np.cumsum(counts[order]), MAX_TARGETS)) + 1
        limit_by_scores = MAX_SCORES // min(valid.shape[1], MAX_SCORED_ITEMS)
        self.users = np.sort(order[: max(min(limit_by_targets, limit_by_scores), MIN_USERS)])
        self.population = len(order)
        """The number of users who have a validation item."""
        self.targets = Pairs.from_matrix(valid).select_rows(self.users)
        self.excluded, self.thread_count = problem.seen, problem.threads

    def compute_score(self, scores: ItemScores) -> float:
        """Return the sample's mean NDCG@20 under `scores`."""
        lists, _ = rank_items(scores, self.users, self.excluded, MAIN_K, self.thread_count)
        return float(compute_ndcg(lists, self.targets).mean())

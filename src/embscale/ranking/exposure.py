"""Catalogue coverage and mean item popularity of top-K lists. Narrow models degrade on these first."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from embscale.data.dataset import Dataset
from embscale.runtime.randomness import create_rng

if TYPE_CHECKING:
    from embscale.ranking.ranker import Ranker
    from embscale.ranking.scorer import Scorer

MAX_USERS, MIN_USERS = 10_000, 200
MAX_SCORES = 2**28
"""Complete lists cost far more than accuracy metrics, which can prune users, so a large catalogue gets fewer users."""


def sample_exposure_users(data: Dataset) -> np.ndarray:
    """Return the test users whose lists are measured, in ascending order. The sample depends only on `data`."""
    count = np.clip(MAX_SCORES // data.n_items, MIN_USERS, MAX_USERS)
    return np.sort(create_rng(0, "exposure").permutation(np.flatnonzero(data.test.counts))[:count])


def compute_exposure(lists: np.ndarray, popularity: np.ndarray, top_k: Sequence[int]) -> dict[str, float]:
    """Return the fraction of all items in `lists`, and the mean `popularity` of a listed item, at each of `top_k`."""
    listed = {k: lists[:, :k][lists[:, :k] >= 0] for k in top_k}
    coverage = {f"test_coverage@{k}": len(np.unique(items)) / len(popularity) for k, items in listed.items()}
    return coverage | {
        f"test_popularity@{k}": float(popularity[items].sum() / max(len(items), 1)) for k, items in listed.items()
    }


def measure_exposure(ranker: "Ranker", scorer: "Scorer", data: Dataset, top_k: Sequence[int]) -> dict[str, float]:
    """Return `compute_exposure` for the test lists that `ranker` and `scorer` give the sampled users of `data`."""
    lists, _ = ranker.rank_items(scorer, sample_exposure_users(data), data.get_masks("test"), max(top_k))
    return compute_exposure(lists, data.popularity, top_k)

"""Top-K ranking metrics, in NumPy. A hit is a list position that holds one of the user's targets."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from embscale.runtime.csr import Pairs

METRIC_NAMES = ("ndcg", "recall", "precision", "hit", "mrr", "map")


def list_metric_keys(top_k: Sequence[int]) -> list[str]:
    """Return `name@k` for every metric and each cut-off in `top_k`, in the order of `sum_user_metrics`."""
    return [f"{name}@{k}" for name in METRIC_NAMES for k in top_k]


def compute_user_metrics(hits: np.ndarray, target_counts: np.ndarray, top_k: Sequence[int]) -> NDArray[np.float64]:
    """Return a metrics x users x cut-offs array, in the order of `METRIC_NAMES` and `top_k`.

    `hits` is a users x positions mask, and `target_counts` is each user's number of targets, which must be positive.
    """
    cutoffs, counts, ranks = np.array(top_k), target_counts[:, None], np.arange(1, hits.shape[1] + 1)
    cumulative_hits = hits.cumsum(1)
    hit_counts = cumulative_hits[:, cutoffs - 1]
    return np.stack(
        [
            _compute_ndcg_from_hits(hits, target_counts, cutoffs),
            hit_counts / counts,
            hit_counts / cutoffs,
            hit_counts > 0,
            (hit_counts > 0) / (hits.argmax(1)[:, None] + 1),
            (hits * cumulative_hits / ranks).cumsum(1)[:, cutoffs - 1] / np.minimum(counts, cutoffs),
        ]
    )


def sum_user_metrics(hits: np.ndarray, target_counts: np.ndarray, top_k: Sequence[int]) -> NDArray[np.float64]:
    """Return the sums of `compute_user_metrics` over users, in the order of `list_metric_keys(top_k)`."""
    has_hit = hits.any(1)  # every metric is 0 for the other users
    return np.ravel(compute_user_metrics(hits[has_hit], target_counts[has_hit], top_k).sum(1))


def compute_ndcg(lists: np.ndarray, targets: Pairs) -> NDArray[np.float64]:
    """Return the NDCG of each row of `lists` against the same row of `targets`, which must not be empty."""
    return _compute_ndcg_from_hits(targets.contains_items(lists), targets.counts, np.array([lists.shape[1]]))[:, 0]


def compute_list_metrics(lists: np.ndarray, targets: Pairs, top_k: Sequence[int]) -> dict[str, float]:
    """Return every metric at each cut-off in `top_k`, averaged over the rows of `lists` and `targets`."""
    totals = sum_user_metrics(targets.contains_items(lists), targets.counts, top_k)
    return dict(zip(list_metric_keys(top_k), (totals / len(lists)).tolist(), strict=True))


def find_target_ranks(lists: np.ndarray, targets: Pairs) -> NDArray[np.int32]:
    """Return the 1-based rank of each entry of `targets` in its user's row of `lists`, or 0 if it is not listed."""
    entries, ranks = targets.find_items(lists), np.zeros(len(targets), np.int32)
    users, positions = np.nonzero(entries >= 0)
    ranks[entries[users, positions]] = positions + 1
    return ranks


def build_hits(target_users: np.ndarray, ranks: np.ndarray, user_count: int, k: int) -> NDArray[np.bool_]:
    """Return the `user_count` x `k` mask of hits, given each target's user and its rank from `find_target_ranks`."""
    hits, is_listed = np.zeros((user_count, k), bool), (ranks > 0) & (ranks <= k)
    hits[target_users[is_listed], ranks[is_listed] - 1] = True
    return hits


def compute_metrics_from_ranks(
    targets: Pairs, ranks: np.ndarray, top_k: Sequence[int], mask: np.ndarray | None = None
) -> tuple[np.ndarray, dict[str, NDArray[np.float64]]]:
    """Return the users who have a target, and each metric's values for those users, keyed by `name@k`.

    Args:
        targets: The held-out pairs.
        ranks: The result of `find_target_ranks` for `targets`, from lists of at least `max(top_k)` items.
        top_k: The cut-offs.
        mask: The entries of `targets` that count, by default all. The others stay in the lists as misses.
    """
    kept = slice(None) if mask is None else mask
    users, rows, counts = np.unique(targets.users[kept], return_inverse=True, return_counts=True)
    values = compute_user_metrics(build_hits(rows, ranks[kept], len(users), max(top_k)), counts, top_k)
    return users, dict(zip(list_metric_keys(top_k), np.concatenate(values.transpose(0, 2, 1)), strict=True))


def _compute_ndcg_from_hits(hits: np.ndarray, target_counts: np.ndarray, cutoffs: np.ndarray) -> NDArray[np.float64]:
    discounts = 1 / np.log2(np.arange(hits.shape[1]) + 2)
    ideal = discounts.cumsum()[np.minimum(target_counts[:, None], cutoffs) - 1]
    return np.asarray((hits * discounts).cumsum(1)[:, cutoffs - 1] / ideal)

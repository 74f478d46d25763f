"""Top-K lists from NumPy scores, for the search and for serving."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from embscale.ranking.order import EMPTY_KEY, TieOrder, flip_negative_bits, get_tie_order, pack_keys, unpack_lists
from embscale.runtime.csr import Pairs
from embscale.runtime.threads import open_thread_pool, split_range

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MIN_BLOCK_USERS, MAX_BLOCK_USERS = 128, 512
"""Users per block. With fewer, the matrix product is limited by reading the item vectors."""
BLOCK_SCORES, MAX_BLOCK_SCORES = 2**23, 2**26
"""The preferred number of scores in a block, and the limit, which overrides `MIN_BLOCK_USERS`."""


@dataclass(frozen=True)
class ItemScores:
    """The users x items scores `dense(users) + history[users] @ graph`. Either term may be omitted.

    An item that neither term scores is never listed.
    """

    item_count: int
    dense: Callable[[np.ndarray], np.ndarray] | None = None
    """Maps user indices to a new array with a row per user and a column per item in `columns`."""
    columns: np.ndarray | None = None
    """The distinct items that `dense` scores. None means all items, in order."""
    history: "csr_array | None" = None
    graph: "csr_array | None" = None

    @classmethod
    def from_vectors(cls, users: np.ndarray, items: np.ndarray) -> Self:
        """Return the dot products of the rows of `users` with the rows of `items`."""
        return cls(len(items), lambda rows: users[rows] @ items.T)


def rank_items(
    scores: ItemScores,
    users: np.ndarray,
    excluded: Pairs | None,
    k: int,
    thread_count: int = 1,
    *,
    tie_order: TieOrder | None = None,
    use_numba: bool = True,
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Return the `k` best items of each of `users` and their scores. Short lists are padded with -1 and -inf.

    Args:
        scores: The scores to rank by. An item whose score is NaN or -inf is not listed.
        users: Row indices of `scores` and `excluded`.
        excluded: The pairs to omit from the lists.
        k: The length of each list.
        thread_count: The number of threads. It does not affect the result.
        tie_order: By default, that of a dataset with `scores.item_count` items.
        use_numba: Select with the compiled kernel, which `scores.graph` requires. The NumPy selection gives the same
            lists, and avoids an import that takes longer than serving one user.
    """
    if scores.graph is not None and not use_numba:
        raise ValueError("scores.graph requires use_numba=True")
    tie_order, users = tie_order or get_tie_order(scores.item_count), np.array(users, np.int64)
    columns = np.arange(scores.item_count if scores.dense else 0) if scores.columns is None else scores.columns
    column_indices = np.full(scores.item_count, -1)
    column_indices[columns] = np.arange(len(columns))
    priorities = tie_order.priorities.astype(np.int64, copy=False)
    column_priorities = priorities[columns]
    lists, list_scores = np.empty((len(users), k), np.int32), np.empty((len(users), k), np.float32)
    if use_numba:
        from embscale.ranking import kernels

    def rank_block(rows: slice) -> None:
        block = users[rows]
        dense = np.require(scores.dense(block) if scores.dense else np.empty((len(block), 0)), np.float32, ("C", "W"))
        pairs = Pairs.create_empty(len(block)) if excluded is None else excluded.select_rows(block)
        if use_numba:
            keys = np.full((len(block), k), EMPTY_KEY)
            exclusions = pairs.offsets, pairs.items.astype(np.int32, copy=False)
            kernels.select_keys(block, dense, column_indices, priorities, column_priorities, *graph, *exclusions, keys)
        else:
            pair_columns = column_indices[pairs.items]
            dense[pairs.users[pair_columns >= 0], pair_columns[pair_columns >= 0]] = -np.inf
            keys = _select_keys(dense, column_priorities, k)
        lists[rows], list_scores[rows] = unpack_lists(keys, tie_order)

    graph = kernels.get_graph_arguments(scores.history, scores.graph) if use_numba else ()
    blocks = split_range(len(users), _choose_block_size(len(columns)))
    if len(blocks) == 1 and not use_numba:  # a single request is fastest on BLAS's own threads
        rank_block(blocks[0])
    else:
        with open_thread_pool(thread_count) as parallel_map:
            parallel_map(rank_block, blocks)
    return lists, list_scores


def find_popular_items(degrees: np.ndarray, count: int, tie_order: TieOrder | None = None) -> np.ndarray:
    """Return the `count` items with the highest non-zero `degrees`, best first, with ties resolved by `tie_order`."""
    priorities = (tie_order or get_tie_order(len(degrees))).priorities
    return np.lexsort((priorities, degrees))[::-1][: min(count, int(np.count_nonzero(degrees)))].copy()


def _choose_block_size(column_count: int) -> int:
    preferred = min(max(BLOCK_SCORES // (column_count + 1), MIN_BLOCK_USERS), MAX_BLOCK_USERS)
    return min(preferred, MAX_BLOCK_SCORES // (column_count + 1) + 1)


def _select_keys(scores: np.ndarray, priorities: np.ndarray, k: int) -> NDArray[np.int64]:
    """Return the `k` highest keys in each row of `scores`, whose columns have these `priorities`.

    The columns are divided into groups. The k-th highest group maximum is a lower bound on the k-th highest score, so
    two vectorized passes leave little more than `k` candidates to sort.
    """
    (row_count, column_count), lowest = scores.shape, np.finfo(np.float32).min
    bounds = np.full((row_count, 1), lowest)
    if column_count > k:
        group_count = min(column_count, max(8 * k, column_count // 64))
        grouped = scores[:, : column_count - column_count % group_count].reshape(row_count, -1, group_count)
        bounds = np.partition(np.fmax(grouped.max(1), lowest), -k)[:, -k, None]  # fmax also replaces NaN
    rows, columns = np.divmod(np.flatnonzero(scores >= bounds), max(column_count, 1))
    bits = flip_negative_bits((scores[rows, columns] + np.float32(0)).view(np.int32))
    counts = np.bincount(rows, minlength=row_count)
    keys = np.full((row_count, counts.max(initial=k)), EMPTY_KEY)
    keys[np.arange(keys.shape[1]) < counts[:, None]] = pack_keys(bits.astype(np.int64), priorities[columns])
    return np.partition(keys, -k)[:, -k:]

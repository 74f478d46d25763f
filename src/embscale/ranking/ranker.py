"""Top-K lists of a torch `Scorer` over the full catalogue, on a CPU or a GPU."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops import tiling
from embscale.ops.kernel import compile_kernel, prange, uses_cpu_kernels
from embscale.ops.transfer import upload_arrays
from embscale.ranking.kernels import push_scores
from embscale.ranking.metrics import find_target_ranks
from embscale.ranking.order import EMPTY_KEY, flip_negative_bits, get_tie_order, pack_keys, unpack_lists, unpack_scores
from embscale.ranking.scorer import Scorer
from embscale.runtime.csr import Pairs
from embscale.runtime.jit import FAST_OPTIONS, jit

FIRST_SCAN_ITEMS = 128
"""The number of items scanned before users are first pruned. Pruning then repeats at doubling intervals."""

_MIN_BLOCK_USERS = 64  # with fewer, a block would span so many items that gathering their rows exhausted memory
_COUNTED_ITEMS = 128  # between two checks of whether a target is already beyond the list
_PRUNING_TOLERANCE = 1e-3  # targets are also scored separately, so a threshold is only exact up to rounding


class Ranker:
    """Scans the items in blocks, in descending order of `popularity`, and keeps each user's K highest keys."""

    def __init__(self, popularity: NDArray[np.int64]) -> None:
        self.n_items, self.tie_order = len(popularity), get_tie_order(len(popularity))
        self.scan_order = np.argsort(-popularity, kind="stable")
        self.scan_indices = np.argsort(self.scan_order)
        self.scan_priorities = self.tie_order.priorities[self.scan_order]

    def rank_items(
        self, scorer: Scorer, users: NDArray[np.int64], excluded: Sequence[Pairs], k: int
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Return the `k` best items of each of `users` outside `excluded`, and their scores by `scorer`.

        Short lists are padded with -1 and -inf.
        """
        return self._scan_items(scorer, users, excluded, k, None)

    def rank_targets(
        self, scorer: Scorer, users: NDArray[np.int64], excluded: Sequence[Pairs], targets: Pairs, k: int
    ) -> NDArray[np.int32]:
        """Return `find_target_ranks` for the lists of `rank_items`. `targets` has a non-empty row per entry of `users`.

        If hits are rare or scores are expensive, a user is pruned as soon as `k` items outscore all their targets.
        """
        has_few_targets = len(targets) * 200 < len(users) * self.n_items
        should_prune = self.n_items > 4 * FIRST_SCAN_ITEMS and (has_few_targets or scorer.head is not None)
        fits_one_block = 0 < len(users) * self.n_items <= tiling.MAX_SCORES[False]
        if fits_one_block and not should_prune and uses_cpu_kernels(scorer.blocks[0]):
            return self._count_ranks(scorer, users, excluded, targets, k)
        thresholds = _score_best_targets(scorer, users, targets) if should_prune else None
        return find_target_ranks(self._scan_items(scorer, users, excluded, k, thresholds)[0], targets)

    def _count_ranks(
        self, scorer: Scorer, users: NDArray[np.int64], excluded: Sequence[Pairs], targets: Pairs, k: int
    ) -> NDArray[np.int32]:
        """Return the result of `rank_targets` by counting the items ahead of each target, which needs no lists."""
        scores = scorer.score_grid(torch.from_numpy(users), torch.from_numpy(self.scan_order)).float().numpy()
        for pairs in (part.select_rows(users) for part in excluded):
            scores[pairs.users, self.scan_indices[pairs.items]] = np.nan
        priorities, columns = self.scan_priorities.astype(np.int32), self.scan_indices[targets.items]
        return np.asarray(_count_items_ahead(scores, priorities, targets.users, columns, k))

    def _scan_items(
        self, scorer: Scorer, users: NDArray[np.int64], excluded: Sequence[Pairs], k: int, thresholds: np.ndarray | None
    ) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        device, pairs = scorer.device, reduce(or_, (part.select_rows(users) for part in excluded))
        keys = torch.full((len(users), k), EMPTY_KEY, device=device)
        rows, start = np.arange(len(users)), 0
        while start < self.n_items and len(rows):
            capacity = tiling.MAX_SCORES[device.type == "cuda"] // max(len(rows), _MIN_BLOCK_USERS)
            stop = start + max(min(capacity, self.n_items if thresholds is None else start), FIRST_SCAN_ITEMS)
            block_users, items, priorities = (
                torch.from_numpy(part).to(device)
                for part in (users[rows], self.scan_order[start:stop], self.scan_priorities[start:stop])
            )
            self._push_block(keys, rows, scorer.score_grid(block_users, items).float(), priorities, pairs, start)
            if thresholds is not None:
                lowest, highest = unpack_scores(torch.stack(keys.aminmax(dim=1)).cpu().numpy()[:, rows])
                margins = _PRUNING_TOLERANCE * (np.abs(highest) + np.abs(thresholds[rows]))
                rows = rows[~(lowest > thresholds[rows] + margins)]
            start = stop
        return unpack_lists(keys.cpu().numpy(), self.tie_order)

    def _push_block(
        self, keys: Tensor, rows: NDArray[np.int64], scores: Tensor, priorities: Tensor, excluded: Pairs, start: int
    ) -> None:
        """Merge `scores`, whose first column is item `scan_order[start]`, into `keys[rows]`, without `excluded`."""
        if uses_cpu_kernels(scores):
            exclusions = excluded.offsets, excluded.items, self.scan_indices, start
            _push_rows(torch.get_num_threads(), keys, rows, scores, priorities, *exclusions)
            return
        pairs, k = excluded.select_rows(rows), keys.shape[1]
        columns = self.scan_indices[pairs.items] - start
        in_block = (columns >= 0) & (columns < scores.shape[1])
        indices = [part.astype(np.int32) for part in (rows, pairs.users[in_block], columns[in_block])]
        device_rows, *excluded_entries = upload_arrays(indices, scores.device)
        scores.index_put_(tuple(excluded_entries), scores.new_full((), -torch.inf))
        scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf).add_(0.0)  # the addition turns -0.0 into 0.0
        block_keys = pack_keys(flip_negative_bits(scores.view(torch.int32)).long(), priorities)
        best_keys = block_keys.topk(min(k, scores.shape[1]), sorted=False).values
        keys[device_rows] = torch.cat([keys[device_rows], best_keys], 1).topk(k, sorted=False).values


@compile_kernel
def _push_rows(
    thread_count: int, heaps: Any, rows: Any, scores: Any, priorities: Any,
    offsets: Any, excluded: Any, scan_indices: Any, start: int,
) -> None:  # fmt: skip
    for i in prange(len(rows)):
        row = scores[i]
        for item in excluded[offsets[rows[i]] : offsets[rows[i] + 1]]:
            if 0 <= scan_indices[item] - start < len(row):
                row[scan_indices[item] - start] = np.nan
        push_scores(row, priorities, heaps[rows[i]])


@jit(**FAST_OPTIONS)
def _count_items_ahead(scores: Any, priorities: Any, rows: Any, columns: Any, k: int) -> Any:
    """Return the 1-based rank of each entry (`rows`, `columns`) in its row of `scores`, or 0 if it is above `k`."""
    ranks = np.empty(len(rows), np.int32)
    for i in range(len(rows)):
        score, priority = scores[rows[i], columns[i]], priorities[columns[i]]
        rank, start = np.int32(1 if score > -np.inf else k + 1), 0
        while rank <= k and start < len(priorities):
            others, other_priorities = scores[rows[i], start : start + _COUNTED_ITEMS], priorities[start:]
            for j in range(len(others)):
                rank = np.int32(rank + ((others[j] > score) | (others[j] == score) & (other_priorities[j] > priority)))
            start += _COUNTED_ITEMS
        ranks[i] = rank if rank <= k else 0
    return ranks


def _score_best_targets(scorer: Scorer, users: NDArray[np.int64], targets: Pairs) -> np.ndarray:
    """Return each user's highest score among their `targets`."""
    pairs = torch.from_numpy(np.stack([users[targets.users], targets.items])).to(scorer.device)
    chunk_size = min(tiling.MAX_SCORES[pairs.is_cuda] // scorer.block_width + 1, tiling.MAX_RANKED_USERS)
    scores = torch.cat([scorer.score_pairs(*chunk) for chunk in pairs.split(chunk_size, 1)])
    return np.maximum.reduceat(scores.cpu().numpy(), targets.offsets[:-1])

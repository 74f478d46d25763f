"""Scores of users against items, from column blocks of final embeddings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops import tiling
from embscale.ops.group import ProcessGroup
from embscale.ops.kernel import uses_cpu_kernels
from embscale.ops.products import matmul
from embscale.ops.scores import Triples, pair_scores
from embscale.ops.transfer import upload_arrays
from embscale.runtime import threads

_MAX_CONCATENATED_COLUMNS = 1024


@dataclass(frozen=True)
class Head:
    """A non-linear term of the score, which depends on each node through a short feature vector."""

    features: Callable[[Tensor, bool], Tensor]
    """Maps node indices, and whether they are items, to their features."""
    combine: Callable[[Tensor, Tensor], Tensor]
    """Maps user and item features, which broadcast against each other, to scores."""
    add_grid: Callable[[Tensor, Tensor, Tensor], None] | None = None
    """A faster way on a CPU to add `combine` of all pairs to a users x items matrix, given it and their features."""


@dataclass(frozen=True)
class Scorer:
    """A model's scores: the dot product over all blocks and devices, plus the term of `head` if there is one."""

    blocks: Sequence[Tensor]
    """The column blocks, each with the user rows followed by the item rows."""
    n_users: int
    columns: ProcessGroup = ProcessGroup()  # noqa: RUF009 (it is frozen)
    weights: Sequence[Tensor] | None = None
    """A factor on each column, per block."""
    head: Head | None = None

    @property
    def device(self) -> torch.device:
        return self.blocks[0].device

    @property
    def block_width(self) -> int:
        return self.blocks[0].shape[1]

    @property
    def is_dot_product(self) -> bool:
        return self.head is None and self.weights is None

    def score_grid(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the `users` x `items` scores."""
        # Each product makes a pass over all the scores, so on a CPU narrow blocks are concatenated first.
        max_columns = min(len(users), len(items), _MAX_CONCATENATED_COLUMNS)
        group_size = max(max_columns // self.block_width, 1) if users.is_cpu else 1
        nodes, scores = items + self.n_users, None
        for group in tiling.split_slice(slice(0, len(self.blocks)), group_size):
            left = _concatenate_blocks([self._gather_users(index, users) for index in range(group.start, group.stop)])
            right = _concatenate_blocks([block.index_select(0, nodes) for block in self.blocks[group]])
            scores = matmul(left, right.T, scores, add=scores is not None)
            del left, right
        assert scores is not None
        self.columns.sum_(scores)
        if self.head:
            self._add_head(self.head, scores, self.head.features(users, False), self._item_features[items])
        return scores

    def score_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        """Return the score of each pair `(users[i], items[i])`."""
        scores = self.blocks[0].new_zeros(len(users))
        for index, block in enumerate(self.blocks):
            scores += torch.linalg.vecdot(self._gather_users(index, users), block.index_select(0, items + self.n_users))
        self.columns.sum_(scores)
        if self.head:
            scores += self.head.combine(self.head.features(users, False), self._item_features[items])
        return scores

    def score_triples(self, ids: NDArray[np.int32]) -> Tensor:
        """Return the 2 x n scores of the 3 x n node indices `ids`. Unlike `score_pairs`, it copies no rows on a CPU."""
        triples = Triples.from_rows(ids, len(self.blocks[0]), self.device)
        scores = self.blocks[0].new_zeros(2, ids.shape[1])
        for index, block in enumerate(self.blocks):
            scores += pair_scores(block, triples, self.weights[index] if self.weights else None)
        self.columns.sum_(scores)
        if self.head:
            users, user_indices = upload_arrays(
                [part.astype(np.int32) for part in np.unique(ids[0], return_inverse=True)], self.device
            )
            items = self._item_features[triples.rows[1:] - self.n_users]
            scores += self.head.combine(self.head.features(users, False)[user_indices], items)
        return scores

    def _add_head(self, head: Head, scores: Tensor, users: Tensor, items: Tensor) -> None:
        if head.add_grid and uses_cpu_kernels(scores) and len(users) >= tiling.MIN_GRID_USERS:
            head.add_grid(scores, users, items)
            return
        pairs = tiling.MAX_PAIRS[scores.is_cuda]
        bands = tiling.split_slice(slice(0, len(items)), pairs)
        height = max(pairs // len(items), 1)
        tiles = [(rows, band) for band in bands for rows in tiling.split_slice(slice(0, len(users)), height)]

        def add_tiles(shard: Sequence[tuple[slice, slice]]) -> None:
            for rows, band in shard:
                scores[rows, band].add_(head.combine(users[rows, None], items[band]))

        threads.run_shards(add_tiles, threads.split_tasks(tiles, threads.count_shards(len(tiles), self.device)))

    def _gather_users(self, index: int, users: Tensor) -> Tensor:
        rows = self.blocks[index].index_select(0, users)
        return rows.mul_(self.weights[index]) if self.weights else rows

    @cached_property
    def _item_features(self) -> Tensor:
        assert self.head
        items = torch.arange(self.n_users, len(self.blocks[0]), device=self.device)
        return torch.cat([self.head.features(part, True) for part in items.split(2**14)])


def _concatenate_blocks(blocks: Sequence[Tensor]) -> Tensor:
    return blocks[0] if len(blocks) == 1 else torch.cat(tuple(blocks), 1)

"""One step's samples, as a block model sees them. A sample is a triple of a user, a positive item and a negative."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops.scores import Triples


class SharedNegatives(NamedTuple):
    """The rows of a step whose samples share their negatives: distinct users, then negatives, then positives."""

    users: slice
    negatives: slice
    samples: Tensor
    """2 x n: the index of each sample's user and positive among those rows."""
    rows: Tensor
    """The rows as indices into the batch's `nodes`."""

    @classmethod
    def from_pairs(cls, pairs: np.ndarray, negatives: np.ndarray, device: torch.device) -> Self:
        """Collect the rows of the 2 x n (user, positive) `pairs` and of the `negatives`, on `device`."""
        (users, user), (items, item) = (np.unique(side, return_inverse=True) for side in pairs)
        end = len(users) + len(negatives)
        arrays = np.stack([user, item + end]), np.concatenate([users, negatives, items])
        samples, rows = (torch.from_numpy(array).to(device, non_blocking=True) for array in arrays)
        return cls(slice(0, len(users)), slice(len(users), end), samples, rows)


@dataclass(frozen=True)
class Batch:
    """The samples of one step. A positive with k negatives is k consecutive samples."""

    step: int
    """The number of batches before this one."""
    optimizer_step: int
    """The number of optimizer steps so far. It is below `step` under gradient accumulation."""
    negative_count: int
    """The k of `protocol.negatives`."""
    all_ids: NDArray[np.int32]
    """3 x n: each user, positive and negative as node numbers, with items after users, over all replicas."""
    all_indices: NDArray[np.int32]
    """`all_ids` as indices into `nodes`."""
    replica_slice: slice
    """The samples that this replica takes."""
    nodes: Tensor | None
    """The distinct nodes of the whole batch, if the step works on those rows only. None stands for all nodes."""
    triples: Triples
    """`ids` as indices into `nodes`."""
    shared_negatives: SharedNegatives | None

    @property
    def ids(self) -> NDArray[np.int32]:
        """This replica's slice of `all_ids`."""
        return self.all_ids[:, self.replica_slice]

    @property
    def size(self) -> int:
        """The number of samples over all replicas."""
        return int(self.all_ids.shape[1])

    def group_by_positive(self, values: Tensor) -> Tensor:
        """Reshape per-sample `values` so that the last axis runs over positives.

        With k > 1, a value per triple becomes k x n. Two rows, for positives and negatives, become (1 + k) x n, in
        which each positive counts once.
        """
        k = self.negative_count
        if k == 1:
            return values
        by_negative = values.unflatten(-1, (values.shape[-1] // k, k)).transpose(-1, -2)
        return by_negative if values.ndim == 1 else torch.cat([by_negative[0, :1], *by_negative[1:]])

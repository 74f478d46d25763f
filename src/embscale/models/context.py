"""What a model is built from, besides its own settings."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from embscale.data.dataset import Dataset
from embscale.models.batch import Batch, SharedNegatives
from embscale.models.objectives import Objective
from embscale.ops.graph import Graph
from embscale.ops.group import ProcessGroup
from embscale.ops.init import Initializer
from embscale.ops.rows import renumber_rows
from embscale.ops.scores import Triples
from embscale.ops.transfer import upload_arrays


@dataclass(frozen=True)
class Context:
    """A model's data, width, seed, objective and layout on devices."""

    data: Dataset
    dim: int
    seed: int
    tile: int
    """Columns per block."""
    few_rows: bool = False
    """Whether a step works on its batch's rows only."""
    base_dim: int | None = None
    """The width whose learning rates and initial weights are scaled to `dim`. By default nothing is scaled."""
    init_scale: float = 1.0
    objective: Objective = field(default_factory=Objective)
    columns: ProcessGroup = field(default_factory=ProcessGroup)
    """The devices that divide the columns."""
    replicas: ProcessGroup = field(default_factory=ProcessGroup)
    """The devices that divide each batch."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32

    @property
    def nodes(self) -> int:
        """The number of users and items."""
        return self.data.n_users + self.data.n_items

    @property
    def init_dim(self) -> int:
        """The width that a model should compute its initial scales for."""
        return self.base_dim or self.dim

    @cached_property
    def graph(self) -> Graph:
        """The normalised training graph, on `device`."""
        return Graph.from_pairs(self.data.train, self.data.n_items, self.dtype, self.device)

    def xavier(self, kind: Literal["normal", "uniform"]) -> tuple[Initializer, Initializer]:
        """Return Xavier initializers of type `kind` for a table's users and items, with separate fans."""
        users, items = (Initializer.xavier(n, self.init_dim, kind) for n in (self.data.n_users, self.data.n_items))
        return users, items

    def build_batch(self, ids: NDArray[np.int32], step: int, optimizer_step: int) -> Batch:
        """Return a block model's batch.

        Args:
            ids: (2 + k) x n node numbers: users, positives and k rows of negatives, for all replicas.
            step: The number of batches so far.
            optimizer_step: The number of optimizer steps so far.
        """
        shared_items = self.objective.draw_shared_negatives(self.seed, step, self.data.n_items)
        shared_rows = ids[0, :0] if shared_items is None else (shared_items + self.data.n_users).astype(np.int32)
        if shared_items is not None:
            ids = ids[[0, 1, 1]]  # so that no row is read for a sample's own negative
        k, positives = len(ids) - 2, self.replicas.get_shard_slice(ids.shape[1])
        if k > 1:
            ids = np.vstack([ids[:2].repeat(k, 1), ids[2:].T.ravel()])
        replica_slice = slice(positives.start * k, positives.stop * k)

        nodes, row_count, indices = None, self.nodes, ids
        if self.few_rows:
            distinct, indices = renumber_rows(shared_rows, ids, self._renumbering_slots)
            (nodes,), row_count = upload_arrays([distinct], self.device), len(distinct)
            shared_rows = np.arange(len(shared_rows), dtype=np.int32)
        local = indices[:, replica_slice]
        shared = None if shared_items is None else SharedNegatives.from_pairs(local[:2], shared_rows, self.device)
        triples = Triples.from_rows(local, row_count, self.device)
        return Batch(step, optimizer_step, k, ids, indices, replica_slice, nodes, triples, shared)

    @cached_property
    def _renumbering_slots(self) -> NDArray[np.int32]:
        return np.full(self.nodes, -1, np.int32)

"""The normalised user-item graph, and the subgraphs that a batch's rows depend on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from embscale.ops.rows import renumber_rows
from embscale.ops.sparse import SparseMatrix
from embscale.runtime.csr import Pairs

_REPEATS = 16  # edges to a node that is reached, beyond which it is not worth counting those nodes


class Layer(NamedTuple):
    """The sparse matrix of one layer of propagation."""

    forward: SparseMatrix
    backward: SparseMatrix
    """The transpose."""


class Graph:
    """D^-1/2 A D^-1/2 over the users followed by the items. A node with no edge has a row of zeros."""

    def __init__(self, adjacency: sparse.csr_array, dtype: torch.dtype, device: torch.device) -> None:
        degrees = np.diff(adjacency.indptr)
        scale = np.maximum(degrees, 1) ** -0.5
        values = torch.from_numpy(np.repeat(scale, degrees) * scale[adjacency.indices]).to(dtype).numpy()
        self.matrix = sparse.csr_array((values, adjacency.indices, adjacency.indptr), adjacency.shape)
        self.dtype, self.device = dtype, device
        whole = SparseMatrix.from_scipy(self.matrix, device)
        self.layer = Layer(whole, whole)

    @classmethod
    def from_pairs(cls, pairs: Pairs, n_items: int, dtype: torch.dtype, device: torch.device) -> Self:
        """Return the graph of the user-item `pairs`."""
        return cls(_build_adjacency(_build_bipartite_matrix(pairs, n_items, np.ones(len(pairs), bool))), dtype, device)

    def build_subgraph(self, pairs: Pairs, kept: NDArray[np.bool_]) -> "Graph":
        """Return the graph of the `pairs` that the mask `kept` selects, normalised by its own degrees."""
        n_items = self.matrix.shape[0] - (len(pairs.offsets) - 1)
        return Graph(_build_adjacency(_build_bipartite_matrix(pairs, n_items, kept)), self.dtype, self.device)


def _build_bipartite_matrix(pairs: Pairs, n_items: int, kept: NDArray[np.bool_]) -> sparse.csr_array:
    offsets = np.concatenate([[0], np.cumsum(kept)])[pairs.offsets].astype(np.int32)
    items = pairs.items[kept]
    return sparse.csr_array((np.ones(len(items), bool), items, offsets), (len(offsets) - 1, n_items))


def _build_adjacency(by_user: sparse.csr_array) -> sparse.csr_array:
    by_item, nodes = by_user.tocsc(), sum(by_user.shape)
    offsets = np.concatenate([by_user.indptr, by_item.indptr[1:] + by_user.nnz])
    columns = np.concatenate([by_user.indices + by_user.shape[0], by_item.indices])
    return sparse.csr_array((np.ones(len(columns), bool), columns, offsets), (nodes, nodes))


@dataclass(frozen=True)
class Route:
    """The sparse products that propagate a table's `inputs` rows through some layers to its `outputs` rows.

    None means all rows. Each intermediate result holds either all rows, or a subset that begins with the outputs.
    """

    layers: Sequence[Layer]
    nodes: int
    inputs: Tensor | None = None
    outputs: Tensor | None = None

    @cached_property
    def is_symmetric(self) -> bool:
        """Whether the route equals its transpose, which holds if every layer is the same complete graph."""
        return self.outputs is None and all(layer is self.layers[0] for layer in self.layers)

    @classmethod
    def from_graphs(
        cls, graphs: Sequence[Graph], nodes: int, outputs: Tensor | None = None, whole_table: bool = False
    ) -> Self:
        """Return the route through `graphs` to the rows `outputs`.

        Going backwards from the outputs, each layer is restricted to the rows that the next one reads, as long as those
        are few. `whole_table` makes the inputs all rows, for a model that reads them anyway.
        """
        layers = [graph.layer for graph in graphs]
        if outputs is None:
            return cls(layers, nodes)
        rows, slots = outputs.numpy(), np.full(nodes, -1, np.int32)
        for depth, graph in reversed(list(enumerate(graphs))):
            part = graph.matrix[rows]
            # Reading and updating a table's rows apart costs far more per row than a pass over all of it.
            max_rows = nodes // 3 if depth else 0 if whole_table else nodes // 8
            if is_sparse := part.nnz < _REPEATS * max_rows:
                reached, columns = renumber_rows(rows, part.indices.astype(np.int32, copy=False), slots)
                is_sparse = len(reached) < max_rows
            if is_sparse:
                part = sparse.csr_array((part.data, columns, part.indptr), (len(rows), len(reached)))
            layers[depth] = Layer(
                SparseMatrix.from_scipy(part, graph.device), SparseMatrix.from_scipy(part.T.tocsr(), graph.device)
            )
            if not is_sparse:
                return cls(layers, nodes, None, outputs)
            rows = reached
        return cls(layers, nodes, torch.from_numpy(rows), outputs)

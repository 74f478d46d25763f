"""SimGCL (Yu et al., 2022): LightGCN without layer 0, with a contrastive loss between two noisy views."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embscale.config.section import NonNegative, Positive, PositiveInt
from embscale.models.base import Batch, Block, Context, Parts, Sums
from embscale.models.lightgcn import LightGCN
from embscale.models.weights import Columns
from embscale.ops.graph import Graph
from embscale.ops.infonce import Contrast, compute_info_nce_
from embscale.ops.scores import pair_scores
from embscale.runtime.randomness import create_rng

DIRECTIONS = 1024
"""The number of noise vectors that an epoch draws. In each step, view and layer a row takes one of them at random,
since drawing every row's noise anew would take longer than the step."""


class SimGCL(LightGCN):
    """LightGCN with a contrastive loss between two views that add noise of length `radius` in each layer."""

    def __init__(
        self, context: Context, layers: PositiveInt, radius: NonNegative, temperature: Positive, ssl_weight: NonNegative
    ) -> None:
        super().__init__(context, layers)
        self.radius, self.temperature, self.ssl_weight = radius, temperature, ssl_weight

    def begin_epoch(self, epoch: int) -> None:
        context = self.context
        uniform = create_rng(context.seed, "directions", epoch).random((DIRECTIONS, context.dim), np.float32)
        directions = F.normalize(torch.from_numpy(uniform).to(context.dtype)) * self.radius
        self.directions = {c.start: directions[:, c].contiguous().to(context.device) for c in self.weights.columns}

    def begin_step(self, batch: Batch) -> None:
        """Contrast each distinct user of the whole `batch` with the others, and each positive item likewise.

        The noise reaches every row, so no layer can be restricted to the batch's rows.
        """
        context, sides = self.context, [np.unique(side) for side in batch.all_ids[:2]]
        local = [np.arange(len(side))[context.replicas.get_shard_slice(len(side))] for side in sides]
        self.candidates = self._to_device(np.concatenate(sides))
        self.anchors = self._to_device(np.concatenate([side[index] for side, index in zip(sides, local, strict=True)]))
        anchors, candidates = ((slice(0, len(a)), slice(len(a), len(a) + len(b))) for a, b in (local, sides))
        self.contrasts = []
        for anchor_rows, candidate_rows, targets, side in zip(anchors, candidates, local, sides, strict=True):
            weights = self._to_device(np.full(len(targets), 1 / len(side))).to(context.dtype)
            self.contrasts.append(Contrast(anchor_rows, candidate_rows, self._to_device(targets), weights))
        shape = 2, len(self.graphs), context.nodes
        self.direction_indices = self._to_device(
            create_rng(context.seed, "picks", batch.step).integers(DIRECTIONS, size=shape)
        )

    def block_sums(self, block: Block, batch: Batch) -> Parts:
        final, table = self.embed(block), block.table("embedding").detach()
        directions = self.directions[block.columns.start]

        def compute_view(indices: Tensor, rows: Tensor) -> Columns:
            values = _compute_layer_mean(table, self.graphs, [directions.index_select(0, layer) for layer in indices])
            plain = final.index_select(0, rows)  # the noise is a constant, so a view has the plain rows' gradient
            return Columns(plain + (values.index_select(0, rows) - plain.detach()))

        return {
            "scores": pair_scores(final if batch.nodes is None else final.index_select(0, batch.nodes), batch.triples),
            "anchors": compute_view(self.direction_indices[0], self.anchors),
            "candidates": compute_view(self.direction_indices[1], self.candidates),
        }

    def loss(self, sums: Sums, batch: Batch) -> Tensor:
        columns = self.context.columns
        contrast = compute_info_nce_(sums["anchors"], sums["candidates"], self.contrasts, self.temperature, columns)
        return super().loss(sums, batch) + self.ssl_weight * contrast

    def embed(self, block: Block) -> Tensor:
        return _LayerMean.apply(block.table("embedding"), self.graphs)

    def _to_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self.context.device, non_blocking=True)


def _compute_layer_mean(stage: Tensor, graphs: Sequence[Graph], noise: Sequence[Tensor] = ()) -> Tensor:
    """Return the mean of layers 1 to L of propagating `stage`. Each layer's `noise` takes the signs of its rows."""
    total = torch.zeros_like(stage)
    for depth, graph in enumerate(graphs):
        stage = graph.layer.forward @ stage
        total += stage.addcmul_(stage.sign(), noise[depth]) if noise else stage
    return total.div_(len(graphs))


class _LayerMean(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, graphs: Sequence[Graph]) -> Tensor:
        ctx.graphs = graphs
        return _compute_layer_mean(table.detach(), graphs)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _compute_layer_mean(upstream.contiguous(), ctx.graphs), None  # the matrix is symmetric

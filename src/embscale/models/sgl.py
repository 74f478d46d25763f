"""Self-supervised graph learning (Wu et al., 2021), as in the paper's section 4.4.

    loss = sum of -log sigmoid(positive - negative)  +  ssl_weight * sum of InfoNCE(z', z'')

The scores come from LightGCN on the training graph. z' and z'' are LightGCN's embeddings on two augmented views, which
are drawn anew each epoch. InfoNCE contrasts each user and positive item of the batch in the first view with all users,
or all items, in the second.
"""

from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from embscale.config.section import NonNegative, Positive, PositiveInt, Rate
from embscale.models.base import Batch, Block, Context, Parts, Sums
from embscale.models.lightgcn import LightGCN
from embscale.models.weights import Columns
from embscale.ops.graph import Graph, Route
from embscale.ops.infonce import build_contrasts, compute_info_nce_
from embscale.ops.propagate import propagate_embeddings
from embscale.ops.scores import pair_scores
from embscale.runtime.randomness import create_rng

Augmentation = Literal["edge_dropout", "node_dropout", "random_walk", "feature_masking", "edge_dropout+feature_masking"]


class View(NamedTuple):
    """One augmented copy of the graph and the features."""

    graphs: list[Graph]
    """The graph of each layer."""
    kept_columns: Tensor | None = None
    """The mask of the columns that feature masking keeps."""

    def mask_features(self, table: Tensor, block: Block) -> Tensor:
        """Return `table`, which holds the columns of `block`, with the masked columns zeroed."""
        return table if self.kept_columns is None else table * self.kept_columns[block.columns]


class SGL(LightGCN):
    """LightGCN with a contrastive loss between two views, each of which loses `drop_ratio` of what `augment` names."""

    reduction = "sum"
    lr_multiplier = 2.0

    def __init__(
        self,
        context: Context,
        layers: PositiveInt,
        augment: Augmentation,
        drop_ratio: Rate,
        temperature: Positive,
        ssl_weight: NonNegative,
    ) -> None:
        super().__init__(context, layers)
        self.augment, self.drop_ratio = augment, drop_ratio
        self.temperature, self.ssl_weight = temperature, ssl_weight

    def block_sums(self, block: Block, batch: Batch) -> Parts:
        """Propagate the table over the training graph for the scores, and over both views for z' and z''."""
        table = block.table("embedding")
        # Through an alias, autograd adds the views' gradients in the fused step's order, so that both round alike.
        view_input = table.view_as(table)
        first, second = (
            propagate_embeddings(view.mask_features(view_input, block), route)
            for view, route in zip(self.views, self.view_routes, strict=True)
        )
        return {
            "scores": pair_scores(propagate_embeddings(table, self.route), batch.triples),
            "anchors": Columns(first.index_select(0, self.anchors) if batch.nodes is None else first),
            "candidates": Columns(second),
        }

    def loss(self, sums: Sums, batch: Batch) -> Tensor:
        contrastive_loss = compute_info_nce_(
            sums["anchors"], sums["candidates"], self.contrasts, self.temperature, self.context.columns
        )
        ranking_loss = self.reduce(self.sample_losses(sums["scores"]), batch, sums["scores"])
        return ranking_loss + self.ssl_weight * contrastive_loss

    def sample_losses(self, scores: Tensor) -> Tensor:
        positive, negative = scores
        return -F.logsigmoid(positive - negative)

    def begin_epoch(self, epoch: int) -> None:
        self.views = [self.draw_view(create_rng(self.context.seed, "view", epoch, view)) for view in (1, 2)]

    def draw_view(self, rng: np.random.Generator) -> View:
        """Return a view drawn from `rng`. Each subgraph is normalised by its own degrees."""
        data, augmentations = self.context.data, self.augment.split("+")
        edges, graphs, kept_columns = data.train, self.graphs, None

        def draw_keep_mask(count: int) -> np.ndarray:
            mask = np.ones(count, bool)
            mask[rng.choice(count, round(count * self.drop_ratio), replace=False, shuffle=False)] = False
            return mask

        if "edge_dropout" in augmentations:
            graphs = [self.graph.build_subgraph(edges, draw_keep_mask(len(edges)))] * self.layer_count
        if "random_walk" in augmentations:
            graphs = [self.graph.build_subgraph(edges, draw_keep_mask(len(edges))) for _ in graphs]
        if "node_dropout" in augmentations:
            has_both_ends = draw_keep_mask(data.n_users)[edges.users] & draw_keep_mask(data.n_items)[edges.items]
            graphs = [self.graph.build_subgraph(edges, has_both_ends)] * self.layer_count
        if "feature_masking" in augmentations:
            kept_columns = torch.from_numpy(rng.random(self.context.dim) >= self.drop_ratio).to(self.context.device)
        return View(graphs, kept_columns)

    def begin_step(self, batch: Batch) -> None:
        """Find the anchors (the users and positive items of `batch`) and the rows that each propagation needs."""
        context, (first, second) = self.context, self.views
        self.anchors, self.contrasts = build_contrasts(
            batch.ids[:2], context.data.n_users, context.nodes, context.device
        )
        self.route = Route.from_graphs(self.graphs, context.nodes, batch.nodes, whole_table=True)
        anchors = None if batch.nodes is None else self.anchors
        self.view_routes = (
            Route.from_graphs(first.graphs, context.nodes, anchors, whole_table=True),
            Route.from_graphs(second.graphs, context.nodes),
        )

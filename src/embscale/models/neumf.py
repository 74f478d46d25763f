"""Neural matrix factorisation (He et al., 2017): a weighted dot product plus an MLP, on separate tables."""

from itertools import pairwise
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from embscale.config.section import PositiveInt, Rate
from embscale.models.base import Batch, Block, Context, Parts, Recommender, Sums
from embscale.models.neumf_scoring import build_scorer, compute_mlp_scores
from embscale.ops.dropout import Mask, PairRows, apply_dropout_linear, apply_hidden_layer, draw_mask_keys
from embscale.ops.init import Initializer
from embscale.ops.scores import pair_scores
from embscale.ops.transfer import upload_arrays
from embscale.ranking.scorer import Scorer
from embscale.runtime.randomness import create_rng


class NeuMF(Recommender):
    """GMF plus an MLP with the layer sizes `hidden` and `dropout` before each, under binary cross-entropy."""

    samples_per_triple = 2
    unscaled = ("output_gmf",)

    def __init__(
        self, context: Context, hidden: Annotated[list[PositiveInt], Field(min_length=1)], dropout: Rate
    ) -> None:
        dim, data = context.init_dim, context.data
        table = Initializer((data.n_users,), "normal", 0.01), Initializer((data.n_items,), "normal", 0.01)
        output_fan = dim + hidden[-1]
        head = {
            "bias1": (Initializer.for_linear_layer((), 2 * dim), hidden[0]),
            "output_mlp": (Initializer.for_linear_layer((), output_fan), hidden[-1]),
            "output_bias": (Initializer.for_linear_layer((), output_fan), 1),
        }
        for layer, (inputs, outputs) in enumerate(pairwise(hidden), 2):
            head[f"hidden{layer}"] = Initializer.for_linear_layer((outputs,), inputs), inputs
            head[f"bias{layer}"] = Initializer.for_linear_layer((), inputs), outputs
        wide = {
            "hidden1": Initializer.for_linear_layer((hidden[0], 2), 2 * dim),
            "output_gmf": Initializer.for_linear_layer((), output_fan),
        }
        super().__init__(context, tables={"gmf": table, "mlp": table}, wide=wide, head=head)
        self.dropout, self.depth = dropout, len(hidden)
        self.mask_shapes = [(2, context.dim), *((1, width) for width in hidden[:-1])]

    def begin_epoch(self, epoch: int) -> None:
        """Put the dropout keys of each layer's columns, which are the same in every epoch, on the current device."""
        rng = create_rng(self.context.seed, "dropout_columns")
        keys = [draw_mask_keys(rng, *shape) for shape in self.mask_shapes]
        self.column_keys = upload_arrays(keys, self.context.device)

    def begin_step(self, batch: Batch) -> None:
        self.pairs = PairRows.from_triples(batch.triples, self.context.dtype)
        keys = draw_mask_keys(create_rng(self.context.seed, "dropout", batch.step), self.depth, 2, batch.size)
        self.sample_keys = upload_arrays(
            [layer.ravel() for layer in keys[..., batch.replica_slice]], self.context.device
        )

    def block_sums(self, block: Block, batch: Batch) -> Parts:
        mask = Mask(self.sample_keys[0], self.column_keys[0][:, block.columns].contiguous(), self.dropout)
        return {
            "gmf": pair_scores(block.table("gmf", batch.nodes), batch.triples, block["output_gmf"]),
            "hidden": apply_dropout_linear(block.table("mlp", batch.nodes), self.pairs, block["hidden1"], mask),
        }

    def loss(self, sums: Sums, batch: Batch) -> Tensor:
        def apply_layer(number: int, hidden: Tensor, bias: Tensor, matrix: Tensor) -> Tensor:
            if number > self.depth:
                return (hidden + bias).relu_() @ matrix
            mask = Mask(self.sample_keys[number - 1], self.column_keys[number - 1], self.dropout)
            return apply_hidden_layer(hidden, bias, matrix, mask)

        head = self.weights.head
        scores = sums["gmf"] + compute_mlp_scores(head, sums["hidden"], head["bias1"], apply_layer).view_as(sums["gmf"])
        return self.reduce(self.sample_losses(scores), batch, scores)

    def sample_losses(self, scores: Tensor) -> Tensor:
        positive, negative = scores
        return -F.logsigmoid(torch.stack([positive, -negative]))

    def embed(self, block: Block) -> Tensor:
        return block.table("gmf")

    def scorer(self) -> Scorer:
        return build_scorer(self.weights, self.context.data.n_users, self.context.columns)

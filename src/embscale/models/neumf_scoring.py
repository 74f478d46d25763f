"""NeuMF's scores from its weights. Imports no Lightning, so that serving a stored model starts quickly."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from embscale.models.weights import Weights
from embscale.ops.group import ProcessGroup
from embscale.ops.mlp_grid import add_mlp_grid_
from embscale.ops.products import matmul
from embscale.ranking.scorer import Head, Scorer

Layer = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""A function from a layer's number, its input as two terms and its matrix, to `relu(sum of the terms) @ matrix.T`."""


def compute_mlp_scores(
    weights: Mapping[str, Tensor], hidden: Tensor, shift: Tensor, layer: Layer | None = None
) -> Tensor:
    """Return the MLP's term of the score, given its first layer's output before the ReLU as `hidden + shift`.

    `weights` holds the later layers. Training and the probes pass their own `layer`. Without one, `shift` is kept
    separate, as relu(h + s) is max(h, -s) + s: ranking has one row of it per user, and never adds it to every item's.
    """
    matrices = [weights[f"hidden{n}"] for n in range(2, len(weights) + 2) if f"hidden{n}" in weights]
    biases = [weights[f"bias{n}"] for n in range(2, len(matrices) + 2)]
    layers = zip([*matrices, weights["output_mlp"]], [*biases, weights["output_bias"]], strict=True)
    for number, (matrix, bias) in enumerate(layers, 2):
        if layer:
            hidden, shift = layer(number, hidden, shift, matrix), bias
        else:
            hidden, shift = _apply_linear(hidden.maximum(-shift), matrix), F.linear(shift, matrix) + bias
    return hidden + shift


def _apply_linear(inputs: Tensor, matrix: Tensor) -> Tensor:
    if matrix.ndim == 1:
        return inputs @ matrix
    return matmul(inputs.flatten(0, -2), matrix.T).unflatten(0, inputs.shape[:-1])


def build_scorer(weights: Weights, n_users: int, columns: ProcessGroup) -> Scorer:
    """Return the scorer of NeuMF's `weights`, whose tables have `n_users` user rows, on the devices `columns`.

    The first layer is a user's term plus an item's, so a pair costs the same at any width.
    """
    blocks, bias = list(weights.iter_blocks()), weights.head["bias1"]

    @torch.no_grad()
    def compute_features(nodes: Tensor, are_items: bool) -> Tensor:
        total = bias.new_zeros(len(nodes), len(bias))
        for block in blocks:
            matmul(block.table("mlp").index_select(0, nodes), block["hidden1"][:, int(are_items)].T, total, add=True)
        return columns.sum_(total).add_(bias, alpha=int(are_items))

    @torch.no_grad()
    def combine_features(users: Tensor, items: Tensor) -> Tensor:
        return compute_mlp_scores(weights.head, items, users)

    @torch.no_grad()
    def add_grid(scores: Tensor, users: Tensor, items: Tensor) -> None:
        head = weights.head
        add_mlp_grid_(
            scores.add_(head["output_bias"]), users, items, head["hidden2"], head["bias2"], head["output_mlp"]
        )

    has_two_layers = "hidden2" in weights.head and "hidden3" not in weights.head
    tables, factors = [b.table("gmf").detach() for b in blocks], [b["output_gmf"].detach() for b in blocks]
    head = Head(compute_features, combine_features, add_grid if has_two_layers else None)
    return Scorer(tables, n_users, columns, factors, head)

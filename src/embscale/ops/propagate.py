"""LightGCN's propagation."""

from typing import Any

import torch
from torch import Tensor

from embscale.ops.graph import Route
from embscale.ops.sparse import LazyProduct, SparseMatrix, defer_gradient, get_deferred_gradient


def propagate_embeddings(table: Tensor, route: Route) -> Tensor:
    """Return the mean of layers 0 to L at the outputs of `route`, given the `table` rows at its inputs."""
    return _Propagate.apply(table, route) if route.layers else table


class _Propagate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, route: Route) -> Tensor:
        ctx.route, ctx.deferred = route, get_deferred_gradient(table)
        stage, (*layers, last) = table.detach(), route.layers
        if route.is_symmetric:
            return _build_transposed_product(stage, route).compute_value()
        total = _select_outputs(stage, route)
        for layer in layers:
            stage = layer.forward @ stage
            total = total + _select_outputs(stage, route)
        return LazyProduct(last.forward, stage, total, 1 / (len(route.layers) + 1)).compute_value()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None]:
        return defer_gradient(_build_transposed_product(upstream.contiguous(), ctx.route), ctx.deferred), None


def _build_transposed_product(rows: Tensor, route: Route) -> LazyProduct:
    """Return the transposed propagation of `rows` as x + A(x + A(...)), so that each layer takes one pass."""

    def build_layer_product(matrix: SparseMatrix, stage: Tensor, scale: float = 1) -> LazyProduct:
        return LazyProduct(matrix, stage, rows, scale, route.outputs if len(matrix.offsets) > route.nodes else None)

    stage, (first, *layers) = rows, route.layers
    for layer in reversed(layers):
        stage = build_layer_product(layer.backward, stage).compute_value()
    return build_layer_product(first.backward, stage, 1 / (len(route.layers) + 1))


def _select_outputs(stage: Tensor, route: Route) -> Tensor:
    if route.outputs is None:
        return stage
    return stage.index_select(0, route.outputs) if len(stage) == route.nodes else stage[: len(route.outputs)]

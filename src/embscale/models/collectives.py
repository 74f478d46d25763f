"""Differentiable collectives for a loss that spans several devices."""

from typing import Any

import torch
from torch import Tensor

from embscale.ops.group import ProcessGroup


def sum_over_columns(part: Tensor, columns: ProcessGroup) -> Tensor:
    """Return the sum of `part` over the devices in `columns`, each of which then computes the same loss from it."""
    return part if columns.size == 1 else _SumOverColumns.apply(part, columns)


def gather_samples(local: Tensor, size: int, replicas: ProcessGroup) -> Tensor:
    """Concatenate the `local` tensors of all `replicas` on the last axis, to the length `size`.

    Every replica is expected to compute the same loss from the result and to divide it by `replicas.size`. The gradient
    of `local` is that of the undivided loss.
    """
    return local if replicas.size == 1 else _GatherSamples.apply(local, size, replicas)


class _SumOverColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, columns: ProcessGroup) -> Tensor:
        return columns.sum_(part.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


class _GatherSamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, size: int, replicas: ProcessGroup) -> Tensor:
        ctx.local_slice, ctx.replica_count = replicas.get_shard_slice(size), replicas.size
        gathered = local.new_zeros(*local.shape[:-1], size)
        gathered[..., ctx.local_slice] = local
        return replicas.sum_(gathered)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[..., ctx.local_slice] * ctx.replica_count, None, None

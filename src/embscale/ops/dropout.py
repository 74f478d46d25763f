"""Linear layers after dropout, with a mask that is recomputed instead of stored."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops.cuda import get_cuda_kernels
from embscale.ops.kernel import compile_kernel, prange, uses_cpu_kernels
from embscale.ops.products import multiply_matrices
from embscale.ops.scores import Triples
from embscale.ops.simd import jit_inline
from embscale.ops.sparse import LazyProduct, SparseMatrix, defer_gradient, get_deferred_gradient, get_empty_array

_NARROW = 128  # up to this width, keeping the dropped inputs costs less than gathering them again
_FIRST, _SECOND = 0x2C1B3C6D, 0x297A2D39


class Mask(NamedTuple):
    """A dropout mask. An input is kept by a hash of its sample's and its column's keys, so blocks are independent."""

    samples: Tensor
    columns: Tensor
    """k x width, for samples that have k rows."""
    rate: float


class PairRows(NamedTuple):
    """The user's and the item's row of each pair, and the matrix that sums their gradients by row."""

    rows: Tensor
    """2n x 2."""
    by_row: SparseMatrix

    @classmethod
    def from_triples(cls, triples: Triples, dtype: torch.dtype) -> Self:
        """Return the positive pairs of `triples`, followed by the negative pairs."""
        users, items = triples.rows[0], triples.rows[1:]
        rows = torch.stack([users.expand_as(items), items], 2).view(-1, 2)
        return cls(rows, SparseMatrix(triples.offsets, triples.sides, torch.ones_like(triples.sides, dtype=dtype)))


def draw_mask_keys(random: np.random.Generator, *shape: int) -> NDArray[np.int32]:
    """Draw an array of `shape` of hash keys for a `Mask`."""
    return random.integers(-(2**31), 2**31, shape, dtype=np.int32)


def apply_hidden_layer(inputs: Tensor, bias: Tensor, weight: Tensor, mask: Mask) -> Tensor:
    """Apply ReLU and the dropout `mask` to `inputs + bias`, and multiply by `weight` (outputs x width)."""
    return _HiddenLayer.apply(inputs, bias, weight, mask)


def apply_dropout_linear(table: Tensor, pairs: PairRows, weight: Tensor, mask: Mask) -> Tensor:
    """Concatenate the two `table` rows of each of `pairs`, apply `mask`, and multiply by `weight` (outputs x 2 x
    width).
    """
    return _DropoutLinear.apply(table, pairs, weight, mask)


class _HiddenLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor, weight: Tensor, mask: Mask) -> Tensor:
        active = apply_dropout((inputs + bias).relu_(), None, mask)
        ctx.inputs = active, weight, mask.rate
        return multiply_matrices(active, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        active, weight, rate = ctx.inputs
        del ctx.inputs
        grad = multiply_matrices(upstream, weight / (1 - rate))
        torch.ops.aten.threshold_backward(grad, active, 0, grad_input=grad)  # what was dropped is 0 too
        return grad, grad.sum(0), multiply_matrices(upstream.T, active), None


class _DropoutLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, pairs: PairRows, weight: Tensor, mask: Mask) -> Tensor:
        inputs = apply_dropout(table, pairs.rows, mask)
        ctx.inputs = table, pairs, weight, mask, inputs if table.shape[1] <= _NARROW else None
        return multiply_matrices(inputs, weight.flatten(1).T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor, None]:
        table, pairs, weight, mask, inputs = ctx.inputs
        del ctx.inputs
        weight_grad = multiply_matrices(
            upstream.T, apply_dropout(table, pairs.rows, mask) if inputs is None else inputs
        )
        grads = apply_dropout(multiply_matrices(upstream, weight.flatten(1)), None, mask)
        grad = LazyProduct(pairs.by_row, grads.view(-1, table.shape[1]))
        return defer_gradient(grad, get_deferred_gradient(table)), None, weight_grad.reshape(weight.shape), None


def apply_dropout(table: Tensor, rows: Tensor | None, mask: Mask) -> Tensor:
    """Return each sample's k `rows` of `table`, concatenated, after applying `mask`.

    If `rows` is None, `table` is already concatenated and is overwritten.
    """
    (k, width), n = mask.columns.shape, len(mask.samples)
    threshold, scale = round(mask.rate * 2**32) - 2**31, 1 / (1 - mask.rate)
    table, hashing = table.contiguous().view(-1, width), (mask.samples, mask.columns, threshold, scale)
    if (cuda := get_cuda_kernels(table)) or uses_cpu_kernels(table):
        out = table if rows is None else table.new_empty(n * k, width)
        if cuda:
            cuda.launch_dropout(out.view(n, k, width), table, rows, *hashing, _FIRST, _SECOND)
        else:
            indices = get_empty_array(torch.int32, 2) if rows is None else rows
            _run_dropout_kernel(torch.get_num_threads(), out, table, indices, *hashing)
        return out.view(n, k * width)
    mixed = (mask.samples[:, None] ^ mask.columns.flatten()).mul_(_FIRST)  # int32, which wraps
    survives = mixed.bitwise_xor_((mixed >> 15).bitwise_and_(0x1FFFF)).mul_(_SECOND) >= threshold
    inputs = table if rows is None else table.index_select(0, rows.flatten())
    return inputs.view(n, k * width).mul_(survives).mul_(scale)


@jit_inline
def _is_kept(sample: Any, column: Any, threshold: Any) -> Any:
    mixed = np.uint32((sample ^ column) * _FIRST)
    return np.int32(np.int32(mixed ^ (mixed >> 15)) * _SECOND) >= np.int32(threshold)


@compile_kernel
def _run_dropout_kernel(
    thread_count: int, out: Any, table: Any, rows: Any, samples: Any, columns: Any, threshold: int, scale: Any
) -> None:
    for n in prange(len(samples)):
        factor, zero, sample = table.dtype.type(scale), table.dtype.type(0), samples[n]
        for k in range(len(columns)):
            target, keys = out[np.int64(n) * len(columns) + k], columns[k]
            if len(rows):
                source = table[rows[n, k]]
                for j in range(len(target)):
                    target[j] = source[j] * (factor if _is_kept(sample, keys[j], threshold) else zero)
            else:  # one loop for both would not use vectors here, as its source would overlap its target
                for j in range(len(target)):
                    target[j] *= factor if _is_kept(sample, keys[j], threshold) else zero

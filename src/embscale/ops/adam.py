"""Dense Adam on one block, fused with the sparse product that completes the block's gradient."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from embscale.ops.cuda import get_cuda_kernels
from embscale.ops.kernel import compile_kernel, prange, uses_cpu_kernels
from embscale.ops.simd import (
    NARROW_LANES,
    WIDE_LANES,
    compute_sqrt,
    jit_inline,
    load_vector,
    make_zero_vector,
    store_vector,
)
from embscale.ops.sparse import (
    LazyProduct,
    choose_thread_count,
    get_empty_array,
    partition_rows,
)
from embscale.ops.spmm import compute_product_vector

BETA1, BETA2, EPS = 0.9, 0.999, 1e-8


class AdamState(NamedTuple):
    """A trained tensor with Adam's two moments."""

    value: Tensor
    mean: Tensor
    square: Tensor

    @classmethod
    def from_value(cls, value: Tensor) -> Self:
        """Return the state of `value` with zero moments."""
        return cls(value, torch.zeros_like(value), torch.zeros_like(value))


class CurrentRows(NamedTuple):
    """The current values of some rows of a table whose Adam updates are deferred."""

    rows: Tensor
    values: Tensor
    decays: Tensor
    """For each row, the factors that bring its two stored moments up to date."""


def compute_step_constants(step: int, lr: float) -> tuple[float, float]:
    """Return the bias-corrected `size` and `eps` of `step`, counted from 1, at learning rate `lr`.

    The step moves a weight by -size * mean / (sqrt(square) + eps).
    """
    root = math.sqrt(1 - BETA2**step)
    return lr * root / (1 - BETA1**step), EPS * root


def is_fused(grad: LazyProduct) -> bool:
    """Return whether `apply_adam_` computes `grad` in the same pass as the update."""
    return bool(grad.matrix) and (
        grad.supports_simd if uses_cpu_kernels(grad.dense) else get_cuda_kernels(grad.dense) is not None
    )


def apply_adam_(
    weight: AdamState,
    grad: LazyProduct,
    step: int,
    lr: float,
    l2: Tensor | None = None,
    current_rows: CurrentRows | None = None,
    out: Tensor | None = None,
) -> None:
    """Apply Adam step number `step` to all rows of `weight`, or only to `current_rows`.

    Each row's gradient is its row of `grad` plus its entry of `l2` times its value. If `is_fused(grad)` and `grad`
    reads the weight itself, pass `out` to receive the new values.
    """
    value, target = weight.value if current_rows is None else current_rows.values, weight.value if out is None else out
    grad = grad if is_fused(grad) else LazyProduct.from_value(grad.compute_value())
    needs_kernel = current_rows or grad.matrix or l2 is not None
    if value.is_cpu and (current_rows or (needs_kernel and uses_cpu_kernels(value))):
        threads = choose_thread_count(target, len(grad.matrix.columns) if grad.matrix else 0)
        lags = (
            (current_rows.rows, current_rows.decays)
            if current_rows
            else (get_empty_array(torch.int32, 1), get_empty_array(value.dtype, 2))
        )
        constants = get_empty_array(value.dtype, 1) if l2 is None else l2, *compute_step_constants(step, lr)
        _run_adam_kernel(
            threads, value, target, weight.mean, weight.square, *lags, *constants, *grad.get_kernel_arguments()
        )
    elif needs_kernel and (cuda := get_cuda_kernels(value)):
        rows, decays = (current_rows.rows, current_rows.decays) if current_rows else (None, None)
        rest = weight.mean, weight.square, rows, decays, l2, 1 - BETA1, 1 - BETA2, *compute_step_constants(step, lr)
        cuda.launch_adam(value, (target, *rest), grad)
    else:
        assert current_rows is None, "updating a subset of rows requires a kernel"
        whole = grad.dense if l2 is None else grad.dense.addcmul(l2[:, None], value.detach())
        apply_torch_adam_([weight], [whole], step, lr)


def apply_product_adam_(
    threads: int, weight: Sequence[np.ndarray], matrix: Sequence[np.ndarray], step: int, lr: float, out: np.ndarray
) -> None:
    """Do `apply_adam_` on `threads` for the gradient `matrix @ value`, with no tensor involved.

    `weight` has the arrays of an `AdamState`, and `matrix` those of a `SparseMatrix`.
    """
    (value, mean, square), no_indices = weight, get_empty_array(torch.int32, 1)
    no_rows, no_l2 = value[:0], value[0, :0]
    state = value, out, mean, square, no_indices, no_rows, no_l2, *compute_step_constants(step, lr)
    _run_adam_kernel(threads, *state, *matrix, value, no_rows, no_indices, 1.0)


def apply_torch_adam_(weights: Sequence[AdamState], grads: Sequence[Tensor], step: int, lr: float) -> None:
    """Apply Adam step number `step` to `weights` with dense `grads`, in one call of PyTorch's fused Adam."""
    values, means, squares = zip(*weights, strict=True)
    torch._fused_adam_(
        [value.detach() for value in values], [grad.contiguous() for grad in grads], means, squares, [],
        [_create_step_tensor(step, means[0].device)] * len(weights),
        lr=lr, beta1=BETA1, beta2=BETA2, weight_decay=0, eps=EPS, amsgrad=False, maximize=False,
    )  # fmt: skip


@lru_cache(1)
def _create_step_tensor(step: int, device: torch.device) -> Tensor:
    return torch.full((), step, dtype=torch.float32, device=device)


@jit_inline
def _apply_adam_to_rows(zero: Any, row_range: range, state: Any, product: Any) -> None:
    value, out, means, squares, rows, decays, l2, size, eps = state
    for row in row_range:
        stored, penalty = rows[row] if len(rows) else row, l2[row] if len(l2) else 0.0
        beta1, beta2 = (BETA1 * decays[row, 0], BETA2 * decays[row, 1]) if len(rows) else (BETA1, BETA2)
        for start in range(0, value.shape[1], WIDE_LANES):
            grad = compute_product_vector(zero, row, start, *product)
            weight = load_vector(zero, value, row, start)
            grad += penalty * weight
            mean = beta1 * load_vector(zero, means, stored, start) + (1 - BETA1) * grad
            square = beta2 * load_vector(zero, squares, stored, start) + (1 - BETA2) * grad * grad
            store_vector(mean, means, stored, start)
            store_vector(square, squares, stored, start)
            store_vector(weight - size * mean / (compute_sqrt(square) + eps), out, stored, start)


@compile_kernel
def _run_adam_kernel(
    threads: int, value: Any, out: Any, means: Any, squares: Any, rows: Any, decays: Any, l2: Any, size: float,
    eps: float, offsets: Any, columns: Any, values: Any, dense: Any, base: Any, base_indices: Any, scale: float,
) -> None:  # fmt: skip
    for thread in prange(threads):
        row_range = partition_rows(np.int64(thread), threads, len(value), offsets, 16)
        state = value, out, means, squares, rows, decays, l2, size, eps
        product = offsets, columns, values, dense, base, base_indices, scale
        if value.shape[1] <= NARROW_LANES:
            _apply_adam_to_rows(make_zero_vector(out, NARROW_LANES), row_range, state, product)
        else:
            _apply_adam_to_rows(make_zero_vector(out, WIDE_LANES), row_range, state, product)

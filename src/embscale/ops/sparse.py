"""Products of a sparse matrix with a dense tensor, evaluated eagerly or deferred into the optimizer step."""

from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from embscale.ops.cuda import get_cuda_kernels
from embscale.ops.kernel import compile_kernel, prange, uses_cpu_kernels
from embscale.ops.simd import MEDIUM_LANES, NARROW_LANES, WIDE_LANES, jit_inline, make_zero_vector
from embscale.ops.spmm import multiply_rows

_MIN_PARALLEL_WORK = 2**19


class SparseMatrix(NamedTuple):
    """The arrays of a SciPy CSR matrix as tensors, so that they can be on a GPU."""

    offsets: Tensor
    columns: Tensor
    values: Tensor

    @classmethod
    def from_scipy(cls, matrix: sparse.csr_array, device: torch.device) -> Self:
        """Return `matrix` on `device`, with int32 indices."""
        indices = (part.astype(np.int32, copy=False) for part in (matrix.indptr, matrix.indices))
        return cls(*(torch.from_numpy(part).to(device) for part in (*indices, matrix.data)))

    @property
    def has_long_rows(self) -> bool:
        """Whether gathering rows dominates the cost of a product, as it does in a dense graph."""
        return len(self.columns) > 8 * len(self.offsets)

    def __matmul__(self, dense: Tensor) -> Tensor:
        return LazyProduct(self, dense).compute_value()


class LazyProduct(NamedTuple):
    """The unevaluated expression `scale * (matrix @ dense + base)`.

    Adam accepts a gradient in this form and computes each row as it updates it, so the gradient is never materialized.
    """

    matrix: SparseMatrix | None
    dense: Tensor
    base: Tensor | None = None
    """If it has fewer rows than the product, it is added to the leading rows."""
    scale: float = 1.0
    rows: Tensor | None = None
    """On a CPU, the rows that `base` is added to, in place of the leading rows."""

    @property
    def supports_simd(self) -> bool:
        """Whether Adam's kernel gathers rows as fast as `compute_value`, whose code is specialized for more widths."""
        return self.dense.shape[-1] % WIDE_LANES == 0 or not (self.matrix and self.matrix.has_long_rows)

    @classmethod
    def from_value(cls, value: Tensor) -> Self:
        """Wrap a `value` that is already computed."""
        return cls(None, value, value)

    def compute_value(self) -> Tensor:
        """Evaluate the expression and return the result."""
        if self.matrix is None:
            return self.dense
        dense, (offsets, columns, values) = self.dense.detach(), self.matrix
        if uses_cpu_kernels(dense) and (dense.shape[1] <= MEDIUM_LANES or dense.shape[1] % WIDE_LANES == 0):
            out = dense.new_empty(len(offsets) - 1, dense.shape[1])
            _multiply_in_parallel(choose_thread_count(out, len(columns)), out, *self.get_kernel_arguments())
            return out
        if cuda := get_cuda_kernels(dense):
            cuda.launch_product(out := dense.new_empty(len(offsets) - 1, dense.shape[1]), self)
            return out
        # This is several times faster than torch.sparse.mm.
        out = torch.embedding_bag(dense, columns, offsets, False, 0, False, values, True)[0]
        if self.base is not None and self.rows is not None:
            out[self.rows] = out.index_select(0, self.rows).add_(self.base)  # faster than index_add_
        elif self.base is not None:
            out[: len(self.base)].add_(self.base)
        return out if self.scale == 1 else out.mul_(self.scale)

    def get_kernel_arguments(self) -> tuple[Any, ...]:
        """Return the arguments of `compute_product_vector` from `offsets` on, with empty arrays in place of None."""
        dense, no_indices = self.dense.contiguous(), get_empty_array(torch.int32, 1)
        base = get_empty_array(dense.dtype, 2) if self.base is None else self.base.contiguous()
        matrix = self.matrix or (no_indices, no_indices, get_empty_array(dense.dtype, 1))
        base_indices = no_indices
        if self.matrix and self.rows is not None:
            base_indices = np.full(len(self.matrix.offsets) - 1, -1, np.int32)
            base_indices[self.rows.numpy()] = np.arange(len(self.rows))
        return *matrix, dense, base, base_indices, float(self.scale)


class DeferredGradient:
    """Holds one `LazyProduct` term of a table's gradient, which the optimizer step reads in place of `table.grad`."""

    def __init__(self) -> None:
        self.product: LazyProduct | None = None

    @classmethod
    def attach_to(cls, table: Tensor) -> Self:
        """Return a new instance that ops on `table` will use. `table` must be a leaf that lives for one step."""
        table.deferred_gradient = deferred = cls()  # type: ignore[attr-defined]
        return deferred

    def pop_gradient(self, grad: Tensor | None) -> LazyProduct | None:
        """Remove the deferred term and return its sum with `grad`, the part that autograd accumulated."""
        product, self.product = self.product, None
        if product is None or grad is None:
            return product if grad is None else LazyProduct.from_value(grad.contiguous())
        matrix, dense, base, scale, rows = product
        if base is None or rows is not None or len(base) < len(grad):
            return LazyProduct.from_value(product.compute_value().add_(grad))
        return LazyProduct(matrix, dense, base.add(grad, alpha=1 / scale), scale)


def defer_gradient(product: LazyProduct, deferred: DeferredGradient | None) -> Tensor | None:
    """Store the gradient `product` in `deferred` and return None. If that is absent or occupied, return its value."""
    if deferred is None or deferred.product is not None:
        return product.compute_value()
    deferred.product = product
    return None


def get_deferred_gradient(table: Tensor) -> DeferredGradient | None:
    """Return the `DeferredGradient` attached to `table`, if any."""
    return getattr(table, "deferred_gradient", None)


def choose_thread_count(table: Tensor, entries: int) -> int:
    """Return the thread count for a pass over `table` that also gathers `entries` of its rows.

    A small pass gets one thread, since moving its rows between cores' caches would take longer than the work.
    """
    work = max(table.numel(), entries // 4 * max(table.shape[-1], NARROW_LANES))
    return 1 if work < _MIN_PARALLEL_WORK else torch.get_num_threads()


@cache
def get_empty_array(dtype: torch.dtype, axes: int) -> np.ndarray:
    """Return an empty NumPy array of `dtype` with `axes` dimensions, which a kernel takes in place of None."""
    return torch.empty([0] * axes, dtype=dtype).numpy()


@jit_inline
def partition_rows(thread: int, thread_count: int, row_count: int, offsets: Any, row_cost: int) -> range:
    """Return the rows of `thread`, balanced so that each row costs its entries in `offsets` plus `row_cost`."""

    def find_boundary(shard: int) -> int:
        if not len(offsets):
            return row_count * shard // thread_count
        low, high, total_cost = 0, row_count, offsets[row_count] + row_count * row_cost
        while low < high:
            middle = (low + high) // 2
            is_below = (offsets[middle] + middle * row_cost) * thread_count < total_cost * shard
            low, high = (middle + 1, high) if is_below else (low, middle)
        return low

    return range(find_boundary(thread), find_boundary(thread + 1))


@compile_kernel
def _multiply_in_parallel(
    thread_count: int, out: Any, offsets: Any, columns: Any, values: Any, dense: Any, base: Any, base_indices: Any,
    scale: float,
) -> None:  # fmt: skip
    for thread in prange(thread_count):
        rows = partition_rows(np.int64(thread), thread_count, len(out), offsets, 4)
        product = offsets, columns, values, dense, base, base_indices, scale
        if out.shape[1] <= NARROW_LANES:
            multiply_rows(make_zero_vector(out, NARROW_LANES), NARROW_LANES, rows, out, product)
        elif out.shape[1] <= MEDIUM_LANES:
            multiply_rows(make_zero_vector(out, MEDIUM_LANES), MEDIUM_LANES, rows, out, product)
        else:
            multiply_rows(make_zero_vector(out, WIDE_LANES), WIDE_LANES, rows, out, product)

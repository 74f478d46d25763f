"""The CPU kernel for a CSR matrix times a dense matrix, shared by the torch ops and the solvers. It needs no torch."""

from typing import Any

import numpy as np

from embscale.ops.simd import (
    NARROW_LANES,
    WIDE_LANES,
    jit_inline,
    load_vector,
    make_zero_vector,
    prefetch_vector,
    store_vector,
)
from embscale.runtime.jit import FAST_OPTIONS, jit

_MAX_CACHED_ROWS = 2**13  # up to this many dense rows, the gathered vectors are in the core's private cache
_PREFETCH_DISTANCE = 12
_NO_BASE = np.empty((0, 0), np.float32), np.empty(0, np.int32)


def multiply_block(offsets: Any, columns: Any, values: Any, dense: np.ndarray, out: np.ndarray) -> None:
    """Write the first `len(out)` rows of the CSR matrix (`offsets`, `columns`, `values`) times `dense` to `out`.

    `dense` and `out` are C-contiguous float32. It runs on the calling thread.
    """
    _multiply_block(out, offsets, columns, values, dense, *_NO_BASE, 1.0)


@jit_inline
def compute_product_vector(
    zero: Any, row: int, start: int, offsets: Any, columns: Any, values: Any, dense: Any, base: Any, base_indices: Any,
    scale: float,
) -> Any:  # fmt: skip
    """Return the SIMD vector at `row` and column `start` of `scale * (matrix @ dense + base)`, typed like `zero`.

    `base_indices[row]` is the row of `base` to add, or -1; if it is empty, that row is `row`. Empty `offsets` omit the
    product, and rows beyond the end of `base` add nothing.
    """
    base_row = base_indices[row] if len(base_indices) else row
    total = load_vector(zero, base, base_row, start) if 0 <= base_row < len(base) else zero
    if len(offsets):
        should_prefetch, last = dense.shape[0] > _MAX_CACHED_ROWS, np.uint64(len(columns) - 1)
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            if should_prefetch:
                prefetch_vector(zero, dense, columns[min(entry + np.uint64(_PREFETCH_DISTANCE), last)], start)
            total += values[entry] * load_vector(zero, dense, columns[entry], start)
    return scale * total


@jit_inline
def multiply_rows(zero: Any, lanes: int, rows: range, out: Any, product: Any) -> None:
    """Fill `rows` of `out` with `compute_product_vector(zero, row, start, *product)`. `zero` has `lanes` lanes."""
    for row in rows:
        for start in range(0, out.shape[1], lanes):
            store_vector(compute_product_vector(zero, row, start, *product), out, row, start)


@jit(**FAST_OPTIONS)
def _multiply_block(
    out: Any, offsets: Any, columns: Any, values: Any, dense: Any, base: Any, base_indices: Any, scale: float
) -> None:
    product = offsets, columns, values, dense, base, base_indices, scale
    if out.shape[1] <= 2 * NARROW_LANES:
        multiply_rows(make_zero_vector(out, NARROW_LANES), NARROW_LANES, range(len(out)), out, product)
    else:
        multiply_rows(make_zero_vector(out, WIDE_LANES), WIDE_LANES, range(len(out)), out, product)

"""Unnormalised attention: for each query, the sum of all keys, each weighted by 2 to the power of their product."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embscale.ops.kernel import TILE_LANES, compile_kernel, prange, uses_cpu_kernels
from embscale.ops.simd import compute_exp2, jit_inline, load_vector, make_zero_vector, store_vector

_KEYS = 64
_LINE = 64  # bytes in a line of the cache, on which the tiles start


def compute_attention(queries: Tensor, keys: Tensor, factors: Tensor, sharpness: float) -> tuple[Tensor, Tensor]:
    """Return, for each of `queries`, the sum of the weights and the weighted sum of `keys`.

    A key's weight is its entry of `factors` times `2 ** (sharpness * query . key)`. The CPU kernel never writes the
    weights to memory, which would take most of the time for narrow tables.
    """
    if not uses_cpu_kernels(queries):
        weights = (queries @ keys.T).mul_(sharpness).exp2_().mul_(factors)
        return weights.sum(1), weights @ keys
    totals, sums = queries.new_empty(1, len(queries)), queries.new_empty(queries.shape)
    inputs = queries.contiguous(), keys.contiguous(), factors.contiguous()
    _run_attention_kernel(torch.get_num_threads(), totals, sums, *inputs, sharpness)
    return totals[0], sums


@jit_inline
def _multiply_tiles(zero: Any, out: Any, left: Any, right: Any, add: bool) -> None:
    """Write `left @ right` to `out`, or `add` it, four rows at a time. Row indices past the end repeat the last row."""
    last = len(left) - 1
    for i in range(0, len(left), 4):
        j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
        a = b = c = d = zero
        for n in range(np.uint64(left.shape[1])):
            strip = load_vector(zero, right, n, 0)
            a, b, c, d = a + left[i, n] * strip, b + left[j, n] * strip, c + left[k, n] * strip, d + left[m, n] * strip
        if add:
            a, b = a + load_vector(zero, out, i, 0), b + load_vector(zero, out, j, 0)
            c, d = c + load_vector(zero, out, k, 0), d + load_vector(zero, out, m, 0)
        for row, strip in ((i, a), (j, b), (k, c), (m, d)):
            store_vector(strip, out, row, 0)


@compile_kernel
def _run_attention_kernel(
    thread_count: int, totals: Any, sums: Any, queries: Any, keys: Any, factors: Any, sharpness: float
) -> None:
    """Fill `totals` and `sums`. Vector lanes are queries, so that no sum crosses lanes or threads."""
    columns = keys.shape[1]
    for part in prange(-(-len(queries) // TILE_LANES)):
        first, zero = part * TILE_LANES, make_zero_vector(keys, TILE_LANES)
        local_queries = queries[first : first + TILE_LANES]
        size = (2 * columns + _KEYS) * TILE_LANES
        buffer = np.zeros(size + _LINE, keys.dtype)
        tiles = buffer[-np.int64(buffer.ctypes.data) % _LINE // buffer.itemsize :][:size].reshape(-1, TILE_LANES)
        scaled_queries, weighted_sums, weights = tiles[:columns], tiles[columns : 2 * columns], tiles[2 * columns :]
        for q in range(len(local_queries)):
            for c in range(columns):
                scaled_queries[c, q] = sharpness * local_queries[q, c]
        total = zero
        for start in range(0, len(keys), _KEYS):
            key_tile, subtotal = keys[start : start + _KEYS], zero
            _multiply_tiles(zero, weights, key_tile, scaled_queries, False)
            for key in range(len(key_tile)):
                weight = factors[start + key] * compute_exp2(load_vector(zero, weights, key, 0))
                store_vector(weight, weights, key, 0)
                subtotal += weight
            _multiply_tiles(zero, weighted_sums, key_tile.T, weights, True)
            total += subtotal
        store_vector(total, totals, 0, first)
        for q in range(len(local_queries)):
            for c in range(columns):
                sums[first + q, c] = weighted_sums[c, q]

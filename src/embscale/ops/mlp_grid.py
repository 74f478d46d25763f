"""A two-layer ReLU network on every pair of a user and an item, with work only for the units that switch.

The first layer's output is x = user + item. Since relu(x) = x + relu(-x), any 0/1 pattern m of the units gives

    relu(x) = m x + relu(s x),    s = 1 - 2m.

The term m x is linear, so the second layer maps it once per user and once per item. Each tile of similar items takes
its average pair's pattern as m. Then relu(s x) is zero throughout the tile for most units, and those are skipped.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from embscale.ops import tiling
from embscale.ops.kernel import TILE_LANES, compile_kernel, prange
from embscale.ops.products import matmul
from embscale.ops.simd import compute_relu, load_vector, make_zero_vector, store_vector

_BAND_ITEMS = 2**12  # bounds the temporaries; a multiple of TILE_LANES


def add_mlp_grid_(scores: Tensor, users: Tensor, items: Tensor, matrix: Tensor, bias: Tensor, output: Tensor) -> None:
    """Add `relu(relu(users[u] + items[i]) @ matrix.T + bias) @ output` to each `scores[u, i]`, on a CPU.

    `scores` must be contiguous. It is fastest if consecutive `items` are similar, as in order of popularity.
    """
    mean_user, weights, users = users.mean(0), matrix.T.contiguous(), users.contiguous()
    for band in tiling.split_slice(slice(0, len(items)), _BAND_ITEMS):
        padded_stop = band.stop + (band.start - band.stop) % TILE_LANES
        tiles = items[torch.arange(band.start, padded_stop).clamp_(max=band.stop - 1)].unflatten(0, (-1, TILE_LANES)).mT
        patterns = (tiles.mean(2) + mean_user > 0).to(users.dtype)  # tiles x units
        linear_maps, signs = matrix * patterns[:, None], 1 - 2 * patterns
        signed_tiles = (tiles * signs[..., None]).contiguous()
        linear_terms = matmul(users, linear_maps.flatten(0, 1).T), linear_maps @ tiles + bias[:, None]
        residuals = users, signs, signed_tiles, signed_tiles.amax(2)
        _add_tiles(torch.get_num_threads(), scores, band.start, *linear_terms, *residuals, weights, output)


@compile_kernel
def _add_tiles(
    thread_count: int, scores: Any, first_item: int, user_terms: Any, item_terms: Any,
    users: Any, signs: Any, signed_tiles: Any, maxima: Any, weights: Any, output: Any,
) -> None:  # fmt: skip
    """Add the scores of the tiles from `first_item` on. Lanes are items, and four outputs are summed at a time."""
    unit_count, output_count = weights.shape
    for tile in prange(len(signs)):
        zero, last = make_zero_vector(scores, TILE_LANES), output_count - 1
        start = first_item + np.int64(tile) * TILE_LANES
        units, residuals = np.empty(unit_count, np.uint64), np.empty((unit_count, TILE_LANES), scores.dtype)
        tile_signs, tile_maxima, tile_items, terms = signs[tile], maxima[tile], signed_tiles[tile], item_terms[tile]
        for user in range(len(users)):
            count, shifts = 0, user_terms[user, np.int64(tile) * output_count :]
            for unit in range(unit_count):
                units[count] = unit
                count += tile_signs[unit] * users[user, unit] + tile_maxima[unit] > 0
            for n in range(count):
                shift = tile_signs[units[n]] * users[user, units[n]]
                store_vector(compute_relu(load_vector(zero, tile_items, units[n], 0) + shift), residuals, n, 0)
            total = load_vector(zero, scores, user, start)
            for i in range(0, output_count, 4):
                j, k, m = min(i + 1, last), min(i + 2, last), min(i + 3, last)
                a, b = load_vector(zero, terms, i, 0) + shifts[i], load_vector(zero, terms, j, 0) + shifts[j]
                c, d = load_vector(zero, terms, k, 0) + shifts[k], load_vector(zero, terms, m, 0) + shifts[m]
                for n in range(count):
                    residual, unit = load_vector(zero, residuals, n, 0), units[n]
                    a, b = a + weights[unit, np.uint64(i)] * residual, b + weights[unit, np.uint64(j)] * residual
                    c, d = c + weights[unit, np.uint64(k)] * residual, d + weights[unit, np.uint64(m)] * residual
                for index, sums in ((i, a), (i + 1, b), (i + 2, c), (i + 3, d)):
                    if index <= last:
                        total += output[index] * compute_relu(sums)
            store_vector(total, scores, user, start)

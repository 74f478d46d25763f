"""Numba kernels that score only each user's candidates. A candidate of -1 is padding, and its scores stay 0."""

from typing import Any

import numpy as np

from embscale.runtime.jit import FAST_OPTIONS, jit


@jit(**FAST_OPTIONS)
def sum_bands(vectors: Any, outputs: Any, rows: Any, ends: Any, out: Any) -> None:
    """Set `out[b, u, c]` to the dot product of `vectors[u]` and `outputs[rows[u, c]]` over band b of the columns.

    Band b ends at column `ends[b]`.
    """
    for user in range(len(rows)):
        for index, row in enumerate(rows[user]):
            start = 0
            for band in range(len(ends) if row >= 0 else 0):
                left, right, total = vectors[user, start : ends[band]], outputs[row, start : ends[band]], np.float32(0)
                for j in range(len(left)):
                    total += left[j] * right[j]
                out[band, user, index], start = total, ends[band]


@jit(**FAST_OPTIONS)
def sum_item_links(
    offsets: Any, items: Any, weights: Any, link_offsets: Any, link_items: Any, link_weights: Any, scales: Any,
    candidates: Any, out: Any,
) -> None:  # fmt: skip
    """Sum the links from each user's `items` to their `candidates`, times the rows' `weights`, into `out[0]`.

    `out[1]` and `out[2]` get the sums of the links to the powers 2 and 4, after a factor of `scales` per source.
    """
    slots = np.full(len(scales) + 1, -1, np.int32)
    for user in range(len(candidates)):
        for index, item in enumerate(candidates[user]):
            slots[item] = index
        for row in range(offsets[user], offsets[user + 1]):
            source, weight = items[row], weights[row]
            start, stop = link_offsets[source], link_offsets[source + 1]
            targets, links = link_items[start:stop], link_weights[start:stop]
            for j in range(len(targets)):
                slot = slots[np.uint32(targets[j])]
                if slot >= 0:
                    cosine = links[j] * scales[source]
                    out[0, user, slot] += weight * links[j]
                    out[1, user, slot] += weight * cosine * cosine
                    out[2, user, slot] += weight * (cosine * cosine) * (cosine * cosine)
        for item in candidates[user]:
            slots[item] = -1


@jit(**FAST_OPTIONS)
def sum_user_links(
    offsets: Any, items: Any, weights: Any, selves: Any, item_offsets: Any, neighbours: Any, recencies: Any,
    user_scales: Any, candidates: Any, out: Any,
) -> None:  # fmt: skip
    """Sum, over the `neighbours` who have each candidate, their similarity to the user, times their `user_scales`.

    A similarity is the neighbour's scale times the sum of `weights` over the shared `items`, and is 0 for the
    neighbour `selves[u]`. `out` gets its powers 1, 2 and 4, and its product with the pair's entry of `recencies`.
    """
    sums = np.zeros(len(user_scales) + 1, np.float32)
    for user in range(len(candidates)):
        rows = range(offsets[user], offsets[user + 1])
        for row in rows:
            weight, sharing = weights[row], neighbours[item_offsets[items[row]] : item_offsets[items[row] + 1]]
            for j in range(len(sharing)):
                sums[np.uint32(sharing[j])] += weight
        sums[selves[user]] = 0
        for index, item in enumerate(candidates[user]):
            if item < 0:
                continue
            start, stop = item_offsets[item], item_offsets[item + 1]
            sharing, recency = neighbours[start:stop], recencies[start:stop]
            first = second = fourth = recent = np.float32(0)
            for j in range(len(sharing)):
                scale = user_scales[np.uint32(sharing[j])]
                similarity = sums[np.uint32(sharing[j])] * scale
                first += similarity * scale
                second += similarity * similarity * scale
                fourth += (similarity * similarity) * (similarity * similarity) * scale
                recent += similarity * scale * recency[j]
            out[0, user, index], out[1, user, index] = first, second
            out[2, user, index], out[3, user, index] = fourth, recent
        for row in rows:
            sharing = neighbours[item_offsets[items[row]] : item_offsets[items[row] + 1]]
            for j in range(len(sharing)):
                sums[np.uint32(sharing[j])] = 0

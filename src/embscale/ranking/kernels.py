"""Numba kernels that select each user's highest keys into a min-heap. `ranking.order` defines the keys."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from embscale.ops.simd import jit_inline
from embscale.ranking import order
from embscale.runtime.csr import get_csr_arrays
from embscale.runtime.jit import FAST_OPTIONS, jit

_CHUNK = 32
_EMPTY_MATRIX = sp.csr_array((0, 0))
flip_negative_bits, _pack_keys = jit_inline(order.flip_negative_bits), jit_inline(order.pack_keys)


def get_graph_arguments(history: sp.csr_array | None, graph: sp.csr_array | None) -> tuple[np.ndarray, ...]:
    """Return the CSR arrays of `history` and `graph` for `select_keys`. None becomes an empty matrix."""
    return tuple(
        array for matrix in (history, graph) for array in get_csr_arrays(_EMPTY_MATRIX if matrix is None else matrix)
    )


@jit(**FAST_OPTIONS)
def select_keys(
    users: Any, dense: Any, column_indices: Any, priorities: Any, column_priorities: Any,
    history_offsets: Any, history_items: Any, history_values: Any, graph_offsets: Any, neighbours: Any, weights: Any,
    excluded_offsets: Any, excluded_items: Any, heaps: Any,
) -> None:  # fmt: skip
    """Push row i of `dense`, plus `history[users[i]] @ graph`, onto `heaps[i]`, without row i of the excluded pairs.

    Item j is column `column_indices[j]` of `dense`, or has no column if that is -1. `dense` is overwritten.
    """
    size = len(column_indices) if len(neighbours) else 0
    sums, is_linked, linked = np.zeros(size, np.float32), np.zeros(size, np.uint8), np.empty(size + 1, np.int32)
    extra_scores, extra_priorities = np.empty(size, np.float32), np.empty(size, np.int64)
    for i in range(len(users)):
        user, row, linked_count, extra_count = users[i], dense[i], 0, 0
        if size:
            for entry in range(history_offsets[user], history_offsets[user + 1]):
                value, source = history_values[entry], history_items[entry]
                start, stop = graph_offsets[source], graph_offsets[source + 1]
                link_items, link_weights = neighbours[start:stop], weights[start:stop]
                for j in range(len(link_items)):
                    item = np.uint32(link_items[j])
                    sums[item] += value * link_weights[j]
                    linked[linked_count] = item
                    linked_count += 1 - is_linked[item]
                    is_linked[item] = 1
        for item in excluded_items[excluded_offsets[i] : excluded_offsets[i + 1]]:
            if column_indices[item] >= 0:
                row[column_indices[item]] = np.nan
            elif size and is_linked[item]:
                sums[item] = np.nan
        for item in linked[:linked_count]:
            if column_indices[item] >= 0:
                row[column_indices[item]] += sums[item]
            else:
                extra_scores[extra_count], extra_priorities[extra_count] = sums[item], priorities[item]
                extra_count += 1
            sums[item], is_linked[item] = 0, 0
        push_scores(row, column_priorities, heaps[i])
        push_scores(extra_scores[:extra_count], extra_priorities, heaps[i])


@jit(**FAST_OPTIONS)
def push_scores(scores: Any, priorities: Any, heap: Any) -> None:
    """Push the keys of `scores` and `priorities` onto the fixed-size min-heap `heap`, skipping NaN and -inf."""
    threshold = np.int32(flip_negative_bits(heap[0] >> 32)).view(np.float32)
    for start in range(0, len(scores), _CHUNK):
        chunk, candidate_count = scores[start : start + _CHUNK], np.int32(0)
        for j in range(len(chunk)):  # this loop is vectorized, and most chunks have no candidate
            candidate_count = np.int32(candidate_count + (chunk[j] >= threshold))
        for j in range(len(chunk) if candidate_count else 0):
            if not chunk[j] >= threshold or chunk[j] == -np.inf:
                continue
            bits = np.int64(np.float32(chunk[j]).view(np.int32)) if chunk[j] != 0 else 0
            key = _pack_keys(flip_negative_bits(bits), priorities[start + j])
            if key < heap[0]:
                continue
            parent, child = 0, 1
            while child < len(heap):
                child += child + 1 < len(heap) and heap[child + 1] < heap[child]
                if heap[child] >= key:
                    break
                heap[parent] = heap[child]
                parent, child = child, 2 * child + 1
            heap[parent] = key
            threshold = np.int32(flip_negative_bits(heap[0] >> 32)).view(np.float32)

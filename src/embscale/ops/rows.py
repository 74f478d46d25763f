"""Compact numbering of the table rows that a step uses."""

import numpy as np
from numpy.typing import NDArray

from embscale.runtime.jit import jit


def renumber_rows(
    first: NDArray[np.int32], ids: NDArray[np.int32], slots: NDArray[np.int32]
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return `first` followed by the other distinct `ids`, and the index of each id in that array.

    `slots` is a work array with -1 for every possible id, and is restored before returning.
    """
    distinct, indices = _renumber_rows(first, np.ascontiguousarray(ids).reshape(-1), slots)
    return distinct, indices.reshape(ids.shape)


@jit()
def _renumber_rows(first: np.ndarray, ids: np.ndarray, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct = np.empty(len(first) + len(ids) + 1, np.int32)
    indices = np.empty(len(ids), np.int32)
    count = len(first)
    for i in range(count):
        distinct[i] = first[i]
        slots[first[i]] = i
    for i in range(len(ids)):
        node = ids[i]
        is_new = slots[node] < 0
        indices[i] = slots[node] = count if is_new else slots[node]
        distinct[count] = node
        count += is_new
    for i in range(count):
        slots[distinct[i]] = -1
    return distinct[:count], indices

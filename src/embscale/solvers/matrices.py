"""Construction of float32 CSR matrices, and their scaling by user and item degree."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from embscale.runtime.csr import Pairs


def as_csr(matrix: Any) -> sp.csr_array:
    """Convert `matrix` to float32 CSR, sharing its arrays where possible."""
    return sp.csr_array(matrix, dtype=np.float32)


def assemble_matrix(offsets: np.ndarray, columns: np.ndarray, values: np.ndarray, item_count: int) -> sp.csr_array:
    """Return the CSR matrix with these row `offsets`, `columns` and `values`, and `item_count` columns."""
    if len(columns) < 2**31:
        offsets = offsets.astype(np.int32)  # otherwise SciPy would copy `columns` to int64
    return sp.csr_array((values, columns, offsets), shape=(len(offsets) - 1, item_count))


def build_matrix(pairs: Pairs, item_count: int) -> sp.csr_array:
    """Return `pairs` as a binary matrix with `item_count` columns."""
    return assemble_matrix(pairs.offsets, pairs.items, np.ones(len(pairs), np.float32), item_count)


def build_list_matrix(lists: np.ndarray, values: np.ndarray, item_count: int) -> sp.csr_array:
    """Return the matrix of `item_count` columns with `values[i, j]` at `(i, lists[i, j])`. An item -1 is skipped."""
    is_item = lists >= 0
    return assemble_matrix(np.append(0, is_item.sum(1).cumsum()), lists[is_item], values[is_item], item_count)


def count_user_degrees(train: sp.csr_array) -> np.ndarray:
    """Return the number of pairs of each user of `train`."""
    return np.diff(train.indptr)


def count_item_degrees(train: sp.csr_array) -> np.ndarray:
    """Return the number of pairs of each item of `train`."""
    return np.bincount(train.indices, minlength=train.shape[1])


def compute_degree_power(degrees: np.ndarray, exponent: float) -> np.ndarray:
    """Return `degrees ** exponent` in float32, with 0 where the degree is 0."""
    return (np.maximum(degrees, 1.0) ** exponent * (degrees > 0)).astype(np.float32)


def scale_matrix(matrix: sp.csr_array, rows: np.ndarray, columns: np.ndarray | None = None) -> sp.csr_array:
    """Return `matrix` with each row multiplied by its factor in `rows`, and each column by its factor in `columns`."""
    values = matrix.data.astype(np.float32)
    values *= np.repeat(rows, np.diff(matrix.indptr))
    if columns is not None:
        values *= columns[matrix.indices]
    return sp.csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def normalize_matrix(train: sp.csr_array, user_power: float, item_power: float) -> sp.csr_array:
    """Return `train` divided by `user degree ** user_power * item degree ** item_power`."""
    user_factors = compute_degree_power(count_user_degrees(train), -user_power)
    return scale_matrix(train, user_factors, compute_degree_power(count_item_degrees(train), -item_power))

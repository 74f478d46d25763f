"""Products and an inverse, computed in fixed blocks of rows so that results do not depend on the thread count."""

import numpy as np
import scipy.sparse as sp

from embscale.ops.spmm import multiply_block
from embscale.runtime.csr import get_csr_arrays
from embscale.runtime.threads import ParallelMap, split_range

BLOCK_ROWS, PIVOT_ROWS = 4096, 512


def multiply_sparse(matrix: sp.csr_array, dense: np.ndarray, parallel_map: ParallelMap) -> np.ndarray:
    """Return `matrix @ dense` in float32, computed with `parallel_map`."""
    offsets, columns, values = get_csr_arrays(matrix)
    dense = np.require(dense, np.float32, ("C", "W"))
    out = np.empty((matrix.shape[0], dense.shape[1]), np.float32)
    blocks = split_range(len(out), BLOCK_ROWS)
    parallel_map(lambda rows: multiply_block(offsets[rows.start :], columns, values, dense, out[rows]), blocks)
    return out


def multiply_dense(tall: np.ndarray, small: np.ndarray, parallel_map: ParallelMap) -> np.ndarray:
    """Return `tall @ small` in float32, computed with `parallel_map`."""
    small = small.astype(np.float32)
    out = np.empty((len(tall), small.shape[1]), np.float32)
    parallel_map(lambda rows: np.matmul(tall[rows], small, out=out[rows]), split_range(len(out), BLOCK_ROWS))
    return out


def compute_gram(tall: np.ndarray, parallel_map: ParallelMap, dtype: type = np.float64) -> np.ndarray:
    """Return `tall.T @ tall` in `dtype`, computed with `parallel_map`."""

    def compute_block(rows: slice) -> np.ndarray:
        block: np.ndarray = tall[rows].astype(dtype, copy=False)
        return block.T @ block

    return np.sum(parallel_map(compute_block, split_range(len(tall), max(BLOCK_ROWS, len(tall) // 16))), axis=0)


def invert_in_place(matrix: np.ndarray, parallel_map: ParallelMap) -> None:
    """Invert the symmetric positive definite `matrix`, by Gauss-Jordan sweeps of its lower triangle's blocks.

    LAPACK's threads spin while they wait for each other, which is several times slower beside a busy process.
    """
    blocks = split_range(len(matrix), PIVOT_ROWS)

    def sweep_block(pivot: slice) -> None:
        panel = np.vstack([matrix[pivot, : pivot.start].T, matrix[pivot.start :, pivot]])
        root = np.linalg.inv(np.linalg.cholesky(matrix[pivot, pivot].astype(np.float64))).astype(matrix.dtype)
        scaled = multiply_dense(panel, root.T, parallel_map)

        def update_rows(rows: slice) -> None:
            matrix[rows, : rows.stop] -= scaled[rows] @ scaled[: rows.stop].T

        parallel_map(update_rows, [rows for rows in reversed(blocks) if rows != pivot])
        panel = multiply_dense(scaled, root, parallel_map)
        matrix[pivot, : pivot.start], matrix[pivot.start :, pivot] = panel[: pivot.start].T, panel[pivot.start :]
        matrix[pivot, pivot] = -root.T @ root

    for block in blocks:
        sweep_block(block)
    for block in blocks:
        matrix[: block.start, block] = matrix[block, : block.start].T
    np.negative(matrix, out=matrix)

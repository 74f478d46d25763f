"""Dot products of users' and items' rows, without gathering the rows."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops.cuda import get_cuda_kernels
from embscale.ops.kernel import compile_kernel, prange, uses_cpu_kernels
from embscale.ops.sparse import (
    LazyProduct,
    SparseMatrix,
    choose_thread_count,
    defer_gradient,
    get_deferred_gradient,
    get_empty_array,
)
from embscale.ops.transfer import upload_arrays
from embscale.runtime.jit import jit


class Triples(NamedTuple):
    """A batch's (user, positive, negative) row indices, and the same pairs grouped by row for the gradient.

    The 2n pairs are each user with the positive, followed by each user with the negative.
    """

    rows: Tensor
    """3 x n."""
    offsets: Tensor
    partners: Tensor
    scores: Tensor
    """For each partner, the index of the pair's score."""
    sides: Tensor
    """For each partner, twice that index, plus one in the item's row."""

    @classmethod
    def from_rows(cls, rows: NDArray[np.int32], table_rows: int, device: torch.device) -> Self:
        """Group the 3 x n indices `rows` into a table of `table_rows` rows, and upload them to `device`."""
        rows = np.ascontiguousarray(rows)
        return cls(*upload_arrays([rows, *group_by_row(rows, table_rows)], device))


def pair_scores(table: Tensor, triples: Triples, weight: Tensor | None = None) -> Tensor:
    """Return the 2 x n dot products of each user of `triples` with the positive and with the negative.

    `weight`, if given, multiplies each column of `table`.
    """
    return _PairScores.apply(table, triples, weight)


class _PairScores(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, triples: Triples, weight: Tensor | None) -> Tensor:
        ctx.inputs, ctx.deferred, rows = (table, triples, weight), get_deferred_gradient(table), triples.rows
        if uses_cpu_kernels(table):
            factors = get_empty_array(table.dtype, 1) if weight is None else weight
            return torch.from_numpy(
                score_rows(choose_thread_count(table, rows.numel()), table.contiguous(), rows, factors)
            )
        if cuda := get_cuda_kernels(table):
            cuda.launch_scores(scores := table.new_empty(2, rows.shape[1]), table.contiguous(), rows, weight)
            return scores
        gathered = table.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        users = gathered[0] if weight is None else gathered[0].mul_(weight)
        return gathered[1:].mul_(users).sum(2)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        table, triples, weight = ctx.inputs
        del ctx.inputs
        matrix = SparseMatrix(triples.offsets, triples.partners, upstream.reshape(-1).index_select(0, triples.scores))
        if weight is None:
            return defer_gradient(LazyProduct(matrix, table), ctx.deferred), None, None
        grad = matrix @ table
        # Each product appears twice in this sum, once in the user's row and once in the item's.
        weight_grad = torch.linalg.vecdot(grad, table, dim=0) / 2
        return grad.mul_(weight), None, weight_grad


@compile_kernel
def score_rows(threads: int, table: Any, rows: Any, weight: Any) -> Any:
    """Return `pair_scores` as an array, for the 3 x n indices `rows` into `table`. An empty `weight` is omitted."""
    n = rows.shape[1]
    scores = np.empty((2, n), table.dtype)
    for thread in prange(threads):
        for i in range(n * np.int64(thread) // threads, n * (np.int64(thread) + 1) // threads):
            user, positive, negative = table[rows[0, i]], table[rows[1, i]], table[rows[2, i]]
            first = second = table.dtype.type(0)
            for j in range(len(user)):
                weighted = user[j] * weight[j] if len(weight) else user[j]
                first += weighted * positive[j]
                second += weighted * negative[j]
            scores[0, i], scores[1, i] = first, second
    return scores


@jit()
def group_by_row(rows: np.ndarray, table_rows: int) -> tuple[np.ndarray, ...]:
    """Return the offsets, partners, score indices and sides of `Triples`, by a counting sort of `rows`."""
    n = rows.shape[1]
    ends = np.zeros(table_rows + 2, np.int32)
    for side in range(3):
        for i in range(n):
            ends[rows[side, i] + 2] += 1 if side else 2
    for row in range(2, len(ends)):
        ends[row] += ends[row - 1]
    partners, sides = np.empty(4 * n, np.int32), np.empty(4 * n, np.int32)
    for side in (1, 2):
        for i in range(n):
            user, item, pair = rows[0, i], rows[side, i], (side - 1) * n + i
            for row, partner, is_item in ((user, item, 0), (item, user, 1)):
                index = ends[row + 1]
                partners[index], sides[index], ends[row + 1] = partner, 2 * pair + is_item, index + 1
    return ends[:-1], partners, (sides >> 1).astype(np.int32), sides

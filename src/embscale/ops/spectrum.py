"""The singular values of a table of any size, at the cost of a few passes over it.

They are the roots of the eigenvalues of the table's Gram matrix, taken on its shorter side. Where that side is
long, block Lanczos from random vectors finds the leading ones, and gives a quadrature rule for all the others:
a few values, each standing for so many (Golub and Meurant, "Matrices, Moments and Quadrature").
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.ops import tiling
from embscale.ops.group import ProcessGroup
from embscale.runtime.randomness import create_rng

EXACT = 256
"""The most rows or columns for which every value is computed."""

_VECTORS, _PASSES = 8, 10
_MAX_ROWS = 2**16
_CONVERGED_RESIDUAL = 0.02  # an estimate whose residual is below this fraction of it is one eigenvalue, and counts once

Floats = NDArray[np.float64]


class SingularValues(NamedTuple):
    """The singular `values` at some `ranks`, whether they are `exact`, and the effective rank."""

    ranks: list[int]
    values: list[float]
    effective_rank: float
    exact: bool


def compute_spectrum(blocks: Sequence[Tensor], dim: int, columns: ProcessGroup) -> SingularValues:
    """Return the singular values of a table of `dim` columns, given this process's `blocks` of the group `columns`."""
    side, like = min(len(blocks[0]), dim), blocks[0]
    gram = (
        partial(_multiply_row_gram, blocks, columns) if side < dim else partial(_multiply_column_gram, blocks, columns)
    )
    if side <= EXACT:
        squares = np.linalg.eigvalsh(gram(torch.eye(side).to(like)).cpu().double().numpy())
        counts = np.ones(side)
    else:
        squares, counts = _estimate_eigenvalues(lambda vectors: gram(vectors.to(like)).cpu().double(), side)
    squares[squares < torch.finfo(like.dtype).eps * squares.max()] = 0  # these are rounding
    values, counts = np.sqrt(squares)[::-1], counts[::-1]
    ranks = np.arange(1, side + 1) if side <= EXACT else np.unique(np.geomspace(1, side, 48).round().astype(int))
    at_ranks = np.exp(np.interp(ranks - 0.5, counts.cumsum() - counts / 2, np.log(values.clip(1e-300))))
    fractions = values / max(values @ counts, 1e-300)
    return SingularValues(
        ranks=ranks.tolist(),
        values=[float(f"{value:.5g}") for value in at_ranks.round(12)],
        effective_rank=float(np.exp(-counts @ (fractions * np.log(fractions.clip(1e-300))))),
        exact=side <= EXACT,
    )


def _multiply_row_gram(blocks: Sequence[Tensor], columns: ProcessGroup, vectors: Tensor) -> Tensor:
    """Return table @ table.T @ `vectors`."""
    total = torch.zeros_like(vectors, memory_format=torch.contiguous_format)
    for block in blocks:
        total.addmm_(block, (vectors.T @ block).T)
    return columns.sum_(total)


def _multiply_column_gram(blocks: Sequence[Tensor], columns: ProcessGroup, vectors: Tensor) -> Tensor:
    """Return table.T @ table @ `vectors`."""
    total, local_columns = (
        torch.zeros_like(vectors, memory_format=torch.contiguous_format),
        columns.get_shard_slice(len(vectors)),
    )
    widths = [block.shape[1] for block in blocks]
    parts = list(zip(blocks, vectors[local_columns].split(widths), total[local_columns].split(widths), strict=True))
    for rows in tiling.split_slice(slice(0, len(blocks[0])), _MAX_ROWS):
        image = vectors.new_zeros(rows.stop - rows.start, vectors.shape[1])
        for block, part, _ in parts:
            image.addmm_(block[rows], part)
        columns.sum_(image)
        for block, _, out in parts:
            out.addmm_(block[rows].T, image)
    return columns.sum_(total)


def _estimate_eigenvalues(gram: Callable[[Tensor], Tensor], side: int) -> tuple[Floats, Floats]:
    """Return ascending eigenvalue estimates of the operator `gram`, and how many of its `side` eigenvalues each
    represents.
    """
    fresh = torch.from_numpy(create_rng(0, "spectrum").standard_normal((side, _VECTORS)))
    basis = images = fresh[:, :0]
    for _ in range(_PASSES):
        for _ in range(2):  # once is not enough where little is left, as when the table has a low rank
            fresh = torch.linalg.qr(fresh - basis @ (basis.T @ fresh)).Q
        basis, fresh = torch.cat([basis, fresh], 1), gram(fresh)
        images = torch.cat([images, fresh], 1)
    squares, vectors = torch.linalg.eigh(basis.T @ images)
    residuals = (images @ vectors - basis @ vectors * squares).norm(dim=0)
    counts = vectors[:_VECTORS].square().sum(0).numpy() * side / _VECTORS
    # The counts are random estimates, too rough for the few large values that carry much of the sum.
    single = (residuals <= _CONVERGED_RESIDUAL * squares).numpy() & (counts < 3)
    counts[single] = 1
    counts[~single] *= (side - single.sum()) / counts[~single].sum()
    return squares.numpy(), counts

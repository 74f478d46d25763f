# mypy: disable-error-code="no-untyped-def"
"""The Triton kernels and their launchers. Each op's module defines what they compute. Tables are contiguous.

No kernel uses atomic additions, so results are deterministic.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from embscale.ops.sparse import LazyProduct

_ROWS, _COLUMNS = 4, 256  # the tile of a kernel that streams through rows


def launch_kernel(kernel: Any, rows: int, width: int, *arguments: Any, **tile: int) -> None:
    """Launch `kernel` over a table of `rows` x `width`, in tiles of the sizes in `tile`.

    A GPU iterates over the grid's first axis first, so it finishes one strip of columns before the next. The rows that
    a sparse product gathers then stay in the L2 cache at any width.
    """
    if rows:
        kernel[triton.cdiv(rows, tile.get("ROWS", 1)), triton.cdiv(width, tile["COLUMNS"])](*arguments, **tile)


def launch_product(out: Tensor, product: LazyProduct) -> None:
    """Write the value of `product` to `out`."""
    launch_kernel(_compute_product, *out.shape, out, out.shape[1], *_get_pointers(product), **_choose_tile(product))


def launch_adam(value: Tensor, state: tuple[Any, ...], product: LazyProduct) -> None:
    """Apply Adam to `value` with the gradient `product`. `state` has the other arguments of `_apply_adam`."""
    launch_kernel(
        _apply_adam, *value.shape, value, value.shape[1], *state, *_get_pointers(product), **_choose_tile(product)
    )


def launch_scores(out: Tensor, table: Tensor, rows: Tensor, weight: Tensor | None) -> None:
    """Write to `out` the `pair_scores` of the 3 x n `rows` of `table`, with the column factors `weight`."""
    n = rows.shape[1]
    launch_kernel(_score_pairs, n, 1, out, n, table.shape[1], table, rows, weight, ROWS=_ROWS, COLUMNS=_COLUMNS)


def launch_dropout(out: Tensor, *arguments: Any) -> None:
    """Fill the n x k x width tensor `out` by `_apply_dropout` with its other `arguments`."""
    n, width = out.shape[0] * out.shape[1], out.shape[2]
    launch_kernel(_apply_dropout, n, width, out, n, out.shape[1], width, *arguments, ROWS=_ROWS, COLUMNS=_COLUMNS)


def launch_momentum_steps(out: Tensor, *arguments: Any) -> None:
    """Fill `out` with up-to-date rows by `_apply_momentum_steps` with its other `arguments`."""
    launch_kernel(_apply_momentum_steps, *out.shape, out, out.shape[1], *arguments, COLUMNS=_COLUMNS)


def _get_pointers(product: LazyProduct) -> tuple[Any, ...]:
    assert product.rows is None
    base = (None, 0) if product.base is None else (product.base.contiguous(), len(product.base))
    return *(product.matrix or [None] * 3), product.dense.contiguous(), *base, float(product.scale)


def _choose_tile(product: LazyProduct) -> dict[str, int]:
    """Return the tile sizes for `product`. Long rows load many entries at once, to balance the load."""
    is_long = product.matrix and product.matrix.has_long_rows
    return {"ENTRIES": 32, "COLUMNS": 64} if is_long else {"ENTRIES": _ROWS, "COLUMNS": _COLUMNS}


@triton.jit
def _compute_product_row(
    row, lanes, width, offsets, columns, values, dense, base, base_rows, scale, ENTRIES: tl.constexpr
):
    total = tl.zeros(lanes.shape, tl.float32)
    if offsets is not None:
        first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
        terms = tl.zeros([ENTRIES, lanes.shape[0]], tl.float32)
        while first < end:
            entries = first + tl.arange(0, ENTRIES)
            starts = tl.load(columns + entries, entries < end, 0).to(tl.int64) * width
            gathered = tl.load(dense + starts[:, None] + lanes, (entries < end)[:, None] & (lanes < width), 0.0)
            terms += tl.load(values + entries, entries < end, 0.0)[:, None] * gathered
            first += ENTRIES
        total += tl.sum(terms, 0)
    if base is not None:  # Triton's interpreter cannot join a scalar condition to a mask with &
        total += tl.load(base + row * width + lanes, lanes < tl.where(row < base_rows, width, 0), 0.0)
    return total * scale


@triton.jit(do_not_specialize=["base_rows"])
def _compute_product(
    out, width, offsets, columns, values, dense, base, base_rows, scale, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr
):
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = _compute_product_row(row, lanes, width, offsets, columns, values, dense, base, base_rows, scale, ENTRIES)
    tl.store(out + row * width + lanes, total, lanes < width)


@triton.jit(do_not_specialize=["base_rows"])
def _apply_adam(
    value, width, out, means, squares, rows, decays, l2, gain1, gain2, size, eps,
    offsets, columns, values, dense, base, base_rows, scale, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    grad = _compute_product_row(row, lanes, width, offsets, columns, values, dense, base, base_rows, scale, ENTRIES)
    weight, stored = tl.load(value + row * width + lanes, lanes < width, 0.0), row
    if l2 is not None:
        grad += tl.load(l2 + row) * weight
    if rows is not None:
        stored = tl.load(rows + row).to(tl.int64)
    addresses = stored * width + lanes
    mean, square = tl.load(means + addresses, lanes < width, 0.0), tl.load(squares + addresses, lanes < width, 0.0)
    if rows is not None:
        mean, square = mean * tl.load(decays + 2 * row), square * tl.load(decays + 2 * row + 1)
    mean, square = mean + gain1 * (grad - mean), square + gain2 * (grad * grad - square)
    tl.debug_barrier()  # several warps may read one number of a narrow tile, and all must before any writes it
    tl.store(means + addresses, mean, lanes < width)
    tl.store(squares + addresses, square, lanes < width)
    tl.store(out + addresses, weight - tl.div_rn(size * mean, tl.sqrt_rn(square) + eps), lanes < width)


@triton.jit(do_not_specialize=["n"])
def _score_pairs(out, n, width, table, rows, weight, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    samples = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    users = table + tl.load(rows + samples, samples < n, 0).to(tl.int64)[:, None] * width
    positives = table + tl.load(rows + n + samples, samples < n, 0).to(tl.int64)[:, None] * width
    negatives = table + tl.load(rows + 2 * n + samples, samples < n, 0).to(tl.int64)[:, None] * width
    first, second, start = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32), 0
    while start < width:
        lanes = start + tl.arange(0, COLUMNS)[None, :]
        user = tl.load(users + lanes, lanes < width, 0.0)
        if weight is not None:
            user *= tl.load(weight + lanes, lanes < width, 0.0)
        first += user * tl.load(positives + lanes, lanes < width, 0.0)
        second += user * tl.load(negatives + lanes, lanes < width, 0.0)
        start += COLUMNS
    tl.store(out + samples, tl.sum(first, 1), samples < n)
    tl.store(out + n + samples, tl.sum(second, 1), samples < n)


@triton.jit(do_not_specialize=["n", "k", "threshold"])
def _apply_dropout(
    out, n, k, width, table, rows, samples, columns, threshold, scale, first, second,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    out_rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, source = (out_rows < n) & (lanes < width), out_rows
    if rows is not None:
        source = tl.load(rows + out_rows, out_rows < n, 0).to(tl.int64)
    mixed = (
        tl.load(samples + out_rows // k, out_rows < n, 0) ^ tl.load(columns + out_rows % k * width + lanes, inside, 0)
    ) * first
    survives = (mixed ^ (mixed >> 15 & 0x1FFFF)) * second >= threshold
    inputs = tl.load(table + source * width + lanes, inside, 0.0)
    tl.store(out + out_rows * width + lanes, inputs * tl.where(survives, scale, 0.0), inside)


@triton.jit(do_not_specialize=["origin", "now"])
def _apply_momentum_steps(
    out, width, decays, rows, value, means, squares, updated, origin, now, series, fields, early, n_early, horizon,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    row, lanes = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    stored = row
    if rows is not None:
        stored = tl.load(rows + row).to(tl.int64)
    addresses, since = stored * width + lanes, tl.maximum(tl.load(updated + stored), origin)
    mean, square = tl.load(means + addresses, lanes < width, 0.0), tl.load(squares + addresses, lanes < width, 0.0)
    root, moved = tl.sqrt_rn(square), tl.zeros([COLUMNS], tl.float32)
    if (since >= n_early) & (since < now):
        coefficients, term = series + (since - origin) * fields, fields - 1
        centre = tl.load(coefficients + 2).to(tl.float32)
        while term > 2:
            moved = (moved + tl.load(coefficients + term).to(tl.float32)) * (centre / (root + centre))
            term -= 1
    elif since > 0:
        idle = since * 0
        while idle < tl.minimum(now - since, horizon):
            pair = early + (since * horizon + idle) * 2
            moved += tl.load(pair).to(tl.float32) / (root + tl.load(pair + 1).to(tl.float32))
            idle += 1
    tl.store(out + row * width + lanes, tl.load(value + addresses, lanes < width, 0.0) - mean * moved, lanes < width)
    first = tl.load(series + (now - since) * fields).to(tl.float32)
    second = tl.load(series + (now - since) * fields + 1).to(tl.float32)
    if rows is None:
        tl.store(means + addresses, mean * first, lanes < width)
        tl.store(squares + addresses, square * second, lanes < width)
    else:
        tl.store(decays + 2 * row, first, tl.program_id(1) == 0)
        tl.store(decays + 2 * row + 1, second, tl.program_id(1) == 0)

"""Dense Adam for tables in which most rows have no gradient in a step, at a cost proportional to the other rows.

A row with no gradient moves only by its momentum, so its update is deferred until it is next read. After idling
from step t through steps t + 1 ... t + k, its moments are scaled by BETA1^k and BETA2^k, and it has moved by

    -mean * sum over s of  a_s / (sqrt(square) + c_s),    a_s = size_(t+s) BETA1^s / BETA2^(s/2),
                                                          c_s = eps_(t+s) / BETA2^(s/2).

Gradients here are as small as eps, so the c_s cannot be dropped. But they lie close to one centre c, and with
u = c / (sqrt(square) + c) the sum is a polynomial in u whose coefficients, sum of a_s / c * (1 - c_s / c)^n,
depend only on t and k. In a run's first steps the c_s are too far apart for that, and the sum is taken in full.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embscale.ops.adam import BETA1, BETA2, AdamState, CurrentRows, compute_step_constants
from embscale.ops.cuda import get_cuda_kernels
from embscale.ops.kernel import compile_kernel, prange
from embscale.ops.simd import (
    NARROW_LANES,
    WIDE_LANES,
    compute_sqrt,
    jit_inline,
    load_vector,
    make_zero_vector,
    store_vector,
)
from embscale.ops.sparse import get_empty_array
from embscale.runtime.jit import jit

HORIZON = 200
"""Idle steps after which a row has stopped: BETA1 to this power is below 1e-9."""

EARLY = 100
"""The step before which an idle row takes the full sum."""

TERMS = 8
_FIELDS = 3 + TERMS  # line n of the series: both betas to the n, then c and the coefficients of step origin + n
_CENTRE = 12  # the idle step whose c_s is the centre: a little past the mean of the weights a_s


class LazyAdamState:
    """The last updated step of each row, and the coefficients that bring a row up to date, for all tables of a model.

    On a GPU it requires the Triton kernels, except to flush rows that were restored from a checkpoint.
    """

    def __init__(self, rows: int, lr: float, device: torch.device, steps: int = 0) -> None:
        self.lr = lr
        self.updated = torch.zeros(rows, dtype=torch.int64, device=device)
        """The step at which each stored row was last updated."""
        early = np.array([compute_step_constants(step, lr) for step in range(1, EARLY + HORIZON + 1)])
        idle = np.arange(1, HORIZON + 1)
        sizes, eps = early[np.arange(EARLY)[:, None] + idle - 1].transpose(2, 0, 1)
        terms = np.stack([sizes * BETA1**idle, eps], axis=2) / BETA2 ** (idle[:, None] / 2)
        self._early = torch.from_numpy(terms).to(device)
        self._series = np.zeros((0, _FIELDS))
        self._resize_series()
        self.steps = self._origin = steps

    def read_rows(self, weight: AdamState, rows: Tensor) -> CurrentRows:
        """Return the current values of `rows` of `weight`, without modifying `weight`."""
        value = weight.value
        current_rows = CurrentRows(rows, value.new_empty(len(rows), value.shape[1]), value.new_empty(len(rows), 2))
        self._apply_idle_steps(weight, current_rows)
        return current_rows

    def end_step(self, rows: Tensor | None) -> None:
        """Record a step that updated `rows` of every table, or all rows if `rows` is None."""
        if rows is None:
            self.steps = self._origin = self.steps + 1
        else:
            self._append_step()
            self.updated.index_fill_(0, rows.long(), self.steps)

    def flush_updates_(self, weights: Iterable[AdamState]) -> None:
        """Apply the deferred updates to every row of `weights`."""
        if self._origin < self.steps:
            for weight in weights:
                self._apply_idle_steps(weight, None)
            self._origin = self.steps

    def restore_state(self, steps: int, updated: Tensor) -> None:
        """Resume after `steps` steps, with each row last updated at its entry of `updated`."""
        self.updated.copy_(updated)
        self.steps = self._origin = int(updated.min())
        while self.steps < steps:
            self._append_step()

    def get_row_steps(self) -> Tensor:
        """Return the last updated step of each row, for `restore_state`. No row is older than the last flush."""
        return self.updated.cpu().clamp(self._origin)

    def _apply_idle_steps(self, weight: AdamState, current_rows: CurrentRows | None) -> None:
        """Fill `current_rows` from `weight` or, if it is None, update every row of `weight` in place."""
        value, when = weight.value, (self._origin, self.steps)
        if cuda := get_cuda_kernels(value):
            rows, out, decays = current_rows or (None, value, None)
            tables = self._on_device, _FIELDS, self._early, EARLY, HORIZON
            cuda.launch_momentum_steps(out, decays, rows, *weight, self.updated, *when, *tables)
        elif value.is_cpu:
            targets = current_rows or (get_empty_array(torch.int32, 1), value, get_empty_array(value.dtype, 2))
            lags = self.updated.cpu(), *when, self._series, self._early.cpu()
            _apply_momentum_steps(torch.get_num_threads(), *targets, *weight, *lags)
        else:
            assert current_rows is None, "reading a subset of rows requires a kernel"
            self._apply_idle_steps(on_host := AdamState(*(part.detach().cpu() for part in weight)), None)
            for part, updated_part in zip(weight, on_host, strict=True):
                part.detach().copy_(updated_part)

    def _resize_series(self) -> None:
        self._series = np.pad(self._series, ((0, max(len(self._series), 64)), (0, 0)))
        self._series[:, :2] = np.power([BETA1, BETA2], np.arange(len(self._series))[:, None])
        self._on_device = torch.from_numpy(self._series).to(self.updated.device, non_blocking=True)

    def _append_step(self) -> None:
        self.steps += 1
        age = self.steps - self._origin
        if age == len(self._series):
            self._resize_series()
        self._series[age - 1, 2] = compute_step_constants(self.steps - 1 + _CENTRE, self.lr)[1] / BETA2 ** (_CENTRE / 2)
        self._series[age - 1, 3:] = 0
        _extend_series(self._series, age, *compute_step_constants(self.steps, self.lr))
        if not self._on_device.is_cpu:
            changed = slice(max(age - HORIZON, 0), age)
            self._on_device[changed].copy_(torch.from_numpy(self._series[changed]), non_blocking=True)


@jit()
def _extend_series(series: np.ndarray, age: int, size: float, eps: float) -> None:
    """Add the term of the step with `size` and `eps` to the `series` of each earlier step within the horizon."""
    for idle in range(1, min(age, HORIZON) + 1):
        line, root = series[age - idle], np.sqrt(series[idle, 1])
        term = size * series[idle, 0] / root / line[2]
        for field in range(3, _FIELDS):
            line[field] += term
            term *= 1 - eps / root / line[2]


@jit_inline
def _apply_momentum_to_rows(zero: Any, first: int, last: int, tables: Any, lags: Any) -> None:
    (out, decays, rows, value, means, squares), (updated, origin, now, series, early) = tables, lags
    for row in range(first, last):
        stored = rows[row] if len(rows) else row
        since = max(updated[stored], origin)
        line, decay1, decay2 = since - origin, series[now - since, 0], series[now - since, 1]
        if len(rows):
            decays[row, 0], decays[row, 1] = decay1, decay2
        if since == 0 or since == now:  # it has no momentum yet, or has not been idle
            for start in range(0, out.shape[1] if len(rows) else 0, WIDE_LANES):
                store_vector(load_vector(zero, value, stored, start), out, row, start)
            continue
        for start in range(0, out.shape[1], WIDE_LANES):
            mean, square = load_vector(zero, means, stored, start), load_vector(zero, squares, stored, start)
            root, moved = compute_sqrt(square), zero
            if since >= EARLY:
                u = series[line, 2] / (root + series[line, 2])
                for field in range(_FIELDS - 1, 2, -1):
                    moved = (moved + series[line, field]) * u
            else:
                for idle in range(min(now - since, HORIZON)):
                    moved += early[since, idle, 0] / (root + early[since, idle, 1])
            store_vector(load_vector(zero, value, stored, start) - mean * moved, out, row, start)
            if not len(rows):
                store_vector(decay1 * mean, means, stored, start)
                store_vector(decay2 * square, squares, stored, start)


@compile_kernel
def _apply_momentum_steps(
    threads: int, rows: Any, out: Any, decays: Any, value: Any, means: Any, squares: Any,
    updated: Any, origin: int, now: int, series: Any, early: Any,
) -> None:  # fmt: skip
    for thread in prange(threads):
        first, last = len(out) * np.int64(thread) // threads, len(out) * (np.int64(thread) + 1) // threads
        tables, lags = (out, decays, rows, value, means, squares), (updated, origin, now, series, early)
        if out.shape[1] <= NARROW_LANES:
            _apply_momentum_to_rows(make_zero_vector(out, NARROW_LANES), first, last, tables, lags)
        else:
            _apply_momentum_to_rows(make_zero_vector(out, WIDE_LANES), first, last, tables, lags)

"""Verification of the Triton kernels on a GPU before training uses them."""

import importlib
import itertools
import logging
from functools import cache

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from embscale.ops.adam import AdamState, apply_adam_
from embscale.ops.cuda import VERIFIED_KERNELS
from embscale.ops.deferred import EARLY, LazyAdamState
from embscale.ops.dropout import Mask, apply_dropout, draw_mask_keys
from embscale.ops.scores import Triples, pair_scores
from embscale.ops.sparse import LazyProduct, SparseMatrix
from embscale.ops.transfer import upload_arrays

WIDTHS = 3, 272
"""Triton specialises kernels on widths that are multiples of 16. The second also spans several strips."""

_NODES, _LR, _TOLERANCE = 5, 0.01, 1e-4


@cache
def verify_kernels(device: torch.device) -> bool:
    """Return whether the kernels match the plain ops on `device`, and enable them there if so."""
    expected = run_ops(device, is_deferred=False)
    try:
        VERIFIED_KERNELS[device] = importlib.import_module("embscale.ops.cuda.kernels")
        for name, actual in run_ops(device, is_deferred=True).items():
            if not torch.allclose(actual, expected[name], _TOLERANCE, _TOLERANCE / 10):
                raise ArithmeticError(f"{name} differs from PyTorch's")
    except Exception as error:  # Triton may be missing, or lack a C compiler, or not support the GPU
        VERIFIED_KERNELS.pop(device, None)
        logging.getLogger(__name__).warning(f"Triton's kernels are not used, so steps move more memory: {error!r}")
    return device in VERIFIED_KERNELS


def run_ops(device: torch.device, is_deferred: bool) -> dict[str, Tensor]:
    """Return each op's result for fixed inputs on `device`, by name. Adam is deferred if `is_deferred`."""
    actual: dict[str, Tensor] = {}
    for width in WIDTHS:
        ops = _run_stateless_ops(width, device) | _run_adam_steps(width, device, is_deferred)
        actual |= {f"{name} at width {width}": value for name, value in ops.items()}
    return actual


def _run_stateless_ops(width: int, device: torch.device) -> dict[str, Tensor]:
    random = np.random.default_rng(width)
    table, weight = _draw_normal(random, device, _NODES, width), _draw_normal(random, device, width)
    triples = Triples.from_rows(random.integers(_NODES, size=(3, 6), dtype=np.int32), _NODES, device)
    samples, columns = upload_arrays([draw_mask_keys(random, 9), draw_mask_keys(random, 2, width)], device)
    inputs = apply_dropout(table, triples.rows.view(9, 2), mask := Mask(samples, columns, 0.3))
    return {
        "sparse products": torch.stack(
            [product.compute_value() for product in _generate_gradients(random, width, device)]
        ),
        "scores": pair_scores(table, triples),
        "weighted scores": pair_scores(table, triples, weight),
        "dropout of rows": inputs,
        "dropout": apply_dropout(inputs.clone(), None, mask),
    }


def _run_adam_steps(width: int, device: torch.device, is_deferred: bool) -> dict[str, Tensor]:
    """Return the weights after Adam steps on rows that became idle early, late and never."""
    random, now = np.random.default_rng(width), EARLY + 20
    weight = AdamState(*(_draw_normal(random, device, _NODES, width).abs() for _ in range(3)))
    updated, lazy = torch.tensor([3, EARLY + 5, now, 7, EARLY + 9]), LazyAdamState(_NODES, _LR, device)
    lazy.restore_state(now, updated)
    for row, since in enumerate([] if is_deferred else updated.tolist()):
        row_state = AdamState(*(part[row] for part in weight))
        for step in range(since + 1, now + 1):
            apply_adam_(row_state, LazyProduct.from_value(torch.zeros_like(row_state.value)), step, _LR)

    (rows,), l2 = upload_arrays([np.array([2, 0, 1], np.int32)], device), _draw_normal(random, device, _NODES).abs()
    for grad, factors in itertools.product(
        _generate_gradients(random, width, device, len(rows))[:3], (None, l2[: len(rows)])
    ):
        now += 1
        if is_deferred:
            apply_adam_(weight, grad, now, _LR, factors, lazy.read_rows(weight, rows))
            lazy.end_step(rows)
        else:
            part = (
                grad.compute_value()
                if factors is None
                else grad.compute_value() + factors[:, None] * weight.value[rows]
            )
            apply_adam_(
                weight, LazyProduct.from_value(torch.zeros_like(weight.value).index_add_(0, rows, part)), now, _LR
            )
    lazy.flush_updates_([weight] if is_deferred else [])
    actual = {"deferred Adam": torch.stack(weight)}
    for step, (grad, factors) in enumerate(
        itertools.product(_generate_gradients(random, width, device), (None, l2)), now + 1
    ):
        apply_adam_(weight, grad, step, _LR, factors)
    return actual | {"Adam": torch.stack(weight)}


def _generate_gradients(
    random: np.random.Generator, width: int, device: torch.device, rows: int = _NODES
) -> list[LazyProduct]:
    """Return a gradient of each form that Triton specialises on: dense, short or long rows, with a base or without."""
    dense, base = _draw_normal(random, device, 80, width), _draw_normal(random, device, rows, width)
    matrices = (sparse.random_array((rows, 80), density=d, dtype=np.float32, rng=random) for d in (0.04, 0.5))
    forms = itertools.product((None, base), [SparseMatrix.from_scipy(matrix.tocsr(), device) for matrix in matrices])
    return [LazyProduct.from_value(base), *(LazyProduct(matrix, dense, start, 0.5) for start, matrix in forms)]


def _draw_normal(random: np.random.Generator, device: torch.device, *shape: int) -> Tensor:
    return torch.from_numpy(random.standard_normal(shape, np.float32)).to(device)

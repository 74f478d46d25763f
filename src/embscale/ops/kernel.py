"""Compilation of CPU kernels. Each kernel's op also has a plain PyTorch definition that runs on any device."""

from collections.abc import Callable
from typing import Any

import numba
import torch
from torch import Tensor

from embscale.ops.simd import NARROW_LANES, WIDE_LANES
from embscale.runtime.jit import FAST_OPTIONS, jit

ENABLED = True
"""Tests turn this off to run the plain definitions on a CPU."""

TILE_LANES = WIDE_LANES if torch.backends.cpu.get_cpu_capability() == "AVX512" else NARROW_LANES
"""The lane count of the vectors in a dense product, such that four running sums and an operand fit in the registers."""

_NOT_LOOPS = ("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion")

prange: Callable[..., range] = numba.prange


def uses_cpu_kernels(tensor: Tensor) -> bool:
    """Return whether ops on `tensor` use the Numba kernels."""
    return ENABLED and tensor.is_cpu


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function`, which takes a thread count and then arrays, into a function that also takes tensors.

    Its `prange` loops are parallel if the count is above 1. The serial version compiles in half the time, and has no
    cost for starting threads.
    """
    only_loops: Any = {"prange": True} | dict.fromkeys(_NOT_LOOPS, False)
    serial, parallel = jit(**FAST_OPTIONS)(function), jit(parallel=only_loops, **FAST_OPTIONS)(function)

    def call_kernel(thread_count: int, *arguments: Any) -> Any:
        arrays = [value.numpy(force=True) if isinstance(value, Tensor) else value for value in arguments]
        return (serial if thread_count == 1 else parallel)(thread_count, *arrays)

    return call_kernel

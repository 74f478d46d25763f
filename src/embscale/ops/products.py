"""Dense matrix products, dispatched to the fastest library for this processor."""

from typing import Any, Literal

import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor
from torch.nn.grad import conv2d_weight

from embscale.ops import tiling

ONEDNN = (
    get_host_cpu_name().startswith("znver")
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and torch.backends.mkldnn.is_available()
)
"""Whether this is an AMD processor with AVX-512. `torch.mm` does not use that there, and reaches half its rate."""

_LARGE = 2**24  # multiplications from which a product repays oneDNN's overhead, which includes compiling for each shape
_THIN = 16
_SMALL_RESULT = 512
_MAX_RESULT_FLOATS = 2**22

_bfloat16 = False


def set_bfloat16_products(enabled: bool) -> None:
    """Set whether `multiply_matrices` rounds its operands to bfloat16."""
    global _bfloat16
    _bfloat16 = enabled


def use_precision(precision: Literal["float32", "tf32", "bfloat16"]) -> None:
    """Set the `precision` of products in this process. TF32 needs hardware support, and also applies to evaluation."""
    set_bfloat16_products(precision == "bfloat16")
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")


def multiply_matrices(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """Return `matmul(left, right, out, add)` in the training precision that `trainer.precision` names."""
    if not _bfloat16:
        return matmul(left, right, out, add)
    result = (left.bfloat16() @ right.bfloat16()).to(left.dtype)
    return result if out is None else (out.add_ if add else out.copy_)(result)


def matmul(left: Tensor, right: Tensor, out: Tensor | None = None, add: bool = False) -> Tensor:
    """Return `left @ right`, written to `out` if it is given, or added to it if `add`. Not differentiable."""
    (m, k), n = left.shape, right.shape[1]
    if not (ONEDNN and left.is_cpu and left.dtype == torch.float32 and m * k * n >= _LARGE and min(m, k, n) >= _THIN):
        return left @ right if out is None else out.addmm_(left, right, beta=add)
    if out is None:
        return _multiply_with_onednn(left, right)
    for rows in tiling.split_slice(slice(0, m), m if _is_transposed(left) else max(_MAX_RESULT_FLOATS // n, 256)):
        (out[rows].add_ if add else out[rows].copy_)(
            _multiply_with_onednn(left[rows], right)
        )  # it cannot write into `out`
    return out


def apply_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """Return `matmul(inputs, weight.T)`, differentiably."""
    return _Linear.apply(inputs, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return matmul(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        inputs, weight = ctx.saved_tensors
        return matmul(upstream, weight), matmul(upstream.T, inputs)


def _multiply_with_onednn(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` through a convolution or linear layer, since torch exposes oneDNN only through those."""
    (m, k), n = left.shape, right.shape[1]
    if _is_transposed(left) and max(m, n) <= _SMALL_RESULT and k >= 2 * max(m, n):
        # A 1 x 1 convolution's weight gradient. The dilation changes nothing, but without it one thread uses MKL.
        upstream, inputs = (side.contiguous()[None, None].permute(0, 3, 1, 2) for side in (left.T, right))
        return conv2d_weight(inputs, (m, n, 1, 1), upstream, dilation=2).view(m, n)
    if _is_transposed(left) and m > n:  # a linear layer copies a transposed input, so let that be the smaller side
        return _multiply_with_onednn(right.T, left.T).T
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # other strides take a very slow path
    return torch.ops.mkldnn._linear_pointwise.default(left.contiguous(), weight, None, "none", [], "")


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(1) > 1

"""Triton kernels for CUDA. Ops use them only after `check.verify_kernels` has tested them on that GPU."""

from types import ModuleType

import torch
from torch import Tensor

VERIFIED_KERNELS: dict[torch.device, ModuleType] = {}


def get_cuda_kernels(tensor: Tensor) -> ModuleType | None:
    """Return the module `kernels` if ops on `tensor` may use it, or None. Importing that module requires Triton."""
    return VERIFIED_KERNELS.get(tensor.device) if VERIFIED_KERNELS and tensor.dtype == torch.float32 else None

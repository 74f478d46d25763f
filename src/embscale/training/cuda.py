"""Selecting a GPU, with an error that names the remedy if torch cannot use it."""

import torch

from embscale.runtime import gpus
from embscale.training.worker_env import UnusableGpu


def select_gpu(device: torch.device) -> None:
    """Make `device` the current GPU and run a kernel on it, which is where an unsuitable wheel first fails."""
    try:
        torch.cuda.set_device(device)
        torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError, AttributeError, torch.cuda.DeferredCudaCallError) as error:
        raise UnusableGpu(_format_gpu_error(device.index, str(error).strip().partition("\n")[0].rstrip("."))) from None


def _format_gpu_error(index: int, cause: str) -> str:
    gpu = next(iter(gpus.list_visible_gpus()[index:]), None)
    if "busy or unavailable" in cause or "out of memory" in cause:
        remediation = "Other processes are using it: wait for them, name another in CUDA_VISIBLE_DEVICES"
    elif gpu and not gpu.is_supported_by(torch.version.cuda):
        remediation = gpu.remediation
    else:
        remediation = "Check its driver with nvidia-smi"
    name = f" ({gpu.name})" if gpu else ""
    problem = f"torch {torch.__version__} cannot use GPU {index}{name}: {cause}"
    return f"{problem}. {remediation}, or pass trainer.accelerator=cpu"

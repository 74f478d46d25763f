"""Discovery of the visible NVIDIA GPUs through NVML, which allocates no GPU memory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml as nvml

WHEELS = {"13.2": range(75, 130), "12.6": range(50, 100)}
"""The compute capabilities that PyTorch's wheel supports, by CUDA version. The first match is advised."""


@dataclass(frozen=True)
class Gpu:
    """A physical GPU or a MIG instance."""

    name: str
    free_bytes: int
    is_exclusive: bool
    """Whether its compute mode admits one process at a time."""
    capability: int
    """Such as 70 for 7.0."""
    driver_cuda_major: int
    """The latest major release of CUDA that its driver runs."""

    @property
    def wheel(self) -> str | None:
        """The CUDA version of a PyTorch wheel that supports this GPU and driver, or None."""
        supported = (cuda for cuda, capabilities in WHEELS.items() if self.capability in capabilities)
        return next((cuda for cuda in supported if int(cuda.partition(".")[0]) <= self.driver_cuda_major), None)

    def is_supported_by(self, cuda_version: str | None) -> bool:
        """Return whether a PyTorch wheel for `cuda_version` (None: a CPU build) runs on this GPU and driver."""
        return bool(self.wheel and cuda_version) and str(self.wheel).split(".")[0] == str(cuda_version).split(".")[0]

    @property
    def remediation(self) -> str:
        """The install command for a PyTorch wheel that supports this GPU and driver."""
        if not self.wheel:
            return "No PyTorch wheel supports both this GPU and its driver: update the driver"
        index = f"https://download.pytorch.org/whl/cu{self.wheel.replace('.', '')}"
        return (
            f"Install torch's wheel for CUDA {self.wheel} with `make install TORCH_INDEX={index}` "
            f"(without the checkout, `pip install --force-reinstall torch --index-url {index}`)"
        )


def list_visible_gpus() -> list[Gpu]:
    """Return the visible GPUs in CUDA's order.

    If there are MIG instances, return only the first, since most drivers expose one to a process.
    """
    try:
        nvml.nvmlInit()
    except nvml.NVMLError:  # no driver
        return []
    try:
        os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # so that CUDA numbers them as NVML does
        devices = list(_iter_visible_devices())
        instances = [_describe_gpu(handle, instance) for handle, mig_instances in devices for instance in mig_instances]
        return instances[:1] or [_describe_gpu(handle, handle) for handle, _ in devices]
    finally:
        nvml.nvmlShutdown()


def _iter_visible_devices() -> Iterator[tuple[Any, list[Any]]]:
    """Yield the NVML handle of each GPU in `CUDA_VISIBLE_DEVICES`, with the MIG instances that its entry selects."""
    handles = []
    for index in range(nvml.nvmlDeviceGetCount()):
        with suppress(nvml.NVMLError):  # one that belongs to another job, or has fallen off the bus
            handles.append(nvml.nvmlDeviceGetHandleByIndex(index))
    for name in os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(handles))))).split(","):
        name = name.strip()
        if name.startswith("MIG-"):
            matches = [
                (handle, [instance])
                for handle in handles
                for instance in _list_mig_instances(handle)
                if _has_id(instance, name)
            ]
        else:
            matches = [
                (handle, _list_mig_instances(handle))
                for i, handle in enumerate(handles)
                if name == str(i) or _has_id(handle, name)
            ]
        if not matches:
            return  # as CUDA does
        yield matches[0]


def _has_id(device: Any, start: str) -> bool:
    return len(start) > len("GPU-") and bool(nvml.nvmlDeviceGetUUID(device).startswith(start))


def _list_mig_instances(handle: Any) -> list[Any]:
    instances = []
    with suppress(nvml.NVMLError):  # a GPU or a driver without MIG
        for slot in range(nvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
            with suppress(nvml.NVMLError):  # a slot that is empty, or another job's
                instances.append(nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot))
    return instances


def _describe_gpu(handle: Any, memory_handle: Any) -> Gpu:
    """Describe the GPU `handle`, with the free memory of `memory_handle`: the same GPU or one of its MIG instances."""
    try:
        free = nvml.nvmlDeviceGetMemoryInfo(memory_handle).free
    except nvml.NVMLError:  # such as a GPU with unified memory
        free = psutil.virtual_memory().available
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(handle)
    is_exclusive = nvml.nvmlDeviceGetComputeMode(handle) == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    driver = nvml.nvmlSystemGetCudaDriverVersion() // 1000
    return Gpu(nvml.nvmlDeviceGetName(memory_handle), free, is_exclusive, 10 * major + minor, driver)

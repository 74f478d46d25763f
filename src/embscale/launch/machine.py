"""The resources of this machine, within the limits of its container or Slurm job, and a cell's share of them."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Self

import psutil

from embscale.runtime import gpus
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count, format_size
from embscale.runtime.threads import count_usable_cores
from embscale.study.cell import Cell
from embscale.study.record import Record

CGROUPS = Path("/sys/fs/cgroup")
PROCESS_CGROUPS = Path("/proc/self/cgroup")

GPU_HEADROOM = 1.1
"""The GPU bytes reserved per planned byte, as torch's allocator holds more than is in use."""
NCCL_BYTES = 2**30
_SATURATING_STEP_SECONDS = 0.1  # a step on one core, above which GPU kernels outlast their launch overhead


@dataclass(frozen=True)
class ResourceRequest:
    """The resources that each of a cell's processes needs."""

    processes: int
    threads: int
    memory: int
    gpu_memory: int
    """Bytes on its GPU, and 0 on a CPU."""
    too_large: str | None
    """Why the cell does not fit the machine, or None if it does."""
    shares_gpu: bool = True
    """Whether other cells may use its GPU. They would only slow a cell that saturates it or spans several."""

    @property
    def device_memory(self) -> int:
        return self.gpu_memory or self.memory

    def reject_cell(self, cell: Cell) -> Record:
        """Record that `cell` is too large, unless another launch is running it, and return that outcome."""
        fields = {"stop_reason": "memory", "message": self.too_large, "planned_bytes": self.device_memory}
        with cell.directory.acquire_lock() as is_locked:
            if is_locked:
                cell.record_status("too_large", **fields)

        if is_locked:
            return cell.read_outcome()
        return cell.create_record().model_copy(update={"status": "too_large", **fields})


@dataclass(frozen=True)
class Machine:
    """The cores and the free memory of a machine."""

    cores: int
    memory: float
    gpus: tuple[float, ...] = ()
    """The free memory of each visible GPU."""
    exclusive_gpus: frozenset[int] = frozenset()
    """The indices of the GPUs in exclusive-process mode."""
    granted_gpus: int = 0
    """The number of GPUs that Slurm granted to this process's job."""

    @classmethod
    def detect_local(cls) -> Self:
        """Return this machine's cores, free memory and GPUs, within its cgroup and Slurm limits."""
        memory = [psutil.virtual_memory().available]
        memory += [
            int(limit)
            for (limit,) in [*_read_cgroup_limits("memory.max"), *_read_cgroup_limits("memory.limit_in_bytes")]
            if limit != "max"
        ]
        memory += [mib * 2**20 for mib in _read_positive_variable("SLURM_MEM_PER_NODE")]
        memory += [
            mib * cpus * 2**20
            for mib in _read_positive_variable("SLURM_MEM_PER_CPU")
            for cpus in _read_positive_variable("SLURM_CPUS_ON_NODE")
        ]
        visible_gpus = gpus.list_visible_gpus() if _has_cuda_build() else []
        exclusive = frozenset(index for index, device in enumerate(visible_gpus) if device.is_exclusive)
        granted = sum(_read_positive_variable("SLURM_GPUS_ON_NODE"))
        return cls(count_cores(), min(memory), tuple(device.free_bytes for device in visible_gpus), exclusive, granted)

    def plan_resources(self, cell: Cell, nodes: int = 1) -> ResourceRequest:
        """Return the resources that `cell` needs if its processes are spread evenly over `nodes` machines like this."""
        trainer, workload, devices = cell.config.trainer, cell.workload, cell.config.devices
        requests_gpu = trainer.accelerator == "gpu" or (
            trainer.accelerator == "auto" and bool(self.gpus or self.granted_gpus)
        )
        gpu, local_count = requests_gpu and workload.footprint.kind != "solver", devices // nodes
        if gpu and len(self.gpus) < local_count:
            raise UserError(self._describe_missing_gpus(local_count))
        scale, reserve = (GPU_HEADROOM, NCCL_BYTES) if gpu else (1, 0)
        required = int(scale * workload.estimate_memory(devices, gpu)) + reserve * (devices > 1)
        host = workload.estimate_host_memory(devices, gpu)
        capacity = min(
            sorted(self.gpus)[-local_count] if gpu else self.memory / local_count,
            (trainer.max_memory_gib or math.inf) * 2**30,
        )
        too_large = None
        if required > capacity:
            memory_type = "GPU memory" if gpu else "memory"
            per_device = f" on each of {devices} devices" if devices > 1 else ""
            too_large = (
                f"needs {format_size(required)} of {memory_type}{per_device}, and {format_size(capacity)} is available"
            )
            if min_devices := workload.find_min_device_count((capacity - reserve) / scale, gpu):
                too_large += f"; {min_devices} devices of that size would suffice"
                too_large += f" (trainer=sharded trainer.devices={min_devices})"
        elif host * local_count > self.memory:
            too_large = (
                f"needs {format_size(host * local_count)} of main memory, and {format_size(self.memory)} is available"
            )
        threads = trainer.threads or (1 if gpu else workload.choose_thread_count(max(self.cores // local_count, 1)))
        shares_gpu = devices == 1 and workload.step_seconds < _SATURATING_STEP_SECONDS
        return ResourceRequest(devices, threads, host, required if gpu else 0, too_large, shares_gpu)

    def _describe_missing_gpus(self, gpu_count: int) -> str:
        if self.gpus:
            shortage = f"a cell needs {format_count(gpu_count, 'GPU')}, and torch can use {len(self.gpus)} here"
            return f"{shortage}: lower trainer.devices, or pass trainer.accelerator=cpu"
        granted = self.granted_gpus
        requirement = (
            f"Slurm gave this job {format_count(granted, 'GPU')}"
            if granted
            else f"a cell needs {format_count(gpu_count, 'GPU')}"
        )
        visible_gpus = gpus.list_visible_gpus()
        remediation = (
            visible_gpus[0].remediation if visible_gpus else "Check that nvidia-smi lists one, and CUDA_VISIBLE_DEVICES"
        )
        return f"{requirement}, and torch can use none. {remediation}, or pass trainer.accelerator=cpu"


def count_cores() -> int:
    """Return the number of cores that this process may use, given its affinity, cgroup quota and Slurm job."""
    limits = [count_usable_cores()]
    quotas = [*_read_cgroup_limits("cpu.max"), *_read_cgroup_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    limits += [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min(limits + _read_positive_variable("SLURM_CPUS_ON_NODE"))


def _read_positive_variable(variable: str) -> list[int]:
    """Return a list with the value of the environment `variable`, or an empty one if that is no positive integer."""
    value = os.environ.get(variable, "")
    return [int(value)] if value.isdigit() and int(value) else []


def _read_cgroup_limits(*names: str) -> Iterator[list[str]]:
    """Yield the fields of the files `names`, for each of this process's cgroups and their ancestors that has them."""
    for line in PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []:
        _, controller, path = line.split(":", 2)
        for level in (Path(path), *Path(path).parents):
            directory = CGROUPS / controller / level.relative_to("/")
            with suppress(OSError):
                yield [field for name in names for field in (directory / name).read_text().split()]


def _has_cuda_build() -> bool:
    return not version("torch").endswith("+cpu")

"""Sizing a cell's job for a cluster: its nodes, CPUs, GPUs, memory and time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from embscale.launch.machine import Machine, ResourceRequest
from embscale.launch.slurm.client import Options
from embscale.launch.slurm.cluster import Memory, Node, Partition
from embscale.launch.slurm.settings import MemoryOption, SlurmSettings
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count
from embscale.study.cell import Cell

HEADROOM = 1.25
"""The factor on the planned memory that a job requests, before rounding up to a power of two."""
CPUS_PER_GPU = 4
"""For the training loop, NCCL's threads and W&B's process, if the node has that many per GPU."""
_MIB = 2**20
_MIN_WRITE_RATE = 100  # MiB/s at which a checkpoint must fit between Slurm's signal and the time limit


@dataclass(frozen=True)
class JobRequest:
    """The resources that a job requests. Cells with equal requests share an array."""

    partition: str
    minutes: int
    nodes: int
    tasks: int
    """Per node, as are `gpus` and `memory`."""
    cpus: int
    """Per task."""
    gpus: int
    memory: int
    """In MiB."""
    memory_option: MemoryOption
    warning_seconds: int

    def to_options(self, settings: SlurmSettings) -> Options:
        """Return the sbatch options for this request under `settings`."""
        options: dict[str, int | str | None] = {"partition": self.partition, "time": self.minutes, "nodes": self.nodes}
        options |= {"ntasks_per_node": self.tasks, "cpus_per_task": self.cpus, "gres": settings.gres}
        gpus = ":".join(filter(None, [settings.gpu_type, str(self.gpus)]))
        if self.gpus and settings.gpu_option == "gres":
            options["gres"] = ",".join(filter(None, [f"gpu:{gpus}", settings.gres]))
        elif self.gpus:
            options["gpus_per_node"] = gpus
        if parts := {"mem": 1, "mem_per_cpu": self.tasks * self.cpus, "mem_per_gpu": self.gpus}.get(self.memory_option):
            mib = self.memory // parts
            options[self.memory_option] = f"{mib}M" if mib % 1024 else f"{mib // 1024}G"
        return {key: value for key, value in options.items() if value}


@dataclass(frozen=True)
class JobSizer:
    """Sizes jobs for `partitions`, all with or all without GPUs, that request memory with `memory_option`."""

    partitions: Sequence[Partition]
    settings: SlurmSettings
    on_gpus: bool
    memory_option: MemoryOption

    def build_request(self, cell: Cell) -> JobRequest | ResourceRequest:
        """Return the job for `cell` on the fewest nodes over which its tasks spread evenly and fit.

        The job is sized for the first partition that holds it, and also names the others that can run it unchanged.
        If none does, the result is the `ResourceRequest` whose `too_large` says why.
        """
        devices, rejections = cell.config.devices, []
        for nodes in (n for n in range(1, devices + 1) if devices % n == 0):
            tasks = devices // nodes
            candidates = self._list_candidates(nodes, tasks)
            for candidate in candidates:
                resources = self._build_machine(*candidate, tasks).plan_resources(cell, nodes)
                if not resources.too_large:
                    return self._create_request(resources, nodes, candidate, candidates)
            if candidates:
                largest = max(reversed(candidates), key=lambda candidate: candidate[1])
                rejections.append(self._build_machine(*largest, tasks).plan_resources(cell, nodes))
        if not rejections:
            raise UserError(self._describe_missing_nodes(devices))
        return rejections[0]

    def build_smallest_request(self) -> JobRequest | None:
        """Return the smallest possible job, for probing what Slurm accepts, or None if there is no node."""
        if not (candidates := self._list_candidates(nodes=1, tasks=1)):
            return None
        return self._create_request(ResourceRequest(1, 1, 0, 0, None), 1, candidates[0], candidates)

    def _list_candidates(self, nodes: int, tasks: int) -> list[tuple[Partition, Node]]:
        """Return each partition that has `nodes` nodes for `tasks` tasks each, with the resources of those nodes."""
        return [(part, node) for part in self.partitions for node in self._find_largest_nodes(part, nodes, tasks)]

    def _find_largest_nodes(self, partition: Partition, nodes: int, tasks: int) -> Iterator[Node]:
        """Yield the common resources of the `nodes` nodes with the most memory for `tasks` tasks, if they exist."""
        settings, chosen = self.settings, list[Node]()
        for node in sorted(
            partition.nodes, key=lambda node: (self._get_memory_capacity(partition, node, tasks), node), reverse=True
        ):
            has_gpus = not self.on_gpus or tasks <= min(node.gpus, settings.gpus_per_node or node.gpus)
            has_memory = self._get_memory_capacity(partition, node, tasks) >= (settings.fixed_memory or 0)
            if has_gpus and has_memory and tasks * (settings.cpus_per_task or 1) <= node.cores:
                chosen += [node] * min(partition.nodes[node], nodes - len(chosen))
        if len(chosen) == nodes <= partition.max_nodes:
            yield Node(*(min(getattr(node, key) for node in chosen) for key in ("memory", "cores", "gpus")))

    def _get_memory_limits(self, partition: Partition) -> Memory:
        """Return the maximum memory of a job in `partition` per node, CPU and GPU."""
        settings, maximum = self.settings, partition.max_memory
        if self.memory_option == "mem_per_gpu" and settings.mem_per_gpu:
            return Memory(maximum.per_node, maximum.per_cpu, settings.mem_per_gpu)
        if self.memory_option == "mem_per_cpu" and settings.mem_per_cpu:
            return Memory(maximum.per_node, min(maximum.per_cpu, settings.mem_per_cpu))
        if self.memory_option != "none":
            return maximum
        default = partition.default_memory
        if self.on_gpus and math.isfinite(default.per_gpu):
            return Memory(maximum.per_node, per_gpu=default.per_gpu)
        return Memory(min(maximum.per_node, default.per_node), min(maximum.per_cpu, default.per_cpu))

    def _get_memory_capacity(self, partition: Partition, node: Node, tasks: int, cpus: int | None = None) -> float:
        """Return the MiB of `node` available to `tasks` tasks with `cpus` CPUs each, by default the most allowed."""
        limits = self._get_memory_limits(partition)
        cpus = cpus or self.settings.cpus_per_task or max(node.cores // tasks, 1)
        return min(node.memory, limits.per_node, limits.per_cpu * tasks * cpus, limits.per_gpu * tasks)

    def _build_machine(self, partition: Partition, node: Node, tasks: int) -> Machine:
        gpu_memory = (self.settings.gpu_memory_gb or math.inf) * 2**30  # unknown to Slurm; the job checks again
        memory = self.settings.fixed_memory or self._get_memory_capacity(partition, node, tasks)
        return Machine(node.cores, memory * _MIB, (gpu_memory,) * (tasks * self.on_gpus))

    def _create_request(
        self,
        resources: ResourceRequest,
        nodes: int,
        candidate: tuple[Partition, Node],
        candidates: Sequence[tuple[Partition, Node]],
    ) -> JobRequest:
        settings, (partition, node), tasks = self.settings, candidate, resources.processes // nodes
        limits, planned_memory = (
            self._get_memory_limits(partition),
            _round_to_mebibytes(HEADROOM * tasks * resources.memory),
        )
        memory = settings.fixed_memory or int(min(planned_memory, self._get_memory_capacity(partition, node, tasks)))
        cpus = max(resources.threads, math.ceil(memory / limits.per_cpu / tasks))  # where memory comes with CPUs
        if self.on_gpus:
            cpus = max(cpus, partition.cpus_per_gpu or min(CPUS_PER_GPU, node.cores // node.gpus))
        cpus = settings.cpus_per_task or min(cpus, node.cores // tasks)
        if settings.mem_per_cpu or (settings.mem_per_gpu and self.on_gpus):
            memory = int(self._get_memory_capacity(partition, node, tasks, cpus))
        usable = [
            other
            for other, other_node in candidates
            if other_node.cores >= tasks * cpus
            and self._get_memory_capacity(other, other_node, tasks, cpus) >= memory
            and math.isinf(other_node.memory) == math.isinf(node.memory)
        ]
        names = ",".join(part.name for part in usable)
        limit = int(min(settings.timeout_min, *(part.max_minutes for part in usable)))
        option = "none" if math.isinf(node.memory) else self.memory_option
        save_seconds = min(
            _round_to_mebibytes(resources.processes * resources.device_memory) // _MIN_WRITE_RATE, limit * 60 // 4
        )
        warning = (
            max(settings.signal_delay_s, save_seconds) if settings.can_run_before_signal(limit) else limit * 60 // 4
        )
        gpus, requested_memory = tasks * self.on_gpus, 0 if option == "none" else memory
        return JobRequest(names, limit, nodes, tasks, cpus, gpus, requested_memory, option, warning)

    def _describe_missing_nodes(self, devices: int) -> str:
        keys = {"gpu_type", "gpus_per_node"} if self.on_gpus else set()
        filters = self.settings.model_dump(include=keys | {"constraint", "cpus_per_task", "mem_gb"}, exclude_none=True)
        limits = "".join(f", with hydra.launcher.{key}={value}" for key, value in filters.items())
        names, requirement = (
            ",".join(part.name for part in self.partitions),
            format_count(devices, "GPU" if self.on_gpus else "task"),
        )
        return f"partition {names} has no nodes for {requirement}{limits}: choose another partition, or request less"


def uses_gpus(cell: Cell, partitions: Sequence[Partition], settings: SlurmSettings) -> bool:
    """Return whether the job of `cell` requests GPUs, given the `partitions` and the launcher's `settings`."""
    accelerator = cell.config.trainer.accelerator
    if accelerator == "cpu" or cell.workload.footprint.kind == "solver":
        return False
    if settings.gpus_per_node == 0:
        if accelerator == "gpu":
            raise UserError("trainer.accelerator=gpu contradicts hydra.launcher.gpus_per_node=0: remove one")
        return False
    is_requested = accelerator == "gpu" or settings.gpus_per_node or settings.gpu_type or settings.gpu_option == "gres"
    return bool(is_requested) or any(node.gpus for partition in partitions for node in partition.nodes)


def _round_to_mebibytes(n_bytes: float) -> int:
    """Return `n_bytes` in MiB, rounded up to a power of two and at least 2 GiB, so that there are few job sizes."""
    return int(2 ** math.ceil(math.log2(max(n_bytes / _MIB, 2048))))

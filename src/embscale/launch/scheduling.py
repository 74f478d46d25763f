"""Deciding which waiting cells start, and on which GPUs."""

from bisect import insort
from dataclasses import dataclass, field

from embscale.launch.machine import Machine, ResourceRequest
from embscale.study.cell import Cell


@dataclass(eq=False)
class Task:
    """A waiting or running cell."""

    cell: Cell
    resources: ResourceRequest
    gpus: list[int] = field(default_factory=list)
    has_shared: bool = False
    """Whether another cell has been on its GPU since it started."""
    needs_exclusive_gpu: bool = False
    """Whether it has failed on a shared GPU."""
    not_before: float = 0.0

    @property
    def can_share_gpu(self) -> bool:
        return self.resources.shares_gpu and not self.needs_exclusive_gpu


@dataclass
class CellScheduler:
    """The waiting and running tasks of `machine`, at most `cells_per_gpu` to a GPU."""

    machine: Machine
    cells_per_gpu: int
    waiting: list[Task] = field(default_factory=list)
    running: list[Task] = field(default_factory=list)

    def add_task(self, task: Task) -> None:
        """Queue `task`. The order is first in, first out, or costliest first with several GPUs, so that none idles."""

        def get_priority(task: Task) -> float:
            is_one_of_several = task.resources.gpu_memory and 2 * task.resources.processes <= len(self.machine.gpus)
            return -task.cell.workload.epoch_seconds if is_one_of_several else 0

        insort(self.waiting, task, key=get_priority)

    def start_tasks(self, now: float) -> list[Task]:
        """Mark as running, and return, the waiting tasks that fit at the monotonic time `now`."""
        started, rejected_shapes = [], set()
        for task in list(self.waiting):
            shape = task.resources, task.can_share_gpu
            if shape in rejected_shapes or task.resources.too_large or task.not_before > now:
                continue
            if (gpus := self._assign_gpus(task)) is None:
                rejected_shapes.add(shape)
                continue
            gpu_tasks = [other for gpu in gpus for other in self.get_gpu_tasks(gpu)]
            task.gpus, task.has_shared = gpus, bool(gpu_tasks)
            for other in gpu_tasks:
                other.has_shared = True
            self.waiting.remove(task)
            self.running.append(task)
            started.append(task)
        return started

    def get_gpu_tasks(self, gpu: int) -> list[Task]:
        """Return the running tasks on the GPU with index `gpu`."""
        return [task for task in self.running if gpu in task.gpus]

    def _assign_gpus(self, task: Task) -> list[int] | None:
        """Return the GPU indices for `task` (none on a CPU), or None if it must wait."""
        machine, request = self.machine, task.resources
        requests = [request, *(other.resources for other in self.running)]
        if self.running and sum(other.processes * other.memory for other in requests) > machine.memory:
            return None
        exceeds_cores = (
            bool(self.running) and sum(other.processes * other.threads for other in requests) > machine.cores
        )
        if not request.gpu_memory:
            return None if exceeds_cores else []

        def has_capacity(gpu: int) -> bool:
            """Return whether `task` fits on `gpu`. An idle GPU is always used; sharing one needs a free core."""
            tasks = [task, *self.get_gpu_tasks(gpu)]
            max_tasks = 1 if exceeds_cores or gpu in machine.exclusive_gpus else self.cells_per_gpu
            fits = sum(other.resources.gpu_memory for other in tasks) <= machine.gpus[gpu]
            return fits and len(tasks) <= (max_tasks if all(other.can_share_gpu for other in tasks) else 1)

        candidates = sorted(
            filter(has_capacity, range(len(machine.gpus))), key=lambda gpu: len(self.get_gpu_tasks(gpu))
        )
        return candidates[: request.processes] if len(candidates) >= request.processes else None

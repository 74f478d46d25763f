"""The default launcher: a pool of worker processes that keeps this machine's GPUs or cores busy."""

import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

from embscale.config.schema import Config
from embscale.launch.executor import CellLocked, CellProgress, Event
from embscale.launch.machine import Machine
from embscale.launch.scheduling import CellScheduler, Task
from embscale.launch.worker import Worker, WorkerExit
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.training.worker_env import OUT_OF_MEMORY, Heartbeat, UnusableGpu, WorkerEnv

_POLL_SECONDS = 1.0


class WorkerPool:
    """The `Executor` of this machine, which runs at most `cells_per_gpu` cells on a GPU.

    Up to `spare_workers` are started before their cells, and are kept between cells.
    """

    waits = True

    def __init__(self, cells_per_gpu: int = 4, spare_workers: int = 2) -> None:
        self._spare_workers = spare_workers
        self._scheduler = CellScheduler(Machine.detect_local(), cells_per_gpu)
        self._idle: list[Worker] = []
        self._worker_groups: dict[Task, list[Worker]] = {}
        """The workers of each running cell. They are released together, once the last has replied."""
        self._busy: dict[Worker, Task] = {}
        """The workers that have not replied yet."""
        self._unusable_gpus: set[int] = set()
        """The GPUs on which torch could not run a kernel."""

    @property
    def machine(self) -> Machine:
        return self._scheduler.machine

    def start_workers(self, cell_count: int) -> None:
        worker_count = min(cell_count, self.machine.cores, self._spare_workers)
        self._idle += [Worker() for _ in range(worker_count - len(self._idle))]

    def inspect_models(self, cells: Sequence[Cell]) -> list[Config]:
        self.start_workers(1)
        for worker in self._idle:
            worker.prefetch_imports(cells)
        self._idle[0].send_task("inspect", cells)
        if isinstance(reply := self._idle[0].receive_message(), WorkerExit):
            raise UserError(f"the model could not be loaded: {reply.message}")
        if isinstance(reply, UserError):
            raise reply
        return list(reply)

    def check_cell(self, cell: Cell) -> None:
        self.machine.plan_resources(cell)

    def submit_cell(self, cell: Cell) -> None:
        self._scheduler.add_task(Task(cell, self.machine.plan_resources(cell)))

    def iter_events(self) -> Iterator[Event]:
        scheduler = self._scheduler
        with tempfile.TemporaryDirectory() as rendezvous_directory:
            while scheduler.waiting or scheduler.running:
                if not scheduler.running and all(task.resources.too_large for task in scheduler.waiting):
                    yield from self._recheck_memory()
                    continue
                self._start_tasks(Path(rendezvous_directory))
                workers = {worker.pipe: worker for worker in self._busy}
                for pipe in wait(list(workers), _POLL_SECONDS):
                    worker = workers[pipe]  # type: ignore[index]
                    if worker in self._busy and (event := self._handle_message(self._busy[worker], worker)):
                        yield event

    def close(self) -> None:
        for worker in [
            *self._idle,
            *(worker for worker_group in self._worker_groups.values() for worker in worker_group),
        ]:
            worker.stop()
        for collection in (
            self._idle,
            self._worker_groups,
            self._busy,
            self._scheduler.waiting,
            self._scheduler.running,
        ):
            collection.clear()

    def _recheck_memory(self) -> Iterator[Event]:
        """Measure the free memory again now that nothing runs, and reject the cells that are still too large."""
        self._stop_idle(self._idle)  # their memory would count as used
        self._update_machine(Machine.detect_local())
        if all(task.resources.too_large for task in self._scheduler.waiting):
            rejected, self._scheduler.waiting = self._scheduler.waiting, []
            yield from (task.resources.reject_cell(task.cell) for task in rejected)

    def _update_machine(self, machine: Machine) -> None:
        gpus = tuple(0 if gpu in self._unusable_gpus else is_locked for gpu, is_locked in enumerate(machine.gpus))
        self._scheduler.machine = replace(machine, gpus=gpus)
        for task in self._scheduler.waiting:
            task.resources = self.machine.plan_resources(task.cell)

    def _start_tasks(self, rendezvous_directory: Path) -> None:
        started = self._scheduler.start_tasks(time.monotonic())
        self._stop_idle(
            [worker for worker in self._idle if worker.pipe.poll()]
        )  # a readable pipe means that the process has exited
        for task in started:
            gpus: Sequence[int | None] = task.gpus or [None for _ in range(task.resources.processes)]
            self._worker_groups[task] = list(map(self._acquire_worker, gpus))
        self._stop_idle(self._find_surplus_workers())
        for task in started:
            worker_group, rendezvous_url = self._worker_groups[task], (rendezvous_directory / uuid.uuid4().hex).as_uri()
            for rank, worker in enumerate(worker_group):
                worker.prefetch_imports([task.cell])
                worker.send_task(
                    "run",
                    task.cell,
                    WorkerEnv(task.resources.threads, worker.gpu, rank, len(worker_group), 1, rendezvous_url),
                )
                self._busy[worker] = task

    def _acquire_worker(self, gpu: int | None) -> Worker:
        """Return an idle worker that already uses `gpu`, else one that uses no GPU, else a new one."""
        worker = next(
            (worker for current_gpu in (gpu, None) for worker in self._idle if worker.gpu == current_gpu), None
        )
        if worker:
            self._idle.remove(worker)
        worker = worker or Worker()
        worker.gpu = gpu
        return worker

    def _find_surplus_workers(self) -> list[Worker]:
        """Return the idle workers to stop, because they hold memory that the plan does not count.

        Enough remain for any waiting cell. A GPU keeps one, and only while it has no cell; the next cell reuses that
        one.
        """
        on_gpus = {w.gpu: w for w in self._idle if w.gpu is not None and not self._scheduler.get_gpu_tasks(w.gpu)}
        reusable = [worker for worker in self._idle if worker.gpu is None or worker in on_gpus.values()]
        spare_count = max([self._spare_workers, *(task.resources.processes for task in self._scheduler.waiting)])
        return [worker for worker in self._idle if worker not in reusable[-spare_count:]]

    def _stop_idle(self, workers: list[Worker]) -> None:
        for worker in list(workers):
            self._idle.remove(worker)
            worker.stop()

    def _handle_message(self, task: Task, worker: Worker) -> Event | None:
        """Receive one message from `worker`, which runs `task`, and return the resulting event, if any."""
        message = worker.receive_message()
        if isinstance(message, Heartbeat):
            return CellProgress(task.cell, message)
        del self._busy[worker]
        _append_log(task.cell, message.output if isinstance(message, WorkerExit) else worker.read_output())
        has_failed = isinstance(message, WorkerExit | UserError) or message == "failed"
        if not has_failed and task in self._busy.values():
            return None
        self._scheduler.running.remove(task)
        for member in self._worker_groups.pop(task):
            self._busy.pop(member, None)
            if has_failed:  # a failure can leave a process in any state
                member.stop()
            else:
                self._idle.append(member)

        if message == "busy":
            task.not_before = time.monotonic() + _POLL_SECONDS
            self._scheduler.add_task(task)
            return CellLocked(task.cell)
        if isinstance(message, WorkerExit):
            _record_worker_exit(task.cell, message)
        outcome, is_unusable = task.cell.read_outcome(), isinstance(message, UnusableGpu)
        if task.has_shared and (is_unusable or (has_failed and OUT_OF_MEMORY in (outcome.message or ""))):
            task.needs_exclusive_gpu = True
            self._scheduler.add_task(task)
            return f"{outcome.label} did not fit on a shared GPU, and will be retried on a GPU of its own"
        if is_unusable and worker.gpu is not None:
            return self._exclude_gpu(worker.gpu, task, message)
        if isinstance(message, UserError):
            raise message
        return outcome

    def _exclude_gpu(self, gpu: int, task: Task, error: UnusableGpu) -> str:
        """Requeue `task`, stop using `gpu` and return a message. Raise `error` if too few GPUs remain for some cell."""
        self._unusable_gpus.add(gpu)
        self._scheduler.add_task(task)
        required_gpus = max(
            other.resources.processes for other in self._scheduler.waiting if other.resources.gpu_memory
        )
        if len(self.machine.gpus) - len(self._unusable_gpus) < required_gpus:
            raise error
        self._update_machine(self.machine)
        return f"{str(error).partition('. ')[0]}. It is excluded."


def _record_worker_exit(cell: Cell, worker_exit: WorkerExit) -> None:
    with suppress(OSError), cell.directory.acquire_lock(timeout=2) as is_locked:
        if is_locked:
            cell.directory.record_failure("killed", worker_exit.message)


def _append_log(cell: Cell, output: str) -> None:
    """Append a worker's `output`, such as a model's prints or a profiler's report, to the log of `cell`."""
    if output:
        with suppress(OSError), cell.directory.log.open("a", encoding="utf-8") as log:
            log.write(output)

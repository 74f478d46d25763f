"""One task of a Slurm job: checking its node together with the other tasks, training, and handling preemption."""

import json
import os
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import torch
from submitit import JobEnvironment
from submitit.core.utils import UncompletedJobError
from submitit.helpers import TorchDistributedEnvironment

from embscale.launch.machine import Machine
from embscale.launch.maintenance import refresh_study
from embscale.launch.slurm.client import list_queued_jobs
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.training.checkpoints import PREEMPTION_EVENT, Preempted
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv

_SAVE_FRACTION = 0.8  # of the time between Slurm's signal and the limit; the rest is for requeueing


def run_task(cell: Cell, launcher: Mapping[str, Any]) -> None:
    """Run this task's part of `cell`. `launcher` has the settings with which the job was submitted."""
    job, devices = TorchDistributedEnvironment(), cell.config.devices
    env, local_rank = WorkerEnv(threads=1), 0
    if devices > 1:
        rendezvous_url, nodes = f"tcp://{job.master_addr}:{job.master_port}", job.world_size // job.local_world_size
        env, local_rank = WorkerEnv(1, None, job.rank, devices, nodes, rendezvous_url), job.local_rank
    handler = _PreemptionHandler(cell, env.rank, launcher["signal_delay_s"])
    try:
        failed = _check_and_run(cell, env, local_rank, launcher["gpus_per_node"])
    except Preempted:
        handler.requeue_job()
    except Exception as error:
        traceback.print_exc()
        _fail_job(cell, "error", str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}")
    if failed and PREEMPTION_EVENT.is_set() and not handler.is_running():  # Slurm killed another task
        cell.record_status("incomplete")
    if env.rank == 0 or failed:  # the launch that submitted the job may have exited
        refresh_study(cell.study)
    if failed:
        os._exit(1)


def _check_and_run(cell: Cell, env: WorkerEnv, local_rank: int, requested_gpus: int | None) -> bool:
    """Train `cell` if it fits the node of every task. Return whether this task failed."""
    try:
        resources = _detect_node(requested_gpus).plan_resources(cell, env.nodes)
        local_errors = {"too_large": resources.too_large}
    except UserError as error:
        local_errors = {"error": str(error)}
    with _gather_errors(
        {key: f"on {os.uname().nodename}, {text}" for key, text in local_errors.items() if text}, env
    ) as errors:
        if not errors:
            env = replace(env, threads=resources.threads, gpu=local_rank if resources.gpu_memory else None)
            return run_cell(cell, env) == "failed"
    if env.rank == 0 and "error" in errors:
        _fail_job(cell, "error", errors["error"])
    if env.rank == 0:
        replace(resources, too_large=errors["too_large"]).reject_cell(cell)
    return False


def _detect_node(requested_gpus: int | None) -> Machine:
    """Return this node, required to use GPUs if `requested_gpus` is positive, and with its GPUs hidden if it is 0.

    A job that gets a whole node can have GPUs that it did not request.
    """
    machine = Machine.detect_local()
    if requested_gpus is None:
        return machine
    return replace(machine, gpus=machine.gpus if requested_gpus else (), granted_gpus=requested_gpus)


@contextmanager
def _gather_errors(local_errors: dict[str, str], env: WorkerEnv) -> Iterator[dict[str, str]]:
    """Yield the `local_errors` of all tasks merged, where the lowest rank wins.

    They are exchanged through the store on which the process group is built later, so rank 0 keeps it open.
    """
    if not env.rendezvous:
        yield local_errors
        return
    store, _, ranks = next(torch.distributed.rendezvous(env.rendezvous, env.rank, env.world_size))
    store.set(f"errors/{env.rank}", json.dumps(local_errors))
    merged = {k: v for rank in reversed(range(ranks)) for k, v in json.loads(store.get(f"errors/{rank}")).items()}
    store.set(f"received/{env.rank}", "")
    if env.rank == 0:
        store.wait([f"received/{rank}" for rank in range(ranks)])
    yield merged


def _fail_job(cell: Cell, reason: str, message: str) -> NoReturn:
    cell.directory.record_failure(reason, message)
    refresh_study(cell.study)
    os._exit(1)  # Slurm would show a job that raises as completed, and let its other tasks wait


class _PreemptionHandler:
    """Handles Slurm's time limit signal and a preemption's SIGTERM: the cell saves, and the job is requeued."""

    def __init__(self, cell: Cell, rank: int, warning_seconds: float) -> None:
        self.cell, self.rank, self.warning_seconds = cell, rank, warning_seconds
        self._warning_signal, self._job_id = JobEnvironment._usr_sig(), JobEnvironment().job_id
        self._submitit_handler: Any = signal.getsignal(self._warning_signal)
        self._exit_lock = threading.Lock()
        # A thread receives the signals, since a handler would wait for a solver's long call to return.
        read_descriptor, write_descriptor = os.pipe()
        os.set_blocking(write_descriptor, False)
        signal.set_wakeup_fd(write_descriptor)
        for number in self._warning_signal, signal.SIGTERM:
            signal.signal(number, lambda *_: None)
        threading.Thread(target=self._handle_signals, args=[read_descriptor], daemon=True).start()

    def is_running(self) -> bool:
        """Return whether Slurm has neither cancelled nor requeued the job. Both also send SIGTERM."""
        with suppress(UserError):
            return any(job.is_running for job in list_queued_jobs(f"--jobs={self._job_id}").values())
        return True

    def requeue_job(self) -> NoReturn:
        """Exit this task, and requeue the job unless it was cancelled."""
        self._exit_lock.acquire()
        if self.rank == 0 and self.is_running():
            try:
                with suppress(SystemExit):
                    self._submitit_handler(self._warning_signal)
            except UncompletedJobError:
                hint = "the same command resumes it; raise hydra.launcher.timeout_min or max_num_timeout"
                _fail_job(self.cell, "killed", f"Slurm job {self._job_id} timed out too many times: {hint}")
            except subprocess.SubprocessError:
                _fail_job(
                    self.cell, "killed", f"Slurm would not requeue job {self._job_id}: the same command resumes it"
                )
        os._exit(0)

    def _handle_signals(self, read_descriptor: int) -> None:
        while True:
            (number,) = os.read(read_descriptor, 1)
            if number in (self._warning_signal, signal.SIGTERM):
                PREEMPTION_EVENT.set()
            if number == self._warning_signal and self.rank == 0:  # at the limit, Slurm kills a job without a requeue
                time.sleep(_SAVE_FRACTION * self.warning_seconds)
                self.requeue_job()

"""Running cells through a Hydra launcher whose jobs call `run_job`: Slurm's, or any other installed one."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig

from embscale.config.jobs import Job, validate_config
from embscale.config.schema import Config
from embscale.launch.executor import Event, Executor
from embscale.launch.machine import Machine
from embscale.launch.pool import WorkerPool
from embscale.launch.sweep import launch_sweep
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.study.store import Study
from embscale.training.worker_env import ENVIRONMENT, WorkerEnv


class HydraExecutor:
    """The `Executor` over another plugin's `launcher`. Each job checks whether its cell fits in memory."""

    waits = True

    def __init__(self, launcher: Any) -> None:
        self.launcher, self._launched = launcher, 0
        self._waiting: list[Cell] = []

    def start_workers(self, cell_count: int) -> None:
        os.environ.update(ENVIRONMENT | os.environ)  # which the jobs inherit

    def inspect_models(self, cells: Sequence[Cell]) -> list[Config]:
        from embscale.inspection.cells import inspect_cells

        return inspect_cells(cells)

    def check_cell(self, cell: Cell) -> None:
        if cell.config.devices > 1:
            raise UserError("a cell on several devices needs hydra/launcher=local or hydra/launcher=slurm")

    def submit_cell(self, cell: Cell) -> None:
        self._waiting.append(cell)

    def iter_events(self) -> Iterator[Event]:
        while cells := self._waiting:
            self._waiting = []
            self.launcher.launch(list(map(build_job_overrides, cells)), initial_job_idx=self._launched)
            self._launched += len(cells)
            yield from (cell.read_outcome() for cell in cells)

    def close(self) -> None:
        """Do nothing: the jobs end their processes."""


def build_job_overrides(cell: Cell) -> list[str]:
    """Return the overrides of the job for `cell`, which reads the study's copy of the data, as the file may change."""
    overrides = [text for text in cell.overrides if text.partition("=")[0] not in ("cell", "protocol.top_k")]
    return [*overrides, f"cell='{cell.id}'", f"protocol.top_k=[{','.join(map(str, cell.config.protocol.top_k))}]"]


def launch_batch(
    loader: ConfigLoader, master: DictConfig, job_overrides: Sequence[Sequence[str]], executor: Executor
) -> list[JobReturn]:
    """Train the jobs `job_overrides` of another sweeper, such as Optuna's, on `executor`.

    Returns a `JobReturn` for each, with the validation score of `protocol.monitor`, or the error if it failed.
    """
    if not executor.waits:
        raise UserError("this sweeper needs each cell's score: remove hydra.launcher.wait=false")
    configs = [loader.load_sweep_config(master, list(overrides)) for overrides in job_overrides]
    jobs = [Job(tuple(texts), validate_config(config)) for texts, config in zip(job_overrides, configs, strict=True)]
    if any(job.config.trainer.fast_dev_run for job in jobs):
        raise UserError("this sweeper needs each cell's score: remove trainer.fast_dev_run")
    records = launch_sweep(jobs, executor).by_job
    Path(master.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)  # sweepers expect the launcher to create it
    returns = []
    for job, config, record in zip(jobs, configs, records, strict=True):
        status = JobStatus.COMPLETED if record.is_result else JobStatus.FAILED
        returns.append(job_return := JobReturn(job.overrides, config, status=status))
        error = UserError(f"{record.label}: {record.message}")
        job_return.return_value = record.metrics[job.config.protocol.monitor] if record.is_result else error
    return returns


def run_job(config: DictConfig) -> float | None:
    """Run the Hydra job with `config`. Under another plugin's sweeper, return the score of `protocol.monitor`."""
    job = Job(tuple(HydraConfig.get().overrides.task), validate_config(config))
    if not job.config.cell:
        (outcome,) = launch_sweep([job], WorkerPool()).records
        return outcome.metrics[job.config.protocol.monitor] if outcome.is_result else None
    study = Study.open(job.config.study)
    if not (record := study.get_cell_directory(job.config.cell).read_record()):
        raise UserError(f"{study.path} has no usable cell {job.config.cell}: launch it again")
    _run_in_process(replace(Cell.from_record(record, job.config, job.overrides), needs_weights=record.status == "done"))
    return None


def _run_in_process(cell: Cell) -> None:
    from embscale.launch.slurm.job import run_task
    from embscale.training.run import run_cell

    if "signal_delay_s" in (launcher := HydraConfig.get().launcher):  # hydra/launcher=slurm or submitit_slurm
        run_task(cell, launcher)
    elif (resources := Machine.detect_local().plan_resources(cell)).too_large:
        resources.reject_cell(cell)
    else:
        run_cell(cell, WorkerEnv(resources.threads, 0 if resources.gpu_memory else None))

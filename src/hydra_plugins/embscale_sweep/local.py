"""`hydra/launcher=local`: this machine's GPUs or cores."""

from collections.abc import Sequence
from typing import Any

from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class LocalLauncher(Launcher):
    """Runs cells in worker processes, at most `cells_per_gpu` on a GPU."""

    def __init__(self, cells_per_gpu: int) -> None:
        self.cells_per_gpu = cells_per_gpu

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.loader, self.config = hydra_context.config_loader, config

    def create_executor(self) -> Any:
        """Return the `Executor` that `EllipsisSweeper` uses instead of `launch`."""
        from embscale.launch.pool import WorkerPool

        return WorkerPool(self.cells_per_gpu)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Train the jobs `job_overrides` of another sweeper, and return their scores."""
        from embscale.launch.hydra_jobs import launch_batch

        return launch_batch(self.loader, self.config, job_overrides, self.create_executor())

"""A sweeper that expands `2,4,...,256`, validates every job first, and launches only the missing cells."""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class EllipsisSweeper(Sweeper):
    def __init__(self, params: dict[str, str] | None = None, also: list[dict[str, str]] | None = None) -> None:
        """Ignore `params` and `also`, which `expand_sweep` reads from the config."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(
            hydra_context=hydra_context, task_function=task_function, config=config
        )

    def sweep(self, arguments: list[str]) -> Any:
        """Launch the sweep that `arguments` describe, and exit with its exit code."""
        from embscale.config.jobs import expand_sweep
        from embscale.launch.hydra_jobs import HydraExecutor
        from embscale.launch.sweep import launch_sweep

        assert self.hydra_context
        assert self.config
        jobs = expand_sweep(self.hydra_context.config_loader, self.config, arguments)
        create_executor = getattr(self.launcher, "create_executor", None)
        result = launch_sweep(jobs, create_executor() if create_executor else HydraExecutor(self.launcher))
        raise SystemExit(0 if result.ok else 1)  # Hydra ignores what a sweeper returns

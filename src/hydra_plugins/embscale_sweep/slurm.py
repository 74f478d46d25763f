"""`hydra/launcher=slurm`: hydra-submitit-launcher, with resources chosen per cell and without its blocking wait."""

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from typing import TYPE_CHECKING, Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn
from hydra_plugins.hydra_submitit_launcher import submitit_launcher

if TYPE_CHECKING:
    from embscale.launch.slurm.settings import SlurmSettings


class SlurmLauncher(submitit_launcher.SlurmLauncher):
    submitted_count = 0

    def create_executor(self) -> Any:
        """Return the `Executor` that `EllipsisSweeper` uses instead of `launch`."""
        from embscale.launch.slurm.executor import SlurmExecutor

        return SlurmExecutor(self)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        """Train the jobs `job_overrides` of another sweeper, and return their scores."""
        from embscale.launch.hydra_jobs import launch_batch

        assert self.hydra_context
        assert self.config
        return launch_batch(self.hydra_context.config_loader, self.config, job_overrides, self.create_executor())

    def submit_array(
        self,
        job_overrides: Sequence[Sequence[str]],
        settings: "SlurmSettings",
        options: Mapping[str, Any],
        warning_seconds: int,
    ) -> list[Any]:
        """Submit `job_overrides` as one array with sbatch's `options`, and return submitit's jobs.

        Slurm signals a job `warning_seconds` before its time limit.
        """
        import submitit

        from embscale.launch.slurm.client import use_clean_environment
        from embscale.runtime.errors import UserError

        params = settings.submitit_parameters
        # One task's failure ends the others, and srun in Slurm 22.05 does not inherit the job's cores.
        srun_exports = f"export SLURM_KILL_BAD_EXIT=1 SRUN_CPUS_PER_TASK={options['cpus_per_task']}"
        params["setup"] = [*(params["setup"] or []), srun_exports]
        executor = submitit.SlurmExecutor(settings.submitit_folder, settings.max_num_timeout)
        executor.update_parameters(
            time=options["time"], signal_delay_s=warning_seconds, additional_parameters=options, **params
        )
        calls = [
            (list(overrides), "hydra.sweep.dir", number, f"job_{number}", Singleton.get_state())
            for number, overrides in enumerate(job_overrides, self.submitted_count)
        ]
        self.submitted_count += len(calls)
        try:
            with use_clean_environment(), redirect_stderr(io.StringIO()):
                return list(executor.map_array(self, *zip(*calls, strict=True)))
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"Slurm rejected the jobs: {str(error).strip()}") from None

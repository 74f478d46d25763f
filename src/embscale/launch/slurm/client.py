"""Slurm's client commands, and the state of the jobs that were submitted for cells."""

import os
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from embscale.runtime.errors import UserError
from embscale.study.directory import CellDirectory

Options = Mapping[str, Any]
"""sbatch's options, with `_` for `-`. A flag has the value True."""

_INHERITED_VARIABLES = re.compile(
    r"SLURM_(?!CONF|JWT|CLUSTERS).*|SLURMD_.*|SRUN_.*|MASTER_(ADDR|PORT)"  # set inside an allocation
    r"|SQUEUE_.*|SCONTROL_.*"  # these hide jobs and nodes
    r"|SBATCH_(PARTITION|ACCOUNT|QOS|CONSTRAINT|TIMELIMIT|MEM_PER_.*|GPUS.*|GRES|CPUS_PER_GPU|SIGNAL|NO_REQUEUE|EXPORT"
    r"|JOB_NAME|OUTPUT|ERROR|ARRAY_INX|WAIT)"  # these override a job's script
)
_ROUTINE_REASONS = {"None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit", "Prolog", "Cleaning"}
_SUBMIT_LIMIT = re.compile(r"(Assoc|QOS)?(Max|Grp)SubmitJob\w*")


@dataclass(frozen=True)
class QueuedJob:
    """A pending or running job, with its `state` and `reason` from squeue."""

    state: str
    reason: str

    @property
    def is_running(self) -> bool:
        return self.state in ("RUNNING", "SIGNALING")

    @property
    def is_blocked(self) -> bool:
        """Whether it is pending for a reason other than ordinary queueing."""
        return self.state == "PENDING" and self.reason not in _ROUTINE_REASONS

    def describe_state(self, job: str) -> str:
        """Return a message on the state of the job with the id `job`."""
        if self.state != "PENDING":
            return f"Slurm job {job} is {self.state.lower()}"
        hint = (
            "; cancel it, and lower hydra.launcher.timeout_min" if re.search("TimeLimit|MaxWall", self.reason) else ""
        )
        return f"Slurm job {job} waits{'' if self.reason == 'None' else f': {self.reason}'}{hint}"


def get_clean_environment() -> dict[str, str]:
    """Return this process's environment without the variables that would alter Slurm's commands."""
    return {name: value for name, value in os.environ.items() if not _INHERITED_VARIABLES.fullmatch(name)}


@contextmanager
def use_clean_environment() -> Iterator[None]:
    """Unset the variables that `get_clean_environment` omits, for submitit, which runs sbatch in `os.environ`."""
    removed = {name: os.environ.pop(name) for name in os.environ.keys() - get_clean_environment().keys()}
    try:
        yield
    finally:
        os.environ.update(removed)


def run_command(*command: str) -> list[str]:
    """Return the output lines of `command`, or raise a `UserError` if it fails."""
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", env=get_clean_environment(), check=False
    )
    if result.returncode:
        raise UserError(f"{command[0]} failed: {(result.stderr or result.stdout).strip()}")
    return result.stdout.splitlines()


def list_queued_jobs(*filters: str) -> dict[str, QueuedJob]:
    """Return the pending and running jobs that match squeue's `filters`, by id. This needs no accounting database."""
    lines = run_command("squeue", "--noheader", "--array", "--all", "--format=%i|%T|%r", *filters)
    return {job: QueuedJob(state, reason) for job, state, reason in (line.split("|", 2) for line in lines)}


def get_submission_error(options: Options) -> str | None:
    """Return why Slurm would reject a job with `options`, or None. Nothing is submitted."""
    flags = [f"--{key.replace('_', '-')}{'' if value is True else f'={value}'}" for key, value in options.items()]
    try:
        run_command("sbatch", "--test-only", "--wrap=true", *flags)
    except UserError as error:
        return str(error)
    return None


def parse_submit_limit(error_message: str | None) -> str | None:
    """Return the name of the limit on submitted jobs in `error_message`, or None."""
    return match[0] if (match := _SUBMIT_LIMIT.search(error_message or "")) else None


def read_job_id(directory: CellDirectory) -> str | None:
    """Return the id of the latest Slurm job of the cell in `directory`, or None."""
    return directory.job.read_text().partition("\n")[0] if directory.job.exists() else None


def describe_lost_job(directory: CellDirectory) -> str:
    """Return the message for a cell in `directory` whose job ended without recording an outcome."""
    job, _, log = directory.job.read_text().strip().partition("\n")
    return f"Slurm job {job} ended before the cell did; see {log}"

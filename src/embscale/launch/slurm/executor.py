"""Submitting cells as Slurm job arrays, one array for each job size."""

import bisect
import shlex
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, get_args

from embscale.config.section import validate_settings
from embscale.launch.executor import CellLocked, Event
from embscale.launch.hydra_jobs import HydraExecutor, build_job_overrides
from embscale.launch.machine import ResourceRequest
from embscale.launch.slurm.client import (
    Options,
    describe_lost_job,
    get_submission_error,
    list_queued_jobs,
    parse_submit_limit,
    read_job_id,
)
from embscale.launch.slurm.cluster import Cluster
from embscale.launch.slurm.settings import MemoryOption, SlurmSettings
from embscale.launch.slurm.sizing import JobRequest, JobSizer, uses_gpus
from embscale.runtime.errors import UserError
from embscale.runtime.files import write_text
from embscale.runtime.terminal import format_count, shorten_path
from embscale.study.cell import Cell

_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 1, 30


class SlurmExecutor(HydraExecutor):
    """The `Executor` of a Slurm cluster."""

    def __init__(self, launcher: Any) -> None:
        super().__init__(launcher)
        self.settings = validate_settings(SlurmSettings, launcher.params, "hydra.launcher")
        if not shutil.which("sbatch"):
            raise UserError("hydra/launcher=slurm needs Slurm's sbatch, which is not on the PATH")
        self.cluster, self.waits = Cluster.from_scontrol(self.settings), self.settings.wait
        self._sizer = cache(self._select_sizer)
        self._held: dict[JobRequest, list[Cell]] = {}
        self._in_queue: list[Cell] = []
        self._reported_topics: set[str] = set()

    def check_cell(self, cell: Cell) -> None:
        self._build_request(cell)

    def iter_events(self) -> Iterator[Event]:
        start = time.monotonic()
        while self._waiting or self._held or (self._in_queue and self.waits):
            if self._waiting:
                yield from self._classify_new_cells()
            else:
                time.sleep(min(max((time.monotonic() - start) / 20, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
                try:
                    yield from self._poll_queue()
                except UserError:  # the controller can be briefly unreachable
                    continue
            yield from self._submit_held_cells()
        if self._in_queue:
            yield f"Follow them with: embscale status {shlex.quote(shorten_path(self._in_queue[0].study.path))}"

    def _build_request(self, cell: Cell) -> JobRequest | ResourceRequest:
        return self._sizer(uses_gpus(cell, self.cluster.partitions, self.settings)).build_request(cell)

    def _select_sizer(self, on_gpus: bool) -> JobSizer:
        """Return the sizer for the memory option that the settings name, or else for the first that Slurm accepts."""
        settings, options = self.settings, list[MemoryOption](get_args(MemoryOption))
        if not on_gpus:
            options.remove("mem_per_gpu")
        named = [option for option in options if option == settings.mem_option or getattr(settings, option, None)]
        sizers = [JobSizer(self.cluster.partitions, settings, on_gpus, option) for option in named[:1] or options]
        for sizer in sizers if len(sizers) > 1 else ():
            if (trial := sizer.build_smallest_request()) and (
                not (error := get_submission_error(self._build_options(trial))) or parse_submit_limit(error)
            ):
                return sizer
        return sizers[0]

    def _build_options(self, request: JobRequest) -> Options:
        return {**request.to_options(self.settings), "requeue": True} | self.settings.sbatch_options

    def _classify_new_cells(self) -> Iterator[Event]:
        """Sort the new cells into those already queued, those that are too large, and those to submit."""
        cells, self._waiting, queue = self._waiting, [], list_queued_jobs()
        self._in_queue += (already_queued := [cell for cell in cells if read_job_id(cell.directory) in queue])
        if already_queued:
            yield f"{format_count(len(already_queued), 'cell')} in the queue already"
        for cell in (cell for cell in cells if read_job_id(cell.directory) not in queue):
            if isinstance(request := self._build_request(cell), ResourceRequest):
                yield request.reject_cell(cell)
            else:
                self._held.setdefault(request, []).append(cell)

    def _submit_held_cells(self) -> Iterator[str]:
        """Submit as many of the held cells as Slurm accepts, and yield messages."""
        for request, cells in list(self._held.items()):
            while cells:
                had_jobs = bool(list_queued_jobs("--me"))
                accepted_count, limit = self._count_accepted_jobs(request, min(len(cells), self.cluster.max_array))
                if not accepted_count and not had_jobs:
                    raise UserError(f"Slurm accepts no job, though you have none in its queue: {limit}")
                if accepted_count:
                    yield self._submit_array(request, cells[:accepted_count])
                    del cells[:accepted_count]
                if limit:
                    hint = "This launch submits the others as jobs end; if you stop it, the same command resumes"
                    yield from self._report_once(limit, f"Slurm accepts no more jobs for now ({limit}). {hint}")
                    break
            if cells:
                return
            del self._held[request]

    def _count_accepted_jobs(self, request: JobRequest, job_count: int) -> tuple[int, str | None]:
        """Return how many of `job_count` jobs with `request` Slurm would accept now, and the limit reached, if any."""

        def probe_limit(size: int) -> str | None:
            array = {"array": f"0-{size - 1}"} if size > 1 else {}
            return parse_submit_limit(get_submission_error({**self._build_options(request), **array}))

        if not (limit := probe_limit(job_count)):
            return job_count, None
        if probe_limit(1):
            return 0, limit
        return bisect.bisect(range(1, job_count), False, key=lambda size: bool(probe_limit(size))), limit

    def _submit_array(self, request: JobRequest, cells: Sequence[Cell]) -> str:
        # A job reads these two settings from its config.
        launcher_overrides = (
            f"hydra.launcher.gpus_per_node={request.gpus}",
            f"hydra.launcher.signal_delay_s={request.warning_seconds}",
        )
        overrides = [[*build_job_overrides(cell), *launcher_overrides] for cell in cells]
        jobs = self.launcher.submit_array(
            overrides, self.settings, self._build_options(request), request.warning_seconds
        )
        for cell, job in zip(cells, jobs, strict=True):
            write_text(cell.directory.job, f"{job.job_id}\n{job.paths.stderr}\n")
        self._in_queue += cells
        shape = ", ".join(f"{key}={value}" for key, value in request.to_options(self.settings).items())
        time_note = " (the time is the cluster's limit)" if request.minutes < self.settings.timeout_min else ""
        array_id = jobs[0].job_id.partition("_")[0]
        return f"Submitted job {array_id}: {format_count(len(cells), 'cell')} with {shape}{time_note}"

    def _poll_queue(self) -> Iterator[Event]:
        """Yield the outcomes of the cells whose jobs have left the queue, and the reasons that others are blocked."""
        queue, cells, self._in_queue = list_queued_jobs(), self._in_queue, []
        for cell in cells:
            if queued := queue.get(job := read_job_id(cell.directory) or ""):
                self._in_queue.append(cell)
                if queued.is_blocked:
                    yield from self._report_once(queued.reason, queued.describe_state(job))
                continue
            with cell.directory.acquire_lock() as is_locked:
                if is_locked and not cell.is_finished(cell.directory.read_record()):
                    cell.directory.record_failure("killed", describe_lost_job(cell.directory))
            if not is_locked:
                self._in_queue.append(cell)
            yield cell.read_outcome() if is_locked else CellLocked(cell)

    def _report_once(self, topic: str, message: str) -> Iterator[str]:
        if topic not in self._reported_topics:
            self._reported_topics.add(topic)
            yield message

"""`embscale status`: which of a study's cells are done, running or failed, and why."""

import shutil
from collections import Counter

from embscale import tracking
from embscale.cli.arguments import create_study_parser
from embscale.launch.slurm.client import QueuedJob, describe_lost_job, list_queued_jobs, read_job_id
from embscale.runtime.terminal import format_count, out, print_table, shorten_path
from embscale.study.directory import CellDirectory
from embscale.study.labels import build_labels
from embscale.study.record import Record
from embscale.study.store import Study


def main(argv: list[str]) -> int:
    study = Study.open(create_study_parser("status", __doc__).parse_args(argv).study)
    records, unreadable = study.read_contents()
    on_slurm = any(
        record.status == "incomplete" and read_job_id(study.get_cell_directory(record.id)) for record in records
    )
    queue = list_queued_jobs() if on_slurm and shutil.which("squeue") else None
    states = {record.id: _get_state(record, study.get_cell_directory(record.id), queue) for record in records}
    states |= {cell.id: ("unreadable", cell.reason) for cell in unreadable}
    names = build_labels(records) | {cell.id: cell.id for cell in unreadable}
    rows = [[names[cell], *state] for cell, state in states.items() if state != ("done", "")]
    if rows:
        print_table(["cell", "state", ""], rows, text_columns=3)
    totals = Counter(state for state, _ in states.values())
    counts = ", ".join(f"{n:,} {state}" for state, n in totals.most_common())
    out.print(f"{shorten_path(study.path)}: {format_count(len(states), 'cell')}{counts and ', '}{counts}", style="bold")
    if warning := tracking.get_sync_warning(study.path, [record.run_id for record in records]):
        out.print(warning, style="dim")
    return 0


def _get_state(record: Record, directory: CellDirectory, queue: dict[str, QueuedJob] | None) -> tuple[str, str]:
    """Return the state of the cell with `record` and a detail. `queue` has Slurm's jobs, if they are known."""
    if record.status == "failed" and directory.log.exists():
        return "failed", f"{record.message} ({shorten_path(directory.log)})"
    if record.status != "incomplete":
        return record.status, record.message or ""
    checkpoint_note = (
        f"checkpoint after {format_count(record.epochs, 'epoch')}" if any(directory.checkpoint.glob("step-*")) else ""
    )
    if directory.is_running():
        return "running", checkpoint_note
    if (job := read_job_id(directory)) and queue is not None:
        return (
            ("queued", queue[job].describe_state(job)) if job in queue else ("incomplete", describe_lost_job(directory))
        )
    return "incomplete", checkpoint_note

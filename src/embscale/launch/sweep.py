"""A launch from start to end: plan, run the missing cells, update the study, and print a summary."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from embscale import tracking
from embscale.analysis.snapshot import StudySnapshot
from embscale.config.jobs import Job
from embscale.launch import summary
from embscale.launch.executor import Executor
from embscale.launch.maintenance import mark_weights_kept, prune_weights, refresh_study
from embscale.launch.planning import Plan, plan_sweep
from embscale.launch.progress import ProgressDisplay
from embscale.launch.signals import handle_termination_signals
from embscale.runtime.terminal import out
from embscale.study.cell import Cell
from embscale.study.record import Record
from embscale.study.store import Study


@dataclass(frozen=True)
class LaunchResult:
    """The outcome of a launch."""

    records: list[Record]
    """The record of each requested cell."""
    by_job: list[Record]
    """The record of each job's cell."""
    snapshot: StudySnapshot
    unfinished: int
    """The number of cells that are neither done nor too large."""
    ok: bool
    """Whether the launch exits with 0."""


def launch_sweep(jobs: Sequence[Job], executor: Executor) -> LaunchResult:
    """Run the cells of `jobs` that their study lacks on `executor`, print a summary, and return the outcome."""
    with handle_termination_signals(), closing(executor):
        planned = plan_sweep(jobs, executor)
        tracking.check_settings([cell.config.logger for cell in planned.missing], planned.study.path)
        summary.print_plan(planned, len(jobs))
        result = execute_plan(planned, executor)
    if executor.waits or not planned.missing:
        summary.print_summary(
            result.snapshot, planned, result.unfinished, report=any(job.config.report for job in jobs)
        )
    return result


def execute_plan(planned: Plan, executor: Executor) -> LaunchResult:
    """Run the missing cells of `planned` on `executor`, update the study's files, and return the outcome."""
    with _refresh_on_error(study := prepare_study(planned), executor):
        outcomes = run_missing_cells(planned, executor)
        snapshot = refresh_study(study)
        if executor.waits and (pruned := _find_advised_cells_without_weights(snapshot, planned)):
            out.print("The advised cell has no weights, so it is trained again.")
            outcomes |= run_missing_cells(replace(planned, missing=pruned), executor)
            snapshot = refresh_study(study)
    requested = {cell.id for cell in planned.cells}
    records = {record.id: record for record in snapshot.records if record.id in requested} | outcomes
    unfinished = sum(record.status not in ("done", "too_large") for record in records.values())
    is_done = not unfinished and any(record.status == "done" for record in records.values())
    ok = is_done or (bool(planned.missing) and not executor.waits)
    return LaunchResult(list(records.values()), [records[cell] for cell in planned.by_job], snapshot, unfinished, ok)


def prepare_study(planned: Plan) -> Study:
    """Create the study of `planned` if needed, store its datasets, make their versions current, and return it."""
    study = Study.create(planned.study.path)
    cells = [cell for cell in planned.cells if not cell.needs_weights and not cell.config.trainer.fast_dev_run]
    sources = {cell.data.source for cell in cells}
    for data in planned.datasets:
        study.store_dataset(data)
        if data.stats.source in sources:
            study.record_launch(data.stats.source, data.name)
    for code, name in {(cell.config.code_version, cell.config.model.name) for cell in cells}:
        if code:
            study.record_launch(code, name)
    missing = {cell.id for cell in planned.missing}
    for cell in planned.cells:
        if cell.id not in missing and cell.config.trainer.keep_weights == "all":
            mark_weights_kept(cell)
    return study


def run_missing_cells(planned: Plan, executor: Executor) -> dict[str, Record]:
    """Run the missing cells of `planned` on `executor`, show their progress, and return their records by id."""
    for cell in planned.missing:
        with cell.directory.acquire_lock() as is_locked:
            if is_locked and cell.config.trainer.fast_dev_run:  # which runs again at every launch
                cell.directory.write_record(cell.create_record())
            elif is_locked:
                cell.record_status("incomplete")
        executor.submit_cell(cell)
    outcomes: dict[str, Record] = {}
    candidates: dict[tuple[str, int], list[Record]] = defaultdict(list)
    missing = {cell.id for cell in planned.missing}
    for record in planned.stored.values():
        if record.id not in missing:
            candidates[record.curve, record.dim].append(record)
    with ProgressDisplay(planned.missing) as display:
        for event in executor.iter_events():
            display.show_event(event)
            if isinstance(event, Record):
                outcomes[event.id] = event
                width = event.curve, event.dim
                candidates[width] = prune_weights(planned.study, [event, *candidates[width]])
    return outcomes


@contextmanager
def _refresh_on_error(study: Study, executor: Executor) -> Iterator[None]:
    """If the block raises, stop `executor` and update the files of `study`."""
    try:
        yield
    except BaseException as error:
        executor.close()
        refresh_study(study)
        if isinstance(error, KeyboardInterrupt):
            out.print("Interrupted. Run the same command to resume.")
        raise


def _find_advised_cells_without_weights(snapshot: StudySnapshot, planned: Plan) -> list[Cell]:
    """Return the advised cells on the curves of `planned` whose weights are corrupt or were deleted."""
    requested, pruned = {cell.curve: cell for cell in planned.cells if not cell.needs_weights}, []
    for record in (advice.selection.record for advice in snapshot.advise_datasets()):
        if (template := requested.get(record.curve)) and record.config.trainer.keep_weights != "none":
            cell = Cell.from_record(record, template.config, template.overrides)
            pruned += [cell] * (not cell.is_finished(record))
    return pruned

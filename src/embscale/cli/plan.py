"""`embscale plan`: a sweep's cells, with the memory and the time that each would take."""

import math
import statistics
from collections.abc import Sequence
from contextlib import closing

from embscale.cli.arguments import create_sweep_parser
from embscale.config.jobs import compose_jobs
from embscale.launch.planning import plan_sweep
from embscale.launch.pool import WorkerPool
from embscale.launch.summary import print_optimization
from embscale.runtime.terminal import err, format_count, format_duration, format_size, out, print_table
from embscale.study.cost import Workload
from embscale.study.labels import build_labels
from embscale.study.record import Record


def main(argv: list[str]) -> int:
    args = create_sweep_parser("plan", __doc__).parse_intermixed_args(argv)
    jobs = compose_jobs(args.overrides, args.config_dir)
    with closing(WorkerPool()) as pool:
        planned = plan_sweep(jobs, pool, will_run=False)
    for warning in planned.warnings:
        err.print(warning, style="dim")
    cells, missing = planned.cells, {cell.id for cell in planned.missing}
    done = [record for record in planned.stored.values() if record.status == "done"]
    records = [cell.create_record() for cell in cells]
    names, rows, times, rejections = build_labels(records), [], [], []
    for cell, record in zip(cells, records, strict=True):
        stored = planned.stored.get(cell.id)
        if stored and cell.id not in missing:
            rows.append(
                [names[cell.id], "done", format_size(stored.planned_bytes or 0), format_duration(stored.seconds or 0)]
            )
            continue
        resources = pool.machine.plan_resources(cell)
        if resources.too_large:
            state, seconds = "too_large", None
            rejections.append(f"{names[cell.id]} {resources.too_large}")
        else:
            state = "retry" if stored and stored.status == "failed" else "to train"
            times.append(seconds := estimate_seconds(record, done))
        rows.append(
            [
                names[cell.id],
                state,
                format_size(resources.device_memory),
                "" if seconds is None else format_duration(seconds),
            ]
        )
    print_table(["cell", "state", "memory", "time"], rows, text_columns=2)
    print_optimization(planned.missing)
    for rejection in rejections:
        out.print(rejection, style="yellow")
    estimates = [seconds for seconds in times if seconds is not None]
    estimate = f", roughly {format_duration(sum(estimates))} one after another" if estimates else ""
    if times and not estimates:
        estimate = "; times appear once the study has a finished cell"
    finished = len(cells) - len(times) - len(rejections)
    counts = f"{finished} done, {len(rejections)} too large, {len(times)} to train"
    out.print(f"{format_count(len(cells), 'cell')}: {counts}{estimate}")
    return 0


def estimate_seconds(record: Record, done: Sequence[Record]) -> float | None:
    """Return the training time of `record`, from the most similar of the `done` records, or None if there is none."""

    def measure_distance(other: Record) -> tuple[bool, bool, bool, float]:
        log_ratio = abs(math.log(other.dim / record.dim))
        return (
            other.curve != record.curve,
            other.model != record.model,
            other.data.source != record.data.source,
            log_ratio,
        )

    if not done:
        return None
    nearest = min(map(measure_distance, done))
    work, max_epochs = Workload(record.config, record.data).epoch_seconds, record.config.trainer.max_epochs

    def scale_seconds(other: Record) -> float:
        epochs = other.history.get("seconds") or [other.seconds or 0]
        epoch_count = 1 if record.config.model.footprint.kind == "solver" else min(len(epochs), max_epochs)
        return statistics.median(epochs) * epoch_count * work / Workload(other.config, other.data).epoch_seconds

    return statistics.fmean(scale_seconds(other) for other in done if measure_distance(other) == nearest)

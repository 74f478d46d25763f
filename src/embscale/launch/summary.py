"""What a launch prints at its start and end: the plan, a table and a plot of NDCG@20 against width, and the advice."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from embscale import tracking
from embscale.analysis import comparison_table
from embscale.analysis.advice import Advice
from embscale.analysis.curves import Curve
from embscale.analysis.findings import CurveAnalysis
from embscale.analysis.snapshot import StudySnapshot
from embscale.launch.planning import Plan
from embscale.runtime.terminal import err, format_count, out, print_table, shorten_path
from embscale.study.cell import Cell
from embscale.study.record import DatasetSummary

_CURVES_PER_TABLE = 4


def print_plan(plan: Plan, jobs: int) -> None:
    """Print the datasets of `plan` and how many cells it trains. `jobs` is the number of combinations requested."""
    for warning in plan.warnings:
        err.print(warning, style="dim")
    for data in {cell.data.fingerprint: cell.data for cell in plan.cells}.values():
        out.print(describe_dataset(data))
    cells, missing = len(plan.cells), len(plan.missing)
    duplicates = f" ({jobs:,} were requested, but some have the same settings and data)" if jobs > cells else ""
    progress = f"{cells - missing:,} done already, {missing:,} to train"
    out.print(f"{shorten_path(plan.study.path)}: {format_count(cells, 'cell')}{duplicates}, {progress}", style="bold")
    print_optimization(plan.missing)


def print_optimization(cells: Sequence[Cell]) -> None:
    """Print how many of `cells` use the fused step, and how many use automatic optimization for each reason."""
    footprints = [cell.config.model.footprint for cell in cells]
    reasons = Counter(footprint.unfused_reason for footprint in footprints if footprint.kind != "solver")
    for reason, count in reasons.items():
        mode = f"automatic optimization: {reason}" if reason else "the fused step: no hook or setting can observe it"
        out.print(f"{format_count(count, 'cell')} with {mode}", style="dim")


def describe_dataset(data: DatasetSummary) -> str:
    """Return the name and the size of `data` on one line."""
    sizes = (
        format_count(data.users, "user"),
        format_count(data.items, "item"),
        format_count(data.interactions, "interaction"),
    )
    return f"{data.name}: {', '.join(sizes)}"


def print_summary(snapshot: StudySnapshot, plan: Plan, unfinished: int, report: bool) -> None:
    """Print the curves of `plan` with all their cells in `snapshot`, the advice, and the `unfinished` count.

    It also writes the plot and, if `report`, the report.
    """
    study, trained = snapshot.study, {cell.id for cell in plan.missing}
    if note := tracking.get_sync_warning(
        study.path, [record.run_id for record in snapshot.records if record.id in trained]
    ):
        out.print(note, style="dim")
    requested = {cell.curve for cell in plan.cells}
    curves = [curve for curve in snapshot.curves if (first := curve.runs[0].record) and first.curve in requested]
    if any(curve.done for curve in curves):
        _print_curves(curves)
        write_figures(snapshot, curves, report)
        for source in dict.fromkeys(cell.data.source for cell in plan.cells):
            if source in snapshot.versions and (advice := snapshot.advise_version(snapshot.versions[source])):
                print_advice(advice)
    if unfinished:
        status = f"embscale status {shlex.quote(shorten_path(study.path))}"
        retry = f"`{status}` says why; the same command retries them."
        out.print(f"{format_count(unfinished, 'cell')} did not finish. {retry}", style="red")


def write_figures(snapshot: StudySnapshot, curves: Sequence[Curve], report: bool) -> None:
    """Plot `curves` into the study of `snapshot`, write the report if `report`, and print the paths."""
    from embscale.report.charts import build_frontier_figure, build_overview_figure  # Altair is slow to load
    from embscale.report.drawing import save_figure
    from embscale.report.write import write_study_report

    directory, shown = snapshot.study.path, {curve.data for curve in curves}
    searched = [
        advice for advice in snapshot.advise_datasets() if advice.search and advice.selection.curve.data in shown
    ]
    save_figure(
        build_frontier_figure(searched) if searched else build_overview_figure(curves), [directory / "curves.png"]
    )
    out.print(f"\nTable: {shorten_path(directory / 'results.csv')}\nPlot:  {shorten_path(directory / 'curves.png')}")
    if report:
        write_study_report(snapshot, directory / "report")
        out.print(f"Report: {shorten_path(directory / 'report/index.html')}")


def print_advice(advice: Advice) -> None:
    """Print the headline and the details of `advice`."""
    out.print(advice.headline, style="bold")
    for line in advice.details:
        out.print(f"  {line}")


def print_frontier(advice: Advice) -> None:
    """Print the best model of `advice` at each width and type, followed by the baselines, which have no width."""
    rows = comparison_table.build_comparison_rows(advice)
    text_column_count = sum(column in comparison_table.TEXT_COLUMNS for column in rows[0])
    out.print(f"\n{comparison_table.CAPTION}")
    print_table([*rows[0]], [[*row.values()] for row in rows], text_column_count)


def _print_curves(curves: Sequence[Curve]) -> None:
    for data in dict.fromkeys(curve.data for curve in curves):
        dataset_curves = [curve for curve in curves if curve.data == data]
        dims = sorted({run.dim for curve in dataset_curves for run in curve.runs})
        out.print(f"\nTest NDCG@20 on {data} (* best on validation; ± 95% interval over seeds)")
        for start in range(0, len(dataset_curves), _CURVES_PER_TABLE):
            shown = dataset_curves[start : start + _CURVES_PER_TABLE]
            columns = [[f"{dim:,}" for dim in dims], *(_format_column(curve, dims) for curve in shown)]
            print_table(["width", *(curve.label for curve in shown)], list(zip(*columns, strict=True)), text_columns=0)


def _format_column(curve: Curve, dims: Sequence[int]) -> list[str]:
    """Return the test score or else the status of `curve` at each of `dims`."""
    cells = {run.dim: run.status.replace("_", " ") for run in curve.runs}
    if curve.done:
        analysis = CurveAnalysis(curve)
        for index, (dim, mean, margin) in enumerate(zip(curve.dims, *analysis.test, strict=True)):
            interval = f" ± {margin:.4f}" if math.isfinite(margin) else ""
            cells[dim] = f"{'*' if index == analysis.best_index else ' '} {mean:.4f}{interval}"
    return [cells.get(dim, "") for dim in dims]

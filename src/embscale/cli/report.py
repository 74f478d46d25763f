"""`embscale report`: write the page, the figures and the tables for a study or a CSV file of results."""

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING

from embscale.cli.arguments import create_parser
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count, out, shorten_path
from embscale.study.record import TEST
from embscale.study.store import Study

if TYPE_CHECKING:
    from embscale.report.page import Page


def add_filter_arguments(parser: argparse.ArgumentParser, default_dims: str) -> None:
    """Add `--model` and `--dim` to `parser`. `default_dims` describes the widths that are used without `--dim`."""

    def parse_dims(text: str) -> list[int]:
        if not all(word.strip().isdecimal() for word in text.split(",")):
            raise argparse.ArgumentTypeError(f"expected integers separated by commas, not {text!r}")
        return [*map(int, text.split(","))]

    parser.set_defaults(model=[], dim=[])
    parser.add_argument(
        "--model", action="extend", type=lambda text: text.split(","), help="one or more, as in bpr,sgl"
    )
    parser.add_argument("--dim", action="extend", type=parse_dims, help=f"one or more widths (default: {default_dims})")


def main(argv: list[str]) -> int:
    parser = create_parser("report", __doc__)
    parser.add_argument("source", type=Path, nargs="?", default="multirun/default", metavar="STUDY_OR_CSV")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: STUDY/report, or NAME-report beside the CSV")
    add_filter_arguments(parser, "all")
    parser.add_argument("--metric", help="of the figures and the width tables (default: ndcg@20)")
    parser.add_argument("--encoding", default="utf-8", help="of the CSV (default: %(default)s)")
    parser.add_argument(
        "--by", nargs="*", metavar="COLUMN", help="the CSV's further columns that are settings; alone, it says none is"
    )
    page, output_directory = _build_page(parser.parse_args(argv))

    from embscale.launch.summary import print_advice
    from embscale.report.descriptions import describe_shape
    from embscale.report.view import MAX_UNGROUPED_CURVES
    from embscale.report.write import write_report

    write_report(page, output_directory)
    for note in page.notes:
        out.print(note, style="dim")
    analyses = [analysis for view in sorted(page.views, key=lambda view: view.name) for analysis in view.finished]
    listed = [a for a in analyses if len(analyses) <= MAX_UNGROUPED_CURVES or a.shape.name != "undetermined"]
    for analysis in listed:
        out.print(f"{analysis.curve.data}: {analysis.curve.label} {describe_shape(analysis)}.")
    if count := len(analyses) - len(listed):
        out.print(f"No shape can be told for {format_count(count, 'curve')}: the report says what each lacks.")
    for view in page.views:
        if view.advice:
            print_advice(view.advice)
    out.print(f"Report: {shorten_path(output_directory.absolute() / 'index.html')}")
    return 0


def _build_page(args: argparse.Namespace) -> tuple["Page", Path]:
    """Return the page for the source and filters in `args`, and its output directory."""
    from embscale.analysis.advice import advise_datasets
    from embscale.analysis.csv_import import read_results_table
    from embscale.analysis.curves import filter_curves, list_metrics, resolve_metric
    from embscale.analysis.snapshot import StudySnapshot
    from embscale.report.page import Page
    from embscale.report.probed import read_probes
    from embscale.report.view import build_dataset_views

    source = args.source
    if source.suffix and not source.exists():
        raise UserError(f"{source} does not exist: name a study's directory or a CSV file of results")
    if source.is_dir() or not source.exists():
        if args.by is not None:
            raise UserError("--by is for a CSV file: a study stores its settings")
        snapshot = StudySnapshot(study := Study.open(source))
        curves, advice, notes = snapshot.curves, snapshot.advise_datasets(include_older=True), list[str]()
        searches = {entry.selection.curve.data: entry.search for entry in advice if entry.search}
        source, directory, probes = study.path, args.out or study.path / "report", read_probes(study.probes)
    else:
        curves, searches, notes = read_results_table(source, args.encoding, args.by)
        directory, advice = args.out or source.with_name(f"{source.stem}-report"), advise_datasets(curves, searches)
        if source.resolve().parent == directory.resolve() and re.fullmatch(
            r"(shapes|curves|widths)(-.*)?", source.stem
        ):
            raise UserError(f"the report would overwrite {source}: pass another --out")
        probes = []
    if args.model or args.dim:
        curves = filter_curves(curves, args.model, args.dim)
        advice, selected = (
            advise_datasets(curves, searches),
            ", ".join([*args.model, *(f"width {d:,}" for d in args.dim)]),
        )
        notes.append(f"The report and its advice are limited to {selected}.")
    metric = resolve_metric(args.metric, list_metrics(curves)) if args.metric else TEST
    return Page(source.resolve().name, build_dataset_views(curves, advice), probes, notes, metric), directory

"""`python -m reproduction`: redraw, retrain or extend the published results."""

import argparse
from pathlib import Path

from embscale.config.arguments import quote_value
from embscale.config.jobs import compose_jobs
from embscale.launch.pool import WorkerPool
from embscale.launch.sweep import launch_sweep
from embscale.report.drawing import save_figure
from embscale.report.probed import read_probes
from embscale.runtime.errors import UserError
from embscale.runtime.files import write_text
from embscale.runtime.terminal import format_count, out, print_table, shorten_path
from embscale.study.record import TEST
from embscale.study.store import Study
from reproduction import groups, pages, published
from reproduction.selections import SELECTIONS

DOCS = published.ROOT / "docs"


def draw_figures() -> None:
    """Rewrite the manual's figures and generated tables from `results/`."""
    table, probes = published.read_cells(), read_probes(published.RESULTS / "probes")
    (DOCS / "figures").mkdir(exist_ok=True)
    for figure in pages.iter_figures(table, probes):
        save_figure(figure, [path := DOCS / "figures" / f"{figure.name}.png"])
        out.print(shorten_path(path))
    for page in sorted(DOCS.glob("*.md")):
        if (text := pages.render_page(page, table, probes)) != page.read_text():
            write_text(page, text)
            out.print(shorten_path(page))


def retrain_cells(names: list[str], study: str) -> None:
    """Train the published cells or selections `names` into `study`, print both scores of each cell, and exit."""
    table = published.read_cells()
    if unknown := {*names} - {*SELECTIONS, *table.cell}:
        raise UserError(f"{unknown.pop()} is neither a cell of results/cells.csv nor one of {', '.join(SELECTIONS)}")
    requested = [cell for name in names if name in SELECTIONS for cell in table.query(SELECTIONS[name].query).cell]
    rows = table[table.cell.isin(requested + names)]
    jobs = [
        job
        for row in rows.itertuples()
        for job in compose_jobs([*published.build_overrides(row), f"study={quote_value(study)}"])
    ]
    result, published_scores = launch_sweep(jobs, WorkerPool()), dict(zip(rows.cell, rows[TEST], strict=True))
    table_rows = [
        [
            record.id,
            f"{published_scores[record.id]:.4f}" if record.id in published_scores else "other data",
            f"{record.metrics[TEST]:.4f}",
        ]
        for record in result.records
        if record.status == "done"
    ]
    print_table(["cell", "published", "now"], table_rows)
    raise SystemExit(0 if result.ok else 1)


def retrain_groups(study: str) -> None:
    """Train the missing cells of `groups.list_sweeps` into `study`, and rewrite `results/groups.csv` from it."""
    jobs = [job for sweep in groups.list_sweeps() for job in compose_jobs([*sweep, f"study={quote_value(study)}"])]
    if not launch_sweep(jobs, WorkerPool()).ok:
        raise SystemExit(1)
    groups.publish_groups(study)


def main() -> None:
    parser = argparse.ArgumentParser("reproduction")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("draw", help="redraw the manual's figures and tables from results/")
    retrain_parser = commands.add_parser("retrain", help="train published cells again, and compare test NDCG@20")
    retrain_parser.add_argument("names", nargs="+", metavar="NAME", help=f"a cell, or one of {', '.join(SELECTIONS)}")
    retrain_parser.add_argument("--study", default="multirun/retrained")
    groups_parser = commands.add_parser("groups", help="train BPR again and rewrite results/groups.csv")
    groups_parser.add_argument("--study", default="multirun/groups")
    commands.add_parser("publish", help="add a study's cells and probes to results/").add_argument("study", type=Path)
    args = parser.parse_args()
    try:
        if args.command == "draw":
            draw_figures()
        elif args.command == "retrain":
            retrain_cells(args.names, args.study)
        elif args.command == "groups":
            retrain_groups(args.study)
        else:
            out.print(f"Published {format_count(published.publish_study(Study.open(args.study)), 'cell')}.")
    except UserError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

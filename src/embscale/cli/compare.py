"""`embscale compare`: test a study's methods against a baseline, in a table of methods by metrics."""

from embscale.cli.arguments import create_study_parser
from embscale.cli.report import add_filter_arguments
from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path, write_csv, write_text
from embscale.runtime.terminal import out, shorten_path
from embscale.study.store import Study


def main(argv: list[str]) -> int:
    parser = create_study_parser("compare", __doc__)
    add_filter_arguments(parser, "each method's best on validation")
    parser.add_argument(
        "--metric",
        action="extend",
        type=lambda text: text.split(","),
        default=[],
        help="one or more, as in recall@10,ndcg@10 (default: recall@20,ndcg@20)",
    )
    parser.add_argument(
        "--baseline", action="extend", nargs="+", default=[], metavar="KEY=VALUE", help="default: model=bpr"
    )
    parser.add_argument("--by", choices=("user_activity", "item_popularity"), help="compare within three groups")
    parser.add_argument("--tuned", action="store_true", help="keep each model's best settings on validation")
    parser.add_argument("--dataset", help="a name or digest (default: a table for each)")
    parser.add_argument("--out", type=to_absolute_path, metavar="FILE", help="a .tex or .csv file")
    args = parser.parse_args(argv)
    study, path = Study.open(args.study), args.out
    if path and path.suffix.lower() not in (".tex", ".csv"):
        raise UserError(f"--out must end in .tex or .csv, not {path.name!r}")
    if path and path.resolve() == (study.path / "results.csv").resolve():
        raise UserError("--out would overwrite the study's results.csv: pass another file")

    from embscale.comparison.output import format_latex, iter_rows, print_comparison
    from embscale.comparison.table import compare_methods

    tables = compare_methods(study, args.dataset, args.model, args.dim, args.metric, args.baseline, args.by, args.tuned)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix.lower() == ".tex":
            write_text(path, "\n".join(map(format_latex, tables)))
        else:
            write_csv(path, (row for table in tables for row in iter_rows(table)))
    for table in tables:
        print_comparison(table)
        out.print()
    if path:
        out.print(f"Table: {shorten_path(path)}")
    return 0

"""`embscale split`: write a study's split under the original ids, as train.csv, valid.csv and test.csv."""

import shlex

from embscale.cli.serving import create_selection_parser, get_requested_settings
from embscale.runtime.files import to_absolute_path
from embscale.runtime.terminal import out, shorten_path


def main(argv: list[str]) -> int:
    """Parse `argv`, write the files and return the exit status."""
    parser = create_selection_parser("split", __doc__, "STUDY")
    parser.add_argument("--out", type=to_absolute_path, required=True, metavar="DIR", help="the output directory")
    parser.add_argument("--force", action="store_true", help="replace files of these names that have other rows")
    args = parser.parse_args(argv)

    from embscale.comparison.split_files import build_split_tables, get_target_name, write_split_tables  # slow imports
    from embscale.production.selection import select_cell

    selected = select_cell(args.study, get_requested_settings(args))
    config = selected.record.config
    tables = build_split_tables(selected.study.load_dataset(selected.record.data.fingerprint), config.dataset)
    write_split_tables(tables, args.out, args.force)
    files = ", ".join(f"{part}.csv ({len(table):,} rows)" for part, table in tables.items())
    out.print(f"Wrote {files} to {shorten_path(args.out)}")
    if config.protocol.refit:
        out.print("For a fair comparison, train on train.csv and valid.csv together, as the advised cell was.")
    else:
        out.print("For a fair comparison, train on train.csv alone, as the advised cell was, and tune on valid.csv.")
    if config.dataset.target:
        out.print(f"Only the rows with event={get_target_name(config.dataset)} are targets.")
    if config.dataset.repeats:
        out.print("Repeats are targets, so do not filter a user's own items out of their list.")
    out.print(f"Then run `embscale evaluate {shlex.quote(args.study)} --vectors DIR`, or `--lists FILE`.")
    return 0

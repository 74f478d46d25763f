"""`embscale export`: write the advised cell, as it was tested, to a model directory."""

from embscale.cli.serving import create_saving_parser, get_requested_settings, save_model
from embscale.production.assembly import build_cell_artifact
from embscale.production.selection import select_cell


def main(argv: list[str]) -> int:
    """Run the command with the arguments `argv`, and return its exit code."""
    args = create_saving_parser("export", __doc__).parse_args(argv)
    (selected := select_cell(args.study, get_requested_settings(args))).check_finished()
    save_model(build_cell_artifact(selected.study, selected.record, selected.warnings), args)
    return 0

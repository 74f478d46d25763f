"""`embscale refit`: train the advised settings on all the data, or on a newer log, into a model directory."""

from embscale.cli.serving import create_saving_parser, get_requested_settings, save_model
from embscale.runtime.files import to_absolute_path
from embscale.serving.directory import check_output_directory, read_artifact
from embscale.serving.model import SavedModel
from embscale.serving.publishing import read_existing_artifact


def main(argv: list[str]) -> int:
    """Run the command with the arguments `argv`, and return its exit code."""
    parser = create_saving_parser("refit", __doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as dataset.path=NEWER_LOG")
    parser.add_argument(
        "--align-to", type=to_absolute_path, metavar="MODEL", help="the vector space to use (default: that of --out)"
    )
    parser.add_argument("--without-test", action="store_true", help="omit the test part, to test the result on it")
    parser.add_argument("--allow-smaller", action="store_true", help="accept a log of under a tenth of the study's")
    args = parser.parse_intermixed_args(argv)
    check_output_directory(args.out)
    reference = SavedModel(read_artifact(args.align_to)) if args.align_to else None

    from embscale.production.refit import check_dtype, refit_cell  # slow to import
    from embscale.production.selection import select_cell

    (selected := select_cell(args.study, get_requested_settings(args))).check_finished()
    check_dtype(selected.record, args.dtype)
    # The log is compared with the study only if there is no model to compare it with.
    allow_smaller = args.allow_smaller or args.force or read_existing_artifact(args.out) is not None
    artifact = refit_cell(
        selected.study,
        selected.record,
        args.overrides,
        without_test=args.without_test,
        allow_smaller=allow_smaller,
        warnings=selected.warnings,
    )
    save_model(artifact, args, reference)
    return 0

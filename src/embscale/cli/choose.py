"""`embscale choose`: find the best model that fits a budget of width or bytes, for a file or a split directory."""

import time

import psutil

from embscale.api.choosing import MAX_DIM, choose
from embscale.cli.arguments import create_parser
from embscale.config.arguments import quote_value
from embscale.runtime.files import to_absolute_path


def main(argv: list[str]) -> int:
    """Parse `argv`, run the search and return the exit status."""
    start = time.monotonic() - min(time.time() - psutil.Process().create_time(), 3)  # import time counts too
    parser = create_parser("choose", __doc__)
    parser.add_argument("data", metavar="DATA", help="a file of interactions, a split directory, or dataset=NAME")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as dataset.user=NAME or study=DIR")
    parser.add_argument(
        "--max-dim", type=int, metavar="N", help=f"values per vector (default: {MAX_DIM}, or no limit with --max-bytes)"
    )
    parser.add_argument(
        "--max-bytes", type=int, metavar="N", help="bytes per stored vector; searches the data type too"
    )
    parser.add_argument("--minutes", type=float, metavar="M", help="time limit for the whole command (default: none)")
    args = parser.parse_intermixed_args(argv)
    is_named = args.data.startswith("dataset=") and not to_absolute_path(args.data).exists()
    source = [args.data] if is_named else ["dataset=file", f"dataset.path={quote_value(args.data)}"]
    choose([*source, *args.overrides], args.max_dim, args.max_bytes, args.minutes, start)
    return 0

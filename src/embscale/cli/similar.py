"""`embscale similar`: list the items whose vectors are nearest to an item's, by cosine."""

from embscale.cli.serving import create_listing_parser, emit_lists, load_model


def main(argv: list[str]) -> int:
    """Run the command with the arguments `argv`, and return its exit code."""
    parser = create_listing_parser("similar", __doc__)
    parser.add_argument("--item", action="append", required=True, metavar="ID", help="can be repeated")
    args = parser.parse_args(argv)
    emit_lists(load_model(args).rank_similar_items(args.item, args.k, args.allowed), args.out)
    return 0

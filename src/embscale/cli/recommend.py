"""`embscale recommend`: list users' top items, from a model directory or a study's advised cell."""

from pathlib import Path

from embscale.cli.serving import create_listing_parser, emit_lists, load_model


def main(argv: list[str]) -> int:
    """Run the command with the arguments `argv`, and return its exit code."""
    parser = create_listing_parser("recommend", __doc__)
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--user", action="append", metavar="ID", help="can be repeated")
    group.add_argument("--users", type=Path, metavar="FILE", help="one id on each line, or a table with a user column")
    group.add_argument("--all", action="store_true", help="every user that the model was trained on")
    group.add_argument("--item", action="append", metavar="ID", help="an item of a new user; repeat it, oldest first")
    parser.add_argument("--include-seen", action="store_true", help="also list a user's own items")
    args = parser.parse_args(argv)
    if args.all and not args.out:
        parser.error("--all needs --out FILE")
    model = load_model(args)
    if args.item:
        lists = model.rank_for_histories(args.item, args.k, args.allowed, args.include_seen)
    else:
        users = args.user[0] if args.user and len({*args.user}) == 1 else args.user or args.users
        lists = model.rank_for_users(users, args.k, args.allowed, args.include_seen)
    emit_lists(lists, args.out)
    return 0

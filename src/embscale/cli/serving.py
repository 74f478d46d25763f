"""What the serving commands share. They import little, so that one user's list takes under a second."""

import argparse
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from embscale.api.loading import load, parse_settings
from embscale.cli.arguments import create_parser
from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path
from embscale.runtime.quantization import DTYPES
from embscale.runtime.terminal import err, format_count, out, print_table
from embscale.serving.artifact import ModelArtifact
from embscale.serving.conversion import convert_artifact
from embscale.serving.lists import RankedLists
from embscale.serving.model import SavedModel

MAX_K = 1000
_SELECTION_FLAGS = {"dataset": str, "model": str, "loss": str, "dim": int, "max_dim": int, "seed": int, "cell": str}


def create_listing_parser(command: str, doc: str | None) -> argparse.ArgumentParser:
    """Return the parser of a `command` that outputs lists. `doc` is its module's docstring."""
    parser = create_selection_parser(command, doc, "STUDY_OR_MODEL")
    parser.add_argument("-k", type=int, default=20, help="items in a list (default: %(default)s)")
    parser.add_argument("--allowed", type=Path, metavar="FILE", help="the only items to list, one on each line")
    parser.add_argument("--out", type=Path, metavar="FILE", help="a .csv, .tsv, .json, .jsonl or .parquet file")
    return parser


def create_saving_parser(command: str, doc: str | None) -> argparse.ArgumentParser:
    """Return the parser of a `command` that writes a model. `doc` is its module's docstring."""
    parser = create_selection_parser(command, doc, "STUDY")
    parser.add_argument("--out", type=to_absolute_path, required=True, metavar="MODEL", help="the model directory")
    parser.add_argument("--dtype", choices=DTYPES, help="the data type of the vectors (default: the advised one)")
    parser.add_argument("--no-new-users", action="store_true", help="omit new_users.npz, which only --item needs")
    parser.add_argument("--no-histories", action="store_true", help="do not store which items each user has")
    parser.add_argument(
        "--force", action="store_true", help="replace a model that the new one fails its checks against"
    )
    return parser


def create_selection_parser(command: str, doc: str | None, metavar: str) -> argparse.ArgumentParser:
    """Return the parser of a `command` that selects a cell of the study `metavar`. `doc` is its module's docstring."""
    parser = create_parser(command, doc)
    parser.add_argument("study", nargs="?", default="multirun/default", metavar=metavar, help="default: %(default)s")
    group = parser.add_argument_group("to restrict the cells that a study's advice is selected from")
    for name, value_type in _SELECTION_FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=value_type)
    group.add_argument("--setting", action="append", default=[], metavar="KEY=VALUE", help="such as protocol.lr=0.01")
    return parser


def get_requested_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Return the settings that the selection flags in `args` require of the cell."""
    flags = {name: value for name in _SELECTION_FLAGS if (value := getattr(args, name)) is not None}
    return parse_settings(args.setting) | flags


def load_model(args: argparse.Namespace) -> SavedModel:
    """Validate the arguments `args` of a listing command, and return the model that they specify."""
    if not 0 < args.k <= MAX_K:
        raise UserError(f"-k must be from 1 to {MAX_K}")
    if args.out:
        from embscale.serving.output import get_output_format  # imports Arrow

        get_output_format(args.out)
    return load(args.study, **get_requested_settings(args))


def emit_lists(lists: RankedLists, path: Path | None) -> None:
    """Write `lists` to `path`, or print them if it is None."""
    for warning in lists.warnings:
        err.print(warning, style="yellow")
    if path:
        from embscale.serving.output import write_lists  # imports Arrow

        write_lists(lists, path)
        err.print(f"Wrote {format_count(len(lists.query_ids), 'list')} to {path}")
    else:
        first_column = int(len(lists.query_ids) == 1)
        header = [lists.query_column, "rank", "item", "score"][first_column:]
        print_table(header, [row[first_column:] for row in lists.format_rows()], 3 - first_column)


def save_model(artifact: ModelArtifact, args: argparse.Namespace, align_to: SavedModel | None = None) -> None:
    """Write `artifact` as `args` specify, in the vector space of `align_to`, and print what its consumers must know."""
    model = SavedModel(convert_artifact(artifact, args.dtype))
    names = model.save(
        args.out, histories=not args.no_histories, new_users=not args.no_new_users, force=args.force, align_to=align_to
    )
    out.print(f"Wrote {model.artifact.description}, to {args.out}")
    print_table(["file", "size"], [[name, decimal((args.out / name).stat().st_size)] for name in names])
    if "histories.npz" in names:
        out.print("histories.npz contains the items that each user's list omits. --no-histories omits it.")
    if "new_users.npz" in names:
        out.print("new_users.npz serves users who were not in the data. --no-new-users omits it.")
    if model.dtype == "int8":
        out.print("Accumulate the dot products of int8 rows in int32 or float32.")
    if not model.artifact.scores_seen_items:
        out.print("Its scores for a user's existing items are meaningless: filter those out of any index.")

"""`embscale evaluate`: score an outside model on a study's test part, beside the advised cell."""

import json
from typing import TYPE_CHECKING

from embscale.api.loading import parse_settings
from embscale.cli.serving import create_selection_parser, get_requested_settings
from embscale.runtime.terminal import format_count, out, print_table

if TYPE_CHECKING:
    from embscale.comparison.external import ExternalComparison

_PRINTED_METRICS = {
    "test_ndcg@20": "NDCG@20",
    "test_recall@20": "Recall@20",
    "test_hit@20": "Hit@20",
    "test_coverage@20": "Coverage@20",
}


def main(argv: list[str]) -> int:
    """Parse `argv`, print the comparison and return the exit status."""
    parser = create_selection_parser("evaluate", __doc__, "STUDY")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="to read --lists, such as dataset.user=NAME")
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--vectors", metavar="DIR", help="with users.npy, items.npy, user_ids.json and item_ids.json")
    group.add_argument("--lists", metavar="FILE", help="a table with the columns user, rank and item")
    parser.add_argument("--name", help="the model's name in the report (default: that of DIR or FILE)")
    parser.add_argument("--json", action="store_true", help="print every metric, as JSON")
    parser.add_argument("--no-report", action="store_true", help="store the result without rewriting the report")
    args = parser.parse_intermixed_args(argv)

    from embscale.api.evaluation import compare_external_model  # slow to import

    settings = {
        key.removeprefix("dataset."): int(value) if value.isdecimal() else value
        for key, value in parse_settings(args.overrides).items()
    }
    comparison = compare_external_model(
        args.study, get_requested_settings(args), args.vectors, args.lists, args.name, settings, not args.no_report
    )
    if args.json:
        out.out(json.dumps(comparison.as_json(), indent=1))
    else:
        _print_comparison(comparison)
    return 0


def _print_comparison(comparison: "ExternalComparison") -> None:
    from embscale.comparison.output import format_difference

    result, record, difference = comparison.result, comparison.record, comparison.difference
    out.print(f"Test scores on {record.data.name} ({format_count(len(result.user_ndcg), 'user')})")
    models = (result.name, result.dim, result.metrics), (f"{record.model} (advised)", record.dim, record.metrics)
    keys = [key for key in _PRINTED_METRICS if key in record.metrics]
    rows = [
        [name, f"{dim:,}" if dim else "", *(f"{metrics[key]:.4f}" for key in keys)] for name, dim, metrics in models
    ]
    print_table(["model", "width", *(_PRINTED_METRICS[key] for key in keys)], rows)
    verdict = "is above" if difference.value > 0 else "is below"
    verdict = "ties with" if difference.is_tie or difference.margin is None else verdict
    relative = f" ({difference.value / difference.base:+.1%})" if difference.base else ""
    out.print(
        f"{result.name} {verdict} the advised cell: {format_difference(difference)} NDCG@20{relative}, with a 95% "
        "interval that is paired over users.",
        style="bold",
    )
    for note in result.notes:
        out.print(note)
    files = "train.csv and valid.csv" if record.config.protocol.refit else "train.csv alone"
    out.print(f"The comparison is fair if it was trained on {files} of `embscale split`, as the advised cell was.")

"""`embscale data`: describe a dataset as training would read it."""

import json
from typing import Any

from embscale.cli.arguments import create_sweep_parser
from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.data.describe import describe_dataset, get_dataset_notes, get_validation_error
from embscale.runtime.terminal import err, out, print_table

_FORMATS = {"users": ",", "items": ",", "interactions": ",", "sparsity": ".5f", "scale": "", "sparsity_level": ""}


def main(argv: list[str]) -> int:
    """Describe each distinct dataset among the overrides in `argv`. Return the exit status."""
    parser = create_sweep_parser("data", __doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object per dataset, each on a line")
    args = parser.parse_intermixed_args(argv)
    configs = [job.config.dataset for job in compose_jobs(args.overrides, args.config_dir)]
    for config in {config.model_dump_json(): config for config in configs}.values():
        data = load_dataset(config)
        summary = describe_dataset(data, config)
        if args.json:
            print(json.dumps(summary))
        else:
            descriptions = [summary["split_description"], *summary["target_description"]]
            _print_summary(summary, get_dataset_notes(data.stats) + descriptions)
        if problem := get_validation_error(data):
            err.print(problem, style="yellow")
    return 0


def _print_summary(summary: dict[str, Any], notes: list[str]) -> None:
    columns = {"here": summary} | ({"paper's Table 3": summary["paper"]} if summary.get("paper") else {})
    rows = [
        [key.replace("_", " "), *(format(c[key], spec) for c in columns.values())] for key, spec in _FORMATS.items()
    ]
    counts = {"rows read": summary["rows"]} | {f"{part} pairs": n for part, n in summary["split"].items()}
    counts |= {f"users evaluated on {part}": n for part, n in summary["evaluated_users"].items()}
    rows += [[name, f"{n:,}", ""][: len(columns) + 1] for name, n in counts.items()]
    print_table([summary["name"], *columns], rows)
    for note in notes + [f"{key}: {summary[key]}" for key in ("terms", "citation") if key in summary]:
        out.print(note)

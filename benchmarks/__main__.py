"""`python -m benchmarks SUITE...`: run benchmark suites, each of which prints Markdown tables."""

import argparse
from collections.abc import Callable, Collection
from pathlib import Path

from benchmarks.baselines import Bench
from benchmarks.choosing import DATASETS, benchmark_choosing, benchmark_choosing_scale
from benchmarks.logs import LOGS, SCALE_EVENTS, benchmark_logs, benchmark_logs_scale
from benchmarks.production import benchmark_production, benchmark_serving, benchmark_solvers
from benchmarks.records import SPLITS, benchmark_records, benchmark_records_wide
from benchmarks.speedup import benchmark_speedup
from benchmarks.suites import SUITES
from embscale.launch.machine import Machine
from embscale.runtime.errors import UserError
from embscale.runtime.files import get_cache_directory, to_absolute_path

ALL_SUITES: dict[str, Callable[..., None]] = SUITES | {
    "production": benchmark_production,
    "solvers": benchmark_solvers,
    "serving": benchmark_serving,
    "records": benchmark_records,
    "records-wide": benchmark_records_wide,
    "choosing": benchmark_choosing,
    "choosing-scale": benchmark_choosing_scale,
    "logs": benchmark_logs,
    "logs-scale": benchmark_logs_scale,
    "speedup": benchmark_speedup,
}


def create_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:14} {suite.__doc__}" for name, suite in ALL_SUITES.items())
    parser = argparse.ArgumentParser("benchmarks", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    cache_directory = get_cache_directory() / "benchmarks"
    parser.add_argument("suites", nargs="+", choices=ALL_SUITES, metavar="SUITE")
    parser.add_argument("--datasets", nargs="+", metavar="NAME", help="a subset for choosing, records and logs")
    parser.add_argument("--recbole-python", default=".venv-recbole/bin/python")
    parser.add_argument("--implicit-python", default=".venv-implicit/bin/python")
    parser.add_argument("--irspack-python", default=".venv-irspack/bin/python", help="if missing, use only the cache")
    parser.add_argument("--irspack-results", type=Path, default=cache_directory / "irspack", help="its cache")
    parser.add_argument("--baseline-embscale", type=to_absolute_path, help="another release, for logs and speedup")
    parser.add_argument("--baseline-results", type=Path, default=cache_directory / "embscale", help="its cache")
    parser.add_argument("--keep", type=to_absolute_path, metavar="DIR", help="keep the studies and models of logs")
    parser.add_argument("--events", type=int, default=SCALE_EVENTS, help="the size of the log of logs-scale")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=Machine.detect_local().cores)
    parser.add_argument("--budget", type=float, default=2, help="seconds for a baseline's steps, and for its users")
    return parser


def get_suite_arguments(name: str, args: argparse.Namespace) -> tuple[object, ...]:
    """Return the arguments of the suite `name` for the command line `args`."""

    def select_datasets(available: Collection[str]) -> list[str]:
        if unknown := [dataset for dataset in args.datasets or () if dataset not in available]:
            raise UserError(f"the suite {name} has no dataset {unknown[0]}; it has {', '.join(available)}")
        return args.datasets or list(available)

    recbole, implicit, irspack = (
        str(Path(path).absolute()) for path in (args.recbole_python, args.implicit_python, args.irspack_python)
    )
    bench = Bench(args.threads, args.device, args.budget, recbole, implicit)
    match name:
        case "records" | "records-wide":
            return select_datasets(SPLITS), args.threads
        case "choosing":
            return select_datasets(DATASETS), args.threads, irspack, args.irspack_results
        case "choosing-scale":
            return (args.threads,)
        case "logs":
            return select_datasets(LOGS), args.threads, args.baseline_embscale, args.baseline_results, args.keep
        case "logs-scale":
            return args.events, args.threads, args.keep
        case "speedup":
            return bench, args.baseline_embscale
    return (bench,)


def main() -> None:
    args = create_parser().parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
    try:
        for name, arguments in [(name, get_suite_arguments(name, args)) for name in args.suites]:
            ALL_SUITES[name](*arguments)
    except UserError as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()

"""`make gpu`: the GPU tests and a short benchmark, in one report that names no path and no person."""

import contextlib
import io
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import distributions
from pathlib import Path
from xml.etree import ElementTree

import torch

from benchmarks import steps, suites
from benchmarks.baselines import ROOT, Bench, run_in_subprocess
from embscale.launch.machine import Machine

REPORT = Path("gpu-report.md")
_SHOWN = "embscale", "torch", "triton", "pytorch-lightning"


def print_machine() -> None:
    gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    versions = {package.name: package.version for package in distributions()}
    print("- GPUs:", ", ".join(f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus))
    print(f"- Python {platform.python_version()}, CUDA {torch.version.cuda},", end=" ")
    print(", ".join(f"{name} {versions.get(name, 'missing')}" for name in _SHOWN))


def run_gpu_tests() -> None:
    """Run the GPU tests and print a summary. pytest's output, which contains paths, goes only to the terminal."""
    with tempfile.TemporaryDirectory() as directory:
        results = Path(directory) / "results.xml"
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", f"--junitxml={results}"], cwd=ROOT)
        cases = list(ElementTree.parse(results).iter("testcase"))
    failed = [case.get("name") for case in cases if {"failure", "error"} & {child.tag for child in case}]
    skipped = sum(case.find("skipped") is not None for case in cases)
    print(f"- Tests: {len(cases) - len(failed) - skipped} passed, {len(failed)} failed, {skipped} skipped")
    print(*(f"  - `{name}`" for name in failed), sep="\n")
    if failed:
        raise SystemExit


def benchmark_kernels(bench: Bench) -> None:
    """Print step times with and without the Triton kernels."""
    suites.print_header("Model", "Width", "Step, ms", "Without Triton, ms", text=1)
    for model in suites.MODELS:
        for dim in (64, 16384):
            settings = [*suites.ML_100K, f"model={model}", f"model.dim={dim}"]
            taken = (
                run_in_subprocess(steps.time_steps, settings, bench.threads, bench.device, 2, on)
                for on in (True, False)
            )
            suites.print_row(model, f"{dim:,}", *(suites.format_seconds(timing.seconds * 1e3) for timing in taken))


def write_report(parts: dict[str, Callable[[], None]], path: Path) -> bool:
    """Write the output of all `parts` to `path`, continuing after a failure. Return whether all succeeded."""
    text, failures = io.StringIO(), 0
    for name, part in parts.items():
        print(f"Running: {name}", flush=True)
        try:
            with contextlib.redirect_stdout(text):
                part()
        except (Exception, SystemExit) as error:
            failures += 1
            print(f"{name}: {error}", file=sys.stderr)
            print(f"\n**Failed:** {name} ({type(error).__name__})", file=text)
    path.write_text(report := f"# embscale on a GPU\n\n{text.getvalue()}")
    print(f"\n{report}\nThat is {path}. Please send it to us.")
    return not failures


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("error: torch sees no GPU. If this machine has one, see `make install TORCH_INDEX=...`")
    bench = Bench(min(Machine.detect_local().cores, 8), "cuda", 2, str(ROOT / ".venv-recbole/bin/python"))
    parts: dict[str, Callable[[], None]] = {
        "the machine": print_machine,
        "the tests": run_gpu_tests,
        "epochs beside RecBole and plain PyTorch": lambda: suites.benchmark_quick(bench),
        "steps with and without Triton": lambda: benchmark_kernels(bench),
        "steps beside the hardware's limit": lambda: suites.benchmark_limits(bench),
    }
    sys.exit(not write_report(parts, REPORT))


if __name__ == "__main__":
    main()

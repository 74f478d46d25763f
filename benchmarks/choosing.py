"""`embscale choose`, beside irspack's tuned models."""

import math
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import scipy.sparse as sp

from benchmarks.baselines import ROOT, load_benchmark_dataset
from benchmarks.commands import EMBSCALE, run_command
from benchmarks.irspack_tuning import TRIALS, WIDTH
from benchmarks.suites import format_seconds, get_generated_overrides, get_split_overrides, print_header, print_row
from embscale.analysis.snapshot import StudySnapshot
from embscale.data.dataset import Dataset
from embscale.ranking.metrics import compute_ndcg
from embscale.runtime.terminal import format_size
from embscale.solvers.matrices import build_matrix
from embscale.study.record import TEST
from embscale.study.store import Study

TUNED_ON = ("ml-100k", "ml-1m-adj", "amazon-baby-5core", "douban")
"""The method was settled on the validation scores of these."""
DATASETS = (
    *TUNED_ON,
    "lastfm-hetrec",
    "modcloth-marketbias",
    "amazon-beauty-5core",
    "yelp-2019-5core",
    "pinterest-adj",
    "amazon-books-kgat",
    "gowalla-10core",
    "amazon-beauty-selfrec",
)
NAMED = ("ml-100k", "lastfm-hetrec", "modcloth-marketbias")
NARROW = 32
MAX_EASE_ITEMS = 10_000
MINUTES, MEMORY = 15, 12 * 2**30


@dataclass(frozen=True)
class ChooseResult:
    """The result of `embscale choose`. Scores are test NDCG@20."""

    advised: dict[int, float]
    """By budget, the score of the advised cell."""
    best: float
    """The highest score of any cell, baseline or teacher."""
    wall: float
    cpu: float
    peak_bytes: int


@dataclass(frozen=True)
class IrspackResult:
    """The test NDCG@20 and the tuning time of one irspack model."""

    test: float
    wall: float
    cpu: float


def run_choose(dataset: Sequence[str], threads: int, max_dim: int, minutes: float | None = None) -> ChooseResult:
    """Run the whole `embscale choose` command on a random split of `dataset`, and return its scores and usage."""
    limits = [f"--max-dim={max_dim}", *[f"--minutes={minutes}"] * bool(minutes), f"trainer.threads={threads}"]
    with tempfile.TemporaryDirectory() as study:
        usage = run_command(*EMBSCALE, "choose", *dataset, "dataset.split=random", *limits, f"study={study}")
        snapshot = StudySnapshot(Study.open(study))
        advice = {dim: snapshot.select_advice(max_dim=dim) for dim in {record.dim for record in snapshot.records}}
        scores = [*(record.metrics[TEST] for record in snapshot.records), *advice[max(advice)].baseline_scores.values()]
    advised = {dim: result.selection.record.metrics[TEST] for dim, result in advice.items()}
    return ChooseResult(advised, max(scores), usage.wall, usage.cpu, usage.peak_bytes)


def tune_irspack(data: Dataset, threads: int, python: str, results: Path) -> dict[str, IrspackResult]:
    """Return irspack's models for `data`, tuned on `threads` by the interpreter `python`, or cached in `results`.

    If `python` does not exist, return only the cached models.
    """
    (stored := results / f"{data.name}-{data.stats.fingerprint[:8]}-{threads}").mkdir(parents=True, exist_ok=True)
    baselines, users = {}, np.flatnonzero(data.test.counts)
    for name in TRIALS:
        if name == "EASE" and data.n_items >= MAX_EASE_ITEMS:
            continue
        if not (stored / f"{name}.npz").exists():
            if not Path(python).exists():
                continue
            for part in ("train", "valid"):
                sp.save_npz(stored / f"{part}.npz", build_matrix(getattr(data, part), data.n_items))
            command = [python, "-m", "benchmarks.irspack_tuning", str(stored.absolute()), name, str(threads)]
            limits = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
            subprocess.run(command, cwd=ROOT, env=os.environ | limits, check=True, stdout=subprocess.DEVNULL)
        with np.load(stored / f"{name}.npz") as result:
            test = compute_ndcg(result["lists"][users], data.test.select_rows(users)).mean()
            baselines[name] = IrspackResult(float(test), float(result["wall"]), float(result["cpu"]))
    return baselines


def benchmark_choosing(names: Sequence[str], threads: int, python: str, results: Path) -> None:
    """Run the search at width 128 beside irspack's iALS, RP3beta and EASE, on twelve datasets. It takes hours."""
    columns = "iALS", "RP3beta", "EASE", "Ours, 128", "Ours, 32", "Best of all", "128 / iALS", "32 / iALS", "128 / best"
    print_header("Data", *columns, "Ours, s (CPU)", "irspack, s (CPU)", "Time (CPU)", text=1)
    ratios: dict[str, tuple[float, ...]] = {}
    for name in names:
        dataset = (f"dataset={name}",) if name in NAMED else get_split_overrides(name)
        baselines, choice = (
            tune_irspack(load_benchmark_dataset(dataset), threads, python, results),
            run_choose(dataset, threads, WIDTH),
        )
        wide, narrow = choice.advised[WIDTH], choice.advised[NARROW]
        best = max([choice.best, *(baseline.test for baseline in baselines.values())])
        row = [
            name + " (tuned on)" * (name in TUNED_ON),
            *(f"{baselines[baseline].test:.4f}" if baseline in baselines else "" for baseline in TRIALS),
            *(f"{score:.4f}" for score in (wide, narrow, best)),
        ]
        time_text = f"{format_seconds(choice.wall)} ({format_seconds(choice.cpu)})"
        if "iALS" not in baselines:
            print_row(*row, "", "", f"{wide / best:.3f}", time_text, "", "")
            continue
        ials = baselines["iALS"].test
        wall, cpu = (sum(getattr(baseline, clock) for baseline in baselines.values()) for clock in ("wall", "cpu"))
        ratios[name] = wide / ials, narrow / ials, wide / best, choice.wall / wall, choice.cpu / cpu
        print_row(
            *row,
            *(f"{ratio:.3f}" for ratio in ratios[name][:3]),
            time_text,
            f"{format_seconds(wall)} ({format_seconds(cpu)})",
            "{:.2f} ({:.2f})".format(*ratios[name][3:]),
        )
    _print_targets(ratios)


def benchmark_choosing_scale(threads: int) -> None:
    """Run the search on a hundredth and a tenth of the users of Amazon Beauty's size, and on all in 15 minutes."""
    print_header("Data", "Interactions", "Limit, s", "Seconds", "CPU-seconds", "Peak", "Widths", text=1)
    runs = [((*get_generated_overrides("beauty"), f"dataset.sample_users={size}"), None) for size in (0.01, 0.1)]
    choices = []
    for dataset, minutes in [*runs, (get_generated_overrides("beauty"), MINUTES)]:
        data = load_benchmark_dataset(dataset)
        choices.append(choice := run_choose(dataset, threads, 256, minutes))
        times = (format_seconds(seconds) for seconds in (choice.wall, choice.cpu))
        shape, limit = f"{data.n_users:,} x {data.n_items:,}", 60 * minutes if minutes else ""
        print_row(
            shape, f"{data.stats.interactions:,}", limit, *times, format_size(choice.peak_bytes), sorted(choice.advised)
        )
    small, large, full = choices
    print_header("Target", "Measured", "Bound", "Met", text=1)
    print_verdict("Time for ten times the interactions", large.wall / small.wall, most=12)
    print_verdict("Fraction of the time limit taken", full.wall / 60 / MINUTES, most=1.1)
    print_verdict("Peak, GiB", full.peak_bytes / 2**30, most=MEMORY / 2**30)


def _print_targets(ratios: dict[str, tuple[float, ...]]) -> None:
    print_header("Target", "Measured", "Bound", "Met", text=1)
    for group, names in {"all": list(ratios), "untouched": [name for name in ratios if name not in TUNED_ON]}.items():
        if names:
            wide, narrow, of_best, wall, cpu = zip(*(ratios[name] for name in names), strict=True)
            print_verdict(f"128 / iALS, geometric mean, {group}", geometric_mean(wide), least=1.15)
            print_verdict(f"128 / iALS, lowest, {group}", min(wide), least=0.98)
            print_verdict(f"32 / iALS, geometric mean, {group}", geometric_mean(narrow), least=1)
            print_verdict(f"128 / best, lowest, {group}", min(of_best), least=0.98)
            print_verdict(f"Time, geometric mean, {group}", geometric_mean(wall), most=0.5)
            print_verdict(f"CPU time, geometric mean, {group}", geometric_mean(cpu), most=0.5)


def print_verdict(name: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
    """Print a row for the target `name`, which is met if `value` is from `least` to `most`."""
    bound = f"≥ {least:g}" if most == math.inf else f"≤ {most:g}"
    print_row(name, f"{value:.3f}", bound, "yes" if least <= value <= most else "no")

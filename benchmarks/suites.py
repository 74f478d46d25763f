"""The benchmarks. Each prints a Markdown table, a row at a time."""

import itertools
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from benchmarks import reading as readers
from benchmarks import steps
from benchmarks.baselines import Bench, get_epoch_seconds, load_benchmark_dataset, run_in_subprocess
from benchmarks.generated import generate_interaction_file, generate_study
from embscale.analysis.variance_model import compute_mean_and_margin
from embscale.data.download import get_data_directory
from embscale.runtime.terminal import format_size
from embscale.study.record import TEST

MODELS = ("bpr", "neumf", "lightgcn", "sgl")
ML_100K = ("dataset=ml-100k",)

CellSpec = tuple[Sequence[str], str, int]


def get_split_overrides(name: str) -> tuple[str, ...]:
    """Return the overrides that split the dataset directory `name` anew."""
    return "dataset=file", f"dataset.path={get_data_directory() / name}", "dataset.resplit=true"


def get_generated_overrides(name: str) -> tuple[str, ...]:
    """Generate the interaction file `name`, and return the overrides that read it."""
    return "dataset=file", f"dataset.path={generate_interaction_file(name)}"


def print_row(*cells: object) -> None:
    """Print `cells` as a row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*names: str, text: int = 2) -> None:
    """Start a Markdown table with the columns `names`, the first `text` of which are left-aligned."""
    print()
    print_row(*names)
    print("|" + "---|" * text + "--:|" * (len(names) - text))


def format_seconds(seconds: float, scaled: bool = False) -> str:
    """Return `seconds` to three digits, after a tilde if they are `scaled` up from a partial run."""
    return "~" * scaled + (f"{seconds:,.0f}" if seconds >= 100 else f"{seconds:.3g}")


def compute_memory_bound(model: str, state_bytes: float) -> float:
    """Return the memory target in bytes for `model`, given the `state_bytes` of its weights and Adam's moments."""
    return 2**30 + (1.5 if model in ("bpr", "neumf") else 2.5) * state_bytes


def compare_epochs(bench: Bench, cells: Sequence[CellSpec], halves: Sequence[tuple[str, slice]] = ()) -> None:
    """Print epoch times and ratios for `cells`. `halves` names subsets of them that get their own mean."""
    print_header(
        "Data",
        "Model",
        "Width",
        "embscale, s",
        "RecBole, s",
        "Plain, s",
        "vs RecBole",
        "vs plain",
        "Peak / plan / bound",
    )
    ratios = []
    for dataset in dict.fromkeys(dataset for dataset, *_ in cells):
        data, dataset_cells = (
            load_benchmark_dataset(dataset),
            [(model, dim) for other, model, dim in cells if other == dataset],
        )
        for (model, dim), recbole_timing in zip(dataset_cells, bench.time_recbole(data, dataset_cells), strict=True):
            recbole_seconds = recbole_timing["training"] + recbole_timing["validation"]
            # Slow cells are timed on their first epoch, warm-up and all, and the quickest over about a second.
            epoch_count = (
                41 if recbole_seconds < 1 else 9 if recbole_seconds < 10 else 3 if recbole_seconds < 100 else 1
            )
            epochs = f"trainer.max_epochs={epoch_count}"
            (record,), _ = bench.run_embscale(
                *dataset, f"model={model}", f"model.dim={dim}", f"trainer.threads={bench.threads}", epochs
            )
            embscale_seconds, (plain_seconds, scaled) = get_epoch_seconds(record), bench.time_plain(dataset, model, dim)
            ratios.append((recbole_seconds / embscale_seconds, plain_seconds / embscale_seconds))
            nodes = data.n_users + data.n_items
            state = 12 * dim * (2 * nodes + 257 if model == "neumf" else nodes)
            memory = (record.peak_bytes or 0, record.planned_bytes or 0, compute_memory_bound(model, state))
            times = (
                format_seconds(embscale_seconds),
                format_seconds(recbole_seconds, recbole_timing["scaled"]),
                format_seconds(plain_seconds, scaled),
            )
            gib = " / ".join(f"{n / 2**30:.1f}" for n in memory)
            print_row(data.name, model, f"{dim:,}", *times, *(f"{ratio:.1f}x" for ratio in ratios[-1]), f"{gib} GiB")

    def print_summary(name: str, summary: Callable[[Sequence[float]], float], part: slice) -> None:
        columns = zip(*ratios[part], strict=True)
        print_row(f"**{name}**", *[""] * 5, *(f"**{summary(column):.1f}x**" for column in columns), "")

    if len(ratios) > 1:
        for name, part in (*halves, ("", slice(None))):
            print_summary(f"Geometric mean{name}", geometric_mean, part)
        print_summary("Worst cell", min, slice(None))


def benchmark_quick(bench: Bench) -> None:
    """Time all four models on ML-100K at widths 64 and 1,024."""
    compare_epochs(bench, [(ML_100K, model, dim) for model in MODELS for dim in (64, 1024)])


def benchmark_custom_model(bench: Bench) -> None:
    """Time BPR written as an `embscale.Model`, beside plain PyTorch."""
    print_header("Data", "Width", "`embscale.Model`, s", "Plain, s", "Ratio", text=1)
    model = (
        "model._target_=benchmarks.custom_model.CustomBPR",
        f"trainer.threads={bench.threads}",
        "trainer.max_epochs=7",
    )
    for dataset, dim in ((ML_100K, 8), (ML_100K, 64), (ML_100K, 1024), (("dataset=lastfm-hetrec",), 128)):
        (record,), _ = bench.run_embscale(*dataset, *model, f"model.dim={dim}")
        embscale_seconds, (plain_seconds, scaled) = get_epoch_seconds(record), bench.time_plain(dataset, "bpr", dim)
        print_row(
            record.data.name,
            f"{dim:,}",
            format_seconds(embscale_seconds),
            format_seconds(plain_seconds, scaled),
            f"{plain_seconds / embscale_seconds:.1f}x",
        )


def benchmark_automatic(bench: Bench) -> None:
    """Time all four models under automatic optimization, beside plain PyTorch under Lightning, on ML-100K."""
    print_header("Model", "Width", "embscale, s", "Plain under Lightning, s", "Ratio", text=1)
    settings = *ML_100K, f"model={','.join(MODELS)}", "trainer.fused_step=false", f"trainer.threads={bench.threads}"
    for dim, epoch_count in ((2, 7), (64, 5), (512, 2)):
        records, _ = bench.run_embscale(*settings, f"model.dim={dim}", f"trainer.max_epochs={epoch_count}")
        timings = bench.time_lightning(ML_100K, [(record.model, dim) for record in records])
        for record, (plain_seconds, scaled) in zip(records, timings, strict=True):
            seconds = get_epoch_seconds(record)
            times = format_seconds(seconds), format_seconds(plain_seconds, scaled)
            print_row(record.model, dim, *times, f"{plain_seconds / seconds:.1f}x")


def benchmark_grid(bench: Bench) -> None:
    """Time all four models on ML-100K and on sparse data, at narrow and wide widths."""
    sparse = get_split_overrides("amazon-beauty-selfrec")
    dense: list[CellSpec] = [(ML_100K, model, dim) for model in MODELS for dim in (64, 1024, 8192)]
    cells = dense + [(sparse, model, dim) for model in MODELS for dim in (64, 256 if model == "sgl" else 1024)]
    compare_epochs(bench, cells, [(", dense", slice(len(dense))), (", sparse", slice(len(dense), None))])


def benchmark_douban(bench: Bench) -> None:
    """Time SGL on Douban at width 64."""
    compare_epochs(bench, [(("dataset=douban",), "sgl", 64)])


def benchmark_counts(bench: Bench) -> None:
    """Count a GPU step's launches, waits and bytes, and the cell's memory, from shapes and with no GPU."""
    from benchmarks import counts as count

    print("\nEach count is with Triton's kernels / without them / of plain PyTorch.")
    print_header("Shape", "Model", "Width", "Launches", "Waits", "Bytes over the least", "Peak / plan, GiB")
    cells = [*itertools.product(("ML-100K", "Douban"), MODELS, (64, 4096, 65536)), ("Amazon Books", "bpr", 16)]
    for shape, model, dim in cells:
        data, settings = count.generate_dataset(shape), (f"model={model}", f"model.dim={dim}")
        with_triton, library = (
            count.count_embscale_cell(data, settings, kernels, shape != "Amazon Books") for kernels in (True, False)
        )
        three = with_triton.step, library.step, count.count_plain_step(data, model, dim)
        columns = [(step.launches, step.waits, f"{step.bytes / with_triton.least_bytes:.3g}") for step in three]
        memory = (
            f"{max(with_triton.peak_bytes, library.peak_bytes) / 2**30:.1f} / {with_triton.planned_bytes / 2**30:.1f}"
        )
        print_row(
            shape, model, f"{dim:,}", *(" / ".join(map(str, column)) for column in zip(*columns, strict=True)), memory
        )


def benchmark_untuned(bench: Bench) -> None:
    """Time datasets and widths that nothing was tuned on."""
    cells: list[CellSpec] = [
        (get_split_overrides("ml-1m-adj"), "bpr", 2),
        (get_split_overrides("ml-1m-adj"), "lightgcn", 100),
        (get_split_overrides("gowalla-10core"), "bpr", 100),
        (get_split_overrides("gowalla-10core"), "lightgcn", 2),
        (get_split_overrides("lastfm-hetrec"), "bpr", 3000),
        (get_split_overrides("lastfm-hetrec"), "neumf", 2),
        (get_split_overrides("lastfm-hetrec"), "sgl", 100),
        (get_split_overrides("modcloth-marketbias"), "neumf", 100),
        (get_split_overrides("modcloth-marketbias"), "lightgcn", 3000),
        (get_split_overrides("modcloth-marketbias"), "sgl", 2),
    ]
    compare_epochs(bench, cells)


def benchmark_sweep(bench: Bench, epochs: int = 10) -> None:
    """Time the whole sweep on ML-100K: four models at widths 2 to 8,192, with start-up and the final test."""
    cells = [(model, 2**power) for model in MODELS for power in range(1, 14)]
    _, embscale_seconds = bench.run_embscale(
        *ML_100K, f"model={','.join(MODELS)}", "model.dim=2,4,...,8192", f"trainer.max_epochs={epochs}"
    )
    timings = bench.time_recbole(load_benchmark_dataset(ML_100K), cells)
    recbole_seconds = sum(t["set_up"] + epochs * t["training"] + (epochs + 1) * t["validation"] for t in timings)
    print_header("Cells", "Epochs each", "embscale, s", "RecBole, s", "Ratio", text=0)
    print_row(
        len(cells),
        epochs,
        format_seconds(embscale_seconds),
        format_seconds(recbole_seconds, True),
        f"{recbole_seconds / embscale_seconds:.1f}x",
    )


def benchmark_scale(bench: Bench) -> None:
    """Time generated data with the counts of Amazon Beauty and Amazon Books, at width 64."""
    compare_epochs(bench, [(get_generated_overrides("beauty"), "bpr", 64)])
    print_header("Data", "Model", "Epoch with validation, s", "Peak", "Plan")
    for name, model in (("books", "bpr"), ("beauty", "neumf"), ("beauty", "lightgcn")):
        (record,), _ = bench.run_embscale(
            *get_generated_overrides(name), f"model={model}", f"trainer.threads={bench.threads}", "trainer.max_epochs=1"
        )
        print_row(
            record.data.name,
            model,
            format_seconds(get_epoch_seconds(record)),
            format_size(record.peak_bytes or 0),
            format_size(record.planned_bytes or 0),
        )


def benchmark_growth(bench: Bench) -> None:
    """Measure how a step grows with the data, at width 64."""
    print_header("Data", "Model", "Nodes", "Edges", "Step, ms", "Peak", "Bound")
    for model in MODELS:
        for dataset in (
            get_split_overrides("amazon-beauty-selfrec"),
            get_generated_overrides("beauty"),
            *[get_generated_overrides("books")] * (model == "bpr"),
        ):
            warm_up = {"sgl": 0, "lightgcn": 2}.get(model, 300)
            timing = run_in_subprocess(
                steps.time_steps, [*dataset, f"model={model}"], bench.threads, bench.device, warm_up
            )
            figures = f"{timing.nodes:,}", f"{timing.edges:,}", format_seconds(timing.seconds * 1e3)
            print_row(
                load_benchmark_dataset(dataset).name,
                model,
                *figures,
                format_size(timing.peak_bytes),
                format_size(compute_memory_bound(model, timing.state_bytes)),
            )


def benchmark_limits(bench: Bench) -> None:
    """Measure how a step grows with the width on ML-100K, and how far it is from the hardware's limit."""
    rate, bandwidth = run_in_subprocess(steps.measure_hardware_limits, bench.threads, bench.device)
    print(f"\nMatrix products run at {rate / 1e9:,.0f} GFLOP/s, and memory at {bandwidth / 1e9:,.0f} GB/s.")
    print_header("Model", "Bound by", "Step at 4,096, ms", "Step at 16,384, ms", "Growth", "Share of the limit")
    for model in MODELS:
        narrow, wide = (
            run_in_subprocess(
                steps.time_steps, [*ML_100K, f"model={model}", f"model.dim={dim}"], bench.threads, bench.device
            )
            for dim in (4096, 16384)
        )
        # The state is read and written once, and the weights are read once more for the scores.
        least, kind = max((wide.flops / rate, "products"), (wide.state_bytes * 7 / 3 / bandwidth, "memory"))
        times = format_seconds(narrow.seconds * 1e3), format_seconds(wide.seconds * 1e3)
        print_row(model, kind, *times, f"{wide.seconds / narrow.seconds:.1f}x", f"{least / wide.seconds:.0%}")


def benchmark_options(bench: Bench) -> None:
    """Time steps with `loss=drop` and with each `trainer.precision`, on ML-100K."""
    print_header("Model", "Setting", "Width", "Step, relative to the default")
    settings = [("bpr", 64, "loss=drop"), ("bpr", 3000, "loss=drop")]
    settings += [
        (model, 200, f"trainer.precision={kind}") for model in ("neumf", "sgl") for kind in ("tf32", "bfloat16")
    ]
    for model, dim, setting in settings:
        default, changed = (
            run_in_subprocess(
                steps.time_steps, [*ML_100K, f"model={model}", f"model.dim={dim}", *extra], bench.threads, bench.device
            )
            for extra in ([], [setting])
        )
        print_row(model, f"`{setting}`", f"{dim:,}", f"{changed.seconds / default.seconds:.2f}x")


def benchmark_precision(bench: Bench) -> None:
    """Measure the effect of bfloat16 on NDCG@20: 15 epochs on the built-in data at width 160, with three seeds."""
    print_header("Model", "float32", "bfloat16", "Difference, with its 95% interval", text=1)
    sweep = "model.dim=160", "seed=1,2,3", "protocol.lr=0.01", "trainer.max_epochs=15"
    for model in ("neumf", "sgl"):
        runs = (
            bench.run_embscale(f"model={model}", *sweep, f"trainer.precision={p}")[0] for p in ("float32", "bfloat16")
        )
        plain, short = (np.array([record.metrics[TEST] for record in records]) for records in runs)
        (change,), (margin,) = compute_mean_and_margin((short - plain)[None])
        print_row(model, f"{plain.mean():.4f}", f"{short.mean():.4f}", f"{change:+.4f} ± {margin:.4f}")


def benchmark_reading(bench: Bench) -> None:
    """Time reading a file with Amazon Books' counts."""
    path = generate_interaction_file("books")
    print_header("Reader", "Seconds", "Peak", text=1)
    with tempfile.TemporaryDirectory() as cache:
        for name, (seconds, peak) in {
            "pandas: `read_csv` and `factorize`": run_in_subprocess(readers.time_pandas, path, as_worker=False),
            "embscale: read, index and split": run_in_subprocess(readers.time_embscale, path, cache, as_worker=False),
            "embscale: from its cache": run_in_subprocess(readers.time_embscale, path, cache, as_worker=False),
        }.items():
            print_row(name, format_seconds(seconds), format_size(peak))


def benchmark_commands(bench: Bench) -> None:
    """Time the commands that do not train, on a study of 3,200 cells."""
    print_header("Command", "Seconds", text=1)
    with tempfile.TemporaryDirectory() as study:
        generate_study(Path(study))
        plan = "plan model=bpr,neumf,lightgcn,sgl dataset=ml-100k model.dim=2,4,...,65536"
        for command in ("--help", "train --help", "data dataset=ml-100k", plan, "status STUDY", "report STUDY"):
            arguments = [sys.executable, "-m", "embscale", *shlex.split(command.replace("STUDY", study))]
            start = time.perf_counter()
            subprocess.run(arguments, check=True, capture_output=True)
            print_row(f"`embscale {command}`", format_seconds(time.perf_counter() - start))


SUITES = {"own": benchmark_custom_model} | {
    suite.__name__.removeprefix("benchmark_"): suite
    for suite in (
        *(
            benchmark_quick,
            benchmark_automatic,
            benchmark_grid,
            benchmark_douban,
            benchmark_sweep,
            benchmark_untuned,
            benchmark_scale,
            benchmark_growth,
            benchmark_limits,
            benchmark_counts,
        ),
        *(benchmark_options, benchmark_precision, benchmark_reading, benchmark_commands),
    )
}

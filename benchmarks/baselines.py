"""Timings of an epoch with its validation in embscale, RecBole and plain PyTorch, on one split."""

import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.clock import iter_epochs
from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.study.record import Record
from embscale.study.store import Study
from embscale.training.worker_env import ENVIRONMENT

ROOT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Bench:
    """The settings that every timing of a benchmark run shares."""

    threads: int
    device: str
    budget: float
    """Seconds that a baseline gets for its steps, and again for its validation, before the rest is scaled up."""
    recbole_python: str
    implicit_python: str = ".venv-implicit/bin/python"

    def run_embscale(self, *overrides: str, executable: Path | None = None) -> tuple[list[Record], float]:
        """Run `train.py`, or another installation's `executable`, with `overrides`. Return its records and duration."""
        program = [str(executable), "train"] if executable else [sys.executable, str(ROOT / "train.py")]
        with tempfile.TemporaryDirectory() as study:
            accelerator = f"trainer.accelerator={'cpu' if self.device == 'cpu' else 'gpu'}"
            command = [*program, "-m", *overrides, accelerator, f"study={study}"]
            start = time.perf_counter()
            run = subprocess.run(command, env=os.environ | {"WANDB_MODE": "offline"}, capture_output=True, text=True)
            if run.returncode:
                raise SystemExit(run.stdout + run.stderr)
            return Study.open(study).read_records(), time.perf_counter() - start

    def time_recbole(self, data: Dataset, cells: Sequence[tuple[str, int]]) -> Iterator[dict[str, Any]]:
        """Return RecBole's timings for each (model, width) of `cells` on `data`."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = write_atomic_files(data, Path(temporary_directory))
            request = {
                "directory": str(directory),
                "cells": cells,
                "threads": self.threads,
                "budget": self.budget,
                "device": self.device,
            }
            command = [self.recbole_python, "-m", "benchmarks.recbole_epoch", json.dumps(request)]
            lines = subprocess.check_output(
                command, cwd=temporary_directory, env=os.environ | {"PYTHONPATH": str(ROOT)}, text=True
            )
        return map(json.loads, lines.splitlines())

    def time_implicit(self, directory: Path, *arguments: object) -> float:
        """Return the seconds that `benchmarks.implicit_timing` prints for `directory` and `arguments`."""
        command = [self.implicit_python, "-m", "benchmarks.implicit_timing", str(directory), *map(str, arguments)]
        return float(subprocess.check_output(command, cwd=ROOT, text=True))

    def time_plain(self, dataset: Sequence[str], name: str, dim: int) -> tuple[float, bool]:
        """Return plain PyTorch's seconds per epoch for the model `name`, and whether they are extrapolated."""
        return run_in_subprocess(_time_plain_epoch, self, dataset, name, dim, as_worker=False)

    def time_lightning(self, dataset: Sequence[str], cells: Sequence[tuple[str, int]]) -> list[tuple[float, bool]]:
        """Return the result of `time_plain` under Lightning's Trainer, for each (model, width) of `cells`."""
        return run_in_subprocess(_time_lightning_epochs, self, dataset, cells, as_worker=False)


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any, as_worker: bool = True) -> T:
    """Return `function(*arguments)` from a new process, which has a worker's environment if `as_worker`."""
    with (
        mock.patch.dict(os.environ, ENVIRONMENT if as_worker else {}),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(function, *arguments).result()


def load_benchmark_dataset(overrides: Sequence[str]) -> Dataset:
    """Return the split dataset that `overrides` name."""
    return load_dataset(compose_jobs(overrides)[0].config.dataset)


def get_epoch_seconds(record: Record) -> float:
    """Return the median epoch time of `record` without the first epoch, which is its warm-up."""
    return statistics.median(record.history["seconds"][1:] or record.history["seconds"])


def write_atomic_files(data: Dataset, parent: Path) -> Path:
    """Write `data` in RecBole's format under `parent`, and return the new directory."""
    (directory := parent / "split").mkdir()
    for part in ("train", "valid", "test"):
        pairs = getattr(data, part)
        rows = np.stack([pairs.users, pairs.items], 1)
        np.savetxt(
            directory / f"split.{part}.inter", rows, "%d", "\t", header="user_id:token\titem_id:token", comments=""
        )
    return directory


def _time_plain_epoch(bench: Bench, dataset: Sequence[str], name: str, dim: int) -> tuple[float, bool]:
    import torch

    from benchmarks.plain import time_epoch

    torch.set_num_threads(bench.threads)
    data = load_benchmark_dataset(dataset)
    timings = sorted(
        time_epoch(name, data, dim, bench.budget, bench.device) for _ in iter_epochs(bench.budget, bench.device)
    )
    return timings[(len(timings) - 1) // 2]


def _time_lightning_epochs(
    bench: Bench, dataset: Sequence[str], cells: Sequence[tuple[str, int]]
) -> list[tuple[float, bool]]:
    import torch

    from benchmarks.plain_lightning import time_lightning_epoch

    torch.set_num_threads(bench.threads)
    data = load_benchmark_dataset(dataset)
    return [time_lightning_epoch(name, data, dim, bench.budget, bench.device) for name, dim in cells]

"""`embscale choose` and a refit on the splits that papers report on, tested once as they test."""

import tempfile
import time
from collections.abc import Sequence
from unittest import mock

import numpy as np

import embscale
from benchmarks.list_metrics import compute_list_ndcg, compute_list_recall, recommend_test_lists
from benchmarks.suites import format_seconds, print_header, print_row
from embscale.data.download import get_data_directory
from embscale.production.refit import refit_cell
from embscale.study.record import TEST
from embscale.study.store import Study

SPLITS = ("douban", "gowalla-10core", "yelp2018")


def benchmark_records(names: Sequence[str], threads: int, budget: int = 64) -> None:
    """Run `choose` on the standard splits of Douban Book, Gowalla and Yelp2018, and refit on all but the test part."""
    print_header("Data", "Advised", "Width", "Before the refit", "NDCG@20", "Recall@20", "Choosing, s", "Refit, s")
    for name in names:
        with tempfile.TemporaryDirectory() as path, mock.patch("sys.stdout"), mock.patch("sys.stderr"):
            start = time.perf_counter()
            choice = embscale.choose(
                get_data_directory() / name, f"trainer.threads={threads}", max_dim=budget, study=path
            )
            chosen, study = time.perf_counter(), Study.open(path)
            (record,) = (record for record in study.read_records() if record.id == choice.cell)
            parts = refit_cell(study, record, [f"trainer.threads={threads}"], without_test=True)
            seconds, data = (chosen - start, time.perf_counter() - chosen), study.load_dataset(record.data.fingerprint)
            users = np.flatnonzero(data.test.counts)
            lists = recommend_test_lists(parts, data, users)
            scores = (
                choice.metrics[TEST],
                compute_list_ndcg(lists, data, users),
                compute_list_recall(lists, data, users),
            )
        # Papers average over every user of the test file, so those with no training pair count as zeros.
        fraction = len(users) / (
            len(users) + (0 if data.cold_start is None else np.count_nonzero(data.cold_start.counts))
        )
        print_row(
            name,
            choice.model,
            choice.dim,
            *(f"{score * fraction:.4f}" for score in scores),
            *map(format_seconds, seconds),
        )


def benchmark_records_wide(names: Sequence[str], threads: int) -> None:
    """Run the suite `records` with a budget of 1,024."""
    benchmark_records(names, threads, 1024)

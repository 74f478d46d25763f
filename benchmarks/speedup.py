"""Whole sweeps in this checkout beside the same sweeps in another installation, such as the previous release."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

from benchmarks.baselines import Bench, get_epoch_seconds
from benchmarks.suites import ML_100K, format_seconds, print_header, print_row
from embscale.runtime.errors import UserError
from embscale.study.record import TEST, Record

SWEEPS = {
    "Widths 2 to 256": (*ML_100K, "model=bpr,neumf,lightgcn,sgl", "model.dim=2,4,...,256", "trainer.max_epochs=2"),
    "Widths 512 and 2,048": (*ML_100K, "model=bpr,lightgcn,sgl", "model.dim=512,2048", "trainer.max_epochs=1"),
}


def benchmark_speedup(bench: Bench, baseline: Path | None) -> None:
    """Time `make demo` with an empty kernel cache, and short sweeps on ML-100K, beside --baseline-embscale."""
    if not baseline:
        raise UserError("the suite speedup needs --baseline-embscale, the `embscale` executable to compare with")
    print_header("Sweep", "Time", "Baseline, s", "This checkout, s", "Ratio", "Largest change in NDCG@20")
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=directory):
        compare_sweeps(bench, baseline, "`make demo`", ["experiment=demo"])
    for name, overrides in SWEEPS.items():
        compare_sweeps(bench, baseline, name, overrides)


def compare_sweeps(bench: Bench, baseline: Path, name: str, overrides: Sequence[str]) -> None:
    """Run the sweep `overrides` with the executable `baseline` and with this checkout, and print rows for `name`.

    The rows after the first sum one epoch of each cell. A sweep that trains until it stops improving approaches them.
    """
    runs = [bench.run_embscale(*overrides, executable=executable) for executable in (baseline, None)]
    (old_records, old_seconds), (records, seconds) = runs
    old_by_id = {record.id: record for record in old_records}
    pairs = [(old_by_id[record.id], record) for record in records]

    def print_times(label: str, old: float, new: float, cells: Sequence[tuple[Record, Record]]) -> None:
        change = max(abs(before.metrics[TEST] - after.metrics[TEST]) for before, after in cells)
        print_row(name, label, format_seconds(old), format_seconds(new), f"{old / new:.2f}x", f"{change:.5f}")

    print_times("The command", old_seconds, seconds, pairs)
    by_model = {record.model: [pair for pair in pairs if pair[1].model == record.model] for record in records}
    for model, cells in (by_model | ({"all models": pairs} if len(by_model) > 1 else {})).items():
        old, new = (sum(map(get_epoch_seconds, side)) for side in zip(*cells, strict=True))
        print_times(f"An epoch of {model}", old, new, cells)

"""Cells and curves with invented scores, and the rows of `shapes.csv`."""

from datetime import UTC, datetime, timedelta
from functools import cache
from types import SimpleNamespace

import numpy as np

from embscale.analysis.curves import CellResult, Curve
from embscale.analysis.findings import CurveAnalysis
from embscale.config.jobs import compose_jobs
from embscale.study.cell import Cell
from embscale.study.record import TEST, VALID, DatasetSummary

MONDAY = datetime(2021, 1, 4, tzinfo=UTC)


@cache
def compose_cell_config(overrides):
    return compose_jobs(["dataset=file", "dataset.path=clicks.csv", *overrides.split()])[0].config


def add_cells(
    study, scores, overrides="", seed=1, split=0, name="clicks", source="aaaaaa11", day=0, status="done", **fields
):
    """Store a cell for each width in `scores`, with that validation and test score."""
    summary = DatasetSummary(
        name=name, fingerprint=f"{source}{split}", source=source, users=500, items=99, train=4000, valid=500, test=500
    )
    config = (
        compose_cell_config(overrides)
        .model_copy(update={"study": str(study.path), "seed": seed})
        .replace_values("dataset", split_seed=split)
    )
    for dim, score in scores.items():
        cell = Cell.from_config(config.replace_values("model", dim=dim, **fields), summary)
        cell.directory.weights.mkdir(parents=True)
        when = MONDAY + timedelta(days=day) if status == "done" else None
        cell.record_status(status, metrics={VALID: score, TEST: score} if status == "done" else {}, trained_at=when)


def list_shape_rows(curves):
    return [CurveAnalysis(curve).to_row() for curve in curves if curve.done]


def build_user_curve(scores):
    """Return the curve with the test NDCG@20 `scores`, an array of widths x seeds x users."""

    def build_result(dim, seed):
        directory = SimpleNamespace(read_user_ndcg=lambda: scores[dim, seed])
        return CellResult(dim, seed, "done", {TEST: scores[dim, seed].mean()}, directory=directory)

    return Curve("d", "m", "default", {}, [build_result(*index) for index in np.ndindex(scores.shape[:2])])

"""The definition of a probe, and helpers that all probes share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from embscale.analysis.variance_model import compute_mean_and_margin
from embscale.data.dataset import Dataset
from embscale.data.noise import inject_noise
from embscale.models.base import Recommender
from embscale.report.figure import Panel, Series, to_json_values
from embscale.report.probed import Check
from embscale.study.cell import Cell
from embscale.training.weights import load_model

Row = dict[str, Any]


@dataclass(frozen=True)
class Probe:
    """An experiment that measures cells and evaluates a statement of the paper's theory on the measurements."""

    title: str
    caption: str
    models: Mapping[str, Sequence[str]]
    """The models, each with the overrides that it gets unless the user gives others."""
    measure: Callable[[Cell], Iterable[Row]]
    conclude: Callable[[pd.DataFrame], tuple[list[Check], list[Panel]]]
    """Returns the checks and panels from all cells' rows, which also have `model`, `dim` and `seed`."""
    axes: Sequence[str] = field(default_factory=tuple)
    """The model settings that the probe compares."""
    trains: bool = True
    noise: Literal["any", "edges", "unused"] = "any"
    """The required type of noise. Swapped triples put no edge in the graph."""


def load_noisy_dataset(cell: Cell) -> Dataset:
    """Return the dataset that `cell` trains on, with its injected noise."""
    return inject_noise(cell.study.load_dataset(cell.data.fingerprint), cell.config.noise, cell.config.seed)


def load_cell_model(cell: Cell) -> Recommender:
    """Return the model of the finished `cell`, with its tested weights."""
    record = cell.directory.read_record()
    assert record
    return load_model(cell.study, record)


def build_series(table: pd.DataFrame, x: str, columns: Mapping[str, str]) -> list[Series]:
    """Return a series for each of `columns` (column name to label) of `table` against `x`, averaged over seeds."""
    series = []
    for column, name in columns.items():
        grid = table.pivot_table(column, x, "seed")
        means, margins = ({"": to_json_values(part)} for part in compute_mean_and_margin(grid.to_numpy(float)))
        notes = [f"{x} {at:g}" for at in grid.index]
        series.append(Series(name, grid.index.tolist(), means, margins, notes))
    return series


def compute_seed_means(table: pd.DataFrame, values: pd.Series) -> pd.Series:
    """Return the mean of `values` over each seed's rows of `table`."""
    return values.groupby(table["seed"]).mean()


def fit_slopes(table: pd.DataFrame, x: pd.Series, y: pd.Series) -> list[float]:
    """Return the least-squares slope of `y` against `x` for each seed of `table` in which `x` varies."""
    seeds = (rows.index for _, rows in table.groupby("seed"))
    return [np.polyfit(x[rows], y[rows], 1)[0] for rows in seeds if x[rows].nunique() > 1]

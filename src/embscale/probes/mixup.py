"""Equations 8 and 9: graph convolution is Mixup if each node's weights sum to one. LightGCN's do not."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

from embscale.data.dataset import Dataset
from embscale.ops.graph import Graph
from embscale.probes.probe import Probe, Row, build_series, load_noisy_dataset
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.study.cell import Cell

TOLERANCE = 0.1


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield a row for each side of the graph of `cell` and each octave of degrees."""
    nodes = sum_edge_weights(load_noisy_dataset(cell))
    nodes = nodes.assign(
        degree=2 ** np.floor(np.log2(nodes.degree)),
        off=(nodes.symmetric - 1).abs() > TOLERANCE,
        distance=(nodes.symmetric - 1).abs(),
        rescaled=(nodes.rescaled - 1).abs(),
    )
    how = {"symmetric": "mean", "off": "mean", "distance": "mean", "rescaled": "max"}
    groups = nodes.groupby(["side", "degree"])
    yield from groups.agg(how).assign(nodes=groups.size()).reset_index().to_dict("records")


def sum_edge_weights(data: Dataset) -> pd.DataFrame:
    """Return the sum of LightGCN's edge weights for each node of `data` that has an edge.

    `symmetric` is the plain sum. `rescaled` measures embeddings in units of the square root of their degree, which
    turns the weights into the 1 / |N| of equation 8.
    """
    layer = Graph.from_pairs(data.train, data.n_items, torch.float64, torch.device("cpu")).layer.forward
    degrees = np.append(data.train.counts, data.popularity)
    plain, rooted = (layer @ torch.from_numpy(np.stack([np.ones(len(degrees)), np.sqrt(degrees)], 1))).numpy().T
    sides = np.repeat(["users", "items"], [data.n_users, data.n_items])
    rescaled = rooted / np.sqrt(degrees.clip(1))
    return pd.DataFrame({"side": sides, "degree": degrees, "symmetric": plain, "rescaled": rescaled})[degrees > 0]


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""
    checks = [
        Check.from_seeds(
            "Equations 8 and 9 describe LightGCN: a node's weights sum to 1",
            "mean distance of the sum from 1",
            np.average(table.distance, weights=table.nodes),
            high=TOLERANCE,
        ),
        Check.from_seeds(
            "LightGCN is that Mixup once each embedding is divided by the root of its degree",
            "largest distance of the sum from 1",
            table.rescaled.max(),
            high=1e-9,
        ),
    ]

    def build_panel(title: str, column: str, y_label: str) -> Panel:
        series = [line for side, rows in table.groupby("side") for line in build_series(rows, "degree", {column: side})]
        return Panel(title, series, x_label="degree", y_label=y_label)

    return checks, [
        build_panel("Sum of a node's weights", "symmetric", "mean sum"),
        build_panel(f"Sums more than {TOLERANCE:g} from 1", "off", "share of nodes"),
    ]


PROBE = Probe(
    "Graph convolution as Mixup",
    "Mixup needs weights that sum to 1. Equation 8's 1 / |N| do; LightGCN's are 1 / sqrt(|N_u| |N_i|). Nodes are "
    "grouped by octaves of their degree.",
    {"lightgcn": ["seed=1"]},
    measure_cell,
    evaluate_checks,
    trains=False,
    noise="unused",
)

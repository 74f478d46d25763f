"""Definition 5, Theorem 3 and Corollary 2: SGL's contrastive loss should make views share more information, and
keep embeddings within the subspace of clean signals.

The paper does not say which subspace that is. Here it is the span of the leading singular vectors of the normalised
matrix of clean pairs, and each column of the embeddings, a signal over the nodes, is projected on it.
"""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import svds
from torch import Tensor

from embscale.models.lightgcn import LightGCN
from embscale.ops.graph import Graph, Route
from embscale.ops.group import ProcessGroup
from embscale.ops.infonce import Contrast, compute_info_nce_
from embscale.ops.propagate import propagate_embeddings
from embscale.probes.probe import Probe, Row, build_series, compute_seed_means, fit_slopes, load_cell_model
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng
from embscale.study.cell import Cell

RANK, USERS = 32, 4096
DROP_RATIO, TEMPERATURE, DEFAULT_WEIGHT = 0.1, 0.5, 0.05
_SCALED = "protocol=scaled", "protocol.wide_only=false", "protocol.l2=0"  # the paper has no L2


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield the information bound between two views of `cell`, and its energy outside the clean subspace."""
    model = load_cell_model(cell)
    assert isinstance(model, LightGCN)
    data, random, table = (
        model.context.data,
        create_rng(cell.config.seed, "contrast"),
        model.weights.concatenate_blocks()["embedding"],
    )
    assert data.noisy is not None
    users = torch.from_numpy(random.permutation(np.flatnonzero(data.train.counts))[:USERS])
    graphs = [model.graph.build_subgraph(data.train, random.random(len(data.train)) >= DROP_RATIO) for _ in range(2)]
    first, second = (
        propagate_embeddings(table, Route.from_graphs([g] * len(model.graphs), len(table)))[users] for g in graphs
    )
    final = torch.cat([*model.scorer().blocks], 1)
    yield {
        "weight": cell.config.model.arguments.get("ssl_weight", 0),
        "information": compute_information_bound(first, second, TEMPERATURE),
        "outside": compute_residual_fraction(
            final, model.graph.build_subgraph(data.train, ~data.noisy), data.n_users, RANK
        ),
    }


def compute_information_bound(first: Tensor, second: Tensor, temperature: float) -> float:
    """Return log n minus the mean InfoNCE loss: a lower bound, in nats, on the mutual information of `first` and
    `second`.
    """
    n = len(first)
    everyone = Contrast(slice(0, n), slice(0, n), torch.arange(n), torch.ones(n))
    return (
        math.log(n)
        - compute_info_nce_(first.clone(), second.clone(), [everyone], temperature, ProcessGroup()).item() / n
    )


def compute_residual_fraction(table: Tensor, clean: Graph, n_users: int, rank: int) -> float:
    """Return the fraction of the squared norm of `table` outside the `rank` leading singular vectors of `clean`.

    Only the largest connected component counts, since every isolated pair would add a singular value of 1.
    """
    parts = connected_components(clean.matrix, directed=False)[1]
    users, items = (np.flatnonzero(side) for side in np.split(parts == np.bincount(parts).argmax(), [n_users]))
    matrix = clean.matrix[users][:, items + n_users].astype(float)
    if min(matrix.shape) < 2:
        raise UserError("the clean pairs join no two users through two items, so they span no subspace to compare with")
    start = create_rng(0, "subspace").standard_normal(min(matrix.shape))
    left, _, right = svds(matrix, min(rank, min(matrix.shape) // 2), v0=start)
    sides = table.numpy()[users], table.numpy()[items + n_users]
    inside = np.sum((left.T @ sides[0]) ** 2) + np.sum((right @ sides[1]) ** 2)
    return float(1 - inside / sum(np.sum(side**2) for side in sides))


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""
    sgl, plain = table[table.model == "sgl"], table[table.model == "lightgcn"]
    merged = sgl.merge(plain, on=["dim", "seed"], suffixes=("", "_plain"))
    distance = (merged.weight - DEFAULT_WEIGHT).abs()
    at_default = merged[distance == distance.min()]
    where = f"at weight {at_default.weight.iloc[0]:g}"
    checks = [
        Check.from_seeds(
            "Definition 5: SGL's views share more information than LightGCN's",
            f"SGL's bound less LightGCN's in nats, {where}",
            compute_seed_means(at_default, at_default.information - at_default.information_plain),
            low=0,
        ),
        Check.from_seeds(
            "Theorem 3: less of SGL's embeddings lies outside the clean subspace",
            f"SGL's share less LightGCN's, {where}",
            compute_seed_means(at_default, at_default.outside - at_default.outside_plain),
            high=0,
        ),
        Check.from_seeds(
            "Corollary 2: that share falls as the contrastive weight grows",
            "slope of the share against log10 of the weight",
            fit_slopes(weighted := sgl[sgl.weight > 0], np.log10(weighted.weight), weighted.outside),
            high=0,
        ),
    ]

    def build_panel(title: str, column: str, y_label: str) -> Panel:
        series = build_series(merged[merged.weight > 0], "weight", {column: "SGL", f"{column}_plain": "LightGCN"})
        return Panel(title, series, x_label="contrastive weight γ", y_label=y_label)

    return checks, [
        build_panel("Information between views", "information", "InfoNCE bound, nats"),
        build_panel("Outside the clean subspace", "outside", "share of energy"),
    ]


PROBE = Probe(
    "SGL's contrastive loss",
    f"At the tested weights. Both models get two views that each lose {DROP_RATIO:.0%} of the edges, and a critic at "
    f"temperature {TEMPERATURE}. The clean subspace is spanned by the clean graph's {RANK} leading singular vectors.",
    # Under the paper's protocol, LightGCN with three layers often stops on the popularity plateau.
    {"sgl": [*_SCALED, "model.ssl_weight=0.005,0.05,0.5"], "lightgcn": [*_SCALED, "model.layers=3"]},
    measure_cell,
    evaluate_checks,
    noise="edges",
    axes=["ssl_weight"],
)

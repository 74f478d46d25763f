"""Definitions 3 and 4: LightGCN filters embeddings by the graph's eigenvalues, which should strip the noise.

No eigenvector is computed. A band's energy comes from Chebyshev moments with Jackson's damping (Weiße et al., "The
kernel polynomial method", 2006), which takes only products with the graph and blurs a band's ends by about 0.01.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from embscale.data.dataset import Dataset
from embscale.models.lightgcn import LightGCN
from embscale.ops.graph import Graph, Route
from embscale.ops.propagate import propagate_embeddings
from embscale.ops.sparse import SparseMatrix
from embscale.ops.spectrum import compute_spectrum
from embscale.probes.probe import Probe, Row, build_series, compute_seed_means, load_cell_model
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.runtime.randomness import create_rng
from embscale.study.cell import Cell

BANDS = np.linspace(-1, 1, 21).round(1)
"""Their centres."""
MOMENTS = 256
SKETCH = 128
"""Random columns that stand for a matrix over all nodes."""


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield a row for each eigenvalue band of the graph of `cell`."""
    model = load_cell_model(cell)
    assert isinstance(model, LightGCN)
    context, graph, random = model.context, model.graph, create_rng(cell.config.seed, "bands")
    route = Route.from_graphs(model.graphs, context.nodes)
    signs = torch.from_numpy(random.choice([-1, 1], (context.nodes, SKETCH))).float() / SKETCH**0.5
    noisy, clean = (edges @ signs for edges in sample_edge_matrices(context.data, graph, random))
    first, final = [block.table("embedding").detach() for block in model.weights.iter_blocks()], model.scorer().blocks
    signals = {"eigenvalues": [signs], "noisy": [noisy], "clean": [clean], "first": first, "final": final}
    bands = pd.DataFrame(
        {"band": BANDS} | {name: compute_band_energies(graph, blocks) for name, blocks in signals.items()}
    )
    kept = [
        (propagate_embeddings(edges, route).square().sum() / edges.square().sum()).item() for edges in (noisy, clean)
    ]
    ranks = [compute_spectrum(blocks, context.dim, context.columns).effective_rank for blocks in (first, final)]
    yield from bands.assign(
        response=np.abs(np.polyval(np.ones(len(model.graphs) + 1), BANDS)) / (len(model.graphs) + 1),
        gain=np.sqrt(bands.final / bands["first"]).where(bands.eigenvalues > 0.25),
        noise_kept=kept[0] / kept[1],
        rank_kept=ranks[1] / ranks[0],
        **{name: bands[name] / bands[name].sum() for name in ("noisy", "clean", "first", "final")},
    ).to_dict("records")


def compute_band_energies(graph: Graph, blocks: Iterable[Tensor]) -> np.ndarray:
    """Return the squared norm of the projection of `blocks` on each band of eigenvectors of `graph`."""
    moments = np.zeros(MOMENTS)
    for block in blocks:
        low, high = block, graph.layer.forward @ block
        start = _compute_dots(low, high)
        for order in range(0, MOMENTS, 2):  # T(2k) = 2 T(k)² - T(0), and T(2k + 1) = 2 T(k) T(k + 1) - T(1)
            moments[order : order + 2] += 2 * _compute_dots(low, high) - start
            low, high = high, 2 * (graph.layer.forward @ high) - low
    orders, step = np.arange(MOMENTS), np.pi / (MOMENTS + 1)
    damping = ((MOMENTS + 1 - orders) * np.cos(step * orders) + np.sin(step * orders) / np.tan(step)) / (MOMENTS + 1)
    angles = np.arccos(np.concatenate([[-1], (BANDS[1:] + BANDS[:-1]) / 2, [1]]))[:, None]
    above = angles / np.pi * np.sinc(angles * orders / np.pi) * np.where(orders, 2, 1)
    return np.maximum(-np.diff(above @ (damping * moments)), 1e-12)


def sample_edge_matrices(data: Dataset, graph: Graph, random: np.random.Generator) -> Iterator[SparseMatrix]:
    """Yield the submatrices of noisy and of clean edges of `graph`, with equal edge counts, since fewer edges flatten a
    spectrum.
    """
    assert data.noisy is not None
    by_user = graph.matrix[: data.n_users].tocoo()
    kinds = np.flatnonzero(data.noisy), np.flatnonzero(~data.noisy)
    for edges in kinds:
        at = random.choice(edges, min(map(len, kinds)), replace=False)
        half = sparse.coo_array((by_user.data[at], (by_user.row[at], by_user.col[at])), graph.matrix.shape)
        yield SparseMatrix.from_scipy((half + half.T).tocsr(), graph.device)


def _compute_dots(low: Tensor, high: Tensor) -> np.ndarray:
    return np.array([(low * other).sum(dtype=torch.float64).item() for other in (low, high)])


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""

    def get_gain(band: float) -> pd.Series:
        return compute_seed_means(rows := table[table.band == band], rows.gain)

    checks = [
        Check.from_seeds("Equation 37: components at λ = 1 are kept", "measured gain", get_gain(1), low=0.9),
        Check.from_seeds("Definition 4: so are all with a large |λ|", "measured gain at λ = -1", get_gain(-1), low=0.9),
        Check.from_seeds("Equation 38: components at λ = 0 are removed", "measured gain", get_gain(0), high=0.1),
        Check.from_seeds(
            "Definition 4: the filter lowers the rank",
            "effective rank after it, over that before",
            compute_seed_means(table, table.rank_kept),
            high=0.99,
        ),
        Check.from_seeds(
            "The filter suppresses noise more than signal",
            "share of noisy edges' energy that passes, over that of as many clean edges",
            compute_seed_means(table, table.noise_kept),
            high=0.99,
        ),
    ]
    table = table.assign(count=np.log10(1 + table.eigenvalues))
    plots = [
        ("The graph's spectrum", {"count": ""}, "log10 (1 + eigenvalues)"),
        ("The filter", {"response": "by equation 12", "gain": "measured"}, "gain"),
        ("Edges", {"clean": "clean", "noisy": "noisy"}, "share of energy"),
        ("Embeddings", {"first": "before the filter", "final": "after"}, "share of energy"),
    ]
    return checks, [
        Panel(title, build_series(table, "band", columns), x_label="eigenvalue λ", y_label=label, log_x=False)
        for title, columns, label in plots
    ]


PROBE = Probe(
    "Graph convolution as a filter",
    "Bands are 0.1 wide, over the eigenvalues of the normalised training graph, noise included. A bipartite graph has "
    "-λ for every λ. The gains depend on the number of layers alone.",
    {"lightgcn": []},
    measure_cell,
    evaluate_checks,
    noise="edges",
)

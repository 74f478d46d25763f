"""Lemma 1: BPR's per-sample gradient grows with the embeddings, which makes it sensitive to noisy samples."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from embscale.data.sampling import sample_triples
from embscale.models.bpr import BPR
from embscale.probes.probe import Probe, Row, build_series, compute_seed_means, fit_slopes, load_cell_model
from embscale.ranking.scorer import Scorer
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.study.cell import Cell

TRIPLES = 2**14


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield the mean gradient norms of clean and noisy training triples of `cell`."""
    model = load_cell_model(cell)
    sample = sample_triples(model.context.data, cell.config.seed, TRIPLES)
    norms, vectors = (part.numpy() for part in compute_gradient_norms(model.scorer(), sample.triples))
    untrained = compute_gradient_norms(BPR(model.context).scorer(), sample.triples)[1].mean().item()
    clean, noisy = norms[~sample.noisy].mean(), norms[sample.noisy].mean()
    yield {"clean": clean, "noisy": noisy, "vector": vectors.mean(), "untrained": untrained}


def compute_gradient_norms(scorer: Scorer, triples: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return the gradient norm of each of `triples`, and the norm of the lemma's vector (q_j - q_i, p, -p)."""
    positive, negative = scorer.score_triples(triples)
    squares = torch.zeros_like(positive)
    for block in scorer.blocks:
        user, liked, other = block[torch.from_numpy(triples)]
        squares += (other - liked).square().sum(1) + 2 * user.square().sum(1)
    return torch.sigmoid(negative - positive) * squares.sqrt(), squares.sqrt()


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""
    widths = np.log(table.dim)
    checks = [
        Check.from_seeds(
            "Lemma 1: the vector (q_j - q_i, p, -p) grows with the width",
            "slope of its log norm against log width",
            fit_slopes(table, widths, np.log(table.vector)),
            low=0,
        ),
        Check.from_seeds(
            "Lemma 1: so do the gradients of noisy samples",
            "slope of their log norm against log width",
            fit_slopes(table, widths, np.log(table.noisy)),
            low=0,
        ),
        Check.from_seeds(
            "Noisy samples pull harder than clean ones",
            "noisy over clean gradient norm, averaged over widths",
            compute_seed_means(table, table.noisy / table.clean),
            low=1,
        ),
        Check.from_seeds(
            "Remark 2: more so as the width grows, which initial weights alone would not give",
            "slope of that ratio's log against log width",
            fit_slopes(table, widths, np.log(table.noisy / table.clean)),
            low=0,
        ),
    ]
    return checks, [
        Panel(
            "Gradient of a sample",
            build_series(table, "dim", {"clean": "clean", "noisy": "noisy"}),
            y_label="mean norm",
        ),
        Panel(
            "Without the loss's slope",
            build_series(table, "dim", {"vector": "trained", "untrained": "initial"}),
            y_label="mean norm of (qj - qi, p, -p)",
        ),
    ]


PROBE = Probe(
    "BPR's gradients",
    "Per-sample gradient norms of training triples at the tested weights.",
    {"bpr": ["model.dim=4,16,...,4096"]},
    measure_cell,
    evaluate_checks,
)

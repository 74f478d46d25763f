"""Lemma 2, Theorem 2 and Corollary 1: NeuMF's Jacobian against the product of its layers' spectral norms.

With h_l the input of layer l, and P_l the product of the spectral norms of the layers from l on, what holds is

    ‖J‖² ≤ P_1² + sum over l of P_(l+1)² (‖h_l‖² + 1) + max |w_gmf|² (‖p‖² + ‖q‖²).

The theorem's P_1 |ℓ'| has only the first term, and a factor ℓ' that belongs to the loss's gradient and not to J.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from torch import Tensor

from embscale.data.sampling import sample_triples
from embscale.models.neumf_scoring import compute_mlp_scores
from embscale.probes.probe import Probe, Row, build_series, compute_seed_means, fit_slopes, load_cell_model
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.study.cell import Cell

PAIRS = 512
_ROUNDING = 1 + 1e-4


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield the mean Jacobian norm of `cell` on noisy pairs and, for NeuMF, the fraction that violates each bound."""
    model = load_cell_model(cell)
    sample = sample_triples(model.context.data, cell.config.seed, 2**20)
    pairs, weights = torch.from_numpy(sample.triples[:2, sample.noisy][:, :PAIRS]), model.weights.concatenate_blocks()
    if cell.config.model.name == "bpr":
        yield {"jacobian": weights["embedding"][pairs].square().sum((0, 2)).sqrt().mean().item()}
        return
    norms = compute_jacobian_norms(weights, pairs)
    excesses = {
        "lemma": norms["gradient"] / norms["jacobian"],
        "printed": norms["jacobian"] / (norms["product"] * norms["slope"]),
        "without_slope": norms["jacobian"] / norms["product"],
        "inputs": norms["by_input"] / norms["product"],
        "corrected": norms["jacobian"] / norms["bound"],
    }
    yield {
        "depth": len(cell.config.model.arguments["hidden"]),
        **{key: norms[key].mean().item() for key in ("jacobian", "product", "bound", "by_input")},
        **{f"over_{key}": (excess > _ROUNDING).float().mean().item() for key, excess in excesses.items()},
    }


def compute_jacobian_norms(weights: Mapping[str, Tensor], pairs: Tensor) -> dict[str, Tensor]:
    """Return the gradient norms of score and loss, and their bounds, for the 2 x n positive `pairs`.

    Gradients are taken over all `weights`. A layer's gradient is an outer product, so only its two factors are formed.
    """
    gmf, deep = weights["gmf"][pairs].requires_grad_(), torch.cat([*weights["mlp"][pairs]], 1).requires_grad_()
    matrices, inputs = [weights["hidden1"].flatten(1)], [deep]
    outputs = [F.linear(deep, matrices[0])]

    def record_layer(_: int, hidden: Tensor, bias: Tensor, matrix: Tensor) -> Tensor:
        matrices.append(torch.atleast_2d(matrix))
        inputs.append((hidden + bias).relu())
        outputs.append(F.linear(inputs[-1], matrices[-1]))
        return outputs[-1]

    product = gmf[0] * gmf[1]
    score = compute_mlp_scores(weights, outputs[0], weights["bias1"], record_layer) + F.linear(
        product, weights["output_gmf"][None]
    )
    inputs[-1] = torch.cat([product, inputs[-1]], 1)  # the output layer takes both
    sizes = torch.stack([h.detach().square().sum(1) + 1 for h in inputs])

    def compute_norms(values: Tensor) -> tuple[Tensor, Tensor]:
        of_gmf, of_mlp, *of_outputs = torch.autograd.grad(values.sum(), [gmf, deep, *outputs], retain_graph=True)
        of_layers = (torch.stack([grad.square().sum(1) for grad in of_outputs]) * sizes).sum(0)
        return (of_gmf.square().sum((0, 2)) + of_mlp.square().sum(1) + of_layers).sqrt(), of_mlp.norm(dim=1)

    spectral = torch.stack([torch.linalg.matrix_norm(m, 2) for m in matrices])
    onward = torch.cat([spectral.flip(0).cumprod(0).flip(0), spectral.new_ones(1)])
    rows = weights["output_gmf"].abs().max() ** 2 * gmf.detach().square().sum((0, 2))
    jacobian, by_input = compute_norms(score)
    return {
        "score": score.detach()[:, 0],
        "jacobian": jacobian,
        "by_input": by_input,
        "gradient": compute_norms(-F.logsigmoid(score))[0],
        "slope": torch.sigmoid(-score.detach()[:, 0]),
        "product": onward[0],
        "bound": (onward[0] ** 2 + onward[1:] ** 2 @ sizes + rows).sqrt(),
    }


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""
    neumf, bpr = table[table.model == "neumf"], table[table.model == "bpr"]
    merged = neumf.merge(bpr, on=["dim", "seed"], suffixes=("", "_bpr"))
    bounds = {
        "lemma": "Lemma 2: ‖∇ℓ‖ ≤ ‖J‖, as cross-entropy is 1-Lipschitz",
        "printed": "Theorem 2 as printed: ‖J‖ ≤ Π‖W‖ · |ℓ'|",
        "without_slope": "Its proof's equation 27, with C = 1 for ReLU: ‖J‖ ≤ Π‖W‖",
        "inputs": "Its proof's equation 26: the MLP's gradient in its input is at most Π‖W‖",
        "corrected": "The bound that also counts each layer's weights and the GMF part",
    }
    checks = [
        Check.from_seeds(statement, "share of noisy pairs that break it", neumf[f"over_{key}"].mean(), high=0)
        for key, statement in bounds.items()
    ]
    checks += [
        Check.from_seeds(
            "Theorem 2: the Jacobian grows with depth",
            "slope of log ‖J‖ against depth",
            fit_slopes(neumf, neumf.depth, np.log(neumf.jacobian)),
            low=0,
        ),
        Check.from_seeds(
            "Corollary 1: NeuMF's Jacobian is larger than BPR's",
            "NeuMF's over BPR's, averaged over widths and depths",
            compute_seed_means(merged, merged.jacobian / merged.jacobian_bpr),
            low=1,
        ),
    ]
    by_width = build_series(bpr, "dim", {"jacobian": "BPR"})
    for depth, rows in neumf.groupby("depth"):
        by_width += build_series(rows, "dim", {"jacobian": f"NeuMF, depth {depth:g}"})
    names = {"jacobian": "‖J‖", "product": "Π‖W‖", "by_input": "gradient in the input", "bound": "corrected bound"}
    return checks, [
        Panel("Jacobian", by_width, y_label="mean ‖J‖"),
        Panel("Bounds, over all depths", build_series(neumf, "dim", names), y_label="mean"),
        Panel(
            "Bounds, over all widths", build_series(neumf, "depth", names), x_label="depth", y_label="mean", log_x=False
        ),
    ]


PROBE = Probe(
    "NeuMF's Jacobian",
    "On noisy training pairs at the tested weights, without dropout. J is the gradient of the score in all parameters, "
    "and Π‖W‖ the product of the spectral norms of the MLP's layers and its output weights.",
    {"neumf": ["model.dim=16,64,256", "model.hidden=[128],[128,64],[128,64,64,64]"], "bpr": ["model.dim=16,64,256"]},
    measure_cell,
    evaluate_checks,
    axes=["hidden"],
)

"""Definition 2 and Theorem 1: a share δ of noise moves BPR's optimum by δ² ‖H⁻¹Δ‖², to leading order.

The theorem needs an optimum that is unique and strongly convex, and BPR has none. An L2 penalty makes one exist.
Rotating it changes no loss, so a second penalty, which is zero at the rotation closest to Θ0, picks that one.
"""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from scipy import optimize, sparse
from scipy.sparse.linalg import LinearOperator, cg, eigsh
from torch import Tensor

from embscale.config.schema import NoiseConfig
from embscale.data.dataset import Dataset
from embscale.data.noise import inject_noise
from embscale.probes.probe import Probe, Row, build_series, compute_seed_means, fit_slopes
from embscale.report.figure import Panel
from embscale.report.probed import Check
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng
from embscale.study.cell import Cell

USERS, ITEMS = 30, 40
NOISE_FRACTIONS = 4.0 ** np.arange(-7, 0)

Loss = Callable[[Tensor], Tensor]
"""A loss as a function of a flat parameter vector."""


def measure_cell(cell: Cell) -> Iterator[Row]:
    """Yield the optimum's shift for each noise fraction, on a small subset of the data of `cell`."""
    data = select_popular_subset(cell.study.load_dataset(cell.data.fingerprint))
    yield from measure_optimum_shift(
        *build_bpr_problem(data, cell.config.noise, min(cell.config.model.dim, USERS), cell.config.seed)
    )


def measure_optimum_shift(clean: Loss, noisy: Loss, optimum: np.ndarray) -> Iterator[Row]:
    """Yield the measured and predicted squared shift of `optimum` for each fraction of `noisy` mixed into `clean`."""
    hessian = _build_hessian(clean, optimum)
    shift = _solve_system(hessian, _compute_gradient(optimum, noisy)[1] - _compute_gradient(optimum, clean)[1])
    curvature = eigsh(hessian, 1, which="SA", tol=1e-3, v0=np.ones(len(optimum)), return_eigenvectors=False)[0]
    for fraction in NOISE_FRACTIONS:
        moved = _apply_newton_steps(mixed := _combine_losses(clean, noisy, fraction), _minimize_loss(mixed, optimum))
        measured, predicted = np.sum((moved - optimum) ** 2), fraction**2 * shift @ shift
        yield {"share": fraction, "measured": measured, "predicted": predicted, "curvature": curvature}


def select_popular_subset(data: Dataset) -> Dataset:
    """Return the clean pairs of the most popular items of `data`, for users with about a quarter of them."""
    clean = np.ones(len(data.train)) if data.noisy is None else ~data.noisy * 1.0
    matrix = sparse.csr_array((clean, data.train.items, data.train.offsets), (data.n_users, data.n_items))
    matrix = matrix[:, np.argsort(-data.popularity, kind="stable")[:ITEMS]]
    counts, n_items = matrix.sum(1), matrix.shape[1]
    users = np.argsort(np.abs(counts - n_items / 4), kind="stable")
    users = users[(counts[users] > 0) & (counts[users] < n_items - 1)][:USERS]
    if len(users) < 2:
        raise UserError("the dataset needs two users who have some, but not nearly all, of its popular items")
    rows, items = matrix[users].nonzero()
    none = Pairs.from_ids(rows[:0], items[:0], len(users))
    return Dataset(len(users), n_items, Pairs.from_ids(rows, items, len(users)), none, none, name="the probe's corner")


def build_bpr_problem(data: Dataset, noise: NoiseConfig, dim: int, seed: int) -> tuple[Loss, Loss, np.ndarray]:
    """Return BPR's expected losses over clean and over noisy triples of `data`, and the optimum of the first."""
    mixed = inject_noise(data, noise if noise.ratio else NoiseConfig(ratio=0.1, kind="uniform"), seed)
    assert mixed.noisy is not None
    clean = _build_expected_loss(data, np.ones(len(data.train), bool))
    noisy = _build_expected_loss(mixed, mixed.noisy)
    # The optimum is 0 once the penalty outweighs the loss's steepest slope there.
    l2 = torch.linalg.matrix_norm(torch.func.grad(clean)(torch.zeros(data.n_users, data.n_items).double()), 2) / 4

    def add_penalty(loss: Loss, anchor: np.ndarray) -> Loss:
        def compute_total(theta: Tensor) -> Tensor:
            table = theta.view(-1, dim)
            turn = torch.from_numpy(anchor).view(-1, dim).T @ table
            penalties = theta.square().sum() + (turn - turn.T).square().sum() / max(anchor @ anchor, 1)
            return loss(table[: data.n_users] @ table[data.n_users :].T) + l2 / 2 * penalties

        return compute_total

    start = create_rng(seed, "perturbation").normal(0, 0.1, (data.n_users + data.n_items) * dim)
    near = _minimize_loss(add_penalty(clean, np.zeros_like(start)), start)
    optimum = _apply_newton_steps(add_penalty(clean, near), near)
    return add_penalty(clean, optimum), add_penalty(noisy, optimum), optimum


def _build_expected_loss(data: Dataset, mask: np.ndarray) -> Loss:
    """Return the loss of a score matrix: the mean over the training pairs in `mask`, each against all its negatives."""
    free = np.ones((data.n_users, data.n_items))
    free[data.train.users, data.train.items] = 0
    users, items = (torch.from_numpy(ids[mask]).long() for ids in (data.train.users, data.train.items))
    weights = torch.from_numpy(free / free.sum(1, keepdims=True).clip(1))[users] / len(users)
    sign = 1 if data.swapped is None else -1
    return lambda scores: -(weights * F.logsigmoid(sign * (scores[users, items, None] - scores[users]))).sum()


def _combine_losses(clean: Loss, noisy: Loss, fraction: float) -> Loss:
    return lambda theta: (1 - fraction) * clean(theta) + fraction * noisy(theta)


def _compute_gradient(point: np.ndarray, loss: Loss) -> tuple[float, np.ndarray]:
    value = loss(theta := torch.tensor(point, requires_grad=True))
    return value.item(), torch.autograd.grad(value, theta)[0].numpy()


def _build_hessian(loss: Loss, point: np.ndarray) -> LinearOperator:
    """Return the Hessian of `loss` at `point`, as an operator for Hessian-vector products."""
    theta = torch.tensor(point, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(theta), theta, create_graph=True)

    def multiply_vector(vector: np.ndarray) -> np.ndarray:
        return torch.autograd.grad(gradient, theta, torch.from_numpy(vector.ravel()), retain_graph=True)[0].numpy()

    return LinearOperator((len(point), len(point)), multiply_vector, dtype=float)


def _solve_system(hessian: LinearOperator, vector: np.ndarray) -> np.ndarray:
    return np.asarray(cg(hessian, vector, rtol=1e-9, atol=1e-16)[0])


def _minimize_loss(loss: Loss, start: np.ndarray) -> np.ndarray:
    options = {"ftol": 0, "gtol": 1e-9}
    return np.asarray(optimize.minimize(_compute_gradient, start, (loss,), "L-BFGS-B", jac=True, options=options).x)


def _apply_newton_steps(loss: Loss, near: np.ndarray) -> np.ndarray:
    """Refine `near` by Newton steps, which converge past the point where the value of `loss` stops changing."""
    for _ in range(2):
        near = near - _solve_system(_build_hessian(loss, near), _compute_gradient(near, loss)[1])
    return near


def evaluate_checks(table: pd.DataFrame) -> tuple[list[Check], list[Panel]]:
    """Return the checks and panels for the measurements in `table`."""
    table = table.assign(
        ratio=table.measured / table.predicted,
        log_measured=np.log10(table.measured),
        log_predicted=np.log10(table.predicted),
    )
    small, smallest = table[table.share <= NOISE_FRACTIONS[2]], table[table.share == NOISE_FRACTIONS[0]]
    checks = [
        Check.from_seeds(
            "Theorem 1's assumption: the penalised loss is strongly convex at its optimum",
            "the Hessian's least eigenvalue",
            table.curvature.min(),
            low=1e-9,
        ),
        Check.from_seeds(
            "Theorem 1: the optimum's squared shift is quadratic in δ",
            "slope of log Q against log δ, at the three smallest δ",
            fit_slopes(small, np.log10(small.share), small.log_measured),
            low=1.98,
            high=2.02,
        ),
        Check.from_seeds(
            "Theorem 1: its coefficient is ‖H⁻¹Δ‖²",
            f"measured over predicted, at δ = {NOISE_FRACTIONS[0]:.1g}",
            compute_seed_means(smallest, smallest.ratio),
            low=0.99,
            high=1.01,
        ),
    ]
    sizes = build_series(table, "share", {"log_measured": "measured", "log_predicted": "δ² ‖H⁻¹Δ‖²"})
    return checks, [
        Panel("Shift of the optimum", sizes, x_label="share of noise δ", y_label="log10 Q"),
        Panel(
            "Measured over predicted",
            build_series(table, "share", {"ratio": ""}),
            x_label="share of noise δ",
            y_label="ratio",
        ),
    ]


PROBE = Probe(
    "Noise and BPR's optimum",
    f"The exact expected loss on up to {USERS} users and {ITEMS} popular items, in float64. An L2 penalty makes an "
    "optimum exist, and rotations are taken out. Q is the squared distance between the clean and the noisy optimum.",
    {"bpr": ["model.dim=4"]},
    measure_cell,
    evaluate_checks,
    trains=False,
)

"""Each probe's arithmetic, on a case with a closed form or small enough for brute force."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.linalg import block_diag

from embscale.config.schema import NoiseConfig
from embscale.data.dataset import Dataset
from embscale.data.noise import inject_noise
from embscale.data.sampling import draw_triples
from embscale.ops.graph import Graph
from embscale.probes import contrast, gradients, jacobian, mixup, perturbation, spectrum
from embscale.report.probed import Check
from embscale.runtime.csr import Pairs
from tests.support import make_learner, make_random_dataset

CPU = torch.device("cpu")


def build_dataset(matrix):
    none = Pairs.from_ids(*np.nonzero(0 * matrix), len(matrix))
    return Dataset(*matrix.shape, Pairs.from_ids(*np.nonzero(matrix), len(matrix)), none, none)


def test_perturbation_of_quadratics():
    a, b = (m @ m.T + np.eye(5) for m in np.random.default_rng(0).standard_normal((2, 5, 5)))
    centre = np.arange(5.0)

    def build_quadratic(matrix, at):
        return lambda theta: (gap := theta - torch.from_numpy(at)) @ torch.from_numpy(matrix) @ gap / 2

    for row in perturbation.measure_optimum_shift(
        build_quadratic(a, 0 * centre), build_quadratic(b, centre), 0 * centre
    ):
        share = row["share"]
        moved = np.linalg.solve((1 - share) * a + share * b, share * b @ centre)
        assert row["measured"] == pytest.approx(moved @ moved)
        assert row["predicted"] == pytest.approx(np.sum((share * np.linalg.solve(a, b @ centre)) ** 2))
        assert row["curvature"] == pytest.approx(np.linalg.eigvalsh(a)[0], rel=1e-3)


@pytest.mark.parametrize("kind", ["uniform", "swapped"])
def test_perturbation_of_bpr_has_slope_2_and_a_ratio_that_tends_to_1(kind, monkeypatch):
    monkeypatch.setattr(perturbation, "NOISE_FRACTIONS", [1e-5, 1e-4, 1e-2])
    data = perturbation.select_popular_subset(make_random_dataset(0, 8, 12, density=0.4))
    rows = list(
        perturbation.measure_optimum_shift(
            *perturbation.build_bpr_problem(data, NoiseConfig(ratio=0.1, kind=kind), 2, 1)
        )
    )
    errors = [abs(row["measured"] / row["predicted"] - 1) for row in rows]
    assert math.log10(rows[1]["measured"] / rows[0]["measured"]) == pytest.approx(2, abs=0.01)
    assert errors[0] < min(errors[1], 1e-3)
    assert errors[1] < errors[2]


def test_gradient_norms_are_autograds():
    model = make_learner("bpr", data := make_random_dataset(0))
    triples, table = draw_triples(data, 1, 0)[:, :9], model.state_dict()["embedding"].requires_grad_()
    losses = [-F.logsigmoid(table[u] @ (table[i] - table[j])) for u, i, j in triples.T]
    expected = torch.stack([torch.autograd.grad(loss, table)[0].norm() for loss in losses])
    torch.testing.assert_close(gradients.compute_gradient_norms(model.scorer(), triples)[0], expected)


@pytest.mark.parametrize("hidden", ["[4]", "[6,5,4]"])
def test_jacobian_norms_are_finite_differences_of_the_models_scores(hidden):
    model = make_learner("neumf", data := make_random_dataset(0, 3, 4), f"model.hidden={hidden}", dim=3, init_scale=100)
    pairs = torch.tensor([[0, 1, 2], [3, 4, 6]])
    actual, squares = jacobian.compute_jacobian_norms(model.state_dict(), pairs), 0

    def compute_scores():
        return model.scorer().score_pairs(pairs[0], pairs[1] - data.n_users)

    before = compute_scores()
    for entry in (entry for weight in model.get_tensors() for entry in weight.detach().view(-1)):
        entry += 1e-7
        squares += ((compute_scores() - before) / 1e-7) ** 2
        entry -= 1e-7
    torch.testing.assert_close(actual["score"], before)
    torch.testing.assert_close(actual["jacobian"], squares.sqrt(), rtol=1e-5, atol=0)
    torch.testing.assert_close(actual["gradient"], actual["jacobian"] * torch.sigmoid(-before))
    assert (actual["by_input"] <= actual["product"]).all()
    assert (actual["jacobian"] <= actual["bound"]).all()
    assert (actual["jacobian"] > actual["product"] * actual["slope"]).all()


def test_mixup_weights_of_a_complete_bipartite_graph():
    sums = mixup.sum_edge_weights(build_dataset(np.ones((2, 8))))
    assert sums.symmetric.tolist() == pytest.approx([2] * 2 + [0.5] * 8)
    assert sums.rescaled.tolist() == pytest.approx([1] * 10)


def test_band_energies_are_those_of_the_eigenvectors():
    data = make_random_dataset(0)
    graph = Graph.from_pairs(data.train, data.n_items, torch.float64, CPU)
    values, vectors = np.linalg.eigh(graph.matrix.toarray())
    bands = np.round(values * 10).astype(int) + 10
    clear = np.abs(values - spectrum.BANDS[bands]) < 0.015  # of the bands' blurred ends
    parts = np.random.default_rng(0).standard_normal((len(values), 6)) * clear[:, None]
    expected = np.bincount(bands, (parts**2).sum(1), 21)
    actual = spectrum.compute_band_energies(graph, torch.from_numpy(vectors @ parts).split(4, 1))
    assert np.count_nonzero(expected) > 6
    assert actual == pytest.approx(expected, rel=0.01, abs=0.003 * expected.max())


def test_noisy_edges_are_set_against_as_many_clean_ones():
    data = inject_noise(make_random_dataset(0), NoiseConfig(ratio=0.2, kind="uniform"), 1)
    graph = Graph.from_pairs(data.train, data.n_items, torch.float64, CPU)
    parts = spectrum.sample_edge_matrices(data, graph, np.random.default_rng(0))
    noisy, clean = ((part @ torch.eye(70).double())[data.train.users, data.train.items + 30].numpy() for part in parts)
    assert np.array_equal(noisy > 0, data.noisy)
    assert np.count_nonzero(clean) == np.count_nonzero(clean[~data.noisy]) == data.noisy.sum()


def test_information_of_orthogonal_and_of_collapsed_views():
    apart, alike = 3 * torch.eye(10), torch.ones(10, 4)
    assert contrast.compute_information_bound(apart, apart, 0.5) == pytest.approx(math.log(10 / (1 + 9 * math.exp(-2))))
    assert contrast.compute_information_bound(alike, alike, 0.5) == pytest.approx(0, abs=1e-6)


def test_share_outside_of_a_regular_graph_beside_stray_pairs():
    """The leading vectors are constant on each side, so what lies outside is the variance."""
    data = build_dataset(block_diag(1 - np.eye(6), np.eye(40)))
    table = torch.from_numpy(np.random.default_rng(0).standard_normal((92, 3)) + 1)
    joined = table.view(2, 46, 3)[:, :6]
    expected = (joined.var(1, correction=0).sum() * 6 / joined.square().sum()).item()
    assert contrast.compute_residual_fraction(
        table, Graph.from_pairs(data.train, 46, torch.float64, CPU), 46, 1
    ) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("values", "verdict"),
    [([2, 2.1, 2.2], "holds"), ([0, 0.1, 0.2], "does not hold"), ([0.9, 1.2, 1.5], "undecided"), ([], "not tested")],
)
def test_a_verdict_needs_the_whole_interval(values, verdict):
    assert Check.from_seeds("", "", values, low=1).verdict == verdict

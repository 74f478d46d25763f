"""The product's models against whole-table PyTorch, in the settings that RecBole's stored steps do not cover."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.plain import Plain, build_adjacency
from embscale.data.sampling import draw_triples
from embscale.models.objectives import Objective
from embscale.ops.dropout import Mask, apply_dropout
from embscale.runtime.randomness import create_rng
from embscale.training.fused.bpr_step import BPRStep
from tests.support import make_learner, make_random_dataset

AUGMENTS = ["edge_dropout", "node_dropout", "random_walk", "feature_masking", "edge_dropout+feature_masking"]


def get_edges(graph, data):
    users, items = graph.matrix[: data.n_users].nonzero()
    return users, items - data.n_users


def assert_matches_plain(name, *overrides, seed=0, steps=4, save_ratio=1.0, get_low=True, l2=0.0, **context):
    data = make_random_dataset(seed, 120, 150, density=0.015)
    model = make_learner(name, data, *overrides, objective=Objective(save_ratio, get_low), l2=l2, lr=1e-3, **context)
    plain = Plain(name, data, model.state_dict())
    plain.l2, plain.save_ratio, plain.get_low = l2, save_ratio, get_low
    model.begin_epoch(0)
    if name == "sgl":
        plain.views = [
            ([build_adjacency(*get_edges(graph, data), data, plain.like) for graph in view.graphs], view.kept_columns)
            for view in model.model.views
        ]
    if name == "neumf":  # with the same masks

        def dropout(inputs, layer):
            keys = model.model.column_keys[layer - 1]
            with mock.patch("embscale.ops.kernel.ENABLED", False):
                return inputs * apply_dropout(
                    torch.ones_like(inputs), None, Mask(model.model.sample_keys[layer - 1], keys, 0.1)
                )

        plain.dropout = dropout
    triples = draw_triples(data, seed, 0)
    for step in range(steps):
        ids = triples[:, (np.arange(5) + 5 * step) % triples.shape[1]]
        assert model.step(ids).item() == pytest.approx(plain.step(torch.from_numpy(ids).long()).item(), abs=1e-7)
    torch.testing.assert_close(model.state_dict(), {k: w.detach() for k, w in plain.weights.items()}, rtol=0, atol=1e-7)
    users = torch.arange(data.n_users)
    torch.testing.assert_close(model.scorer().score_grid(users, torch.arange(data.n_items)), plain.scorer()(users))


@pytest.mark.parametrize("name", ["bpr", "lightgcn", "sgl", "neumf"])
@settings(max_examples=6)
@given(
    seed=st.integers(0, 99),
    dim=st.integers(2, 9),
    tile=st.integers(1, 9),
    few_rows=st.booleans(),
    save_ratio=st.sampled_from([1.0, 0.9, 0.5, 0.01]),
    get_low=st.booleans(),
    l2=st.sampled_from([0.0, 0.1]),
)
def test_any_setting(name, **settings):
    assert_matches_plain(name, **settings)


@pytest.mark.parametrize("augment", AUGMENTS)
@pytest.mark.parametrize("few_rows", [False, True])
def test_augmentations(augment, few_rows):
    assert_matches_plain("sgl", f"model.augment={augment}", "model.drop_ratio=0.3", dim=9, few_rows=few_rows)


@pytest.mark.parametrize("name", ["bpr", "lightgcn", "neumf"])
def test_rows_that_idle_for_hundreds_of_steps(name):
    assert_matches_plain(name, steps=450, few_rows=True, tile=5)


@pytest.mark.parametrize("save_ratio", [1.0, 0.7])
@pytest.mark.parametrize("dim", [3, 70])
def test_bpr_in_closed_form_equals_autograd_bit_for_bit(save_ratio, dim):
    data = make_random_dataset(0, 120, 150, density=0.015)
    context = {"dim": dim, "tile": dim, "dtype": torch.float32}
    actual = make_learner("bpr", data, objective=Objective(save_ratio), **context)
    with mock.patch.object(BPRStep, "supports_model", return_value=False):
        expected = make_learner("bpr", data, objective=Objective(save_ratio), **context)
    for epoch in range(5):
        ids = draw_triples(data, 0, epoch)
        with mock.patch("torch.autograd.grad", side_effect=AssertionError):
            loss = actual.step(ids)
        assert loss.item() == pytest.approx(expected.step(ids).item(), rel=1e-6)
    assert torch.equal(actual.state_dict()["embedding"], expected.state_dict()["embedding"])


def test_wide_dropout_is_replayed_for_the_gradient(kernels):
    assert_matches_plain("neumf", dim=300, tile=256)


def test_views_drop_what_they_should():
    data = make_random_dataset(0, 100, 100, density=0.5)
    views = {
        augment: make_learner("sgl", data, f"model.augment={augment}", dim=2000, tile=2000).model.draw_view(
            create_rng(0, "test")
        )
        for augment in AUGMENTS
    }
    kept = {
        augment: [set(zip(*get_edges(g, data), strict=True)) for g in view.graphs] for augment, view in views.items()
    }
    everything = set(zip(data.train.users, data.train.items, strict=True))
    for layer in kept["edge_dropout"][0], *kept["random_walk"]:
        assert layer < everything
        assert len(layer) == pytest.approx(0.9 * len(everything), abs=1)
    assert kept["edge_dropout"][0] == kept["edge_dropout"][2]
    assert kept["random_walk"][0] != kept["random_walk"][2]
    users, items = map(set, zip(*kept["node_dropout"][0], strict=True))
    assert (len(users), len(items)) == (90, 90)
    assert kept["node_dropout"][0] == {(user, item) for user, item in everything if user in users and item in items}
    assert kept["feature_masking"][0] == everything
    assert kept["edge_dropout+feature_masking"] == kept["edge_dropout"]
    for augment in ("feature_masking", "edge_dropout+feature_masking"):
        assert views[augment].kept_columns.float().mean() == pytest.approx(0.9, abs=0.03)


def test_views_change_with_the_epoch():
    model, drawn = make_learner("sgl", data := make_random_dataset(0)), []
    for epoch in (0, 1, 0):
        model.begin_epoch(epoch)
        drawn += [tuple(get_edges(view.graphs[0], data)[1]) for view in model.model.views]
    assert len(set(drawn)) == 4
    assert drawn[:2] == drawn[4:]


def test_initial_weights_have_the_protocols_spread():
    data = make_random_dataset(0, 300, 900, density=0.01)
    bpr, lightgcn, neumf = (
        make_learner(name, data, dim=100, tile=37).state_dict() for name in ("bpr", "lightgcn", "neumf")
    )
    for table in bpr["embedding"], lightgcn["embedding"]:
        assert table[:300].std() == pytest.approx((2 / 400) ** 0.5, rel=0.02)
        assert table[300:].std() == pytest.approx((2 / 1000) ** 0.5, rel=0.02)
    assert lightgcn["embedding"].abs().max() <= (6 / 400) ** 0.5 < bpr["embedding"].abs().max()
    assert neumf["gmf"].std() == pytest.approx(0.01, rel=0.02)
    assert not torch.equal(neumf["gmf"], neumf["mlp"])
    for name, fan in (("hidden1", 200), ("hidden2", 128), ("output_gmf", 164)):
        assert 0.9 < neumf[name].abs().max() * fan**0.5 <= 1

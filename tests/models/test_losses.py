"""The losses against their papers' definitions, and the fused step against autograd for every model and loss."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from embscale.data.datamodule import InteractionBatch
from embscale.data.sampling import BatchSampler
from embscale.models.losses import ReweightedLoss, TruncatedLoss
from tests.support import MODELS, make_learner, make_model, make_random_dataset

LOSSES = ["default", "drop", "softmax", "bpr", "truncated loss.warmup_steps=2", "reweighted"]


def draw_pointwise_batch(seed, negative_count):
    """Return the scores, labels and binary cross-entropies of 30 positives with their negatives."""
    scores = torch.from_numpy(np.random.default_rng(seed).normal(size=(1 + negative_count, 30)))
    labels = (torch.arange(1 + negative_count) == 0)[:, None].expand_as(scores).double()
    return scores, labels, F.binary_cross_entropy_with_logits(scores, labels, reduction="none")


@given(seed=st.integers(0, 99), negative_count=st.integers(1, 3), step=st.integers(0, 15))
def test_truncated_is_the_t_ce_of_wang_et_al(seed, negative_count, step):
    scores, labels, losses = draw_pointwise_batch(seed, negative_count)
    kept_count = int((1 - 0.2 * min(step / 10, 1)) * losses.numel())
    expected = losses.flatten()[(losses * labels).flatten().argsort()[:kept_count]].mean()
    torch.testing.assert_close(TruncatedLoss(0.2, 10)(scores, losses, step), expected)


def test_truncated_drops_the_highest_pairwise_losses():
    assert TruncatedLoss(0.5, 0)(torch.zeros(2, 4), torch.tensor([4.0, 1.0, 9.0, 2.0]), 0) == 1.5


@given(seed=st.integers(0, 99), beta=st.sampled_from([0, 0.25, 2]))
def test_reweighted_is_the_r_ce_of_wang_et_al(seed, beta):
    scores, labels, losses = draw_pointwise_batch(seed, 2)
    weights = scores.sigmoid() ** beta * labels + (1 - scores.sigmoid()) ** beta * (1 - labels)
    (gradient,) = torch.autograd.grad(ReweightedLoss(beta)(scores, losses.requires_grad_(), 0), losses)
    torch.testing.assert_close(gradient, weights / losses.numel())


@pytest.mark.parametrize("negative_count", [1, 3])
@pytest.mark.parametrize(("name", "loss"), [("bpr", "default"), ("neumf", "default"), ("neumf", "bpr")])
def test_each_positive_is_compared_with_all_its_negatives(name, loss, negative_count):
    data, overrides = make_random_dataset(0), [f"loss={loss}", *["model.dropout=0"] * (name == "neumf")]
    model = make_model(name, data, *overrides, init_scale=1 if name == "bpr" else 50)
    batch = InteractionBatch.from_node_ids(next(BatchSampler(data, 1, 20, negative_count).iter_batches(0)), 30)
    grid = model.scorer().score_grid(batch.users, torch.arange(data.n_items))
    positives, negatives = grid.gather(1, batch.positives[:, None]), grid.gather(1, batch.negatives)
    is_pointwise = (name, loss) == ("neumf", "default")
    margins = torch.cat([positives, -negatives], 1) if is_pointwise else positives - negatives
    torch.testing.assert_close(model.training_step(batch, 0), -F.logsigmoid(margins).mean())
    assert model.training_setup.sampler.batch_size == (1024 if is_pointwise else 2048)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        pytest.param(name, loss, marks=[pytest.mark.slow] * (name != "bpr" and loss != "default"))
        for name in MODELS
        for loss in LOSSES
        if loss != "softmax" or name in ("bpr", "lightgcn")
    ],
)
def test_the_fused_step_equals_autograd_with_torchs_adam(name, loss):
    data, overrides = make_random_dataset(0, 80, 90, 0.03), [*f"loss={loss}".split(), "protocol.l2=0.1"]
    for few_rows, negative_count in ((False, 1), (True, 2)):
        layout = {"few_rows": few_rows, "base_dim": 3}
        fused = make_learner(name, data, *overrides, lr=1e-3, l2=0.1, **layout)
        automatic = make_model(name, data, *overrides, tile=5, **layout)
        optimizer = automatic.configure_optimizers()
        fused.begin_epoch(0)
        for step, ids in zip(range(4), BatchSampler(data, 1, 9, negative_count).iter_batches(0), strict=False):
            optimizer.zero_grad()
            (expected := automatic.training_step(InteractionBatch.from_node_ids(ids, data.n_users), step)).backward()
            optimizer.step()
            torch.testing.assert_close(fused.step(ids), expected.detach(), rtol=0, atol=1e-8)
        torch.testing.assert_close(fused.state_dict(), automatic.weights.concatenate_blocks(), rtol=0, atol=1e-8)


def test_sgl_on_a_large_graph_rounds_alike_in_both_steps():
    """At narrow widths an epoch amplifies rounding into the metrics."""
    data, layout = make_random_dataset(0, 300, 400, 0.05), {"dim": 2, "few_rows": True, "dtype": torch.float32}
    fused, automatic = make_learner("sgl", data, lr=1e-3, **layout), make_model("sgl", data, **layout)
    optimizer = automatic.configure_optimizers()
    fused.begin_epoch(0)
    for step, ids in zip(range(10), BatchSampler(data, 1, 64).iter_batches(0), strict=False):
        optimizer.zero_grad()
        automatic.training_step(InteractionBatch.from_node_ids(ids, data.n_users), step).backward()
        optimizer.step()
        fused.step(ids)
    torch.testing.assert_close(fused.state_dict(), automatic.weights.concatenate_blocks(), rtol=0, atol=0)

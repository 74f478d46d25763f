"""What must hold for any model in conf/model."""

import pytest
import torch

from embscale.data.sampling import draw_triples
from embscale.models.objectives import Objective
from embscale.ops.tiling import split_slice
from embscale.runtime.threads import set_thread_count
from tests.support import MODELS, make_learner, make_random_dataset, train_in_process

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", MODELS)]


def train_model(name, data, threads=1, **context):
    set_thread_count(threads)
    model = make_learner(name, data, **context)
    for epoch in range(2):
        model.begin_epoch(epoch)
        triples = draw_triples(data, 1, epoch)[:, :60]
        for batch in split_slice(slice(0, 60), 7):
            model.step(triples[:, batch])
    return model


@pytest.mark.parametrize("dim", [1, 100])
def test_tiles_threads_and_fast_paths_change_nothing(name, dim):
    data = make_random_dataset(0, 150, 200, density=0.01)
    settings = {"dim": dim, "l2": 0.01, "objective": Objective(0.8), "lr": 1e-3}
    whole = train_model(name, data, tile=dim, **settings).state_dict()
    for layout in ({"tile": dim // 3 + 1, "threads": 2}, {"tile": dim // 2 + 1, "few_rows": True}):
        torch.testing.assert_close(train_model(name, data, **layout, **settings).state_dict(), whole, rtol=0, atol=1e-8)


def test_a_step_copies_nothing_to_the_host(name):
    """Tensors on the meta device have no values to copy, so any attempt raises."""
    model = train_model(name, make_random_dataset(0), device=torch.device("meta"), objective=Objective(0.8), l2=0.1)
    assert model.steps == 18
    assert all(state.mean.is_meta for state in model.optimizer.moments.values())


def test_scores_of_pairs_are_those_of_the_grid(name):
    data = make_random_dataset(1)
    scorer = train_model(name, data).scorer()
    users, items = torch.arange(data.n_users), torch.arange(data.n_items)
    pairs = scorer.score_pairs(*torch.cartesian_prod(users, items).T)
    torch.testing.assert_close(scorer.score_grid(users, items).flatten(), pairs)
    triples = draw_triples(data, 1, 0)
    expected = pairs.view(data.n_users, -1)[triples[0], triples[1:] - data.n_users]
    torch.testing.assert_close(scorer.score_triples(triples), expected)


def test_learns(name, tmp_path):
    data = "dataset.tastes.users=200", "dataset.tastes.items=100", "dataset.tastes.per_user=25", "dataset.tastes.rank=3"
    settings = *data, f"model={name}", "model.dim=16", "protocol.lr=0.02", "protocol.batch_size=512", "logger=none"
    (record,) = train_in_process(tmp_path, *settings, "trainer.max_epochs=15")
    assert record.metrics["test_ndcg@20"] > 1.3 * record.popular["test_ndcg@20"]


def test_the_seed_changes_the_weights(name):
    data = make_random_dataset(0)
    first, again, other = (train_model(name, data, seed=seed).state_dict() for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not any(torch.equal(first[key], other[key]) for key in first)

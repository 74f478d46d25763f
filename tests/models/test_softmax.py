import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.plain import Plain, propagate_layers
from embscale.data.sampling import draw_triples
from embscale.models.objectives import Softmax
from tests.support import make_learner, make_random_dataset, train_in_process


@pytest.mark.parametrize("name", ["bpr", "lightgcn"])
@settings(max_examples=6)
@given(
    dim=st.integers(2, 9),
    tile=st.integers(1, 9),
    few_rows=st.booleans(),
    negatives=st.sampled_from([1, 7, 999]),
    temperature=st.sampled_from([0.01, 0.2]),
    l2=st.sampled_from([0, 0.1]),
)
def test_steps_and_scores_are_those_of_the_definition(name, negatives, temperature, l2, **layout):
    data, objective = (
        make_random_dataset(0, 120, 150, density=0.015),
        Softmax(negatives=negatives, temperature=temperature),
    )
    learner = make_learner(name, data, objective=objective, l2=l2, lr=1e-3, **layout)
    plain = Plain(name, data, learner.state_dict())
    table = plain.weights["embedding"]
    for step, ids in enumerate(np.split(draw_triples(data, 1, 0)[:, :40], 4, axis=1)):
        shared = objective.draw_shared_negatives(1, step, data.n_items) + data.n_users
        assert len(set(shared)) == min(negatives, data.n_items)
        unit = F.normalize(propagate_layers(table, plain.graphs))
        users, positives = unit[ids[0]], unit[ids[1]]
        logits = torch.cat([(users * positives).sum(1, keepdim=True), users @ unit[shared].T], 1) / temperature
        loss = F.cross_entropy(logits, torch.zeros(10, dtype=torch.long))
        loss += l2 / 2 * table[torch.from_numpy(ids[:2])].square().sum() / 10
        plain.optimizer.zero_grad()
        loss.backward()
        plain.optimizer.step()
        torch.testing.assert_close(learner.step(ids), loss.detach(), rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(learner.state_dict()["embedding"], table.detach(), rtol=0, atol=1e-7)
    users, items = F.normalize(propagate_layers(table, plain.graphs)).detach().split([120, 150])
    torch.testing.assert_close(
        learner.scorer().score_grid(torch.arange(120), torch.arange(150)), users @ items.T, rtol=0, atol=1e-6
    )


def test_it_learns(tmp_path):
    data = "dataset.tastes.users=200", "dataset.tastes.items=100", "dataset.tastes.per_user=25", "dataset.tastes.rank=3"
    sweep = "model=bpr,lightgcn", "loss=softmax", "model.dim=16", "protocol.lr=0.02", "protocol.batch_size=512"
    for record in train_in_process(tmp_path, *data, *sweep, "trainer.max_epochs=10", "logger=none"):
        assert record.metrics["test_ndcg@20"] > 1.3 * record.popular["test_ndcg@20"]

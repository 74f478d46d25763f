import numpy as np
import torch
import torch.nn.functional as F

from embscale.data.sampling import draw_triples
from tests.support import make_learner, make_random_dataset


def test_steps_are_those_of_the_definition():
    """Given the same noise."""
    model = make_learner("simgcl", data := make_random_dataset(0), dim=5)
    table, graph = (
        model.state_dict()["embedding"].requires_grad_(),
        torch.from_numpy(model.model.graph.matrix.toarray()),
    )
    optimizer, triples = torch.optim.Adam([table], 0.01), draw_triples(data, 1, 0)
    model.begin_epoch(0)
    directions = torch.cat([*model.model.directions.values()], 1)
    assert directions.min() >= 0
    torch.testing.assert_close(directions.norm(dim=1), torch.full([1024], 0.1, dtype=torch.float64))

    def embed(noise):
        stages = [table]
        for layer in noise:
            stages.append((stage := graph @ stages[-1]) + stage.sign() * layer)
        return torch.stack(stages[1:]).mean(0)

    for batch in np.array_split(triples, 4, axis=1):
        actual = model.step(batch)
        user, positive, negative = embed([0, 0])[torch.from_numpy(batch)]
        loss = -F.logsigmoid((user * (positive - negative)).sum(1)).mean()
        first, second = (F.normalize(embed(directions[picks])) for picks in model.model.direction_indices)
        for nodes in map(np.unique, batch[:2]):
            loss = loss + 0.02 * F.cross_entropy(first[nodes] @ second[nodes].T / 0.2, torch.arange(len(nodes)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(actual, loss.detach())
    torch.testing.assert_close(model.state_dict()["embedding"], table.detach())

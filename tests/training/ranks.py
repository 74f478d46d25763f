"""One of several processes that replay RecBole's steps together: `python -m tests.training.ranks RANK SIZE URL`."""

import itertools
import json
import sys
from functools import cache
from unittest import mock

import torch

from embscale.data.sampling import BatchSampler, draw_triples
from embscale.models.objectives import Objective, Softmax
from embscale.ops.group import ProcessGroup
from embscale.runtime.threads import set_thread_count
from tests.reference import MODELS as REFERENCE_MODELS
from tests.reference import replay_steps
from tests.support import MODELS, make_learner, make_model, make_random_dataset

DROP, SOFTMAX = Objective(0.7), Softmax(negatives=9, temperature=0.3)


@cache  # every layout is compared with the same single-device learner
def train_learner(name, objective, **context):
    """Return model `name` after 15 steps with dropout, L2, and batches too small for every replica to get a part."""
    data = make_random_dataset(0, 100, 120, 0.02)
    learner = make_learner(name, data, dim=7, objective=objective, l2=0.01, lr=1e-3, **context)
    triples = draw_triples(data, 1, 0)
    learner.begin_epoch(0)
    for step, size in enumerate([11, 1, 7, 2, 10] * 3):
        learner.step(triples[:, 11 * step :][:, :size])
    return learner


def measure_single_device_distance(name, objective=DROP, **context):
    """Return the largest distance of the weights under the layout `context` from those of one device."""
    shared, single = train_learner(name, objective, **context), train_learner(name, objective)
    shared.optimizer.flush_updates()
    whole = single.state_dict()
    scores = [model.scorer().score_grid(torch.arange(100), torch.arange(120)) for model in (shared, single)]
    torch.testing.assert_close(*scores, rtol=0, atol=1e-8)
    return max(
        (w - whole[key][..., columns or slice(None)]).abs().max().item() for key, columns, w in shared.model.weights
    )


def measure_loss_distance(name, loss, **context):
    """Return the largest distance of the fused and the automatic loss and gradient from those of one device."""
    data, overrides = make_random_dataset(0), [f"loss={loss}", *["loss.warmup_steps=0"] * (loss == "truncated")]
    single = make_model(name, data, *overrides, dim=7, tile=7)
    automatic, fused = (
        make_model(name, data, *overrides, dim=7, **context),
        make_learner(name, data, *overrides, dim=7, **context),
    )
    ids, replicas = next(BatchSampler(data, 1, 11, negative_count=2).iter_batches(0)), automatic.context.replicas
    for model in (single, automatic, fused):
        model.begin_epoch(0)
    expected, actual = (
        model.compute_block_loss(model.context.build_batch(ids, 0, 0), 0.1) for model in (single, automatic)
    )
    (expected + actual).backward()
    fused.l2, gradients = 0.1, {key: weight.grad for key, _, weight in single.weights}
    errors = [replicas.sum_(value) - expected for value in (actual.detach(), fused.step(ids))]
    errors += [
        replicas.sum_(w.grad) - gradients[key][..., columns or slice(None)] for key, columns, w in automatic.weights
    ]
    return max(error.abs().max().item() for error in errors)


def measure_traffic(name, process_group, dim):
    model = make_learner(name, data := make_random_dataset(0), dim=dim, tile=16, columns=process_group)
    model.begin_epoch(0)
    with mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce) as sent:
        model.step(draw_triples(data, 1, 0)[:, :50])
    held = sum(weight.shape[1] for weight in next(iter(model.model.weights.tables.values())))
    return sum(call.args[0].numel() for call in sent.call_args_list), held / dim


if __name__ == "__main__":
    process_group = ProcessGroup(int(sys.argv[1]), int(sys.argv[2]))
    set_thread_count(1)
    torch.distributed.init_process_group("gloo", sys.argv[3], rank=process_group.rank, world_size=process_group.size)
    distances = {}
    for name in MODELS:
        for split in ("replicas", "columns"):
            if name in REFERENCE_MODELS:
                step_count = 400 if name == "bpr" else 20  # only Adam, which all models share, changes after step 20
                distances[f"{name} {split} recbole"] = replay_steps(
                    name, step_count, tile=3, few_rows=process_group.size == 3, **{split: process_group}
                )
            for few_rows in (False, True):
                distances[f"{name} {split} {few_rows}"] = measure_single_device_distance(
                    name, few_rows=few_rows, **{split: process_group}
                )
    for name, split, few_rows in itertools.product(("bpr", "lightgcn"), ("replicas", "columns"), (False, True)):
        layout = {"few_rows": few_rows, split: process_group}
        distances[f"{name} {split} {few_rows} softmax"] = measure_single_device_distance(name, SOFTMAX, **layout)
    for name, loss in zip(MODELS, itertools.cycle(["truncated", "reweighted", "bpr"])):
        for split in ("replicas", "columns"):
            distances[f"{name} {split} {loss}"] = measure_loss_distance(name, loss, **{split: process_group})
    sizes = {name: [measure_traffic(name, process_group, dim) for dim in (31, 301)] for name in MODELS}
    print(json.dumps([distances, sizes]))
    torch.distributed.destroy_process_group()

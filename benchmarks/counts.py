"""Counts of a GPU step's launches, synchronisations, bytes and memory, for embscale and plain PyTorch. No GPU is
needed.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch

from benchmarks import plain
from benchmarks.meter import Counts, Meter
from benchmarks.steps import build_fused_learner
from embscale.config.jobs import compose_jobs
from embscale.data.dataset import Dataset
from embscale.data.sampling import draw_triples, select_ranked_users
from embscale.ops.group import ProcessGroup
from embscale.ops.sparse import SparseMatrix
from embscale.ops.spectrum import compute_spectrum
from embscale.ranking.evaluation import Evaluation
from embscale.runtime.csr import Pairs
from embscale.study.cost import CUDA_CONTEXT, Workload
from embscale.study.record import DatasetSummary
from embscale.training.diagnosis import measure_noise_fit

SHAPES = {
    "ML-100K": (943, 1_682, 100_000),
    "Douban": (13_024, 22_347, 792_062),
    "Amazon Books": (8_026_324, 2_330_066, 2_000_000),  # a BPR step does not depend on the number of interactions
}
"""The users, items and interactions of the datasets whose shapes are counted."""


class CellCounts(NamedTuple):
    step: Counts
    least_bytes: int
    """One read and one write of the weights and Adam's moments."""
    peak_bytes: int
    """Of tensors, over a step, a validation and the diagnostics."""
    planned_bytes: int
    """Without the CUDA context."""


@cache
def generate_dataset(name: str) -> Dataset:
    """Return random interactions of the shape `name`, with long-tailed user and item degrees."""
    (users, items, n), random = SHAPES[name], np.random.default_rng(0)
    user, item = ((random.random(2 * n) ** 2 * size).astype(np.int64) for size in (users, items))
    keys, part = random.permutation(np.unique(user * items + item))[:n], random.choice(3, n, p=[0.8, 0.1, 0.1])
    train, valid, test = (
        Pairs.from_ids(part_keys // items, part_keys % items, users)
        for part_keys in (keys[part == p] for p in range(3))
    )
    return Dataset(users, items, train, valid, test)


def count_embscale_cell(
    data: Dataset, overrides: Sequence[str], kernels: bool = True, evaluate: bool = True
) -> CellCounts:
    """Count a step of the cell `overrides` on `data`, with or without Triton's `kernels`, and its peak memory."""
    config, meter = compose_jobs(overrides)[0].config, Meter()
    summary = DatasetSummary.model_construct(users=data.n_users, items=data.n_items, train=len(data.train))
    workload = Workload(config, summary)
    with meter.enter_device(kernels) as device:
        learner = build_fused_learner(config, data, device)
        best = [torch.empty_like(weight) for weight in learner.get_tensors()]  # as early stopping holds
        size = (setup := learner.model.training_setup).sampler.batch_size
        triples = draw_triples(data, 1, 0)
        learner.begin_epoch(0)
        learner.step(triples[:, size : 2 * size])
        with meter.count_ops() as step:
            learner.step(triples[:, :size])
        with meter.count_ops() as rest:
            if evaluate:
                scorer, single_process = learner.build_scorer(), ProcessGroup()
                Evaluation(data, [20], single_process, device).evaluate_scorer(
                    scorer, "valid", select_ranked_users(data, "valid")
                )
                measure_noise_fit(scorer, data, 1, size, learner.model.compute_diagnostic_losses, setup.objective)
                compute_spectrum(scorer.blocks, config.model.dim, single_process)
    least = 6 * sum(weight.nbytes for weight in best)
    return CellCounts(
        step, least, max(step.peak_bytes, rest.peak_bytes), workload.estimate_memory(1, True) - CUDA_CONTEXT
    )


def count_plain_step(data: Dataset, name: str, dim: int) -> Counts:
    """Count a step of the plain model `name`. A CSR product is one launch, and dropout is CUDA's fused op."""
    meter, nodes = Meter(), data.n_users + data.n_items

    def allocate_adjacency(users: np.ndarray, *_: Any) -> Any:
        sizes = (nodes + 1, torch.int32), (2 * len(users), torch.int32), (2 * len(users), torch.float32)
        return SparseMatrix(*(torch.empty(n, dtype=dtype, device=device) for n, dtype in sizes))

    with meter.enter_device(kernels=False) as device, mock.patch.object(plain, "build_adjacency", allocate_adjacency):
        with mock.patch.object(torch, "randn", lambda shape: torch.empty(shape, device=device)):
            model = plain.Plain(name, data, plain.draw_initial_weights(name, nodes, dim))
        model.views = [([allocate_adjacency(data.train.users[: int(0.9 * len(data.train))])] * 3, None)] * 2
        model.dropout = lambda inputs, _: torch.native_dropout(inputs, 0.1, True)[0]
        ids = torch.from_numpy(draw_triples(data, 1, 0)[:, : plain.get_triples_per_step(name)]).long().to(device)
        model.step(ids)
        with meter.count_ops() as step:
            model.step(ids)
    return step

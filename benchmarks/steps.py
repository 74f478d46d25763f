"""Timings of training steps, and of the hardware's limits. Run each function in a new process."""

import itertools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.timing import measure_median_seconds
from embscale.config.jobs import compose_jobs
from embscale.config.schema import Config
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.sampling import draw_triples
from embscale.models.base import Recommender
from embscale.ops.group import ProcessGroup
from embscale.ops.products import matmul, use_precision
from embscale.training import process
from embscale.training.build import build_context, build_model
from embscale.training.fused.learner import FusedLearner


@dataclass(frozen=True)
class StepTiming:
    """The median time of a fused step, with the memory and the size of its cell."""

    seconds: float
    peak_bytes: int
    state_bytes: int
    """The weights and Adam's two moments."""
    flops: float
    """The least that a step of the dense path needs, in its dense and sparse products."""
    nodes: int
    edges: int


def build_fused_learner(config: Config, data: Dataset, device: torch.device) -> FusedLearner:
    """Return the block model of `config` on `data` and `device`, under the fused step."""
    use_precision(config.trainer.matmul_precision)
    model = build_model(config, build_context(config, data, device, ProcessGroup()))
    assert isinstance(model, Recommender)
    return FusedLearner(model, config.protocol.lr, config.protocol.l2)


def time_steps(
    overrides: Sequence[str], threads: int, device: str, warm_up: int = 2, triton: bool = True
) -> StepTiming:
    """Time the fused step of the cell `overrides` after `warm_up` steps, with or without the `triton` kernels."""
    if not triton:
        sys.modules["embscale.ops.cuda.kernels"] = None  # type: ignore[assignment]
    process.prepare_process(threads, torch_device := torch.device("cuda:0" if device == "cuda" else device))
    config = compose_jobs(overrides)[0].config
    data = load_dataset(config.dataset)
    model = build_fused_learner(config, data, torch_device)
    best = [weight.detach().clone() for weight in model.get_tensors()]  # as early stopping holds
    samples = config.protocol.get_batch_size(len(data.train))
    size, triples = model.model.training_setup.sampler.batch_size, draw_triples(data, 1, 0)
    batches = itertools.cycle(triples[:, start : start + size] for start in range(0, triples.shape[1] - size, size))
    model.begin_epoch(0)
    for _ in range(warm_up):
        model.step(next(batches))
    seconds = measure_median_seconds(3, lambda: model.step(next(batches)).item())

    footprint, layers = config.model.footprint, config.model.arguments.get("layers", 0)
    per_column = 12 * size + 8 * len(data.train) * footprint.views * layers
    per_column += 12 * samples * footprint.hidden
    if footprint.contrastive:
        users, items = (len(np.unique(ids)) for ids in next(batches)[:2])
        per_column += 6 * (users * data.n_users + items * data.n_items)
    state = 3 * sum(copy.nbytes for copy in best)
    return StepTiming(
        seconds,
        process.get_peak_bytes(torch_device),
        state,
        per_column * config.model.dim,
        data.n_users + data.n_items,
        len(data.train),
    )


def measure_hardware_limits(threads: int, device: str) -> tuple[float, float]:
    """Return the FLOP/s of large products by the fastest library, and the bytes/s of an in-place update."""
    process.prepare_process(threads, torch_device := torch.device("cuda:0" if device == "cuda" else device))
    square, long, other = torch.rand(4096, 4096, device=torch_device), *torch.ones(2, 2**27, device=torch_device)
    inputs = square[:2048, :1024].contiguous()
    rate = max(
        2
        * len(left)
        * right.numel()
        / measure_median_seconds(1.5, partial(_multiply_synchronously, multiply, left, right))
        for multiply in (torch.mm, matmul)
        for left, right in ((square, square), (inputs, inputs[:1024]))
    )
    return rate, 3 * long.nbytes / measure_median_seconds(3, lambda: long.add_(other)[0].item())


def _multiply_synchronously(multiply: Callable[..., torch.Tensor], left: torch.Tensor, right: torch.Tensor) -> float:
    return multiply(left, right)[0, 0].item()

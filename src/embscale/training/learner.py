"""What the launcher's callbacks need of a model and its optimizer, under the fused step or automatic optimization."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from embscale.models.context import Context
from embscale.models.module import RecommenderModule
from embscale.ranking.scorer import Scorer
from embscale.runtime.randomness import create_rng
from embscale.training.shards import Copies, StoredTensors


class Learner(Callback, ABC):
    """A `model`, built with `context`, and the way to step it. It is the Trainer's first callback."""

    def __init__(self, model: RecommenderModule, context: Context) -> None:
        self.model, self.context = model, context
        self.loss_sum = torch.zeros((), dtype=torch.float64, device=context.device)
        """The sum of this replica's terms of the losses of the epoch's batches so far."""
        self.batch_count = 0
        """The number of those batches."""

    @property
    @abstractmethod
    def steps(self) -> int:
        """The number of optimizer steps taken."""

    @property
    def loop_batch_count(self) -> int:
        """The number of batches that Lightning's loop should count as done in a resumed epoch."""
        return self.batch_count

    @abstractmethod
    def fit_model(self, trainer: Trainer) -> None:
        """Run the training loop of `trainer`."""

    @abstractmethod
    def get_optimizer_state(self) -> tuple[Copies, dict[str, Any]]:
        """Return what a checkpoint holds of the optimizer: tensors for each of the model's, and other values."""

    @abstractmethod
    def can_restore(self, stored: StoredTensors) -> bool:
        """Return whether the optimizer state in `stored`, from any learner and number of devices, is usable."""

    @abstractmethod
    def restore_optimizer_state(self, stored: StoredTensors, epoch: int) -> None:
        """Resume the optimizer from `stored`, and the batches in `epoch`. The weights have been restored already."""

    def test_model(self, trainer: Trainer) -> Mapping[str, float] | None:
        """Run the test loop of `trainer` if anything can observe it, and return its metrics if it computed them."""
        return None

    def flush_updates(self) -> None:
        """Apply any deferred updates to the weights."""

    def build_scorer(self) -> Scorer:
        """Return the scorer of the current weights, in evaluation mode."""
        self.flush_updates()
        self.seed_torch(self.steps)
        modes = {module: module.training for module in self.model.modules()}
        try:
            return self.model.eval().build_ranking_scorer()
        finally:
            for module, mode in modes.items():
                module.training = mode

    def get_tensors(self) -> Sequence[Tensor]:
        """Return the model's stored tensors, without copying."""
        return [tensor for *_, tensor in self.model.iter_stored_tensors()]

    def pop_epoch_loss(self) -> float:
        """Return the mean loss of the epoch's batches, and start the next epoch's sum."""
        loss = self.context.replicas.sum_(self.loss_sum).item() / max(self.batch_count, 1)
        self.loss_sum.zero_()
        self.batch_count = 0
        return loss

    def seed_torch(self, step: int) -> None:
        """Key torch's random draws, such as dropout's, by `step`, so that resuming changes none."""
        device = self.context.device
        gpu_generators = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        for generator in (torch.default_generator, *gpu_generators):
            generator.manual_seed(self._first_seed + step)

    @cached_property
    def _first_seed(self) -> int:
        # Every replica computes a Loss on the whole batch, so they must draw the same numbers for it.
        rank = 0 if self.context.objective.loss else self.context.replicas.rank
        return int(create_rng(self.context.seed, "torch", rank).integers(2**62))

"""The `Learner` of the fused step, and the LightningModule through which a Trainer drives it."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from embscale.models.base import Recommender
from embscale.training.fused.bpr_step import BPRStep
from embscale.training.fused.optimizer import BlockAdam
from embscale.training.fused.step import FusedStep
from embscale.training.learner import Learner
from embscale.training.shards import Copies, StoredTensors


class FusedLearner(Learner):
    """Trains `model` with Adam at `lr` and the penalty `l2`, for `steps_per_iteration` steps per batch of Lightning's.

    An iteration of Lightning's loop costs more than a narrow model's step.
    """

    model: Recommender

    def __init__(self, model: Recommender, lr: float, l2: float = 0.0, steps_per_iteration: int = 1) -> None:
        super().__init__(model, model.context)
        self.l2, self.steps_per_iteration = l2, steps_per_iteration
        rates = {name: lr * scale for name, scale in model.scales.items()}
        self.optimizer = BlockAdam(model.weights, lr * model.table_scale, rates)
        self._bpr_step = BPRStep(model, self.optimizer) if BPRStep.supports_model(model, l2) else None

    @property
    def steps(self) -> int:
        return self.optimizer.steps

    @property
    def loop_batch_count(self) -> int:
        return 0  # the loader yields only the remaining iterations

    def begin_epoch(self, epoch: int) -> None:
        """Let the model draw what lasts for `epoch`."""
        self.model.begin_epoch(epoch)

    def step(self, ids: NDArray[np.int32]) -> Tensor:
        """Train on `ids`, (2 + k) x n node numbers, and return this replica's term of the loss."""
        if self._bpr_step and len(ids) == 3:
            return self._bpr_step.run_step(ids)
        self.seed_torch(self.steps)
        batch = self.context.build_batch(ids, self.steps, self.steps)
        self.model.begin_step(batch)
        return FusedStep(self.model, self.optimizer, batch, self.l2).run_step()

    def fit_model(self, trainer: Trainer) -> None:
        trainer.fit(_FusedModule(self))

    def flush_updates(self) -> None:
        self.optimizer.flush_updates()

    def get_optimizer_state(self) -> tuple[Copies, dict[str, Any]]:
        """Return the deferred rows as they are, so that saving a checkpoint changes no number."""
        return self._get_moments(), {"updated": self.optimizer.lazy.get_row_steps()}

    def can_restore(self, stored: StoredTensors) -> bool:
        return "updated" in stored.state

    def restore_optimizer_state(self, stored: StoredTensors, epoch: int) -> None:
        stored.copy_into(self.model.weights, self._get_moments())
        self.optimizer.lazy.restore_state(stored.state["steps"], stored.state["updated"])

    def _get_moments(self) -> Copies:
        states = self.optimizer.moments.values()
        return {"mean": [state.mean for state in states], "square": [state.square for state in states]}


class _FusedModule(LightningModule):
    """The module that the Trainer fits. Its batches are step counts, and it does not register the model."""

    def __init__(self, learner: FusedLearner) -> None:
        super().__init__()
        self.automatic_optimization = False
        self._learner, self._sampler = learner, learner.model.training_setup.sampler
        self._batches: Iterator[NDArray[np.int32]] = iter(())

    def __iter__(self) -> Iterator[int]:
        """Yield the number of steps of each remaining iteration in the epoch."""
        size = self._learner.steps_per_iteration
        remaining = self._sampler.steps_per_epoch - self._learner.batch_count
        return (min(size, remaining - start) for start in range(0, remaining, size))

    def train_dataloader(self) -> "_FusedModule":
        return self

    def configure_optimizers(self) -> None:
        return None

    def on_train_epoch_start(self) -> None:
        self._learner.begin_epoch(self.current_epoch)
        self._batches = self._sampler.iter_batches(self.current_epoch, self._learner.batch_count)

    def training_step(self, step_count: int) -> None:
        for ids in islice(self._batches, step_count):
            self._learner.loss_sum += self._learner.step(ids)
            self._learner.batch_count += 1

"""Early stopping on validation, with the history and the best epoch's weights."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from embscale.config.schema import Config
from embscale.ops.group import ProcessGroup
from embscale.ranking.evaluation import Evaluation
from embscale.runtime.errors import Diverged
from embscale.study.record import PLATEAU, VALID
from embscale.training.learner import Learner


@dataclass
class TrainingProgress:
    """A cell's progress, in plain values that a checkpoint can hold."""

    epochs: int = 0
    history: dict[str, list[float]] = field(default_factory=dict)
    """A row per validated epoch."""
    best_epoch: int = 0
    best_metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0.0
    """All the time spent so far."""
    seconds_in_epoch: float = 0.0
    """The training time since the last row of `history`."""
    epoch_values: dict[str, float] = field(default_factory=dict)
    """The latest epoch's loss and initial learning rate, for the next row of `history`."""

    @property
    def validated_epochs(self) -> int:
        """The number of the last validated epoch, counted from 1."""
        return int(self.history["epoch"][-1]) if "epoch" in self.history else len(self.history.get(VALID, ()))

    def to_record_fields(self) -> dict[str, Any]:
        """Return the values that the cell's record takes."""
        return {"epochs": self.epochs, "best_epoch": self.best_epoch, "history": self.history, "seconds": self.seconds}


class EarlyStoppingCallback(Callback):
    """Records each epoch of `learner`, keeps the best one's weights, and stops as `config.protocol` says.

    `popularity_ndcg` is the validation NDCG@20 of the popularity baseline. Where Lightning's loop has not validated an
    epoch that needs it, as under the fused step, the callback does so itself with `evaluation`.
    """

    def __init__(
        self, learner: Learner, evaluation: Evaluation, config: Config, popularity_ndcg: float, group: ProcessGroup
    ) -> None:
        self.learner, self.evaluation, self.group = learner, evaluation, group
        self.protocol, self.trainer_config, self.popularity_ndcg = config.protocol, config.trainer, popularity_ndcg
        self.progress = TrainingProgress()
        self.best: list[Tensor] = []
        """The best epoch's copy of each of the model's stored tensors."""
        self._clock = time.perf_counter()

    @property
    def patience(self) -> int:
        """The value of `protocol.patience`, or of `protocol.plateau_patience` while that applies."""
        is_on_plateau = self.progress.best_metrics.get(VALID, 0) < PLATEAU * self.popularity_ndcg
        return max(self.protocol.patience, is_on_plateau * (self.protocol.plateau_patience or 0))

    @property
    def has_stopped_improving(self) -> bool:
        progress = self.progress
        has_min_epochs = progress.epochs >= (self.trainer_config.min_epochs or 0)
        return has_min_epochs and progress.validated_epochs - progress.best_epoch >= self.patience

    def get_stop_reason(self, trainer: Trainer) -> str:
        """Return the `Record.stop_reason` after `trainer` has finished."""
        if self.has_stopped_improving:
            return "patience"
        if self.progress.epochs >= (trainer.max_epochs or math.inf):
            return "max_epochs"
        return "max_steps" if 0 <= trainer.max_steps <= self.learner.steps else "callback"

    def count_time(self, in_epoch: bool = True) -> None:
        """Add the time since the last call to the total, and to the current epoch's if `in_epoch`."""
        previous, self._clock = self._clock, time.perf_counter()
        self.progress.seconds += self._clock - previous
        self.progress.seconds_in_epoch += in_epoch * (self._clock - previous)

    def restore_best(self) -> None:
        """Copy the best epoch's weights into the model."""
        for weight, best in zip(self.learner.get_tensors(), self.best, strict=True):
            weight.copy_(best)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.best = [torch.empty_like(weight) for weight in self.learner.get_tensors()]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.count_time(in_epoch=False)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.lr_scheduler_configs and not self.learner.batch_count:  # a resumed epoch has its value
            self.progress.epoch_values["lr"] = float(trainer.optimizers[0].param_groups[0]["lr"])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.learner.flush_updates()
        self.progress.epochs += 1
        loss = self.progress.epoch_values["loss"] = self.learner.pop_epoch_loss()
        checksum = torch.stack([weight.sum().double() for weight in self.learner.get_tensors()]).sum()
        if not math.isfinite(loss + self.group.sum_(checksum).item()):
            raise Diverged(
                f"the loss or the weights were not finite in epoch {self.progress.epochs}; lower protocol.lr"
            )
        log_metrics(trainer, {"train_loss": loss}, self.learner.steps, self.progress.epochs)
        if self.progress.epochs % self.trainer_config.check_val_every_n_epoch == 0:
            self._record_validation(trainer)
            trainer.should_stop |= self.has_stopped_improving

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.progress.validated_epochs < self.progress.epochs:
            self._record_validation(trainer)

    def _record_validation(self, trainer: Trainer) -> None:
        progress, setup, monitor = self.progress, self.learner.model.training_setup, self.protocol.monitor
        if not (metrics := setup.metrics):
            users = setup.sampler.select_users("valid")
            metrics = self.evaluation.evaluate_scorer(self.learner.build_scorer(), "valid", users)
            log_metrics(trainer, metrics, self.learner.steps, progress.epochs)
        if metrics[monitor] > progress.best_metrics.get(monitor, -1):
            progress.best_epoch, progress.best_metrics = progress.epochs, metrics
            for weight, best in zip(self.learner.get_tensors(), self.best, strict=True):
                best.copy_(weight)
        self.count_time()
        row = self.progress.epoch_values | {"seconds": progress.seconds_in_epoch}
        row |= {key: metrics[key] for key in (VALID, "valid_recall@20", monitor)}
        if self.trainer_config.check_val_every_n_epoch > 1:
            row["epoch"] = progress.epochs
        for key, value in row.items():
            progress.history.setdefault(key, []).append(value)
        progress.seconds_in_epoch = 0.0


def log_metrics(trainer: Trainer, metrics: Mapping[str, float], steps: int, epochs: int) -> None:
    """Pass `metrics`, measured after `steps` and `epochs`, to the callbacks and loggers of `trainer`."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
    for logger in trainer.loggers:
        logger.log_metrics({**metrics, "epoch": epochs - 1}, steps - 1)  # Lightning counts both from 0
        logger.save()

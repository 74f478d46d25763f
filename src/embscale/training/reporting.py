"""Reporting a cell's progress to the launcher and to W&B."""

import time
from collections.abc import Callable
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer

from embscale.study.record import VALID
from embscale.tracking import WandbRun
from embscale.training.stopping import EarlyStoppingCallback
from embscale.training.worker_env import Heartbeat

_HEARTBEAT_INTERVAL_SECONDS = 0.2


class ReportingCallback(Callback):
    """Sends the progress of `stopping` to `send_heartbeat` during an epoch, and its history to `run` after each."""

    def __init__(
        self, stopping: EarlyStoppingCallback, run: WandbRun, send_heartbeat: Callable[[Heartbeat], None]
    ) -> None:
        self.stopping, self.run, self.send_heartbeat = stopping, run, send_heartbeat
        self._next_heartbeat_time = 0.0

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if (now := time.monotonic()) < self._next_heartbeat_time:
            return
        self._next_heartbeat_time = now + _HEARTBEAT_INTERVAL_SECONDS
        stopping, progress, learner = self.stopping, self.stopping.progress, self.stopping.learner
        batches_per_epoch = min(learner.model.training_setup.sampler.steps_per_epoch, trainer.num_training_batches)
        epochs = progress.epochs + min(learner.batch_count / batches_per_epoch, 1)
        last_epoch = max(progress.best_epoch + stopping.patience, progress.epochs + 1)
        last_epoch = min(last_epoch, stopping.trainer_config.max_epochs)
        self.send_heartbeat(Heartbeat(epochs, last_epoch, progress.best_metrics.get(VALID)))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.run.log_epochs(self.stopping.progress.history)

    on_train_end = on_train_epoch_end

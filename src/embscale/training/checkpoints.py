"""Saving a running cell periodically, and resuming it."""

import dataclasses
import shutil
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer

from embscale.data.sampling import BatchSampler
from embscale.study.record import VALID
from embscale.training import shards
from embscale.training.lightning import restore_loop_progress
from embscale.training.stopping import EarlyStoppingCallback, TrainingProgress

MIN_INTERVAL_SECONDS = 30
TRAINING_TO_SAVING_RATIO = 25
"""Seconds of training for each second that a checkpoint takes."""
MAX_FIRST_INTERVAL_SECONDS = 600
"""The longest time before an attempt's first checkpoint, whose cost is only an estimate."""
_ASSUMED_DISK_SPEED = 100e6  # bytes per second, until a checkpoint has been timed

PREEMPTION_EVENT = threading.Event()
"""Set when this process is about to be terminated. Its cell then saves before the next step and raises `Preempted`."""


class Preempted(BaseException):
    """The cell has stopped at a checkpoint, because `PREEMPTION_EVENT` was set in one of its processes."""


class CheckpointCallback(Callback):
    """Resumes the cell of `stopping` from `directory`, and saves it there with the state of the user's `callbacks`.

    It saves every `interval_seconds`, by default as often as its cost allows, and then calls `on_save`. It does so at
    the start of an epoch or a batch, when every other callback has seen the previous one.
    """

    def __init__(
        self,
        directory: Path,
        stopping: EarlyStoppingCallback,
        callbacks: Sequence[Callback],
        interval_seconds: float | None,
        on_save: Callable[[], None],
    ) -> None:
        self.directory, self.stopping, self.callbacks = directory, stopping, callbacks
        self.interval_seconds, self.on_save = interval_seconds, on_save
        self.learner, self.group = stopping.learner, stopping.group
        self._has_unsaved_batch = False

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for directory in sorted(self.directory.glob("step-*"), reverse=True):
            if (stored := shards.read_shards(directory)) and self._restore_checkpoint(trainer, stored):
                break
        estimate = 4 * sum(weight.nbytes for weight in self.stopping.best) / _ASSUMED_DISK_SPEED  # with 3 copies
        self._schedule_checkpoint(min(estimate, MAX_FIRST_INTERVAL_SECONDS / TRAINING_TO_SAVING_RATIO))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_due()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx > 0 and batch_idx % trainer.accumulate_grad_batches == 0:  # gradients are not saved
            self._save_if_due()
        self._has_unsaved_batch = True

    def _restore_checkpoint(self, trainer: Trainer, stored: shards.StoredTensors) -> bool:
        """Resume from `stored`. Return False, with nothing changed, if the learner cannot use its optimizer state."""
        learner, layout = self.learner, list(self.learner.model.iter_stored_tensors())
        state = _migrate_checkpoint(stored, [name for name, *_ in layout], learner.model.training_setup.sampler)
        progress = TrainingProgress(**state["progress"])
        if not learner.can_restore(stored):
            return False
        stored.copy_into(layout, {"value": learner.get_tensors(), "best": self.stopping.best})
        learner.loss_sum.fill_(state["loss_sum"] if learner.context.replicas.rank == 0 else 0)
        learner.batch_count, self.stopping.progress = state["batch_count"], progress
        learner.restore_optimizer_state(stored, progress.epochs)
        restore_loop_progress(trainer, progress.epochs, state["steps"], learner.loop_batch_count)
        for callback, callback_state in zip(self.callbacks, state.get("callbacks", ()), strict=False):
            callback.load_state_dict(callback_state)
        return True

    def _save_if_due(self) -> None:
        if not self._has_unsaved_batch:
            return
        is_due, is_preempted = time.monotonic() >= self._due_time, PREEMPTION_EVENT.is_set()
        if self.group.size > 1:  # all ranks follow the first one's clock, and any one's preemption
            flags = [int(is_due and self.group.rank == 0), int(is_preempted)]
            totals = self.group.sum_(torch.tensor(flags, device=self.learner.context.device))
            is_due, is_preempted = map(bool, totals.tolist())
        if is_due or is_preempted:
            self._save_checkpoint()
        if is_preempted:
            raise Preempted

    def _save_checkpoint(self) -> None:
        start, learner = time.monotonic(), self.learner
        self.stopping.count_time()
        copies, state = learner.get_optimizer_state()
        state |= {
            "steps": learner.steps,
            "batch_count": learner.batch_count,
            "loss_sum": learner.context.replicas.sum_(learner.loss_sum.clone()).item(),
            "progress": dataclasses.asdict(self.stopping.progress),
            "callbacks": [callback.state_dict() for callback in self.callbacks],
        }
        copies = {"value": learner.get_tensors(), "best": self.stopping.best, **copies}
        files = shards.get_shard_writers(learner.model.iter_stored_tensors(), copies, state, learner.context)
        latest = self.directory / f"step-{learner.steps:012}"
        if shards.write_shards(latest, files, self.group, learner.context.device) and self.group.rank == 0:
            for older in set(self.directory.iterdir()) - {latest}:
                shutil.rmtree(older, ignore_errors=True)
            self.on_save()
        self._has_unsaved_batch = False
        self._schedule_checkpoint(time.monotonic() - start)

    def _schedule_checkpoint(self, cost_seconds: float) -> None:
        default = max(MIN_INTERVAL_SECONDS, TRAINING_TO_SAVING_RATIO * cost_seconds)
        self._due_time = time.monotonic() + (default if self.interval_seconds is None else self.interval_seconds)


def _migrate_checkpoint(stored: shards.StoredTensors, names: Sequence[str], sampler: BatchSampler) -> dict[str, Any]:
    """Convert, in memory, a checkpoint of an earlier release whose tensors are `names`, and return its state."""
    state, shard = stored.state, stored.shards[0]
    epochs = state["progress"].setdefault("epochs", len(state["progress"]["history"].get(VALID, ())))
    state.setdefault("batch_count", state["steps"] - epochs * sampler.steps_per_epoch)
    if "pieces" not in shard:  # that of an embscale.Model
        tensors = zip(names, shard["value"], shard["best"], strict=True)
        shard["pieces"] = [{"name": name, "start": None, "value": value, "best": best} for name, value, best in tensors]
        state["optimizers"] = [shard["optimizer"]]
    return state

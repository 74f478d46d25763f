"""Training a model under Lightning's Trainer: until validation stops improving, or for a fixed number of epochs."""

import math
import tempfile
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from pytorch_lightning import Callback, LightningModule, Trainer

from embscale.data.datamodule import instantiate_datamodule
from embscale.data.dataset import Dataset
from embscale.inspection.extensions import instantiate_extensions
from embscale.models.base import Recommender
from embscale.ops.group import ProcessGroup
from embscale.ops.products import use_precision
from embscale.runtime.errors import UserError
from embscale.study.cell import Cell
from embscale.study.record import VALID
from embscale.tracking.logger import WandbRunLogger
from embscale.training import process
from embscale.training.automatic import AutomaticLearner
from embscale.training.build import build_context, build_model
from embscale.training.checkpoints import CheckpointCallback
from embscale.training.fused.learner import FusedLearner
from embscale.training.learner import Learner
from embscale.training.lightning import build_trainer
from embscale.training.plans import FixedEpochs, StudyRun
from embscale.training.reporting import ReportingCallback
from embscale.training.stopping import EarlyStoppingCallback, log_metrics
from embscale.training.weights import TrainedModel
from embscale.training.worker_env import WorkerEnv

_ITERATION_SECONDS = 0.25  # the approximate training time in one iteration of Lightning's loop, under the fused step


def build_learner(cell: Cell, data: Dataset, env: WorkerEnv, group: ProcessGroup) -> Learner:
    """Return the model of `cell` for `data` on the device of `env`, with the learner that inspection chose."""
    config = cell.config
    use_precision(config.trainer.matmul_precision)
    context = build_context(config, data, process.get_device(env), group)
    model = build_model(config, context)
    if isinstance(model, Recommender) and not config.model.footprint.unfused_reason:
        steps_per_iteration = max(int(_ITERATION_SECONDS / cell.workload.step_seconds), 1)
        return FusedLearner(model, config.protocol.lr, config.protocol.l2, steps_per_iteration)
    datamodule = instantiate_datamodule(config.dataset)
    datamodule.dataset = data
    return AutomaticLearner(model, context, datamodule)


def train_with_validation(cell: Cell, data: Dataset, env: WorkerEnv, run: StudyRun) -> TrainedModel:
    """Train `cell` on `data` from its latest checkpoint, test the best epoch, and fill in `run.record`."""
    config, record, evaluation = cell.config, run.record, run.evaluation
    learner = build_learner(cell, data, env, run.group)
    setup, is_automatic = learner.model.training_setup, isinstance(learner, AutomaticLearner)
    setup.config, setup.evaluation = record.config, evaluation
    record.optimization = "automatic" if is_automatic else "fused"
    record.optimization_reason = config.model.footprint.unfused_reason or "nothing observes single steps"
    loggers, user_callbacks = instantiate_extensions(config, cell.directory.path)
    if is_automatic and config.logger.is_wandb:
        loggers.append(WandbRunLogger(run.wandb_run))
    stopping = EarlyStoppingCallback(learner, evaluation, config, record.popular[VALID], run.group)

    def record_progress() -> None:
        with suppress(OSError):
            cell.record_status("incomplete", **stopping.progress.to_record_fields())

    checkpoints = CheckpointCallback(
        cell.directory.checkpoint, stopping, user_callbacks, config.trainer.checkpoint_seconds, record_progress
    )
    reporting = ReportingCallback(stopping, run.wandb_run, run.send_heartbeat)
    callbacks = [learner, stopping, reporting, checkpoints, *user_callbacks]
    trainer = build_trainer(config, env, cell.directory.path, callbacks, loggers)
    learner.fit_model(trainer)

    record.stop_reason = stopping.get_stop_reason(trainer)
    stopping.restore_best()
    test_metrics, test_users = learner.test_model(trainer), setup.sampler.select_users("test")
    scorer = learner.build_scorer()
    if not test_metrics or len(evaluation.user_ndcg) != sum(map(len, test_users)):  # as under `fast_dev_run`
        test_metrics = evaluation.evaluate_scorer(scorer, "test", test_users)
        log_metrics(trainer, test_metrics, learner.steps + 1, stopping.progress.epochs + 1)
    stopping.count_time()
    for name, value in stopping.progress.to_record_fields().items():
        setattr(record, name, value)
    record.metrics = {**stopping.progress.best_metrics, **test_metrics}
    return TrainedModel(learner.model.eval(), learner.context, scorer)


def train_fixed_epochs(cell: Cell, data: Dataset, env: WorkerEnv, plan: FixedEpochs) -> TrainedModel:
    """Train `cell` on `data` for `plan.epochs` in this process, whose threads and logging are restored afterwards."""
    overrides = {"max_epochs": plan.epochs, "min_epochs": None, "limit_val_batches": 0}
    with (
        process.configure_process_temporarily(env.threads, process.get_device(env)),
        tempfile.TemporaryDirectory() as directory,
    ):
        learner = build_learner(cell, data, env, ProcessGroup())
        callbacks = [learner, _FixedEpochsCallback(learner, plan.history)]
        learner.fit_model(build_trainer(cell.config, env, Path(directory), callbacks, overrides=overrides))
        return TrainedModel(learner.model.eval(), learner.context, learner.build_scorer())


class _FixedEpochsCallback(Callback):
    """Checks each epoch's loss, and replays the learning rates in `history` in place of a plateau scheduler."""

    def __init__(self, learner: Learner, history: Mapping[str, Sequence[float]]) -> None:
        self.learner, self.rates = learner, history.get("lr", ())
        self.row_epochs = history.get("epoch", range(1, len(self.rates) + 1))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for entry in trainer.lr_scheduler_configs:
            if entry.reduce_on_plateau:
                entry.strict = False  # no validation gives it a metric
                self._replay_learning_rate(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not math.isfinite(self.learner.pop_epoch_loss()):
            name = self.learner.model.training_setup.config.model.name
            raise UserError(f"the loss of {name} did not stay finite on this data")

    def _replay_learning_rate(self, trainer: Trainer) -> None:
        if (row := bisect_right(self.row_epochs, trainer.current_epoch)) < len(self.rates):
            groups = trainer.optimizers[0].param_groups
            factor = self.rates[row] / groups[0]["lr"]
            for group in groups:
                group["lr"] *= factor

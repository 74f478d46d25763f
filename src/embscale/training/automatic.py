"""The `Learner` of Lightning's automatic optimization, in which the Trainer fits the model itself."""

from collections.abc import Mapping
from typing import Any

import torch
from pytorch_lightning import LightningModule, Trainer

from embscale.data.datamodule import InteractionDataModule
from embscale.models.base import Recommender
from embscale.models.context import Context
from embscale.models.module import RecommenderModule
from embscale.training.fused.learner import FusedLearner
from embscale.training.learner import Learner
from embscale.training.shards import Copies, StoredTensors
from embscale.training.stopping import log_metrics


class AutomaticLearner(Learner):
    """Trains `model` on the loaders of `datamodule`, with every hook, optimizer and Trainer argument in effect."""

    trainer: Trainer

    def __init__(self, model: RecommenderModule, context: Context, datamodule: InteractionDataModule) -> None:
        super().__init__(model, context)
        self.datamodule = datamodule
        setup = model.training_setup
        setup.logs_train_loss = False
        # `self.log` takes a tenth of a narrow model's epoch, and only users' code can tell it from `log_metrics`.
        setup.logs_validation = setup.config.has_user_code or bool(setup.config.callbacks)

    @property
    def steps(self) -> int:
        return self.trainer.global_step

    def fit_model(self, trainer: Trainer) -> None:
        self.trainer = trainer
        trainer.fit(self.model, datamodule=self.datamodule)

    def test_model(self, trainer: Trainer) -> Mapping[str, float] | None:
        setup = self.model.training_setup
        setup.metrics = None
        trainer.test(self.model, datamodule=self.datamodule, verbose=False)
        return setup.metrics

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seed_torch(-1 - trainer.current_epoch)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self.seed_torch(self.steps * trainer.accumulate_grad_batches + batch_idx % trainer.accumulate_grad_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.seed_torch(self.steps)

    on_test_start = on_validation_start

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        setup = self.model.training_setup
        if setup.metrics and not (setup.logs_validation or trainer.sanity_checking):
            log_metrics(trainer, setup.metrics, self.steps, trainer.current_epoch + 1)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.model.training_setup.metrics = None  # they are no longer those of the weights
        self.batch_count += 1
        if outputs and "loss" in outputs:  # it is detached, and divided by the number of accumulated batches
            self.loss_sum.add_(outputs["loss"], alpha=trainer.accumulate_grad_batches / self.context.replicas.size)

    def get_optimizer_state(self) -> tuple[Copies, dict[str, Any]]:
        return {}, {
            "optimizers": [optimizer.state_dict() for optimizer in self.trainer.optimizers],
            "schedulers": [entry.scheduler.state_dict() for entry in self.trainer.lr_scheduler_configs],
            "precision": self.trainer.precision_plugin.state_dict(),
        }

    def can_restore(self, stored: StoredTensors) -> bool:
        # The state of an arbitrary optimizer cannot be redistributed over another number of devices.
        return "updated" in stored.state or len(stored.shards) == self.context.columns.size

    def restore_optimizer_state(self, stored: StoredTensors, epoch: int) -> None:
        if "updated" in stored.state:
            self._restore_fused_adam(stored)
        else:
            state = stored.shards[self.context.columns.rank]["state"]
            for optimizer, values in zip(self.trainer.optimizers, state["optimizers"], strict=True):
                optimizer.load_state_dict(values)
            for entry, values in zip(self.trainer.lr_scheduler_configs, state.get("schedulers", ()), strict=False):
                entry.scheduler.load_state_dict(values)
            self.trainer.precision_plugin.load_state_dict(state.get("precision", {}))
        self.datamodule.resume_position = epoch, self.batch_count

    def _restore_fused_adam(self, stored: StoredTensors) -> None:
        """Convert the fused step's state, with its deferred rows, into that of `torch.optim.Adam`."""
        assert isinstance(self.model, Recommender)
        (optimizer,) = self.trainer.optimizers
        for group, lr in zip(optimizer.param_groups, stored.state.get("rates", ()), strict=False):
            group["lr"] = lr  # as a callback had set it under an earlier release
        fused = FusedLearner(self.model, optimizer.param_groups[0]["lr"] / self.model.table_scale)
        fused.restore_optimizer_state(stored, 0)
        fused.flush_updates()
        for weight, moments in fused.optimizer.moments.items():
            step = torch.full((), stored.state["steps"], dtype=torch.float32, device=weight.device)
            optimizer.state[weight] = {"step": step, "exp_avg": moments.mean, "exp_avg_sq": moments.square}

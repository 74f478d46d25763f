"""The LightningModule that every trained model derives from."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from embscale.config.schema import Config
from embscale.data.datamodule import InteractionBatch
from embscale.data.sampling import BatchSampler
from embscale.models.context import Context
from embscale.models.losses import compute_bpr_losses
from embscale.models.objectives import Objective
from embscale.models.optimization import build_optimizer, build_scheduler
from embscale.models.weights import NamedTensor
from embscale.ops.group import ProcessGroup
from embscale.ranking.evaluation import Evaluation, Part
from embscale.ranking.scorer import Scorer
from embscale.runtime.errors import UserError


@dataclass
class TrainingSetup:
    """A model's configuration and evaluation state, in one attribute so that a subclass's names cannot collide."""

    config: Config
    sampler: BatchSampler
    """The source of the model's batches, which the DataModule reads."""
    objective: Objective
    is_sharded: bool
    """Whether the Trainer's devices divide the columns instead of the batch."""
    logs_train_loss: bool = True
    """Whether the model logs `train_loss`. The launcher logs it instead, exactly also after a resume."""
    logs_validation: bool = True
    """Whether the model passes the `valid_*` metrics to `self.log`."""
    loss_sum: Tensor | float = 0.0
    batch_count: int = 0
    """The number of the epoch's batches whose losses are in `loss_sum`."""
    evaluation: Evaluation | None = None
    scorer: Scorer | None = None
    """The scorer of the validation or test pass in progress."""
    metrics: dict[str, float] | None = None
    """The results of the latest validation or test pass."""


class RecommenderModule(LightningModule, ABC):
    """Training, full-ranking evaluation and optimizers for a model, under any Trainer.

    The steps do all the necessary work, so a subclass may override any `on_*` hook without calling `super()`.
    """

    samples_per_triple: ClassVar[int] = 1
    """How many of `protocol.batch_size` a (user, positive, negative) triple takes up."""
    n_negatives: int = 1
    """The negatives per positive, unless `protocol.negatives` is above 1."""
    training_setup: TrainingSetup

    @classmethod
    def from_config(cls, config: Config, context: Context, arguments: Mapping[str, Any]) -> Self:
        """Return a model with initial weights that is ready for a Trainer.

        Args:
            config: The settings of the protocol, the optimizer and the scheduler.
            context: The data, with any injected noise, and the layout on devices.
            arguments: The constructor's validated settings.
        """
        model, protocol, loss = cls._call_constructor(context, arguments), config.protocol, context.objective.loss
        model.add_module("configured_loss", loss)
        model.to(context.device)
        if protocol.negatives > 1:
            model.n_negatives = protocol.negatives
        samples_per_triple = 1 if loss and loss.replaces_sample_losses else model.samples_per_triple
        batch_size = max(protocol.get_batch_size(len(context.data.clean_train)) // samples_per_triple, 1)
        sampler = BatchSampler(context.data, context.seed, batch_size, model.n_negatives, protocol.valid_users)
        model.training_setup = TrainingSetup(config, sampler, context.objective, context.columns.size > 1)
        return model

    @classmethod
    @abstractmethod
    def _call_constructor(cls, context: Context, arguments: Mapping[str, Any]) -> Self:
        """Call the constructor."""

    @abstractmethod
    def compute_replica_loss(
        self, batch: InteractionBatch, replicas: ProcessGroup, step: int, optimizer_step: int
    ) -> Tensor:
        """Return this replica's term of the loss of the whole `batch`, after `step` batches and `optimizer_step`s."""

    @abstractmethod
    def build_ranking_scorer(self) -> Scorer:
        """Return the scorer of the current weights."""

    @abstractmethod
    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups, each with its `lr`."""

    def compute_diagnostic_losses(self, scores: Tensor) -> Tensor:
        """Return the per-sample losses for a cell's diagnostics, from 2 x n `scores` of positives and negatives."""
        return compute_bpr_losses(scores)

    def iter_stored_tensors(self) -> Iterator[NamedTensor]:
        """Yield the dense tensors that a checkpoint holds, in a fixed order and without copying."""
        for name, value in self.state_dict().items():
            if isinstance(value, Tensor) and value.layout == torch.strided:
                yield name, None, value

    def training_step(self, batch: InteractionBatch, batch_idx: int) -> Tensor:
        """Return the differentiable loss of `batch`. Under DDP each rank gets the whole batch and takes its slice."""
        trainer, replicas = self._find_trainer(), self._get_replicas()
        step = optimizer_step = batch_idx
        if trainer:
            if replicas.size > 1 and isinstance(getattr(trainer.train_dataloader, "sampler", None), DistributedSampler):
                raise UserError("the model splits each batch among the ranks: pass use_distributed_sampler=False")
            optimizer_step, accumulation = trainer.global_step, trainer.accumulate_grad_batches
            step = optimizer_step * accumulation + batch_idx % accumulation
        loss = self.compute_replica_loss(batch, replicas, step, optimizer_step)
        return loss if replicas.size == 1 else loss * replicas.size  # DDP averages the ranks' gradients

    def validation_step(self, batch: Tensor, batch_idx: int) -> None:
        """Rank all items for the users in `batch`. The last batch logs the `valid_*` metrics."""
        counts = self.trainer.num_sanity_val_batches if self.trainer.sanity_checking else self.trainer.num_val_batches
        self._rank_users("valid", batch, batch_idx, counts[0])

    def test_step(self, batch: Tensor, batch_idx: int) -> None:
        """Rank all items for the users in `batch`. The last batch logs the `test_*` metrics."""
        self._rank_users("test", batch, batch_idx, self.trainer.num_test_batches[0])

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Collect the batch's loss. Calling `self.log` at every step would slow a narrow model by a quarter."""
        if self.training_setup.logs_train_loss and outputs and "loss" in outputs:
            setup = self.training_setup
            setup.loss_sum, setup.batch_count = setup.loss_sum + outputs["loss"].detach(), setup.batch_count + 1

    def on_train_epoch_end(self) -> None:
        """Log the epoch's mean `train_loss`."""
        if (setup := self.training_setup).batch_count:
            mean = setup.loss_sum * (self.trainer.accumulate_grad_batches / setup.batch_count)
            setup.loss_sum, setup.batch_count = 0.0, 0
            self.log("train_loss", mean, sync_dist=True)

    def configure_optimizers(self) -> Any:
        """Return the config's `optimizer`, with its `scheduler` if it has one."""
        if not hasattr(self, "training_setup"):
            raise UserError(f"create {type(self).__name__} with embscale.build_model(config, datamodule) to train it")
        config, trainer = self.training_setup.config, self._find_trainer()
        # Lightning refuses to clip a fused optimizer's gradients under mixed precision.
        can_fuse = not (trainer and trainer.gradient_clip_val and "mixed" in trainer.precision)
        optimizer = build_optimizer(config, self.get_parameter_groups(), can_fuse)
        if not config.scheduler.target:
            return optimizer
        validation_interval = (trainer and trainer.check_val_every_n_epoch) or 1
        return {"optimizer": optimizer, "lr_scheduler": build_scheduler(config, optimizer, validation_interval)}

    def _rank_users(self, part: Part, users: Tensor, batch_index: int, batch_count: float) -> None:
        setup, replicas = self.training_setup, self._get_replicas()
        # The metrics' state outlives Lightning's inference mode, and autocast would round the scores.
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            evaluation = setup.evaluation
            if not evaluation or (evaluation.replicas, evaluation.device) != (replicas, self.device):
                evaluation = Evaluation(setup.sampler.data, setup.config.protocol.top_k, replicas, self.device)
                setup.evaluation = evaluation
            if batch_index == 0 or not setup.scorer:
                setup.scorer = self.build_ranking_scorer()
            evaluation.add_users(setup.scorer, part, users.cpu().numpy())
            if batch_index + 1 < batch_count:
                return
            setup.scorer, setup.metrics = None, evaluation.compute_metrics(part)
        if part == "test" or setup.logs_validation:
            self.log_dict(setup.metrics, batch_size=1, sync_dist=True)

    def _get_replicas(self) -> ProcessGroup:
        trainer = self._find_trainer()
        if not trainer or self.training_setup.is_sharded:
            return ProcessGroup()
        return ProcessGroup(trainer.global_rank, trainer.world_size)

    def _find_trainer(self) -> Trainer | None:
        try:
            return self.trainer
        except RuntimeError:  # none is attached
            return None

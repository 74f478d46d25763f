"""`embscale.Model`: a recommender in ordinary PyTorch."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from pytorch_lightning import seed_everything
from torch import Tensor

from embscale.config.schema import Config
from embscale.data.datamodule import InteractionBatch
from embscale.models.context import Context
from embscale.models.module import RecommenderModule
from embscale.models.vectors import check_vector_shapes
from embscale.ops.group import ProcessGroup
from embscale.ranking.scorer import Scorer
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError


class Model(RecommenderModule):
    """A model that sees whole tables, and so is correct at any width. It defines `embed` and `loss`.

    Its constructor takes `data` (with `n_users`, `n_items` and the `train` pairs), `dim`, and then its own settings,
    which are validated against their annotations before a sweep starts.
    """

    protocol_lr: float
    """The learning rate that the protocol specifies at this width. It is set after the constructor has run."""

    @abstractmethod
    def embed(self) -> tuple[Tensor, Tensor]:
        """Return the vectors of all users and of all items. A score is the dot product of two rows."""

    @abstractmethod
    def loss(self, batch: InteractionBatch) -> Tensor:
        """Return the mean loss of `batch`, or the loss of each of its n samples, which most `loss=` options need."""

    @classmethod
    def from_config(cls, config: Config, context: Context, arguments: Mapping[str, Any]) -> Self:
        model = super().from_config(config, context, arguments)
        model.protocol_lr = config.protocol.lr * (context.init_dim / context.dim) ** 0.5
        return model

    @classmethod
    def _call_constructor(cls, context: Context, arguments: Mapping[str, Any]) -> Self:
        seed_everything(context.seed % 2**32, verbose=False)
        empty = Pairs.create_empty(context.data.n_users)
        constructor: Any = cls
        model: Self = constructor(
            replace(context.data, valid=empty, test=empty, cold_start=None, held_out={}), dim=context.dim, **arguments
        )
        return model

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters()), "lr": self.protocol_lr}]

    def compute_replica_loss(
        self, batch: InteractionBatch, replicas: ProcessGroup, step: int, optimizer_step: int
    ) -> Tensor:
        objective, config, size = self.training_setup.objective, self.training_setup.config, len(batch.users)
        local_slice = replicas.get_shard_slice(size)
        local_size = local_slice.stop - local_slice.start
        if local_size < size:  # a replica with no sample still needs gradients, so it takes one with a weight of 0
            batch = InteractionBatch(*(ids[local_slice] if local_size else ids[:1] for ids in batch))
        scores = None if objective.loss is None else self._compute_batch_scores(batch)
        if objective.loss and objective.loss.replaces_sample_losses:
            losses = torch.zeros(len(batch.users), device=self.device)
        else:
            losses = self.loss(batch)
        if losses.ndim == 0 and objective.save_ratio == 1 and objective.loss is None:
            return losses if local_size == size else losses * (local_size / size)
        if losses.shape != batch.users.shape:
            expected = "one number, or one" if config.loss.name == "default" else "one number"
            raise UserError(
                f"loss of model {config.model.name} must return {expected} per sample for loss={config.loss.name}; "
                f'got the shape {[*losses.shape]}. PyTorch\'s losses do so with reduction="none"'
            )
        scores = None if scores is None else scores[:, :local_size]
        return objective.reduce_losses(losses[:local_size], scores, size, optimizer_step, replicas, "mean")

    @torch.no_grad()
    def build_ranking_scorer(self) -> Scorer:
        if self._get_replicas().size > 1:  # buffers such as running means differ by replica; all take the first's
            for buffer in self.buffers():
                if buffer.layout == torch.strided:
                    torch.distributed.broadcast(buffer, 0)
        (users, items), data = self.embed(), self.training_setup.sampler.data
        check_vector_shapes(users.shape, items.shape, data, f"embed of model {self.training_setup.config.model.name}")
        return Scorer([torch.cat([users, items]).detach().float()], data.n_users)

    def _compute_batch_scores(self, batch: InteractionBatch) -> Tensor:
        users, items = self.embed()
        return (users[batch.users] * items[torch.cat([batch.positives[None], batch.negatives.T])]).sum(-1)

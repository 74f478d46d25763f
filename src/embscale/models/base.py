"""Block models: a model defines what one block of columns computes, and the loss of the sums over all blocks.

Under automatic optimization `training_step` combines the two into an ordinary differentiable loss. The fused step in
`training/fused/` calls the same two methods.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from embscale.data.datamodule import InteractionBatch
from embscale.models.batch import Batch
from embscale.models.collectives import sum_over_columns
from embscale.models.context import Context
from embscale.models.losses import compute_bpr_losses
from embscale.models.module import RecommenderModule
from embscale.models.objectives import Reduction
from embscale.models.weights import Block, Columns, NamedTensor, Parts, Sums, Weights
from embscale.ops import tiling
from embscale.ops.group import ProcessGroup
from embscale.ops.init import Initializer
from embscale.ops.products import set_bfloat16_products
from embscale.ranking.scorer import Scorer
from embscale.runtime import threads
from embscale.runtime.errors import UserError

__all__ = ["Batch", "Block", "Context", "Embeddings", "Parts", "Recommender", "Sums"]


class Recommender(RecommenderModule):
    """A block model. It declares its weights and defines `block_sums`, `loss` and `embed`.

    Its constructor takes the context and then its settings, which are validated against their annotations before a
    sweep starts.
    """

    reduction: ClassVar[Reduction] = "mean"
    lr_multiplier: ClassVar[float] = 1.0
    """Under a scaled protocol, a further factor on the tables' initial values and learning rate."""
    unscaled: ClassVar[Collection[str]] = ()
    """The wide weights that multiply two rows. A sum over columns keeps its size when two factors of each term shrink
    by sqrt(base_dim / dim), so tables and all other wide weights do, in their initial values and learning rates."""

    def __init__(
        self,
        context: Context,
        tables: Mapping[str, tuple[Initializer, Initializer]],
        wide: Mapping[str, Initializer] | None = None,
        head: Mapping[str, tuple[Initializer, int]] | None = None,
    ) -> None:
        """Create the parameters, which `self.weights` gives by name.

        Args:
            context: The data, width, seed and layout.
            tables: The initializers of each table's user rows and item rows.
            wide: The initializer of each other weight whose last axis has `dim` columns.
            head: The initializer of each remaining weight, and the length of its last axis.
        """
        super().__init__()
        self.context = context
        seed, dim, wide, head = context.seed, context.dim, wide or {}, head or {}
        columns = tiling.split_slice(context.columns.get_shard_slice(dim), context.tile)
        shrink = math.sqrt(context.init_dim / dim)
        self.table_scale = shrink * self.lr_multiplier if context.base_dim else 1.0
        """The factor on the tables' learning rate."""
        self.scales = {name: shrink if name in wide and name not in self.unscaled else 1.0 for name in (*wide, *head)}
        """The factor on each other weight's learning rate."""

        def draw_table(name: str, block: slice) -> Tensor:
            values = torch.empty(context.nodes, block.stop - block.start)
            users, items = (init.scale_by(self.table_scale * context.init_scale) for init in tables[name])
            users.draw_weights(seed, f"{name}.users", dim, block, out=values[: context.data.n_users])
            items.draw_weights(seed, f"{name}.items", dim, block, out=values[context.data.n_users :])
            return values

        def draw_wide_weight(name: str, block: slice) -> Tensor:
            return wide[name].scale_by(self.scales[name]).draw_weights(seed, name, dim, block)

        def to_parameter(values: Tensor) -> Tensor:
            return nn.Parameter(values.to(context.device, context.dtype))

        self.weights = Weights(
            columns,
            {name: [to_parameter(draw_table(name, block)) for block in columns] for name in tables},
            {name: [to_parameter(draw_wide_weight(name, block)) for block in columns] for name in wide},
            {name: to_parameter(init.draw_weights(seed, name, width)) for name, (init, width) in head.items()},
        )
        self.declared_weights = nn.Module()
        for name, block, weight in self.weights:
            key = f"{name}_{block.start}" if block and len(columns) > 1 else name
            setattr(self.declared_weights, key.replace(".", "_"), weight)
        self._prepared_epoch: int | None = None
        self._latest_scores: Tensor | None = None

    @abstractmethod
    def block_sums(self, block: Block, batch: Batch) -> Parts:
        """Return the term that `block` adds to each of the sums from which the loss of `batch` is computed."""

    @abstractmethod
    def loss(self, sums: Sums, batch: Batch) -> Tensor:
        """Return this replica's term of the loss of `batch`, from the `sums` over all columns."""

    @abstractmethod
    def embed(self, block: Block) -> Tensor:
        """Return this `block` of every node's final embedding."""

    def sample_losses(self, scores: Tensor) -> Tensor:
        """Return the loss per sample, from the 2 x n `scores` of positives and negatives. The default is BPR's."""
        if self.context.objective.loss:
            self._latest_scores = scores
        return compute_bpr_losses(scores)

    def begin_epoch(self, epoch: int) -> None:
        """Draw whatever lasts for `epoch`."""

    def begin_step(self, batch: Batch) -> None:
        """Compute whatever the blocks share for `batch`."""

    @torch.no_grad()
    def scorer(self) -> Scorer:
        """Return the scorer of the current weights. By default a score is the dot product of two final embeddings."""
        context, blocks = self.context, list(self.weights.iter_blocks())
        shards = threads.split_tasks(blocks, threads.count_shards(len(blocks), context.device))
        by_shard = threads.run_shards(lambda shard: [self.embed(block).detach() for block in shard], shards)
        embeddings = [block for shard in by_shard for block in shard]
        vectors = context.objective.get_ranking_vectors(embeddings, context.columns)
        return Scorer(vectors, context.data.n_users, context.columns)

    def reduce(self, losses: Tensor, batch: Batch, scores: Tensor | None = None) -> Tensor:
        """Return this replica's term of the mean or sum of per-sample `losses`, as the `loss` settings define it.

        An `embscale.Loss` also needs the 2 x n `scores`. They default to those that `Recommender.sample_losses` got.
        """
        context = self.context
        if context.objective.loss:
            scores, self._latest_scores = self._latest_scores if scores is None else scores, None
            if scores is None:
                raise UserError(
                    f"{type(self).__name__}.loss must call self.reduce(losses, batch, scores) for this loss"
                )
            scores = batch.group_by_positive(scores)
        losses, size = batch.group_by_positive(losses), batch.size // batch.negative_count
        return context.objective.reduce_losses(
            losses, scores, size, batch.optimizer_step, context.replicas, self.reduction
        )

    def compute_l2_factors(self, batch: Batch, l2: float) -> Tensor:
        """Return the factor of L2 on each of `batch.nodes`: `l2` per sample that names it, reduced as the loss is."""
        context = self.context
        indices = batch.all_indices[: context.objective.ids_per_sample].ravel()
        counts = np.bincount(indices, minlength=context.nodes if batch.nodes is None else len(batch.nodes))
        factors = counts * (l2 / batch.size if self.reduction == "mean" else l2)
        return torch.from_numpy(factors).to(context.dtype).to(context.device, non_blocking=True)

    def compute_block_loss(self, batch: Batch, l2: float = 0.0) -> Tensor:
        """Return this replica's term of the loss of `batch` for autograd, with the penalty `l2` on the batch's rows."""
        self.begin_step(batch)
        context, parts = self.context, [self.block_sums(block, batch) for block in self.weights.iter_blocks()]
        sums = {name: self._combine_parts([part[name] for part in parts]) for name in parts[0]}
        loss = self.loss(sums, batch)
        if not l2:
            return loss
        tables = (
            block.table(name, batch.nodes) for block in self.weights.iter_blocks() for name in self.weights.tables
        )
        squares = torch.stack([torch.linalg.vecdot(rows, rows) for rows in tables]).sum(0)
        penalty = squares @ self.compute_l2_factors(batch, l2) / (2 * context.replicas.size)
        return loss + sum_over_columns(penalty, context.columns)

    def compute_replica_loss(
        self, batch: InteractionBatch, replicas: ProcessGroup, step: int, optimizer_step: int
    ) -> Tensor:
        if replicas != self.context.replicas:
            self.context = replace(self.context, replicas=replicas)
        context, config = self.context, self.training_setup.config
        if self._prepared_epoch != self.current_epoch:  # a resumed epoch has no `on_train_epoch_start`
            self._prepared_epoch = self.current_epoch
            self.begin_epoch(self.current_epoch)
        # The kernels take no 16-bit tensors, so autocast is replaced by bfloat16 in the large matrix products.
        is_mixed = torch.is_autocast_enabled(context.device.type)
        set_bfloat16_products(is_mixed or config.trainer.matmul_precision == "bfloat16")
        with torch.autocast(context.device.type, enabled=False) if is_mixed else nullcontext():
            block_batch = context.build_batch(batch.to_node_ids(context.data.n_users), step, optimizer_step)
            return self.compute_block_loss(block_batch, config.protocol.l2)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Leave `batch` on the host, where the step builds its indices."""
        return batch

    def build_ranking_scorer(self) -> Scorer:
        return self.scorer()

    def compute_diagnostic_losses(self, scores: Tensor) -> Tensor:
        return self.sample_losses(scores)

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        lr, weights = self.training_setup.config.protocol.lr, self.weights
        tables = [block for blocks in weights.tables.values() for block in blocks]
        others = {**weights.wide, **{name: [weight] for name, weight in weights.head.items()}}
        groups: list[dict[str, Any]] = [{"name": "tables", "params": tables, "lr": lr * self.table_scale}]
        groups += [{"name": name, "params": blocks, "lr": lr * self.scales[name]} for name, blocks in others.items()]
        if undeclared := self.get_undeclared_parameters():
            groups.append({"name": "undeclared", "params": undeclared, "lr": lr})
        return groups

    def get_undeclared_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters outside `self.weights`: those of a subclass's modules or of the loss."""
        declared = set(self.declared_weights.parameters())
        return [weight for weight in self.parameters() if weight.requires_grad and weight not in declared]

    def iter_stored_tensors(self) -> Iterator[NamedTensor]:
        yield from ((name, block, weight.detach()) for name, block, weight in self.weights)
        yield from (entry for entry in super().iter_stored_tensors() if not entry[0].startswith("declared_weights."))

    @classmethod
    def _call_constructor(cls, context: Context, arguments: Mapping[str, Any]) -> Self:
        return cls(context, **arguments)

    def _combine_parts(self, parts: list[Any]) -> Tensor:
        if isinstance(parts[0], Columns):  # a copy also of one block, since the loss may overwrite it
            return torch.cat([part.values for part in parts], 1)
        return sum_over_columns(sum(parts[1:], parts[0]), self.context.columns)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keep `weights` and `context` consistent with the parameters when `to`, `cuda` or `double` converts those."""
        super()._apply(fn, recurse)
        parameters, old, context = self.declared_weights.parameters(), self.weights, self.context
        tables: Any
        wide: Any
        tables, wide = ({name: [next(parameters) for _ in old.columns] for name in n} for n in (old.tables, old.wide))
        self.weights = Weights(old.columns, tables, wide, {name: next(parameters) for name in old.head})
        weight = next(self.declared_weights.parameters())
        if (weight.device, weight.dtype) != (context.device, context.dtype):
            few_rows = context.few_rows and weight.is_cpu  # finding a batch's neighbours in a graph is host code
            self.context = replace(context, device=weight.device, dtype=weight.dtype, few_rows=few_rows)
            self._prepared_epoch = None
        return self


class Embeddings(Recommender):
    """A block model that only computes embeddings, and so can also be trained with `loss=softmax`."""

    @abstractmethod
    def batch_rows(self, block: Block, batch: Batch) -> Tensor:
        """Return this `block` of the final embeddings of `batch.nodes`."""

    def block_sums(self, block: Block, batch: Batch) -> Parts:
        return self.context.objective.block_sums(self.batch_rows(block, batch), batch)

    def loss(self, sums: Sums, batch: Batch) -> Tensor:
        losses = self.context.objective.compute_losses(sums, batch, self.sample_losses)
        return self.reduce(losses, batch, sums["scores"])

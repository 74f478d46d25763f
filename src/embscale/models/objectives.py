"""Objectives: how the `loss` settings turn a batch's scores into one loss, whatever the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from embscale.models.batch import Batch
from embscale.models.collectives import gather_samples
from embscale.models.losses import Loss, select_kept_samples
from embscale.models.weights import Parts, Sums
from embscale.ops.group import ProcessGroup
from embscale.ops.products import apply_linear
from embscale.ops.scores import pair_scores
from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng

SampleLosses = Callable[[Tensor], Tensor]
"""A function from the 2 x n scores of positives and negatives to their losses."""
Reduction = Literal["mean", "sum"]

_MIN_SQUARED_NORM = 1e-24  # the square of the eps of torch.nn.functional.normalize


@dataclass(frozen=True)
class Objective:
    """The model's loss per sample, reduced over the batch.

    With a `save_ratio` below 1 it is `loss=drop`, which keeps that fraction of the samples: those with the lowest
    losses if `get_low`, else those with the highest. With a `loss`, that module does the reduction.
    """

    save_ratio: float = 1.0
    get_low: bool = True
    loss: Loss | None = None

    ids_per_sample: ClassVar[int] = 3
    """How many of a sample's user, positive and negative are used."""

    def draw_shared_negatives(self, seed: int, step: int, n_items: int) -> NDArray[np.int64] | None:
        """Return the items that all samples of `step` share as negatives, or None if each has its own."""
        return None

    def block_sums(self, rows: Tensor, batch: Batch) -> Parts:
        """Return the terms of the sums for `compute_losses`, from one block of the embeddings of `batch.nodes`."""
        return {"scores": pair_scores(rows, batch.triples)}

    def compute_losses(self, sums: Sums, batch: Batch, sample_losses: SampleLosses) -> Tensor:
        """Return the loss of each of this replica's samples, by default the model's `sample_losses`."""
        return sample_losses(sums["scores"])

    def get_ranking_vectors(self, blocks: list[Tensor], columns: ProcessGroup) -> list[Tensor]:
        """Return the vectors whose dot products are the scores, from `blocks` of the final embeddings."""
        return blocks

    def reduce_losses(
        self, losses: Tensor, scores: Tensor | None, size: int, step: int, replicas: ProcessGroup, reduction: Reduction
    ) -> Tensor:
        """Return this replica's term of the whole batch's loss.

        Args:
            losses: The loss per sample. The last axis runs over this replica's positives.
            scores: The scores that go with them. Only `self.loss` needs them.
            size: The number of positives on all replicas.
            step: The number of optimizer steps so far.
            replicas: The devices that divide the batch.
            reduction: Whether the model's loss is a mean or a sum over samples.
        """
        sample_count = losses.shape[:-1].numel() * size
        if self.loss is not None:
            assert scores is not None
            mean = self.loss(gather_samples(scores, size, replicas), gather_samples(losses, size, replicas), step)
            if not isinstance(mean, Tensor) or mean.ndim or not mean.requires_grad:
                raise UserError(
                    f"forward of {type(self.loss).__name__} must return the batch's mean as one differentiable number"
                )
            return mean * ((1 if reduction == "mean" else sample_count) / replicas.size)
        if (kept_count := self.count_kept_samples(sample_count)) < sample_count:
            is_kept = self.get_kept_mask(gather_samples(losses.detach(), size, replicas))
            losses = losses * is_kept[..., replicas.get_shard_slice(size)]
        return losses.sum() / kept_count if reduction == "mean" else losses.sum()

    def get_kept_mask(self, losses: Tensor) -> Tensor:
        """Return the mask of the samples that `loss=drop` keeps, given a whole batch's `losses`."""
        return select_kept_samples(losses, losses.numel() - self.count_kept_samples(losses.numel()), self.get_low)

    def count_kept_samples(self, sample_count: int) -> int:
        """Return how many of `sample_count` samples `loss=drop` keeps."""
        return max(int(sample_count * self.save_ratio), 1)


@dataclass(frozen=True, kw_only=True)
class Softmax(Objective):
    """`loss=softmax`: the cross-entropy of each positive among uniform negatives that the batch shares, on cosines."""

    negatives: int
    temperature: float

    ids_per_sample = 2

    def draw_shared_negatives(self, seed: int, step: int, n_items: int) -> NDArray[np.int64]:
        return create_rng(seed, "shared_negatives", step).choice(n_items, min(self.negatives, n_items), replace=False)

    def block_sums(self, rows: Tensor, batch: Batch) -> Parts:
        assert batch.shared_negatives
        users, negatives, _, row_indices = batch.shared_negatives
        gathered = rows.index_select(0, row_indices)
        return {
            "scores": pair_scores(rows, batch.triples),
            "squares": torch.linalg.vecdot(gathered, gathered),
            "negatives": apply_linear(gathered[users], gathered[negatives]),
        }

    def compute_losses(self, sums: Sums, batch: Batch, sample_losses: SampleLosses) -> Tensor:
        assert batch.shared_negatives
        users, negatives, (user, positive), _ = batch.shared_negatives
        scales = sums["squares"].clamp(_MIN_SQUARED_NORM).rsqrt()
        user_scales = scales[users] / self.temperature
        logsumexp_by_user = (sums["negatives"] * user_scales[:, None] * scales[negatives]).logsumexp(1)
        return -F.logsigmoid(sums["scores"][0] * user_scales[user] * scales[positive] - logsumexp_by_user[user])

    def get_ranking_vectors(self, blocks: list[Tensor], columns: ProcessGroup) -> list[Tensor]:
        squares = columns.sum_(torch.stack([torch.linalg.vecdot(block, block) for block in blocks]).sum(0))
        scales = squares.clamp_(_MIN_SQUARED_NORM).rsqrt_()[:, None]
        return [block * scales for block in blocks]

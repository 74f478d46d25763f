"""`embscale.Loss`, and the built-in losses that use its interface."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor, nn

from embscale.config.section import NonNegative, NonNegativeInt, Rate


class Loss(nn.Module, ABC):
    """A loss for any trained model. Its constructor's arguments are the further keys of its YAML file."""

    replaces_sample_losses: ClassVar[bool] = False
    """Whether `forward` computes a pairwise loss from `scores` alone, and ignores `sample_losses`."""

    @abstractmethod
    def forward(self, scores: Tensor, sample_losses: Tensor, step: int) -> Tensor:
        """Return the mean loss of a batch of n positives with k negatives each. Under DDP it gets the whole batch.

        Args:
            scores: (1 + k) x n: the positives' scores, then the negatives'.
            sample_losses: The model's loss per sample. A pairwise model gives n, or k x n if k > 1. A pointwise
                model gives the shape of `scores`.
            step: The number of optimizer steps so far.
        """


BPR_EPSILON = 1e-10
"""The term that keeps the logarithm in BPR's loss finite."""


def compute_bpr_losses(scores: Tensor) -> Tensor:
    """Return BPR's loss of each pair, from the 2 x n `scores` of positives and negatives."""
    positive, negative = scores
    return -torch.log(BPR_EPSILON + torch.sigmoid(positive - negative))


def select_kept_samples(losses: Tensor, drop_count: int, drop_highest: bool = True) -> Tensor:
    """Return a mask of the shape of `losses` that is false at the `drop_count` highest, or lowest, of them."""
    dropped = losses.flatten().topk(drop_count, largest=drop_highest, sorted=False).indices
    return losses.new_ones(losses.numel(), dtype=torch.bool).index_fill_(0, dropped, False).view(losses.shape)


class PairwiseLoss(Loss):
    """`loss=bpr`: BPR's loss in place of the model's, as the paper's appendix D.1 implies for NeuMF."""

    replaces_sample_losses = True

    def forward(self, scores: Tensor, sample_losses: Tensor, step: int) -> Tensor:
        negatives = scores[1:]
        return compute_bpr_losses(torch.stack([scores[0].expand_as(negatives), negatives])).mean()


class TruncatedLoss(Loss):
    """`loss=truncated`: T-CE (Wang et al., 2021), which drops the positive samples with the highest losses.

    The dropped fraction of the batch rises linearly from 0 to `drop_rate` over `warmup_steps` optimizer steps.
    """

    def __init__(self, drop_rate: Rate, warmup_steps: NonNegativeInt) -> None:
        super().__init__()
        self.drop_rate, self.warmup_steps = drop_rate, warmup_steps

    def forward(self, scores: Tensor, sample_losses: Tensor, step: int) -> Tensor:
        rate = self.drop_rate * (step / self.warmup_steps if step < self.warmup_steps else 1)
        sample_count = sample_losses.numel()
        is_pointwise = sample_losses.shape == scores.shape
        droppable = sample_losses[0] if is_pointwise else sample_losses  # a sampled negative is never noise
        drop_count = min(sample_count - max(int((1 - rate) * sample_count), 1), droppable.numel())
        total = (droppable * select_kept_samples(droppable.detach(), drop_count)).sum()
        return (total + sample_losses[1:].sum() if is_pointwise else total) / (sample_count - drop_count)


class ReweightedLoss(Loss):
    """`loss=reweighted`: R-CE (Wang et al., 2021), which weights each sample by its label's probability to `beta`."""

    def __init__(self, beta: NonNegative) -> None:
        super().__init__()
        self.beta = beta

    def forward(self, scores: Tensor, sample_losses: Tensor, step: int) -> Tensor:
        weights = torch.exp(-self.beta * sample_losses.detach())  # a cross-entropy is -log(probability)
        return (weights * sample_losses).mean()

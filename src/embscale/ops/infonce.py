"""InfoNCE against all nodes, computed in slices, with the gradient in the same pass."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from embscale.ops import tiling
from embscale.ops.attention import compute_attention
from embscale.ops.group import ProcessGroup
from embscale.ops.products import multiply_matrices
from embscale.ops.transfer import upload_arrays
from embscale.runtime import threads

_TINY = 1e-12  # as in torch.nn.functional.normalize
_ANCHORS_BY = 32
_LN2 = math.log(2)  # the logits are taken to base 2, as a CPU's exp2 is over four times as fast as its exp

Parts = Iterator[tuple[slice, Tensor, Tensor]]
"""Slices of a contrast's anchors, each with its loss and its unit vectors' gradient. By the last, the candidates have
been overwritten with their gradient."""


class Contrast(NamedTuple):
    """Anchors that each have one positive in a range of candidates. A repeated anchor appears once, with its count."""

    anchors: slice
    candidates: slice
    targets: Tensor
    """The index of each anchor's positive within the range of candidates, in ascending order."""
    counts: Tensor


def build_contrasts(ids: np.ndarray, n_users: int, nodes: int, device: torch.device) -> tuple[Tensor, list[Contrast]]:
    """Return the distinct nodes of `ids` as anchors, with the contrasts of users to all users and items to all items.

    Each side is padded with anchors of count 0, since oneDNN compiles a product for every distinct shape.
    """
    repeats, sides = (
        np.bincount(ids.ravel(), minlength=nodes).astype(np.int32),
        (slice(0, n_users), slice(n_users, nodes)),
    )
    targets = []
    for side in sides:
        taken = repeats[side] > 0
        taken[np.flatnonzero(~taken)[: -taken.sum() % _ANCHORS_BY]] = True
        targets.append(np.flatnonzero(taken).astype(np.int32))
    distinct = np.concatenate([targets[0], targets[1] + n_users])
    anchors, counts, target_indices = upload_arrays([distinct, repeats[distinct], np.concatenate(targets)], device)
    target_indices, anchor_slices = (
        target_indices.long(),
        (slice(0, len(targets[0])), slice(len(targets[0]), len(distinct))),
    )
    return anchors, [
        Contrast(rows, side, target_indices[rows], counts[rows])
        for rows, side in zip(anchor_slices, sides, strict=True)
    ]


def compute_info_nce_(
    anchors: Tensor, candidates: Tensor, contrasts: Sequence[Contrast], temperature: float, columns: ProcessGroup
) -> Tensor:
    """Return the summed InfoNCE loss over the cosines of `anchors` and `candidates` at `temperature`.

    `contrasts` must partition both tables, which hold this process's shard of `columns`. Both are overwritten with
    their gradients, which halves the memory.
    """
    return _InfoNCE.apply(anchors, candidates, contrasts, temperature, columns)


class _InfoNCE(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchors: Tensor, candidates: Tensor, contrasts: Any, temperature: float, columns: ProcessGroup
    ) -> Tensor:
        ctx.grads = anchors, candidates = anchors.detach(), candidates.detach()
        anchor_norms, candidate_norms = _normalize_rows_(anchors, columns), _normalize_rows_(candidates, columns)
        loss = anchors.new_zeros(())
        for contrast in contrasts:
            units, contrast_candidates = anchors[contrast.anchors], candidates[contrast.candidates]
            if not len(units):
                contrast_candidates.zero_()
                continue
            is_streamed = tiling.should_stream_logits(
                len(contrast_candidates),
                contrast_candidates.shape[1],
                temperature,
                columns.size,
                contrast_candidates.is_cuda,
            )
            parts = (_compute_streamed_ if is_streamed else _compute_in_slices_)(
                units, contrast_candidates, candidate_norms[contrast.candidates], contrast, temperature, columns
            )
            for rows, part, grad in parts:
                _apply_norm_gradient_(units[rows], grad, anchor_norms[contrast.anchors][rows], columns)
                loss += part
                del grad
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        anchors, candidates = ctx.grads
        del ctx.grads
        return anchors.mul_(upstream), candidates.mul_(upstream), None, None, None


def _compute_streamed_(
    anchors: Tensor, candidates: Tensor, norms: Tensor, contrast: Contrast, tau: float, columns: ProcessGroup
) -> Parts:
    """Yield the loss and gradient without storing logits: by attention from anchors to candidates, and then back."""
    sharpness, anchor_weights, positives = (
        1 / (tau * _LN2),
        contrast.counts.to(anchors.dtype)[:, None] / tau,
        candidates[contrast.targets],
    )
    totals, grad = compute_attention(anchors, candidates, anchors.new_ones(len(candidates)), sharpness)
    loss = (contrast.counts * totals.log().sub_(torch.linalg.vecdot(anchors, positives), alpha=1 / tau)).sum()
    for rows in tiling.split_slice(slice(0, len(candidates)), max(tiling.MAX_LOGITS[False] // anchors.shape[1], 1)):
        _, candidate_grad = compute_attention(candidates[rows], anchors, anchor_weights[:, 0] / totals, sharpness)
        inside = slice(*torch.searchsorted(contrast.targets, torch.tensor([rows.start, rows.stop])))
        candidate_grad.index_add_(
            0, contrast.targets[inside] - rows.start, anchors[inside] * anchor_weights[inside], alpha=-1
        )
        _apply_norm_gradient_(candidates[rows], candidate_grad, norms[rows], columns)
    yield slice(None), loss, grad.div_(totals[:, None]).sub_(positives).mul_(anchor_weights)


def _compute_in_slices_(
    anchors: Tensor, candidates: Tensor, norms: Tensor, contrast: Contrast, tau: float, columns: ProcessGroup
) -> Parts:
    """Yield the loss and gradient of each slice of `anchors`, storing the logits of one slice at a time."""
    banded = _Candidates(candidates, norms, len(anchors), tau, columns)
    for rows in tiling.split_slice(slice(0, len(anchors)), banded.partition.anchors):
        yield (
            rows,
            *banded.compute_loss_(
                anchors[rows], contrast.targets[rows], contrast.counts[rows], rows.stop == len(anchors)
            ),
        )


class _Candidates:
    """The candidates of a contrast, split into bands. Each thread takes whole bands, whose logits stay in its cache."""

    def __init__(self, units: Tensor, norms: Tensor, anchors: int, tau: float, columns: ProcessGroup) -> None:
        self.units, self.norms, self.tau, self.columns = units, norms, tau, columns
        self.partition = tiling.partition_logits(anchors, len(units), tau, columns.size, units.is_cuda)
        n_threads = threads.count_shards(self.partition.bands, units.device)
        n = self.partition.bands + -self.partition.bands % n_threads
        self.bands = [tiling.get_shard_slice(len(units), band, n) for band in range(n)]
        self.shards = threads.split_tasks(range(n), n_threads)
        self.grads: dict[int, Tensor] = {}

    def compute_loss_(self, anchors: Tensor, targets: Tensor, counts: Tensor, is_last: bool) -> tuple[Tensor, Tensor]:
        """Return the loss and gradient of `anchors`. If `is_last`, overwrite the candidates with their gradient."""
        sharpened, hits, band_weights = (
            anchors / (self.tau * _LN2),
            anchors.new_empty(1, len(anchors)),
            dict[int, Tensor](),
        )
        inner = torch.searchsorted(targets, torch.tensor([b.start for b in self.bands[1:]])) if self.bands[1:] else ()
        # The anchors whose targets each band holds.
        owners = [slice(*ends) for ends in pairwise([0, *map(int, inner), len(anchors)])]
        target_indices = [targets[None, owner] - band.start for owner, band in zip(owners, self.bands, strict=True)]

        def sum_band(n: int) -> Tensor:
            logits = self.columns.sum_(
                multiply_matrices(self.units[self.bands[n]], sharpened.T)
            )  # the band x the anchors
            if self.tau < tiling.MIN_STABLE_TEMPERATURE:  # then there is one band
                logits -= logits.amax(0)
            hits[:, owners[n]] = logits[:, owners[n]].gather(0, target_indices[n])
            band_weights[n] = logits.exp2_()
            return logits.sum(0)

        totals = self._sum_over_bands(sum_band)
        # The gradient of the logits is `scale * weights` below. Scaling the narrower factors saves a pass.
        scale = (counts / (totals * self.tau))[:, None]
        scaled = anchors * scale

        def compute_band_gradient(n: int) -> Tensor:
            weights, units = band_weights.pop(n), self.units[self.bands[n]]
            weights[:, owners[n]].scatter_add_(0, target_indices[n], -totals[None, owners[n]])
            anchor_grad = multiply_matrices(weights.T, units)
            self.grads[n] = multiply_matrices(weights, scaled, self.grads.get(n), add=True)
            if is_last:
                _apply_norm_gradient_(units, self.grads.pop(n), self.norms[self.bands[n]], self.columns)
            return anchor_grad

        grad = self._sum_over_bands(compute_band_gradient).contiguous().mul_(scale)
        return (counts * totals.log().sub_(hits[0], alpha=_LN2)).sum(), grad

    def _sum_over_bands(self, term: Callable[[int], Tensor]) -> Tensor:
        return reduce(Tensor.add_, threads.run_shards(lambda shard: reduce(Tensor.add_, map(term, shard)), self.shards))


def _normalize_rows_(rows: Tensor, columns: ProcessGroup) -> Tensor:
    norms = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    if columns.size > 1:
        columns.sum_(norms.square_()).sqrt_()
    rows /= norms.clamp_(_TINY)
    return norms


def _apply_norm_gradient_(units: Tensor, grad: Tensor, norms: Tensor, columns: ProcessGroup) -> None:
    """Overwrite the unit vectors `units` with the gradient of the unnormalised rows, given `grad` and their `norms`."""
    height = max(tiling.MAX_TEMPORARY_FLOATS[units.is_cuda] // units.shape[1], 1)
    parts = zip(units.split(height), grad.split(height), strict=True)
    dots = [torch.linalg.vecdot(unit, part) for unit, part in parts]
    along = columns.sum_(torch.cat(dots) if dots[1:] else dots[0])
    torch.addcmul(grad, units, along[:, None], value=-1, out=units).div_(norms)

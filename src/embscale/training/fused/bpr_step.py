"""BPR's fused step with its gradient in closed form. Autograd would take three quarters of a narrow model's step."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from embscale.models.base import Recommender
from embscale.models.bpr import BPR
from embscale.models.losses import BPR_EPSILON
from embscale.models.objectives import Objective
from embscale.ops.adam import apply_product_adam_
from embscale.ops.kernel import uses_cpu_kernels
from embscale.ops.scores import group_by_row, score_rows
from embscale.ops.sparse import choose_thread_count
from embscale.training.fused.optimizer import BlockAdam


class BPRStep:
    """Does the arithmetic of `FusedStep` for `model` and `optimizer`, in the same order, on NumPy views."""

    def __init__(self, model: Recommender, optimizer: BlockAdam) -> None:
        self.objective, self.optimizer = model.context.objective, optimizer
        (self.state,) = optimizer.moments.values()
        self._moments = self.state.mean.numpy(), self.state.square.numpy()
        self._spare_table = torch.empty_like(self.state.value)

    @staticmethod
    def supports_model(model: Recommender, l2: float) -> bool:
        """Return whether `model` with the penalty `l2` is BPR, with or without `loss=drop`, in one CPU block."""
        context = model.context
        is_plain = type(model) is BPR and type(context.objective) is Objective and not (context.objective.loss or l2)
        is_one_block = len(model.weights.columns) == context.columns.size == context.replicas.size == 1
        return is_plain and is_one_block and not context.few_rows and uses_cpu_kernels(next(model.parameters()))

    def run_step(self, ids: NDArray[np.int32]) -> Tensor:
        """Update the table on the 3 x n node numbers `ids`, and return the loss."""
        optimizer, weight, rows = self.optimizer, self.state.value, np.ascontiguousarray(ids)
        optimizer.flush_updates()  # a checkpoint from a GPU can have deferred rows
        table = weight.data
        values, threads = table.numpy(), choose_thread_count(table, rows.size)
        positive, negative = score_rows(threads, values, rows, values[0, :0])
        loss, gradients = self._differentiate_loss(positive - negative)
        offsets, partners, score_indices, _ = group_by_row(rows, len(values))
        matrix = offsets, partners, np.concatenate([gradients, -gradients]).take(score_indices)
        # Each row's gradient reads other rows' old values, so the new ones go to the spare table.
        state, out = (values, *self._moments), self._spare_table.numpy()
        apply_product_adam_(threads, state, matrix, optimizer.steps + 1, optimizer.table_lr, out)
        weight.data, self._spare_table = self._spare_table, table
        optimizer.lazy.end_step(None)
        return loss

    def _differentiate_loss(self, margins: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Return the mean of `compute_bpr_losses` over the kept samples, and its gradient by their `margins`."""
        probabilities = torch.from_numpy(margins).sigmoid_().numpy()  # torch's functions round differently from NumPy's
        shifted, kept_count = BPR_EPSILON + probabilities, self.objective.count_kept_samples(len(margins))
        losses = -torch.from_numpy(shifted).log().numpy()
        is_kept = self.objective.get_kept_mask(torch.from_numpy(losses)).numpy() if kept_count < len(losses) else True
        gradients = margins.dtype.type(-1) / kept_count * is_kept / shifted * (1 - probabilities) * probabilities
        return torch.from_numpy(np.asarray((losses * is_kept).sum() / kept_count)), gradients

"""One fused training step, for any block model.

Everything that a block model computes is either per column or a sum over columns. So the step passes over the blocks
to accumulate the sums, computes the loss and its gradient from the sums alone, and passes over the blocks again to
finish each gradient and apply Adam while the block is in cache. No gradient of a whole table ever exists.
"""

import threading
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from embscale.models.base import Recommender
from embscale.models.batch import Batch
from embscale.models.weights import Block, Columns, Sums
from embscale.ops.sparse import LazyProduct
from embscale.runtime import threads
from embscale.training.fused.optimizer import BlockAdam, TrackedBlock, WeightRead


class FusedStep:
    """One step of `model` on `batch`. The loss gains `l2` / 2 times the squared norm of each sample's rows."""

    def __init__(self, model: Recommender, optimizer: BlockAdam, batch: Batch, l2: float) -> None:
        self.model, self.optimizer, self.batch = model, optimizer, batch
        self.l2_factors = model.compute_l2_factors(batch, l2) if l2 else None
        self.columns, self.replicas = model.context.columns, model.context.replicas
        self.blocks = optimizer.begin_step()
        self.head = [WeightRead(name, weight, weight) for name, weight in model.weights.head.items()]
        self.edges: dict[int, dict[str, GradientEdge]] = {}  # unlike the parts that they lead to, they hold no memory
        self.concatenated: dict[str, Tensor] = {}
        self.lock = threading.Lock()

    def run_step(self) -> Tensor:
        """Update the weights, and return this replica's term of the loss."""
        is_single_block = len(self.blocks) == self.columns.size == 1
        loss, penalty = self._run_single_block() if is_single_block else self._run_two_passes()
        self.optimizer.end_step(self.blocks[0])
        if self.l2_factors is None:
            return loss.detach()
        return loss.detach() + self.columns.sum_(loss.new_zeros(()) + penalty)

    def _run_single_block(self) -> tuple[Tensor, Tensor | float]:
        parts = self.model.block_sums(self.blocks[0], self.batch)
        sums = {name: part.values.clone() if isinstance(part, Columns) else part for name, part in parts.items()}
        loss, reads = self.model.loss(sums, self.batch), [*self.head, *self.blocks[0].reads.values()]
        gradients = torch.autograd.grad(loss, [read.tensor for read in reads], allow_unused=True)
        return loss, self._apply_gradients(reads, gradients)

    def _run_two_passes(self) -> tuple[Tensor, Tensor | float]:
        # Replicas sum each block's gradient, so they must all process the blocks in one order.
        device = self.model.context.device
        shard_count = threads.count_shards(len(self.blocks), device) if self.replicas.size == 1 else 1
        shards = threads.split_tasks(self.blocks, shard_count)
        totals, *other_totals = threads.run_shards(self._accumulate_sums, shards)
        for name, total in totals.items():
            for other in other_totals:
                total += other[name]
            self.columns.sum_(total)
        sums = {name: values.requires_grad_() for name, values in (totals | self.concatenated).items()}

        loss = self.model.loss(sums, self.batch)
        gradients = torch.autograd.grad(loss, [*sums.values(), *(read.tensor for read in self.head)])
        self._apply_gradients(self.head, gradients[len(sums) :])
        upstream = dict(zip(sums, gradients, strict=False))
        return loss, sum(threads.run_shards(lambda blocks: self._update_blocks(blocks, upstream), shards))

    def _accumulate_sums(self, blocks: Sequence[Block]) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for block in blocks:
            edges = self.edges[block.columns.start] = {}
            for name, part in self.model.block_sums(block, self.batch).items():
                values = part.values if isinstance(part, Columns) else part
                edges[name], values = get_gradient_edge(values), values.detach()
                if isinstance(part, Columns):
                    with self.lock:
                        if name not in self.concatenated:
                            width = self._get_local_columns(self.blocks[-1]).stop
                            self.concatenated[name] = values.new_empty(len(values), width)
                    self.concatenated[name][:, self._get_local_columns(block)] = values
                else:
                    totals[name] = totals[name].add_(values) if name in totals else values.clone()
        return totals

    def _update_blocks(self, blocks: Sequence[TrackedBlock], upstream: Sums) -> Tensor | float:
        penalty: Tensor | float = 0.0
        for block in reversed(blocks):  # the last is still in cache
            edges, reads = self.edges.pop(block.columns.start), list(block.reads.values())
            columns, inputs = self._get_local_columns(block), [read.tensor for read in reads]
            seeds = [upstream[name][:, columns] if name in self.concatenated else upstream[name] for name in edges]
            gradients = torch.autograd.grad([*edges.values()], inputs, seeds, allow_unused=True)
            penalty += self._apply_gradients(reads, gradients)
        return penalty

    def _apply_gradients(self, reads: Sequence[WeightRead], gradients: Iterable[Tensor | None]) -> Tensor | float:
        """Apply `gradients` to `reads`, and return this replica's term of the L2 penalty on those weights."""
        penalty: Tensor | float = 0.0
        dense_gradients = []
        for read, from_autograd in zip(reads, gradients, strict=True):
            gradient = read.deferred.pop_gradient(from_autograd) or LazyProduct.from_value(
                torch.zeros_like(read.tensor)
            )
            if self.replicas.size > 1:
                gradient = LazyProduct.from_value(self.replicas.sum_(gradient.compute_value()))
            if read.name not in self.model.weights.tables:
                dense_gradients.append((read, gradient.compute_value()))
                continue
            l2, table_penalty = (None, 0.0) if self.l2_factors is None else self._compute_l2(read, self.l2_factors)
            self.optimizer.update_table_(read, gradient, l2)
            penalty += table_penalty
        self.optimizer.update_dense_weights_(dense_gradients)
        return penalty

    def _compute_l2(self, read: WeightRead, factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factor of L2 on each row in `read`, and this replica's term of the penalty."""
        rows, nodes = read.tensor.detach(), self.batch.nodes
        if read.rows is None and nodes is not None:
            rows, l2 = rows.index_select(0, nodes), rows.new_zeros(len(rows)).index_add_(0, nodes, factors)
        else:  # rows that were read separately from the table begin with the batch's nodes
            rows, l2 = rows[: len(factors)], F.pad(factors, (0, len(rows) - len(factors)))
        return l2, torch.linalg.vector_norm(rows, dim=1).square_() @ factors / (2 * self.replicas.size)

    def _get_local_columns(self, block: Block) -> slice:
        """Return the columns of `block`, counted from this device's first."""
        first = self.blocks[0].columns.start
        return slice(block.columns.start - first, block.columns.stop - first)

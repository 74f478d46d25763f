"""Adam for the fused step: dense, applied a block at a time, and deferred for the rows that a step does not read."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor

from embscale.models.weights import Block, Weights
from embscale.ops.adam import AdamState, CurrentRows, apply_adam_, apply_torch_adam_, is_fused
from embscale.ops.deferred import LazyAdamState
from embscale.ops.sparse import DeferredGradient, LazyProduct


@dataclass(frozen=True)
class WeightRead:
    """A tensor that a step computed with, and the weight that it came from."""

    name: str
    weight: Tensor
    tensor: Tensor
    current_rows: CurrentRows | None = None
    """The up-to-date rows, if only some rows of a table were read."""
    deferred: DeferredGradient = field(default_factory=DeferredGradient)

    @property
    def rows(self) -> Tensor | None:
        return self.current_rows.rows if self.current_rows else None


class BlockAdam:
    """Adam on `weights`, to which `FusedStep` passes each block's gradient as soon as it is ready.

    The tables have the learning rate `table_lr`, and every other weight has its entry in `rates`.
    """

    def __init__(self, weights: Weights, table_lr: float, rates: Mapping[str, float]) -> None:
        self.weights, self.table_lr, self.rates = weights, table_lr, rates
        self.moments = {weight: AdamState.from_value(weight) for *_, weight in weights}
        self._tables = [block for blocks in weights.tables.values() for block in blocks]
        self.lazy = LazyAdamState(len(self._tables[0]), table_lr, self._tables[0].device)
        self._spare_blocks: dict[tuple[int, torch.Size], Tensor] = {}
        self._flush_lock = threading.Lock()  # the first thread to read a whole table flushes it for all

    @property
    def steps(self) -> int:
        """The number of steps taken."""
        return self.lazy.steps

    def begin_step(self) -> list["TrackedBlock"]:
        """Return the blocks for a step to read."""
        return [TrackedBlock(self, index) for index in range(len(self.weights.columns))]

    def update_dense_weights_(self, gradients: Sequence[tuple[WeightRead, Tensor]]) -> None:
        """Apply this step's `gradients` to weights that are not tables."""
        for lr, pairs in groupby(gradients, lambda pair: self.rates[pair[0].name]):
            states, values = zip(*((self.moments[read.weight], gradient) for read, gradient in pairs), strict=True)
            apply_torch_adam_(states, values, self.steps + 1, lr)

    def update_table_(self, read: WeightRead, gradient: LazyProduct, l2: Tensor | None) -> None:
        """Apply this step's `gradient` to the rows in `read`. Each row's gradient gains its `l2` times its value."""
        weight, state = read.weight, self.moments[read.weight]
        if read.current_rows or gradient.dense is not read.tensor or not is_fused(gradient):
            apply_adam_(state, gradient, self.steps + 1, self.table_lr, l2, read.current_rows)
            return
        # Each row's gradient is computed from other rows' old values, so the new values go to a spare block, and the
        # two blocks are swapped.
        key, old = (threading.get_ident(), weight.shape), weight.detach()
        new = self._spare_blocks[key] if key in self._spare_blocks else torch.empty_like(old)
        apply_adam_(state, gradient, self.steps + 1, self.table_lr, l2, out=new)
        with torch.no_grad():
            weight.set_(new)  # type: ignore[call-overload]
        self._spare_blocks[key] = old

    def end_step(self, block: "TrackedBlock") -> None:
        """Count a step that read every table at the rows at which `block` was read."""
        self.lazy.end_step(next(read.rows for read in block.reads.values() if read.name in self.weights.tables))

    def flush_updates(self) -> None:
        """Bring every row up to date, which is necessary before anything but a step reads the tables."""
        with self._flush_lock:
            self.lazy.flush_updates_(self.moments[table] for table in self._tables)


class TrackedBlock(Block):
    """A block within a step. It brings the rows that are read up to date, and records them for the update."""

    def __init__(self, optimizer: BlockAdam, index: int) -> None:
        super().__init__(optimizer.weights, index)
        self._optimizer = optimizer
        self.reads: dict[str, WeightRead] = {}

    def table(self, name: str, rows: Tensor | None = None) -> Tensor:
        if name not in self.reads:
            optimizer, weight = self._optimizer, super().table(name)
            if rows is None:
                optimizer.flush_updates()
            current_rows = None if rows is None else optimizer.lazy.read_rows(optimizer.moments[weight], rows)
            tensor = (current_rows.values if current_rows else weight).detach().requires_grad_()
            self.reads[name] = WeightRead(name, weight, tensor, current_rows, DeferredGradient.attach_to(tensor))
        if self.reads[name].rows is not rows:
            raise RuntimeError(f"table {name!r} was read at two different sets of rows in one step")
        return self.reads[name].tensor

    def __getitem__(self, name: str) -> Tensor:
        weight = super().__getitem__(name)
        return self.reads.setdefault(name, WeightRead(name, weight, weight)).tensor

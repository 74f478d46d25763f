"""A block model's trained tensors, split into blocks of columns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Columns:
    """A part that is concatenated with the other blocks' parts instead of added to them.

    It serves sums over columns that are too large to hold at once. The loss receives this device's columns, and must
    sum across devices itself.
    """

    values: Tensor


Parts = Mapping[str, Tensor | Columns]
"""One block's term of each sum over columns, by name."""
Sums = Mapping[str, Tensor]
"""The sums over all blocks and devices, by name."""
NamedTensor = tuple[str, slice | None, Tensor]
"""A tensor with its name and its columns, which are None if it is not split into blocks."""


@dataclass(frozen=True)
class Weights:
    """A block model's weights by name."""

    columns: list[slice]
    """The columns of each block on this device."""
    tables: Mapping[str, list[Tensor]]
    """The weights with a row per node, as a tensor per block."""
    wide: Mapping[str, list[Tensor]]
    """The other weights whose last axis runs over the columns, as a tensor per block."""
    head: Mapping[str, Tensor]
    """The weights that do not depend on the width."""

    def __iter__(self) -> Iterator[NamedTensor]:
        """Yield every tensor with its name and its columns."""
        for name, blocks in {**self.tables, **self.wide}.items():
            for columns, weight in zip(self.columns, blocks, strict=True):
                yield name, columns, weight
        for name, weight in self.head.items():
            yield name, None, weight

    def iter_blocks(self) -> Iterator["Block"]:
        """Yield this device's blocks in column order."""
        return (Block(self, index) for index in range(len(self.columns)))

    def concatenate_blocks(self) -> dict[str, Tensor]:
        """Return a detached copy of each weight with this device's blocks concatenated."""
        blocks: dict[str, list[Tensor]] = {}
        for name, _, weight in self:
            blocks.setdefault(name, []).append(weight.detach())
        return {name: torch.cat(parts, -1) for name, parts in blocks.items()}


class Block:
    """Block number `index` of `weights`, as a model reads it."""

    def __init__(self, weights: Weights, index: int) -> None:
        self._weights, self._index, self.columns = weights, index, weights.columns[index]

    def table(self, name: str, rows: Tensor | None = None) -> Tensor:
        """Return this block of the table `name` at `rows`, or at all rows.

        Within a step, every table must be read at the same rows.
        """
        table = self._weights.tables[name][self._index]
        return table if rows is None else table.index_select(0, rows)

    def __getitem__(self, name: str) -> Tensor:
        """Return this block of the wide weight `name`."""
        return self._weights.wide[name][self._index]

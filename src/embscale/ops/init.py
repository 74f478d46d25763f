"""Initial weights, keyed by column index so that each block can be drawn independently."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from embscale.runtime.randomness import create_rng

_STRIP = 64  # columns per random stream
_MAX_ROWS = 2**14


@dataclass(frozen=True)
class Initializer:
    """The distribution of a `shape` x width tensor: normal with standard deviation `scale`, or uniform in ±`scale`."""

    shape: tuple[int, ...]
    distribution: Literal["normal", "uniform"]
    scale: float

    @classmethod
    def xavier(cls, rows: int, width: int, distribution: Literal["normal", "uniform"]) -> Self:
        """Return Xavier's initializer for a table of `rows` x `width`."""
        return cls((rows,), distribution, math.sqrt((2 if distribution == "normal" else 6) / (rows + width)))

    @classmethod
    def for_linear_layer(cls, shape: tuple[int, ...], fan_in: int) -> Self:
        """Return PyTorch's default initializer for the weight or bias of a linear layer with `fan_in` inputs."""
        return cls(shape, "uniform", 1 / math.sqrt(fan_in))

    def scale_by(self, factor: float) -> Self:
        """Return this initializer with its scale multiplied by `factor`."""
        return replace(self, scale=self.scale * factor)

    def draw_weights(
        self, seed: int, name: str, width: int, columns: slice | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Draw `columns` (default: all) of the tensor `name` of total `width`, into `out` if it is given."""
        columns = columns or slice(0, width)
        out = torch.empty(*self.shape, columns.stop - columns.start) if out is None else out
        for start in range(columns.start - columns.start % _STRIP, columns.stop, _STRIP):
            random, low, high = (
                create_rng(seed, name, start),
                max(start, columns.start),
                min(start + _STRIP, columns.stop),
            )
            for rows in out.view(-1, out.shape[-1]).split(_MAX_ROWS):
                shape = len(rows), min(_STRIP, width - start)
                if self.distribution == "normal":
                    strip = random.standard_normal(shape, np.float32)
                else:
                    strip = random.random(shape, np.float32) * 2 - 1
                scaled = torch.from_numpy(strip[:, low - start : high - start] * self.scale)
                rows[:, low - columns.start : high - columns.start] = scaled
        return out

"""The group of processes that train one cell."""

from dataclasses import dataclass

import torch.distributed
from torch import Tensor

from embscale.ops import tiling


@dataclass(frozen=True)
class ProcessGroup:
    """Processes that each hold a shard of the columns or of the batch. The default is a single process."""

    rank: int = 0
    size: int = 1

    def get_shard_slice(self, n: int) -> slice:
        """Return this process's shard of `range(n)`."""
        return tiling.get_shard_slice(n, self.rank, self.size)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sum `tensor` over all processes in place, and return it."""
        if self.size > 1:
            torch.distributed.all_reduce(tensor)
        return tensor

    def is_true_everywhere(self, condition: bool, device: torch.device) -> bool:
        """Return whether `condition` is true in every process, communicating through `device`."""
        return (
            condition if self.size == 1 else self.sum_(torch.tensor(int(condition), device=device)).item() == self.size
        )

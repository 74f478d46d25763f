"""The values that a launcher and the processes of a cell exchange. Imports no torch."""

from dataclasses import dataclass
from typing import Literal

from embscale.runtime.errors import UserError

ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's threads would only spin beside torch's
    "GOMP_SPINCOUNT": "10000",  # and torch's idle ones, by default, long enough to hold up the block threads
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for tables
    # glibc's caches of small chunks keep a freed block from being reused, which costs SGL half as much memory again.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
"""The variables that a training process starts with, unless the user has set them."""

CellRunResult = Literal["trained", "failed", "finished", "busy"]
"""The result of running a cell. `finished` and `busy` mean that another launch has finished it or holds its lock."""

OUT_OF_MEMORY = "it ran out of memory"
"""The prefix of a record's message for that failure, also when a finished cell keeps its `stop_reason`."""


class UnusableGpu(UserError):
    """A GPU on which torch could not run a kernel. The cell has not been touched."""


@dataclass(frozen=True)
class WorkerEnv:
    """One process's threads, device and rank among the processes of its cell."""

    threads: int
    gpu: int | None = None
    """Its index among the visible ones."""
    rank: int = 0
    world_size: int = 1
    nodes: int = 1
    rendezvous: str | None = None
    """The ranks' rendezvous, as an `init_method` of torch.distributed."""


@dataclass(frozen=True)
class Heartbeat:
    """A running cell's progress."""

    epochs: float
    last_epoch: int
    """The epoch at which it stops unless validation improves."""
    best: float | None
    """Its best validation NDCG@20 so far."""

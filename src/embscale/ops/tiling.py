"""Rules that select a code path and its tile sizes from a cell's shape.

Training follows these rules and the memory plan counts by them. None depends on a timing, so a cell always takes the
same path.
"""

from itertools import pairwise
from typing import NamedTuple

from embscale.config.schema import Footprint

MAX_LOGITS = {False: 2**24, True: 2**26}
"""The maximum number of stored InfoNCE logits, on a CPU and on a GPU."""

MAX_CACHED_LOGITS = 2**21

MAX_TEMPORARY_FLOATS = {False: 2**18, True: 2**27}
"""The maximum size of a temporary when an op processes a table in slices."""

STREAMING_MIN_CANDIDATES = 2**17

STREAMING_MAX_WIDTH = 128

MIN_STABLE_TEMPERATURE = 0.05
"""The lowest temperature at which exp of a scaled cosine needs no subtraction of the maximum."""

MAX_SCORES = {False: 2**21, True: 2**25}
"""The maximum number of stored evaluation scores, on a CPU and on a GPU."""

MAX_PAIRS = {False: 2**12, True: 2**18}
"""The maximum number of pairs in one pass through a scorer's hidden layers. On a CPU they fit in cache."""

MIN_GRID_USERS = 16
"""The fewest users for which `add_mlp_grid_` repays its preparation of the items."""

MAX_RANKED_USERS = 2**14
"""The number of users that are ranked together."""


def get_shard_slice(n: int, rank: int, ranks: int) -> slice:
    """Return the slice of `range(n)` that belongs to `rank` of `ranks`. Lengths differ by at most one."""
    return slice(n * rank // ranks, n * (rank + 1) // ranks)


def choose_tile_width(nodes: int, columns: int, model: Footprint, gpu: bool) -> int:
    """Return the columns per block for a table of `nodes` x `columns` of `model`.

    On a CPU a block stays in cache from its gradient to its Adam step. On a `gpu` it is large enough to hide the kernel
    launch overhead.
    """
    if gpu:
        return max(2**28 // nodes // 64, 1) * 64
    if model.views > 1 and nodes > 2**19:
        return 16  # a step holds several copies of a block, and these would be most of its memory
    if model.views:
        return 128 if model.views == 1 and nodes <= 2**12 else 64
    n = -(-columns // (256 if model.hidden else 1024))
    return -(-columns // (64 * (n + n % 2 if n > 1 else 1))) * 64  # an even number of equal blocks, for the threads


class LogitPartition(NamedTuple):
    """The division of InfoNCE's logits into slices of anchors and bands of candidates."""

    anchors: int
    """The number of anchors per slice."""
    bands: int
    """The minimum number of bands of candidates."""


def should_stream_logits(candidates: int, columns: int, temperature: float, shards: int, gpu: bool) -> bool:
    """Return whether InfoNCE over `candidates` x `columns` should compute its logits twice instead of storing them.

    That costs a third more arithmetic, and saves passes over memory and a gradient the size of the candidates.
    """
    return _can_split_softmax(temperature, shards, gpu) and (
        columns <= STREAMING_MAX_WIDTH or candidates > STREAMING_MIN_CANDIDATES
    )


def partition_logits(anchors: int, candidates: int, temperature: float, shards: int, gpu: bool) -> LogitPartition:
    """Return the slice and band sizes for the `anchors` x `candidates` logits."""
    slices = -(-anchors * candidates // MAX_LOGITS[gpu])
    anchors = min(anchors, -(-anchors // (32 * slices)) * 32)
    return LogitPartition(
        anchors, -(-anchors * candidates // MAX_CACHED_LOGITS) if _can_split_softmax(temperature, shards, gpu) else 1
    )


def _can_split_softmax(temperature: float, shards: int, gpu: bool) -> bool:
    """Return whether the softmax denominator can be summed in bands that stay in a CPU's cache."""
    return not gpu and shards == 1 and temperature >= MIN_STABLE_TEMPERATURE


def split_slice(columns: slice, width: int) -> list[slice]:
    """Split `columns` into consecutive slices of at most `width`."""
    return [slice(*ends) for ends in pairwise([*range(columns.start, columns.stop, width), columns.stop])]


def should_use_sparse_rows(nodes: int, batch_size: int, gpu: bool, views: int = 0) -> bool:
    """Return whether a step should update only the rows of its batch instead of all `nodes`.

    With graph `views` on a `gpu` it should not: the host takes longer to find the rows' neighbours than the GPU takes
    for all rows.
    """
    return nodes > 5 * batch_size and not (gpu and views)

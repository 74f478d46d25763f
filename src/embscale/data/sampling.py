"""The training batches of an epoch, and the users that an evaluation ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from embscale.data.dataset import Dataset
from embscale.ops import tiling
from embscale.runtime.jit import jit
from embscale.runtime.randomness import create_rng


@dataclass(frozen=True)
class BatchSampler:
    """The batches of a dataset. They depend only on the seed and their position, so every device draws the same ones
    and training can resume at any step."""

    data: Dataset
    seed: int = 1
    batch_size: int = 2048
    """Positives per batch."""
    negative_count: int = 1
    """Negatives per positive."""
    valid_users: int | None = None
    """The maximum number of users that a validation ranks."""

    @cached_property
    def steps_per_epoch(self) -> int:
        return -(-count_triples(self.data) // self.batch_size)

    def iter_batches(self, epoch: int, start: int = 0) -> Iterator[NDArray[np.int32]]:
        """Yield the batches of `epoch` from index `start`, as (2 + k) x n node numbers: users, positives, negatives."""
        triples = draw_triples(self.data, self.seed, epoch)
        for index in range(start, self.steps_per_epoch):
            ids = triples[:, index * self.batch_size : (index + 1) * self.batch_size]
            if self.negative_count > 1:
                step = epoch * self.steps_per_epoch + index
                items = draw_negatives(self.data, ids[0], self.negative_count - 1, self.seed, step)
                ids = np.vstack([ids, items.T + self.data.n_users], dtype=np.int32)
            yield ids

    def select_users(self, part: Literal["valid", "test"]) -> list[NDArray[np.int64]]:
        """Return the users to rank in `part`, in chunks."""
        return select_ranked_users(self.data, part, self.valid_users if part == "valid" else None)


def select_ranked_users(
    data: Dataset, part: Literal["valid", "test"], max_users: int | None = None
) -> list[NDArray[np.int64]]:
    """Return the users who have a target in `part`, in chunks.

    Above `max_users` they are sampled, and the sample is the same for every epoch and seed.
    """
    users = np.flatnonzero(getattr(data, part).counts)
    if max_users and max_users < len(users):
        users = np.sort(create_rng(0, "valid_users").choice(users, max_users, replace=False))
    return [users[chunk] for chunk in tiling.split_slice(slice(0, len(users)), tiling.MAX_RANKED_USERS)]


def count_triples(data: Dataset) -> int:
    """Return the number of triples in an epoch of `data`. A user who has every item has no negative, and no triple."""
    counts = data.train.counts
    return int(counts[counts < data.n_items].sum())


def draw_triples(data: Dataset, seed: int, epoch: int) -> NDArray[np.int32]:
    """Return the triples of `epoch` under `seed` as 3 x n node numbers, with items after users.

    Each training pair occurs once, in random order, with a negative that is uniform over its user's unseen items.
    """
    return _draw_indexed_triples(data, create_rng(seed, "triples", epoch))[:3]


class TripleSample(NamedTuple):
    """Training triples, and which of them are noise."""

    triples: NDArray[np.int32]
    noisy: NDArray[np.bool_]
    swapped: NDArray[np.bool_]


def sample_triples(data: Dataset, seed: int, n: int) -> TripleSample:
    """Return the first `n` triples of an epoch that is never trained on, with their noise labels."""
    drawn = _draw_indexed_triples(data, create_rng(seed, "sample"))[:, :n]
    noisy, swapped = (
        np.zeros(drawn.shape[1], bool) if flags is None else flags[drawn[3]] for flags in (data.noisy, data.swapped)
    )
    return TripleSample(drawn[:3].copy(), noisy, swapped)


def draw_negatives(data: Dataset, users: NDArray[np.int32], k: int, seed: int, step: int) -> NDArray[np.int64]:
    """Return `k` further negatives for each of `users` at `step`, uniform over the user's unseen items."""
    uniform = create_rng(seed, "negatives", step).random((len(users), k))
    return _select_unseen_items(
        data.train.offsets, data.train.items, data.n_items, np.ascontiguousarray(users), uniform
    )


@jit()
def _select_unseen_items(
    offsets: np.ndarray, items: np.ndarray, n_items: int, users: np.ndarray, uniform: np.ndarray
) -> np.ndarray:
    negatives = np.empty(uniform.shape, np.int64)
    for row, user in enumerate(users):
        seen_items = items[offsets[user] : offsets[user + 1]]
        unseen_before = seen_items - np.arange(len(seen_items))
        ranks = (uniform[row] * (n_items - len(seen_items))).astype(np.int64)
        negatives[row] = ranks + np.searchsorted(unseen_before, ranks, side="right")
    return negatives


def _draw_indexed_triples(data: Dataset, rng: np.random.Generator) -> NDArray[np.int32]:
    """Return an epoch's triples, with a fourth row that holds each triple's index among the training pairs."""
    drawn = _draw_triples_kernel(data.train.offsets, data.train.items, data.n_items, count_triples(data), rng)
    if data.swapped is not None:
        indices = np.flatnonzero(data.swapped[drawn[3]])
        drawn[1:3, indices] = drawn[2:0:-1, indices]
    return drawn


@jit()
def _draw_triples_kernel(
    offsets: np.ndarray, items: np.ndarray, n_items: int, total: int, rng: np.random.Generator
) -> np.ndarray:
    n_users, n = len(offsets) - 1, 0
    triples, seen_by, unseen = np.empty((total, 4), np.int32), np.full(n_items, -1, np.int32), np.empty(0, np.int64)
    for user in range(n_users):
        seen_items = items[offsets[user] : offsets[user + 1]]
        for item in seen_items:
            seen_by[item] = user
        is_dense = 2 * len(seen_items) > n_items  # then drawing until an item is unseen could take very long
        if is_dense:
            unseen = np.nonzero(seen_by != user)[0]
        for pair in range(offsets[user], offsets[user + 1] if len(seen_items) < n_items else 0):
            negative = unseen[int(rng.random() * len(unseen))] if is_dense else int(rng.random() * n_items)
            while seen_by[negative] == user:
                negative = int(rng.random() * n_items)
            index = int(rng.random() * (n + 1))  # an inside-out shuffle
            for row in range(4):
                triples[n, row] = triples[index, row]
            triples[index, 0], triples[index, 1] = user, n_users + items[pair]
            triples[index, 2], triples[index, 3] = n_users + negative, pair
            n += 1
    return triples.T

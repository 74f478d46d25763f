"""The total order of every top-K list: by score, then by a fixed random priority per item.

A score and a priority are packed into one int64 key that sorts in this order. NumPy, the Numba kernels and torch all
select by that key, so evaluation, the search and serving resolve ties identically. The priorities are random so that a
model with constant scores gains nothing from the order of item ids.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from embscale.runtime.randomness import create_rng


@dataclass(frozen=True)
class TieOrder:
    """Distinct non-negative `priorities`, one per item. Among equal scores the highest priority ranks first."""

    priorities: NDArray[np.integer]

    @cached_property
    def items(self) -> NDArray[np.int32]:
        """The item that has each priority."""
        items = np.full(self.priorities.max(initial=0) + 1, -1, np.int32)
        items[self.priorities] = np.arange(len(self.priorities))
        return items


@lru_cache(maxsize=2)
def get_tie_order(item_count: int) -> TieOrder:
    """Return the tie order of a dataset with `item_count` items."""
    return TieOrder(create_rng(0, "ties").permutation(item_count))


def flip_negative_bits(bits: Any) -> Any:
    """Map the int32 `bits` of float32 values to integers that sort as the floats do. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


def pack_keys(score_bits: Any, priorities: Any) -> Any:
    """Combine int64 `score_bits` from `flip_negative_bits` with `priorities`, in place, and return these keys.

    Callers first replace the score -0.0 with 0.0, since the two must tie.
    """
    score_bits <<= 32
    score_bits |= priorities
    return score_bits


EMPTY_KEY = pack_keys(flip_negative_bits(int(np.float32(-np.inf).view(np.int32))), 0)
"""The key of an unused slot in a list. Its score is -inf."""


def unpack_scores(keys: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return the score in each of `keys`."""
    return np.asarray(flip_negative_bits((keys >> 32).astype(np.int32))).view(np.float32)


def unpack_lists(keys: NDArray[np.int64], tie_order: TieOrder) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Sort each row of `keys`, best first, and return its items and scores. A score of -inf gets the item -1."""
    keys = np.sort(keys)[:, ::-1]
    scores = unpack_scores(keys)
    return np.where(scores > -np.inf, tie_order.items[keys & 0xFFFFFFFF], -1), scores

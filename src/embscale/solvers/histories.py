"""What a fitted model knows about the users that it ranks items for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from embscale.runtime.csr import Pairs
from embscale.runtime.events import MAX_TYPES, Events
from embscale.runtime.randomness import create_rng

type Distinct = tuple[np.ndarray, np.ndarray]
"""One user per distinct history, and each user's index among those."""


@dataclass(frozen=True)
class Histories:
    """A binary users x items `matrix`, and the `events` behind it if they have times, event types or repeats."""

    matrix: sp.csr_array
    events: Events | None = None
    is_training: bool = False
    """Whether these are the users that the model was fitted to, in the same order."""

    @cached_property
    def rows(self) -> Events:
        """`events`, or else a row per pair."""
        pairs = Pairs.from_matrix(self.matrix)
        return Events(pairs.offsets, pairs.items) if self.events is None else self.events

    @cached_property
    def seen(self) -> Pairs:
        """The pairs that lists omit."""
        return self.rows.find_seen_pairs() if self.allows_history_items else Pairs.from_matrix(self.matrix)

    @property
    def has_times(self) -> bool:
        """Whether the rows have times."""
        return self.rows.times is not None

    @property
    def allows_history_items(self) -> bool:
        """Whether a list can hold an item of the user's history: a repeat, or one with no event of the target type."""
        return self.rows.repeats or self.rows.types is not None

    @cached_property
    def distinct_pairs(self) -> Distinct:
        """The users with distinct sets of items."""
        return self._find_distinct(self.matrix.indptr, self.matrix.indices)

    @cached_property
    def distinct_rows(self) -> Distinct:
        """The users whose rows differ in their items, types or ages. An age is rounded to a power of two."""
        if (rows := self.events) is None:
            return self.distinct_pairs
        classes = MAX_TYPES * np.log2(1 + 4 * rows.compute_ages()).astype(int)
        return self._find_distinct(rows.offsets, rows.items, classes if rows.types is None else classes + rows.types)

    def _find_distinct(self, offsets: np.ndarray, items: np.ndarray, classes: np.ndarray | None = None) -> Distinct:
        """Compare the CSR rows `offsets` and `items`, with each entry's class in `classes`, by a 64-bit hash."""
        rng = create_rng(0, "histories")
        codes = rng.integers(2**64, size=self.matrix.shape[1], dtype=np.uint64)[items]
        if classes is not None:
            codes *= rng.integers(2**64, size=classes.max(initial=0) + 1, dtype=np.uint64)[classes] | np.uint64(1)
        hashes = np.diff(np.append(np.uint64(0), np.cumsum(codes))[offsets])
        _, representatives, indices = np.unique(hashes, return_index=True, return_inverse=True)
        return representatives, indices

"""The rows of a log, with what a set of pairs omits: their times, event types and repeats. It needs only NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from embscale.runtime.csr import Pairs, UserItems

MAX_TYPES = 4
"""The number of event types that are distinguished. The rarest types share the last index."""
PERIOD_FRACTION = 0.1
"""A period is the time that this fraction of a log's rows, the latest, span."""
DEFAULT_HALF_LIFE = 0.4
"""The half-life of trending items, in periods, where none was tuned."""
_MAX_STRAY_FRACTION = 0.01


def argsort_by_user(users: NDArray[np.integer], times: NDArray[np.float64] | None) -> NDArray[np.intp]:
    """Return the indices that sort rows stably by `users` and then by `times`, which are finite.

    Complex numbers sort lexicographically in one pass, which is ten times as fast as `np.lexsort` on rows that are
    grouped by user already.
    """
    return np.argsort(users if times is None else users + 1j * times, kind="stable")


@dataclass(frozen=True)
class Events(UserItems):
    """Rows in CSR form: user u has the rows `offsets[u]:offsets[u + 1]`, oldest first. A pair can have several."""

    times: NDArray[np.float64] | None = None
    """Unix seconds for calendar times in any format, and otherwise the log's own numbers."""
    types: NDArray[np.int8] | None = None
    """0 for the rows that `dataset.target` selects, and 1 to `MAX_TYPES - 1` for the other types."""
    repeats: bool = False
    """Whether an item that a user already has can be a target and can be listed."""

    @classmethod
    def from_rows(
        cls,
        users: NDArray[np.integer],
        items: NDArray[np.integer],
        n_users: int,
        times: NDArray[np.float64] | None = None,
        types: NDArray[np.int8] | None = None,
        repeats: bool = False,
    ) -> Self:
        """Build the events of `n_users` users from rows in any order. Rows of equal time keep their order."""
        order = argsort_by_user(users, times)
        offsets = np.append(0, np.cumsum(np.bincount(users, minlength=n_users)))
        return cls(offsets, items.astype(np.int32, copy=False), times, types, repeats)._take_rows(offsets, order)

    @classmethod
    def concatenate(cls, parts: Sequence["Events"]) -> Self:
        """Return the rows of all `parts`, which have the same users and the same columns."""
        columns = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name in ("users", "items", "times", "types")
            if getattr(parts[0], name) is not None
        }
        return cls.from_rows(**columns, n_users=len(parts[0].counts), repeats=parts[0].repeats)

    def filter_rows(self, mask: NDArray[np.bool_]) -> Self:
        """Return the rows of `mask`, for the same users."""
        return self._take_rows(np.append(0, np.cumsum(mask))[self.offsets], mask)

    def select_users(self, users: NDArray[np.integer]) -> Self:
        """Return the rows of `users`, who are renumbered from 0."""
        return self._take_rows(*self.locate_rows(users))

    def select_targets(self) -> Self:
        """Return the rows of the type that models are evaluated on."""
        return self if self.types is None else self.filter_rows(self.types == 0)

    def to_pairs(self) -> Pairs:
        """Return the distinct pairs of all rows."""
        return Pairs.from_ids(self.users, self.items, len(self.offsets) - 1)

    def find_seen_pairs(self) -> Pairs:
        """Return the pairs that lists must omit: none with `repeats`, and otherwise those of the target type."""
        return Pairs.create_empty(len(self.offsets) - 1) if self.repeats else self.select_targets().to_pairs()

    @cached_property
    def end(self) -> float:
        """The latest time, apart from stray rows far after all others, such as those with a mistyped year."""
        assert self.times is not None
        start = np.quantile(self.times, 1 - PERIOD_FRACTION, method="lower")
        late = np.quantile(self.times, 1 - _MAX_STRAY_FRACTION, method="higher")
        return float(self.times.max(where=self.times <= 2 * late - start, initial=late))

    @cached_property
    def period(self) -> float:
        """The time that the latest `PERIOD_FRACTION` of the rows span, or else the last gap between times."""
        assert self.times is not None
        earlier = self.times[self.times < self.end]
        start = min(np.quantile(self.times, 1 - PERIOD_FRACTION), earlier.max()) if len(earlier) else self.end - 1
        return float(self.end - start)

    def compute_ages(self) -> NDArray[np.float32]:
        """Return the time from each row to `end`, in periods. It is 0 for a later row, and without times."""
        if self.times is None or not len(self):
            return np.zeros(len(self), np.float32)
        return ((self.end - self.times).clip(0) / self.period).astype(np.float32)

    def compute_trend(self, item_count: int, half_life: float = DEFAULT_HALF_LIFE) -> NDArray[np.float32]:
        """Return each item's number of target rows, with a weight that halves every `half_life` periods.

        Every row also has a small constant weight, so that popularity orders the items with no recent row.
        """
        weights = np.exp2(-self.compute_ages() / np.float32(half_life)) + np.float32(1e-6)
        if self.types is not None:
            weights[self.types != 0] = 1e-9
        return np.bincount(self.items, weights, item_count).astype(np.float32)

    def _take_rows(self, offsets: NDArray[np.int64], index: np.ndarray) -> Self:
        times, types = (None if column is None else column[index] for column in (self.times, self.types))
        return replace(self, offsets=offsets, items=self.items[index], times=times, types=types)

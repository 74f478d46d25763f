"""The sparsity pattern of a users x items matrix in CSR form. It needs only NumPy, since SciPy is slow to import."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from scipy.sparse import csr_array


@dataclass(frozen=True)
class UserItems:
    """Items by user in CSR form: user u has `items[offsets[u]:offsets[u + 1]]`."""

    offsets: NDArray[np.int64]
    items: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.items)

    @property
    def counts(self) -> NDArray[np.int64]:
        """The number of items of each user."""
        return np.diff(self.offsets)

    @property
    def users(self) -> NDArray[np.int32]:
        """The user of each entry of `items`."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), self.counts)

    def locate_rows(self, users: NDArray[np.integer]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the offsets of the rows of `users` alone, and the index in `items` of each of their entries."""
        counts = self.offsets[users + 1] - self.offsets[users]
        offsets = np.append(0, np.cumsum(counts))
        return offsets, np.repeat(self.offsets[users] - offsets[:-1], counts) + np.arange(offsets[-1])


@dataclass(frozen=True)
class Pairs(UserItems):
    """Distinct (user, item) pairs. Each user's items are in ascending order."""

    @classmethod
    def from_ids(cls, users: NDArray[np.integer], items: NDArray[np.integer], n_users: int) -> Self:
        """Build `n_users` rows from the pairs `(users[i], items[i])`, given in any order. Duplicates count once."""
        keys = np.sort(users.astype(np.int64) << 32 | items)
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]
        return cls.from_keys(keys if is_first.all() else keys[is_first], n_users)

    @classmethod
    def from_keys(cls, keys: NDArray[np.int64], n_users: int) -> Self:
        """Build `n_users` rows from strictly ascending `keys`, each `user << 32 | item`."""
        return cls(np.searchsorted(keys, np.arange(n_users + 1) << 32), keys.astype(np.int32))

    @classmethod
    def from_matrix(cls, matrix: "csr_array") -> Self:
        """Return the stored entries of the SciPy `matrix`, sharing its indices if they are sorted."""
        offsets, items, _ = get_csr_arrays(matrix if matrix.has_sorted_indices else matrix.sorted_indices())
        return cls(offsets, items)

    @classmethod
    def create_empty(cls, n_users: int) -> Self:
        """Return `n_users` empty rows."""
        return cls(np.zeros(n_users + 1, np.int64), np.zeros(0, np.int32))

    @property
    def keys(self) -> NDArray[np.int64]:
        """`user << 32 | item` for each pair, in ascending order."""
        return self.users.astype(np.int64) << 32 | self.items

    def __or__(self, other: "Pairs") -> "Pairs":
        """Return the union with `other`, which has the same number of rows."""
        users, items = np.append(self.users, other.users), np.append(self.items, other.items)
        return Pairs.from_ids(users, items, len(self.offsets) - 1)

    def select_rows(self, users: NDArray[np.integer]) -> "Pairs":
        """Return the rows of `users`, renumbered from 0."""
        offsets, entries = self.locate_rows(users)
        return Pairs(offsets, self.items[entries])

    def find_items(self, lists: NDArray[np.integer]) -> NDArray[np.int64]:
        """Return the index in `items` of each pair `(u, lists[u, j])`, or -1 where there is no such pair."""
        keys = np.append(self.keys, np.iinfo(np.int64).max)
        queries = (np.arange(len(lists))[:, None] << 32) + lists
        indices = np.searchsorted(keys, queries)
        return np.where(keys[indices] == queries, indices, -1)

    def contains_items(self, lists: NDArray[np.integer]) -> NDArray[np.bool_]:
        """Return a mask that is true where `(u, lists[u, j])` is a pair."""
        return self.find_items(lists) >= 0


def get_csr_arrays(matrix: "csr_array") -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row offsets, column indices and values of `matrix`, as writable int64, int32 and float32 arrays."""
    parts = (matrix.indptr, np.int64), (matrix.indices, np.int32), (matrix.data, np.float32)
    offsets, columns, values = (np.require(part, dtype, ("C", "W")) for part, dtype in parts)
    return offsets, columns, values

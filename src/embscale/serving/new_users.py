"""Vectors for users who were not in the data, for any dot-product model, in a form that is stored without pickle.

The names of these dataclasses and of their fields are stored in new_users.npz.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy import sparse

from embscale.runtime.events import Events
from embscale.solvers.folding import FoldIn
from embscale.solvers.matrices import build_matrix

MAX_REGRESSION_DIM = 4096
"""The largest width that gets a fitted map. A wider model uses the sum of the item vectors as it is."""
_MAX_REGRESSION_USERS = 50_000
_RIDGE = 1e-2


@dataclass(frozen=True)
class Regression(FoldIn):
    """The sum of a user's item vectors over the square root of their count, through a linear map.

    The map is the ridge regression of the trained user vectors on those sums.
    """

    mapping: np.ndarray | None = None

    @classmethod
    def from_vectors(cls, train: sparse.csr_array, users: np.ndarray, items: np.ndarray) -> Self:
        """Fit the map to the vectors `users` and `items`, which were trained on the matrix `train`."""
        if items.shape[1] > MAX_REGRESSION_DIM:
            return cls()
        sample = np.flatnonzero(np.diff(train.indptr))
        sample = sample[:: -(-len(sample) // _MAX_REGRESSION_USERS)]
        sums = cls()(train[sample], items).astype(np.float64)
        gram = sums.T @ sums
        gram[np.diag_indices(len(gram))] += _RIDGE * np.trace(gram) / len(gram) + 1e-30
        return cls(np.linalg.solve(gram, sums.T @ users[sample]).astype(np.float32))

    def __call__(self, histories: sparse.csr_array, items: np.ndarray, events: Events | None = None) -> np.ndarray:
        sums = (histories @ items / np.sqrt(np.diff(histories.indptr).clip(1))[:, None]).astype(np.float32)
        return sums if self.mapping is None else sums @ self.mapping


@dataclass(frozen=True)
class NewUsers:
    """A fold-in `method`, which uses the item indices and the vector space of training, adapted to a saved model."""

    method: FoldIn
    is_trained: np.ndarray
    """A mask of the dataset's items that the saved model has."""
    rotation: np.ndarray | None = None
    """The orthogonal matrix that alignment has multiplied the trained vectors by."""

    def bind_items(self, items: np.ndarray, uses_events: bool) -> Callable[[Events], np.ndarray]:
        """Return the function from new users' rows to their float32 vectors.

        Args:
            items: The saved model's item vectors, in float32 and at the scale of training.
            uses_events: Whether the model was trained on events, and not only on their pairs.
        """
        trained = np.flatnonzero(self.is_trained).astype(np.int32)
        all_items = np.zeros((len(self.is_trained), items.shape[1]), np.float32)
        all_items[trained] = items if self.rotation is None else items @ self.rotation.T

        def compute_vectors(events: Events) -> np.ndarray:
            events = dataclasses.replace(events, items=trained[events.items])
            histories = build_matrix(events.to_pairs(), len(all_items))
            vectors = self.method(histories, all_items, events if uses_events else None)
            return vectors if self.rotation is None else vectors @ self.rotation

        return compute_vectors

    def apply_rotation(self, rotation: np.ndarray) -> Self:
        """Return the method for a model whose vectors have been multiplied by `rotation`."""
        return dataclasses.replace(self, rotation=rotation if self.rotation is None else self.rotation @ rotation)

    @property
    def contains_histories(self) -> bool:
        """Whether training users' items can be read from it."""
        return self.method.contains_histories

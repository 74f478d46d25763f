"""Fold-in: new users' vectors from their histories, with the item vectors fixed. Importing it does not load Numba."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from embscale.runtime.events import Events
from embscale.solvers.histories import Histories
from embscale.solvers.linear import Linear
from embscale.solvers.reranker import Reranker


class FoldIn(ABC):
    """A dataclass of numbers, arrays and sparse matrices, stored without pickle under its class and field names."""

    @abstractmethod
    def __call__(self, histories: sp.csr_array, items: np.ndarray, events: Events | None = None) -> np.ndarray:
        """Return a float32 vector per row of the binary users x items `histories`, to be scored against `items`.

        `events` are the rows behind `histories`, if the model was trained on events.
        """

    @property
    def contains_histories(self) -> bool:
        """Whether training users' items can be read from it, as from a learned teacher or EASE on the user side."""
        return False


@dataclass(frozen=True)
class Projection(FoldIn):
    """The sum of the `inputs` of the user's items."""

    inputs: np.ndarray

    def __call__(self, histories: sp.csr_array, items: np.ndarray, events: Events | None = None) -> np.ndarray:
        return (histories @ self.inputs).astype(np.float32)


@dataclass(frozen=True)
class LeastSquares(FoldIn):
    """The vector that minimizes the iALS loss."""

    unobserved: float
    l2: float
    frequency_power: float

    def __call__(self, histories: sp.csr_array, items: np.ndarray, events: Events | None = None) -> np.ndarray:
        weights = compute_l2_weights(
            np.diff(histories.indptr), len(items), self.unobserved, self.l2, self.frequency_power
        )
        shared, identity = self.unobserved * (items.T @ items), np.eye(items.shape[1])
        vectors = np.empty((histories.shape[0], items.shape[1]), np.float32)
        for user, weight in enumerate(weights):
            rows = items[_get_history(histories, user)]
            vectors[user] = np.linalg.solve(shared + rows.T @ rows + weight * identity, rows.sum(0))
        return vectors


@dataclass(frozen=True)
class Imitation(FoldIn):
    """The vector whose softmax over the user's unseen items best matches `targets` on the list of `teacher`."""

    teacher: Linear | Reranker
    targets: np.ndarray
    """The weight of each position in the list."""
    iterations: int = 40

    def __call__(self, histories: sp.csr_array, items: np.ndarray, events: Events | None = None) -> np.ndarray:
        vectors, is_trained = np.zeros((histories.shape[0], items.shape[1]), np.float32), np.any(items, axis=1)
        users = Histories(histories, events)
        for user in range(len(vectors)):
            allowed, row = is_trained.copy(), np.array([user])
            allowed[users.seen.select_rows(row).items] = False
            scores = np.where(allowed, self.teacher.score_items(users, row)[0], -np.inf)
            # Ties keep the order of item indices, so that a saved model keeps giving a history the same vector.
            listed = np.argsort(-scores, kind="stable")[: len(self.targets)]
            if len(listed := listed[scores[listed] > -np.inf]):
                weights = self.targets[: len(listed)]
                vectors[user] = self._minimize_loss(items, allowed, weights @ items[listed] / weights.sum())
        return vectors

    @property
    def contains_histories(self) -> bool:
        return isinstance(self.teacher, Reranker) or sp.issparse(self.teacher.outputs)

    def _minimize_loss(self, items: np.ndarray, allowed: np.ndarray, target_mean: np.ndarray) -> np.ndarray:
        from scipy.optimize import minimize  # slow to import

        def compute_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
            scores = np.where(allowed, items @ vector.astype(np.float32), -np.inf)
            weights = np.exp(np.maximum(scores - scores.max(), -40))
            loss = scores.max() + np.log(weights.sum()) - target_mean @ vector
            return loss, weights @ items / weights.sum() - target_mean

        options = {"maxiter": self.iterations}
        return minimize(compute_loss, np.zeros(len(target_mean)), jac=True, method="L-BFGS-B", options=options).x


def compute_l2_weights(
    degrees: np.ndarray, other_count: int, unobserved: float, l2: float, frequency_power: float
) -> np.ndarray:
    """Return iALS's L2 weight for vectors with these `degrees`, given `other_count` rows in the other table."""
    return (l2 * (degrees + unobserved * other_count) ** frequency_power).astype(np.float32)


def _get_history(histories: sp.csr_array, user: int) -> np.ndarray:
    return histories.indices[histories.indptr[user] : histories.indptr[user + 1]]

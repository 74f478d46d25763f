"""Scores that are linear in a user's history, which is the fitted form of most baselines and of the blend."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from embscale.ranking.top_k import ItemScores
from embscale.solvers.histories import Histories


@dataclass(frozen=True)
class Linear:
    """The scores `history @ inputs @ outputs.T + bias` of the items in `columns`, plus `history @ graph` of any item.

    Without `outputs`, `inputs` holds the weights themselves. The scores of items in the history are undefined.
    The class and field names are stored in `new_users.npz`.
    """

    columns: np.ndarray
    bias: np.ndarray
    inputs: np.ndarray | None = None
    outputs: np.ndarray | sp.csr_array | None = None
    graph: sp.csr_array | None = None

    def score_columns(self, histories: sp.csr_array) -> np.ndarray:
        """Return the scores of `columns` for each row of `histories`, without the graph term."""
        if self.inputs is None:
            return np.tile(self.bias, (histories.shape[0], 1))
        scores = histories @ self.inputs
        if self.outputs is not None:
            scores = scores @ self.outputs.T
        scores += self.bias
        return scores

    def score_items(self, histories: Histories, users: np.ndarray) -> np.ndarray:
        """Return the scores of all items for `users` of `histories`, with -inf for an unscored item."""
        matrix = histories.matrix[users]
        scores = np.full(matrix.shape, -np.inf, np.float32)
        scores[:, self.columns] = self.score_columns(matrix)
        if self.graph is not None:
            linked = (matrix @ self.graph).tocoo()
            scores[linked.coords] = np.nan_to_num(scores[linked.coords], neginf=0) + linked.data
        return scores

    def bind_histories(self, histories: Histories) -> ItemScores:
        """Return the lazily computed scores of the users of `histories`."""
        matrix = histories.matrix
        return ItemScores(
            matrix.shape[1], lambda users: self.score_columns(matrix[users]), self.columns, matrix, self.graph
        )

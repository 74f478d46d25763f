"""The fitted form of the learned teacher."""

from dataclasses import dataclass

import numpy as np

from embscale.ranking.top_k import ItemScores
from embscale.solvers.features import FeatureModel
from embscale.solvers.histories import Histories
from embscale.solvers.network import Network


@dataclass(frozen=True)
class Reranker:
    """Scores a user's candidates with `network`. The class and field names are stored in `new_users.npz`."""

    features: FeatureModel
    network: Network

    def score_items(self, histories: Histories, users: np.ndarray) -> np.ndarray:
        """Return the scores of all items for `users` of `histories`, with NaN for an item that is not a candidate."""
        candidates, features = self.features.compute_features(histories, users)
        rows, slots = np.nonzero(candidates >= 0)
        scores = np.full((len(users), histories.matrix.shape[1]), np.nan, np.float32)
        values = self.network.compute_scores(features.reshape(len(features), -1).T).reshape(candidates.shape)
        scores[rows, candidates[rows, slots]] = values[rows, slots]
        return scores

    def bind_histories(self, histories: Histories) -> ItemScores:
        """Return the lazily computed scores of the users of `histories`."""
        return ItemScores(histories.matrix.shape[1], lambda users: self.score_items(histories, users))

"""An evaluation of vectors that is independent of the package's."""

import numpy as np
import pandas as pd

_DISCOUNTS = 1 / np.log2(np.arange(2, 22))


def get_vectors(model):
    """Return the user and item vectors of `model` as DataFrames indexed by id."""
    return pd.DataFrame(model.user_vectors, model.user_ids), pd.DataFrame(model.item_vectors, model.item_ids)


def compute_ndcg(users, items, seen, targets):
    """Return the NDCG@20 of the vectors `users` and `items` on the pairs `targets` that are not in `seen`."""

    def build_mask(pairs):
        rows, columns = users.index.get_indexer(pairs["user"]), items.index.get_indexer(pairs["item"])
        mask, is_known = np.zeros((len(users), len(items)), bool), (rows >= 0) & (columns >= 0)
        mask[rows[is_known], columns[is_known]] = True
        return mask

    is_seen = build_mask(seen)
    is_target = build_mask(targets) & ~is_seen
    top_items = np.argsort(np.where(is_seen, np.inf, -users.to_numpy() @ items.to_numpy().T))[:, :20]
    gains, counts = np.take_along_axis(is_target, top_items, 1) @ _DISCOUNTS, is_target.sum(1)
    return np.mean(gains[counts > 0] / _DISCOUNTS.cumsum()[counts[counts > 0].clip(max=20) - 1])

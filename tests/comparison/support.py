"""An outside model in plain NumPy and pandas."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class PlainModel:
    """Vectors with a row per id."""

    users: pd.DataFrame
    items: pd.DataFrame

    @classmethod
    def fit_als(cls, *parts, dim=16):
        """Return alternating least squares on the pairs of the DataFrames `parts`."""
        rows = pd.concat(parts)
        (users, user_ids), (items, item_ids) = (pd.factorize(rows[role]) for role in ("user", "item"))
        matrix = np.zeros((len(user_ids), len(item_ids)))
        matrix[users, items] = 1
        item_table = np.random.default_rng(0).normal(size=(len(item_ids), dim))
        for _ in range(5):
            user_table = np.linalg.solve(item_table.T @ item_table + np.eye(dim), item_table.T @ matrix.T).T
            item_table = np.linalg.solve(user_table.T @ user_table + np.eye(dim), user_table.T @ matrix).T
        return cls(pd.DataFrame(user_table, user_ids), pd.DataFrame(item_table, item_ids))

    def save_vectors(self, directory):
        directory.mkdir(exist_ok=True)
        for role, table in (("user", self.users), ("item", self.items)):
            np.save(directory / f"{role}s.npy", table.to_numpy())
            (directory / f"{role}_ids.json").write_text(json.dumps(table.index.tolist()))
        return directory

    def list_items(self, *seen_parts, k=20):
        """Return each user's `k` best items outside the pairs of `seen_parts`."""
        scores = self.users.to_numpy(float) @ self.items.to_numpy(float).T
        for part in seen_parts:
            users, items = self.users.index.get_indexer(part["user"]), self.items.index.get_indexer(part["item"])
            scores[users[(users >= 0) & (items >= 0)], items[(users >= 0) & (items >= 0)]] = -np.inf
        items = self.items.index.to_numpy()[np.argsort(-scores)[:, :k].ravel()]
        ranks = np.tile(np.arange(1, k + 1), len(scores))
        return pd.DataFrame({"user": self.users.index.repeat(k), "rank": ranks, "item": items})


def compute_user_ndcg(lists, test):
    """Return the NDCG@20 of `lists`, whose ranks count from 1, for each user of the rows `test`."""
    test = test[["user", "item"]].drop_duplicates()
    hits = lists[lists["rank"] <= 20].merge(test)
    ideal = test.groupby("user").size().map(lambda count: (1 / np.log2(np.arange(min(count, 20)) + 2)).sum())
    return ((1 / np.log2(hits["rank"] + 1)).groupby(hits["user"]).sum() / ideal).fillna(0)

"""Test scores of the lists that a saved model serves."""

from dataclasses import replace

import numpy as np
import pandas as pd

from embscale.data.dataset import Dataset
from embscale.data.stored import load_original_ids
from embscale.runtime.csr import Pairs
from embscale.serving.artifact import ModelArtifact
from embscale.serving.model import SavedModel

K = 20


def recommend_test_lists(artifact: ModelArtifact, data: Dataset, users: np.ndarray) -> pd.DataFrame:
    """Return the lists of `artifact` for `users`, excluding only their training and validation items in `data`."""
    rows = build_id_frame(data, (data.train | data.valid).select_rows(users), users)
    user_rows = pd.Index(artifact.user_ids).get_indexer(rows["user"])
    item_rows = pd.Index(artifact.item_ids).get_indexer(rows["item"])
    history = Pairs.from_ids(user_rows[item_rows >= 0], item_rows[item_rows >= 0], len(artifact.user_ids))
    return SavedModel(replace(artifact, history=history)).recommend(rows["user"].unique(), K)


def compute_list_ndcg(lists: pd.DataFrame, data: Dataset, users: np.ndarray) -> float:
    hits, discounts = _find_hits(lists, data, users), 1 / np.log2(np.arange(2, K + 2))
    return float(
        (discounts[hits["position"]] / discounts.cumsum()[hits["targets"].clip(upper=K) - 1]).sum() / len(users)
    )


def compute_list_recall(lists: pd.DataFrame, data: Dataset, users: np.ndarray) -> float:
    return float((1 / _find_hits(lists, data, users)["targets"]).sum() / len(users))


def _find_hits(lists: pd.DataFrame, data: Dataset, users: np.ndarray) -> pd.DataFrame:
    """Return the listed test items, each with its `position` from 0 and its user's number of `targets`."""
    valid, test = (build_id_frame(data, part.select_rows(users), users) for part in (data.valid, data.test))
    lists = lists.merge(valid, how="left", indicator=True).query("_merge == 'left_only'")
    test = test.assign(targets=test.groupby("user")["item"].transform("size"))
    return lists.assign(position=lists.groupby("user").cumcount()).query(f"position < {K}").merge(test)


def build_id_frame(data: Dataset, pairs: Pairs, users: np.ndarray) -> pd.DataFrame:
    ids = load_original_ids(data, "user").take(users[pairs.users]), load_original_ids(data, "item").take(pairs.items)
    return pd.DataFrame({"user": ids[0].to_pylist(), "item": ids[1].to_pylist()})

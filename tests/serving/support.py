"""Models for the tests of serving, which need no training."""

import json
from pathlib import Path

import numpy as np
from scipy import sparse

from embscale.runtime.csr import Pairs
from embscale.serving.artifact import ModelArtifact
from embscale.serving.model import SavedModel
from embscale.serving.new_users import NewUsers, Regression

FORMAT_1 = Path(__file__).parent / "format-1"
"""A `choose` study and model directories that commit 5806fa0 wrote from orders.csv, and the lists that it served."""


def make_model(seed=0, user_count=40, item_count=200, dim=6, **fields):
    """Return a tested model of random vectors, with users `000`, `001`, ... and items `=i0`, `=i1`, ..."""
    rng = np.random.default_rng(seed)
    users, items = (rng.standard_normal((count, dim), np.float32) for count in (user_count, item_count))
    train = sparse.csr_array(np.random.default_rng(0).random((user_count, item_count)) < 0.1, dtype=np.float32)
    cell = json.loads((FORMAT_1 / "models/svd/cell.json").read_bytes())
    cell["config"]["dataset"]["user"] = None
    defaults = {
        "cell": cell,
        "trained_on": "the training part",
        "user_ids": [f"{user:03}" for user in range(user_count)],
        "item_ids": [f"=i{item}" for item in range(item_count)],
        "users": users,
        "items": items,
        "popularity": np.bincount(train.indices, minlength=item_count),
        "history": Pairs.from_ids(*train.nonzero(), user_count),
        "tie_priorities": rng.permutation(item_count),
        "fold_in": NewUsers(Regression.from_vectors(train, users, items), np.ones(item_count, bool)),
    }
    return SavedModel(ModelArtifact(**defaults | fields))


def get_lists(model):
    """Return one list of each type, which identifies the model's files."""
    user, item = model.user_ids[7], model.item_ids[3]
    lists = [model.rank_for_users(user, 5), model.rank_similar_items(item, 5)]
    lists += [model.rank_for_histories(item, 5)] if model.artifact.is_dot_product else []
    return [list(ranked.format_rows()) for ranked in lists]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}

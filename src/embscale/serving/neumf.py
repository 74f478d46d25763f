"""NeuMF's scores from its exported weights."""

from collections.abc import Callable, Mapping

import numpy as np
import torch

from embscale.models.neumf_scoring import build_scorer
from embscale.models.weights import Weights
from embscale.ops.group import ProcessGroup


def create_neumf_score_function(arrays: Mapping[str, np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from user indices to their scores of all items, given the `arrays` of weights.npz."""
    head = {key: torch.from_numpy(array) for key, array in arrays.items()}
    (n_users, dim), n_items = head["users_gmf"].shape, len(head["items_gmf"])
    tables = {key: [torch.cat([head.pop(f"users_{key}"), head.pop(f"items_{key}")])] for key in ("gmf", "mlp")}
    wide = {key: [head.pop(key)] for key in ("hidden1", "output_gmf")}
    scorer = build_scorer(Weights([slice(0, dim)], tables, wide, head), n_users, ProcessGroup())
    return lambda users: scorer.score_grid(torch.from_numpy(users), torch.arange(n_items)).numpy()

"""400 Adam steps of each model in float64, computed by RecBole 1.2.1 on a generated graph, and how to replay them."""

from pathlib import Path

import numpy as np
import torch

from embscale.data.dataset import Dataset
from embscale.models.base import Context
from embscale.models.bpr import BPR
from embscale.models.lightgcn import LightGCN
from embscale.models.neumf import NeuMF
from embscale.models.sgl import SGL, View
from embscale.ops.graph import Graph
from embscale.runtime.csr import Pairs
from embscale.training.fused.learner import FusedLearner

MODELS = ("bpr", "lightgcn", "sgl", "neumf")


def load_reference(name):
    return dict(np.load(Path(__file__).parent / f"{name}.npz"))


def convert_weights(name, values, prefix):
    """Return the weights under `prefix` in `values`, by the product's names."""

    def get_tensor(key):
        return torch.from_numpy(values[f"{prefix}_{key}"])

    if name != "neumf":
        return {"embedding": torch.cat([get_tensor("users"), get_tensor("items")])}
    return {
        "gmf": torch.cat([get_tensor("users_gmf"), get_tensor("items_gmf")]),
        "mlp": torch.cat([get_tensor("users_mlp"), get_tensor("items_mlp")]),
        "hidden1": get_tensor("hidden1_weight").view(16, 2, 8),
        "bias1": get_tensor("hidden1_bias"),
        "hidden2": get_tensor("hidden2_weight"),
        "bias2": get_tensor("hidden2_bias"),
        "output_gmf": get_tensor("output_weight")[0, :8],
        "output_mlp": get_tensor("output_weight")[0, 8:],
        "output_bias": get_tensor("output_bias"),
    }


def replay_steps(name, step_count=400, **layout):
    """Return the largest distance of the fused step's losses and weights from RecBole's over `step_count` steps."""
    values = load_reference(name)
    n_users, n_items = int(values["n_users"]), int(values["n_items"])
    train = Pairs.from_ids(*values["train_edges"].T, n_users)
    data = Dataset(n_users, n_items, train, train, train)
    context = Context(data, dim=8, seed=0, dtype=torch.float64, **layout)
    model = {
        "bpr": lambda: BPR(context),
        "lightgcn": lambda: LightGCN(context, layers=2),
        "sgl": lambda: SGL(context, 3, "edge_dropout", 0.1, 0.5, 0.05),
        "neumf": lambda: NeuMF(context, hidden=[16, 8], dropout=0.0),
    }[name]()
    model.begin_epoch(0)
    if name == "sgl":
        views = (Pairs.from_ids(*values[f"view{view}_edges"].T, n_users) for view in (1, 2))
        model.views = [View([Graph.from_pairs(view, n_items, context.dtype, context.device)] * 3) for view in views]

    learner = FusedLearner(model, lr=1e-3)

    def iter_weight_pairs(prefix):
        whole = convert_weights(name, values, prefix)
        for key, columns, weight in model.weights:
            yield weight.data, whole[key][..., columns or slice(None)].to(context.device)

    for actual, initial in iter_weight_pairs("initial"):
        actual.copy_(initial)
    items = values["batch_positives"] + n_users, values["batch_negatives"] + n_users
    errors = []
    for step, ids in enumerate(np.stack([values["batch_users"], *items], 1).astype(np.int32)[:step_count], 1):
        errors.append(abs(context.replicas.sum_(learner.step(ids)).item() - values["losses"][step - 1]))
        if step in (1, 20, 400):
            learner.optimizer.flush_updates()
            errors += [(actual - expected).abs().max().item() for actual, expected in iter_weight_pairs(f"step{step}")]
    return np.max(errors)

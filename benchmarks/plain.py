"""The four models in plain PyTorch: whole tables, fused Adam, CSR products and batched top-k.

This is both the benchmark's second baseline and the reference that the tests hold the fast paths to.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

from benchmarks.clock import Clock
from embscale.data.dataset import Dataset
from embscale.runtime.csr import Pairs

warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")


def build_adjacency(users: np.ndarray, items: np.ndarray, data: Dataset, like: Tensor) -> Tensor:
    """Return the normalised graph of the edges (`users`, `items`) of `data`, with the dtype and device of `like`."""
    nodes = data.n_users + data.n_items
    edges = sparse.csr_array((np.ones(len(users)), (users, items + data.n_users)), (nodes, nodes))
    edges = edges + edges.T
    scale = sparse.diags_array(np.maximum(edges.sum(1), 1) ** -0.5)
    matrix = (scale @ edges @ scale).tocsr().sorted_indices()
    offsets, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    return torch.sparse_csr_tensor(offsets, columns, values, matrix.shape).to(like)


class _Symmetric(torch.autograd.Function):
    """Autograd would transpose the matrix at every step."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, dense: Tensor) -> Tensor:
        ctx.matrix = matrix
        return matrix @ dense

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.matrix @ grad


def propagate_layers(table: Tensor, graphs: Sequence[Tensor]) -> Tensor:
    """Return the mean of `table` and its propagations through each successive one of `graphs`."""
    total = table
    for graph in graphs:
        table = _Symmetric.apply(graph, table)
        total = total + table
    return total / (len(graphs) + 1) if graphs else total


class Plain:
    """The model `name` on `data`, trained from a copy of `weights` by Adam at `lr`."""

    def __init__(self, name: str, data: Dataset, weights: dict[str, Tensor], lr: float = 1e-3) -> None:
        self.name, self.data = name, data
        self.weights = {key: value.detach().clone().requires_grad_() for key, value in weights.items()}
        self.like = next(iter(self.weights.values())).detach()
        self.optimizer = torch.optim.Adam(self.weights.values(), lr, fused=True)
        layers = {"lightgcn": 2, "sgl": 3}.get(name, 0)
        self.graphs = [build_adjacency(data.train.users, data.train.items, data, self.like)] * layers if layers else []
        self.views: list[tuple[list[Tensor], Tensor | None]] = []
        """SGL's two: a graph per layer, and which columns are kept."""
        self.dropout: Callable[[Tensor, int], Tensor] = lambda inputs, layer: F.dropout(inputs, 0.1)
        self.l2, self.save_ratio, self.get_low = 0.0, 1.0, True

    def step(self, ids: Tensor) -> Tensor:
        """Take an Adam step on the 3 x n node indices `ids`, and return the loss."""
        self.optimizer.zero_grad()
        loss = self.loss(*ids)
        if self.l2:
            tables = [self.weights[name] for name in ("embedding", "gmf", "mlp") if name in self.weights]
            penalty = sum(table[ids].square().sum() for table in tables) * self.l2 / 2
            loss = loss + (penalty if self.name == "sgl" else penalty / ids.shape[1])
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def loss(self, users: Tensor, positives: Tensor, negatives: Tensor) -> Tensor:
        if self.name == "neumf":
            logits = self.compute_neumf_logits(users.repeat(2), torch.cat([positives, negatives]), self.dropout)
            labels = torch.arange(len(logits), device=logits.device) < len(users)
            return self.drop_losses(
                F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
            ).mean()
        table = self.weights["embedding"]
        user, positive, negative = F.embedding(
            torch.stack([users, positives, negatives]), propagate_layers(table, self.graphs)
        )
        margins = (user * (positive - negative)).sum(1)
        if self.name != "sgl":
            return self.drop_losses(-torch.log(1e-10 + torch.sigmoid(margins))).mean()
        first, second = (
            propagate_layers(table if kept is None else table * kept, graphs) for graphs, kept in self.views
        )
        anchors = F.normalize(F.embedding(torch.stack([users, positives]), first), dim=2) / 0.5
        sides = F.normalize(second).split([self.data.n_users, self.data.n_items])
        contrast = F.cross_entropy(anchors[0] @ sides[0].T, users, reduction="sum")
        contrast += F.cross_entropy(anchors[1] @ sides[1].T, positives - self.data.n_users, reduction="sum")
        return self.drop_losses(-F.logsigmoid(margins)).sum() + 0.05 * contrast

    def drop_losses(self, losses: Tensor) -> Tensor:
        if self.save_ratio == 1:
            return losses
        return losses.topk(max(int(len(losses) * self.save_ratio), 1), largest=not self.get_low).values

    def compute_neumf_logits(self, users: Tensor, items: Tensor, dropout: Callable[[Tensor, int], Tensor]) -> Tensor:
        w, pairs = self.weights, torch.stack([users, items], 1)
        hidden = F.embedding(pairs, w["mlp"]).flatten(1)
        for layer in (1, 2):
            hidden = F.relu(F.linear(dropout(hidden, layer), w[f"hidden{layer}"].flatten(1), w[f"bias{layer}"]))
        user, item = F.embedding(pairs, w["gmf"]).unbind(1)
        return (user * item) @ w["output_gmf"] + hidden @ w["output_mlp"] + w["output_bias"]

    @torch.no_grad()
    def scorer(self) -> Callable[[Tensor], Tensor]:
        """Return a function from user indices to their scores for all items."""
        n_users = self.data.n_users
        if self.name != "neumf":
            final = propagate_layers(self.weights["embedding"], self.graphs).detach()
            return lambda users: final[users] @ final[n_users:].T
        items = torch.arange(self.data.n_items, device=self.like.device) + n_users
        chunk_size = max(2**20 // self.like.shape[1], 256) if self.like.is_cpu else 2**26 // self.like.shape[1]

        @torch.no_grad()
        def score_users(users: Tensor) -> Tensor:
            pairs = torch.cartesian_prod(users, items).split(chunk_size)
            return torch.cat(
                [self.compute_neumf_logits(part[:, 0], part[:, 1], lambda inputs, _: inputs) for part in pairs]
            ).view(len(users), -1)

        return score_users


def draw_initial_weights(name: str, nodes: int, dim: int) -> dict[str, Tensor]:
    """Return random weights of the model `name` for `nodes` users and items at width `dim`."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (nodes, dim)}
    if name == "neumf":
        shapes = {"gmf": (nodes, dim), "mlp": (nodes, dim), "hidden1": (128, 2, dim), "bias1": (128,)}
        shapes |= {"hidden2": (64, 128), "bias2": (64,), "output_gmf": (dim,), "output_mlp": (64,), "output_bias": (1,)}
    return {key: torch.randn(shape) * 0.01 for key, shape in shapes.items()}


def get_triples_per_step(name: str) -> int:
    """Return the number of triples in a step of the model `name`. NeuMF makes two samples of each."""
    return 1024 if name == "neumf" else 2048


def build_plain_model(name: str, data: Dataset, dim: int, device: str) -> Plain:
    """Return the model `name` of width `dim` for `data`, with random weights on `device`."""
    weights = draw_initial_weights(name, data.n_users + data.n_items, dim)
    return Plain(name, data, {key: value.to(device) for key, value in weights.items()})


def start_epoch(model: Plain, budget: float) -> tuple[Clock, Iterator[Tensor]]:
    """Draw an epoch of `model`, and return its clock and its batches, which end after `budget` seconds on a CPU."""
    data, rng, batch_size = model.data, np.random.default_rng(0), get_triples_per_step(model.name)
    train = data.train
    users = train.users.astype(np.int64)
    known = users * data.n_items + train.items

    # Nothing waits for a GPU's step, so only a whole epoch can be timed there.
    clock = Clock(math.ceil(len(train) / batch_size), budget if model.like.is_cpu else math.inf)
    negatives, collisions = np.empty(len(train), np.int64), np.arange(len(train))
    while len(collisions):
        negatives[collisions] = rng.integers(data.n_items, size=len(collisions))
        drawn = users[collisions] * data.n_items + negatives[collisions]
        collisions = collisions[known[np.searchsorted(known, drawn).clip(max=len(known) - 1)] == drawn]
    triples = np.stack([users, train.items + data.n_users, negatives + data.n_users])[:, rng.permutation(len(train))]
    masks = rng.random((2, len(train))) < 0.9 if model.name == "sgl" else ()
    model.views = [([build_adjacency(users[kept], train.items[kept], data, model.like)] * 3, None) for kept in masks]
    return clock, clock.time_iterations(torch.from_numpy(triples).to(model.like.device).split(batch_size, 1))


def finish_epoch(model: Plain, training_clock: Clock, budget: float) -> tuple[float, bool]:
    """Validate `model` for up to `budget` seconds, and return the result of `time_epoch` given `training_clock`."""
    data, is_cpu = model.data, model.like.is_cpu
    model.like.flatten()[0].item()  # waits for a GPU
    seconds = training_clock.estimate_seconds(skip_warm_up=is_cpu)
    ranked = np.flatnonzero(data.valid.counts)
    chunk_size = max((2**16 if model.name == "neumf" and is_cpu else 2**24) // data.n_items, 1)
    clock = Clock(math.ceil(len(ranked) / chunk_size), budget)
    score = model.scorer()
    for start in clock.time_iterations(range(0, len(ranked), chunk_size)):
        compute_ndcg(score, ranked[start : start + chunk_size], data.train, data.valid, str(model.like.device))
    return seconds + clock.estimate_seconds(skip_warm_up=False), training_clock.scaled or clock.scaled


def time_epoch(name: str, data: Dataset, dim: int, budget: float, device: str) -> tuple[float, bool]:
    """Return the seconds of an epoch with its validation, and whether they were extrapolated after `budget` seconds."""
    clock, batches = start_epoch(model := build_plain_model(name, data, dim, device), budget)
    for ids in batches:
        model.step(ids)
    return finish_epoch(model, clock, budget)


def compute_ndcg(
    score: Callable[[Tensor], Tensor], users: np.ndarray, hidden: Pairs, targets: Pairs, device: str
) -> np.ndarray:
    """Return the NDCG@20 of each of `users` on `targets`, excluding the items in `hidden`."""
    scores, hidden, targets = (
        score(torch.from_numpy(users).to(device)),
        hidden.select_rows(users),
        targets.select_rows(users),
    )
    scores[hidden.users, hidden.items] = -torch.inf
    discounts = 1 / np.log2(np.arange(2, 22))
    hits = targets.contains_items(scores.topk(20).indices.cpu().numpy())
    return hits @ discounts / discounts.cumsum()[np.minimum(targets.counts, 20) - 1]

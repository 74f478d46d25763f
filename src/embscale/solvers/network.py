"""The learned teacher's scoring network. torch trains it, and NumPy applies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import open_thread_pool

MEMBER_COUNT, HIDDEN_UNITS = 2, 48
"""The network is the mean of this many members, each with this many hidden units."""
BATCH_USERS, EPOCHS, MIN_STEPS, MAX_STEPS = 64, 8, 100, 2000
LEARNING_RATE, L2 = 0.01, 3.0
"""Adam's initial rate, which decays linearly to 0, and the penalty on the loss summed over all users."""
INITIAL_WEIGHT = 0.5
"""The weight of feature 0 that training starts from and that the penalty pulls towards."""
_SCALING_USERS = 2000
_ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.0}
_ADAM_OPTIONS |= {"fused": True, "amsgrad": False, "maximize": False}


@dataclass(frozen=True)
class Examples:
    """Users' candidates. Each array has a row per user and a column per candidate."""

    features: np.ndarray
    """With the features on a third axis."""
    is_candidate: np.ndarray
    gains: np.ndarray
    """The weight of each candidate that is a target, and 0 for the others."""

    @classmethod
    def concatenate(cls, parts: Sequence["Examples"]) -> Self:
        """Return the users of all `parts`."""
        return cls(*map(np.concatenate, zip(*((p.features, p.is_candidate, p.gains) for p in parts), strict=True)))


@dataclass(frozen=True)
class Network:
    """A linear term plus one hidden ReLU layer. The class and field names are stored in `new_users.npz`."""

    linear: np.ndarray
    hidden: np.ndarray
    biases: np.ndarray
    outputs: np.ndarray

    def compute_scores(self, features: Any, rectify: Callable[[Any], Any] = lambda x: np.maximum(x, 0, out=x)) -> Any:
        """Return a score per row of `features`. For tensors, pass torch's ReLU as `rectify`."""
        return features @ self.linear + rectify(features @ self.hidden + self.biases) @ self.outputs


def train_network(examples: Examples, seed: int, thread_count: int) -> Network:
    """Return the network that minimizes the softmax loss over each user's candidates in `examples`.

    `examples.features` is overwritten. With no user, the network ranks by feature 0.
    """
    features, feature_count = examples.features, examples.features.shape[2]
    prior = INITIAL_WEIGHT * np.eye(feature_count, dtype=np.float32)[0]
    if not len(features):
        return Network(prior, np.zeros((feature_count, 0), np.float32), prior[:0], prior[:0])
    import torch

    step = -(-len(features) // _SCALING_USERS)
    sample = features[::step][examples.is_candidate[::step]]
    means, scales = sample.mean(0), sample.std(0) + np.float32(0.01)
    features -= means
    features /= scales
    torch_threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the order of a sum would otherwise depend on the thread count
    try:
        with open_thread_pool(thread_count) as parallel_map:
            rngs = [create_rng(seed, "network", member) for member in range(MEMBER_COUNT)]
            members = parallel_map(lambda rng: _train_member(examples, prior, rng), rngs)
    finally:
        torch.set_num_threads(torch_threads)
    hidden = np.hstack([member.hidden for member in members]) / scales[:, None]
    return Network(
        np.mean([member.linear for member in members], axis=0) / scales,
        hidden,
        np.concatenate([member.biases for member in members]) - means @ hidden,
        np.concatenate([member.outputs for member in members]) / np.float32(MEMBER_COUNT),
    )


def _train_member(examples: Examples, prior: np.ndarray, rng: np.random.Generator) -> Network:
    import torch
    from torch.optim.adam import adam  # the class `Adam` imports torch's compiler, which takes seconds

    user_count, _, feature_count = examples.features.shape
    hidden = rng.standard_normal((feature_count, HIDDEN_UNITS), np.float32) / np.float32(np.sqrt(feature_count))
    arrays = prior.copy(), hidden, np.zeros(HIDDEN_UNITS, np.float32), np.zeros(HIDDEN_UNITS, np.float32)
    weights: list[Any] = [torch.from_numpy(array).requires_grad_() for array in arrays]
    network, features = Network(*weights), torch.from_numpy(examples.features)
    gains = torch.from_numpy(examples.gains / examples.gains.sum(1).mean())
    padding, anchor = torch.from_numpy(np.where(examples.is_candidate, 0, -1e4).astype(np.float32)), torch.tensor(prior)
    step_count = int(np.clip(EPOCHS * user_count // BATCH_USERS, min(MIN_STEPS, user_count), MAX_STEPS))
    means, squares = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    counters = [torch.zeros(()) for _ in weights]
    with torch.enable_grad():
        for step, batch in enumerate(torch.from_numpy(rng.integers(user_count, size=(step_count, BATCH_USERS)))):
            log_probabilities = (network.compute_scores(features[batch], torch.relu_) + padding[batch]).log_softmax(1)
            penalty = (weights[0] - anchor).square().sum() + weights[1].square().sum() / 3 + weights[3].square().sum()
            loss = L2 / user_count * penalty - (gains[batch] * log_probabilities).sum() / BATCH_USERS
            gradients, rate = list(torch.autograd.grad(loss, weights)), LEARNING_RATE * (1 - step / step_count)
            adam([weight.data for weight in weights], gradients, means, squares, [], counters, lr=rate, **_ADAM_OPTIONS)
    return Network(*arrays)

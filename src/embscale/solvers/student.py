"""Trains user and item tables by sampled softmax, so that they rank unseen items as a teacher's lists do."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embscale.config.section import Positive, PositiveInt
from embscale.ops.spmm import multiply_block
from embscale.ranking.kernels import flip_negative_bits
from embscale.runtime.csr import Pairs
from embscale.runtime.jit import FAST_OPTIONS, jit
from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import ParallelMap, split_range

GROUP_USERS = 256
"""The number of users that share one sample of negatives and one thread."""
MAX_STEPS_PER_EPOCH = 128
"""A batch has two groups, or more if an epoch would otherwise exceed this number of steps."""
BLOCK_ITEMS = 2048
RMSPROP_DECAY = 0.99
"""The decay of RMSprop's running mean square."""
POSITION_OFFSET = 10
"""Added to a list position before its weight is computed."""


def compute_inclusion_probabilities(weights: np.ndarray, count: int) -> np.ndarray:
    """Return probabilities proportional to `weights` that sum to `count`, with each capped at 1."""
    descending = np.sort(weights[weights > 0])[::-1]
    if len(descending) <= count:
        return (weights > 0).astype(np.float64)
    scales = (count - np.arange(count)) / np.cumsum(descending[::-1])[::-1][:count]
    return np.minimum(weights * scales[np.argmax(descending[:count] * scales <= 1)], 1)


class NegativeSampler:
    """Samples `count` distinct items, each with a known inclusion probability.

    Nine tenths of the sampling weight follow an item's total weight in `lists` to the power 0.75. One tenth is uniform
    over the items in the mask `is_trained`.
    """

    def __init__(self, lists: np.ndarray, targets: np.ndarray, is_trained: np.ndarray, count: int) -> None:
        masses = (
            weight * np.bincount(column + 1, minlength=len(is_trained) + 1)
            for column, weight in zip(lists.T, targets, strict=True)
        )
        weights = sum(masses, np.zeros(1))[1:] ** 0.75
        self.probabilities = compute_inclusion_probabilities(
            weights + is_trained * (weights.sum() / is_trained.sum() / 9), count
        )
        self.log_probabilities = np.log(np.maximum(self.probabilities, 1e-30)).astype(np.float32)

    def sample_items(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return `sample_count` rows of items, by systematic sampling in one random order from `rng`."""
        order = rng.permutation(np.flatnonzero(self.probabilities))
        ends = np.cumsum(self.probabilities[order])
        points = rng.random((sample_count, 1)) + np.arange(round(ends[-1]))
        return order[np.searchsorted(ends[:-1], points, "right")].astype(np.int32)


class DistillationLoss:
    """The cross-entropy between `targets` on a user's row of `lists` and the softmax over their items outside `seen`.

    Listed items enter the softmax exactly. A sample from `negatives` estimates the rest of its denominator.
    """

    def __init__(self, lists: np.ndarray, targets: np.ndarray, seen: Pairs, negatives: NegativeSampler) -> None:
        self.lists, self.targets, self.seen, self.negatives = lists, targets, (seen.offsets, seen.items), negatives

    def compute_gradients(
        self, users: np.ndarray, vectors: np.ndarray, items: np.ndarray, sample: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three gradients of the summed loss of `users`, whose `vectors` are scored against `items`.

        They are with respect to `vectors`, the scores of the listed items, and the vectors of the items in `sample`.
        """
        sampled, corrections = items[sample], self.negatives.log_probabilities[sample]
        sampled_scores, user_gradients = vectors @ sampled.T, np.zeros_like(vectors)
        listed = np.empty((len(users), len(self.targets)), np.float32)
        _compute_softmax_gradients(
            users,
            vectors,
            items,
            self.lists,
            self.targets,
            *self.seen,
            sample,
            corrections,
            sampled_scores,
            listed,
            user_gradients,
        )
        user_gradients += sampled_scores @ sampled
        return user_gradients, listed, sampled_scores.T @ vectors


class RMSprop:
    """RMSprop with one mean square per row of `table`, which is updated only when the row has a gradient."""

    def __init__(self, table: np.ndarray) -> None:
        self.table, self.squares, self.totals = table, np.zeros(len(table)), np.zeros(len(table))

    def step(self, rows: np.ndarray, gradients: np.ndarray, rate: float) -> None:
        """Update the distinct `rows` with their `gradients` at the learning `rate`."""
        _apply_rmsprop(self.table, self.squares, self.totals, rows, gradients, rate)


@dataclass(frozen=True, kw_only=True)
class StudentSettings:
    """The settings of a student's training."""

    length: PositiveInt = 50
    """The length of the teacher's list for a user."""
    decay: Positive = 2.5
    """The 0-based list position p has a weight proportional to `(10 + p) ** -decay`."""
    negatives: PositiveInt = 512
    epochs: PositiveInt = 30
    lr: Positive = 0.15
    """The initial learning rate at width 32. It scales with 1 / sqrt(width) and decays linearly to 0."""

    @property
    def targets(self) -> np.ndarray:
        """The weight of each position in the list."""
        return ((1 + np.arange(self.length) / POSITION_OFFSET) ** -self.decay).astype(np.float32)

    def train_tables(
        self,
        users: np.ndarray,
        items: np.ndarray,
        lists: np.ndarray,
        seen: Pairs,
        seed: int,
        parallel_map: ParallelMap,
    ) -> None:
        """Train `users` and `items` in place on `lists`, which has a row per row of `seen`, sampling with `seed`."""
        active = np.flatnonzero(lists[:, 0] >= 0)
        if not len(active):
            return
        negatives = NegativeSampler(lists, self.targets, np.any(items, axis=1), self.negatives)
        loss, optimizers = DistillationLoss(lists, self.targets, seen, negatives), (RMSprop(users), RMSprop(items))
        groups = split_range(len(active), GROUP_USERS)
        batches = split_range(len(groups), max(2, -(-len(groups) // MAX_STEPS_PER_EPOCH)))
        for epoch in range(self.epochs):
            rng = create_rng(seed, "student", epoch)
            order, samples = rng.permutation(active), negatives.sample_items(len(groups), rng)
            for batch_index, batch in enumerate(batches):
                rate = self.lr * np.sqrt(32 / items.shape[1]) * (1 - (epoch + batch_index / len(batches)) / self.epochs)
                batch_users = [order[group] for group in groups[batch]]
                apply_step(loss, *optimizers, batch_users, samples[batch], rate, parallel_map)


def apply_step(
    loss: DistillationLoss,
    users: RMSprop,
    items: RMSprop,
    groups: list[np.ndarray],
    samples: np.ndarray,
    rate: float,
    parallel_map: ParallelMap,
) -> None:
    """Apply one optimizer step to `users` and `items` on `loss`. Each of `groups` has a row of `samples`."""

    def update_users(index: int) -> tuple[np.ndarray, ...]:
        vectors = users.table[groups[index]]
        user_gradients, listed, sampled = loss.compute_gradients(groups[index], vectors, items.table, samples[index])
        users.step(groups[index], user_gradients, rate)
        return vectors, listed, sampled

    vectors, listed, sampled = zip(*parallel_map(update_users, range(len(groups))), strict=True)
    lists, sources = loss.lists[np.concatenate(groups)], np.concatenate(vectors + sampled)
    touched, offsets, rows, factors = _group_by_item(lists, np.concatenate(listed), samples.ravel(), len(items.table))

    def update_items(part: slice) -> None:
        gradients = np.empty((part.stop - part.start, sources.shape[1]), np.float32)
        multiply_block(offsets[part.start :], rows, factors, sources, gradients)
        items.step(touched[part], gradients, rate)

    parallel_map(update_items, split_range(len(touched), BLOCK_ITEMS))


@jit(**FAST_OPTIONS)
def _apply_rmsprop(table: Any, squares: Any, totals: Any, rows: Any, gradients: Any, rate: float) -> None:
    for i, row in enumerate(rows):
        gradient, vector, square = gradients[i], table[row], np.float32(0)
        for j in range(len(gradient)):
            square += gradient[j] * gradient[j]
        squares[row] = RMSPROP_DECAY * squares[row] + square / len(gradient)
        totals[row] = RMSPROP_DECAY * totals[row] + 1
        size = np.float32(rate / (np.sqrt(squares[row] / totals[row]) + 1e-8))
        for j in range(len(gradient)):
            vector[j] -= size * gradient[j]


@jit(**FAST_OPTIONS)
def _group_by_item(lists: Any, listed: Any, sampled: Any, items: int) -> Any:
    """Return the items that have a gradient, and the CSR arrays of the matrix that produces those gradients.

    It multiplies the batch's user vectors stacked on the gradients of the sampled items.
    """
    ends = np.zeros(items + 1, np.int64)
    for item in lists.ravel():
        ends[item + 1] += 1
    for item in sampled:
        ends[item + 1] += 1
    touched, offsets, count, total = np.empty(items, np.int64), np.zeros(items + 1, np.int64), 0, 0
    for item in range(items):
        size = ends[item + 1]
        ends[item + 1] = total
        total += size
        touched[count], offsets[count + 1] = item, total
        count += size > 0
    rows, factors = np.empty(total, np.int32), np.empty(total, np.float32)
    for i in range(len(lists)):
        for index, item in enumerate(lists[i]):
            if item >= 0:
                rows[ends[item + 1]], factors[ends[item + 1]] = i, listed[i, index]
                ends[item + 1] += 1
    for i, item in enumerate(sampled):
        rows[ends[item + 1]], factors[ends[item + 1]] = len(lists) + i, 1
        ends[item + 1] += 1
    return touched[:count], offsets, rows, factors


@jit(**FAST_OPTIONS)
def _compute_softmax_gradients(
    users: Any, vectors: Any, items: Any, lists: Any, targets: Any, offsets: Any, seen: Any, sample: Any,
    corrections: Any, sampled_scores: Any, listed: Any, gradients: Any,
) -> None:  # fmt: skip
    """Replace `sampled_scores` with the loss's gradients in them, and fill `listed` with those in the listed scores.

    Add the listed items' contribution to the user `gradients`.
    """
    slots = np.full(1 << int(np.log2(16 * len(sample))), -1, np.int32)
    for slot, item in enumerate(sample):
        slots[_find_slot(slots, sample, item)] = slot
    # The last logit is a sentinel: masking an item that was not sampled writes to index -1.
    logits = np.empty(len(sample) + len(targets) + 1, np.float32)
    listed_logits, powers = logits[len(sample) :], np.empty(len(logits), np.int32)
    for i, user in enumerate(users):
        vector, row, mass = vectors[i], sampled_scores[i], np.float32(0)
        for j in range(len(row)):
            logits[j] = row[j] - corrections[j]
        listed_logits[:] = -np.inf
        for item in seen[offsets[user] : offsets[user + 1]]:
            logits[slots[_find_slot(slots, sample, item)]] = -np.inf
        for index, item in enumerate(lists[user]):
            if item >= 0:
                other, score = items[item], np.float32(0)
                for j in range(len(vector)):
                    score += vector[j] * other[j]
                listed_logits[index], logits[slots[_find_slot(slots, sample, item)]] = score, -np.inf
                mass += targets[index]
        scale = np.float32(1 / _apply_exp(logits, powers))
        for j in range(len(row)):
            row[j] = logits[j] * scale
        total = gradients[i]
        for index, item in enumerate(lists[user]):
            gradient = np.float32(listed_logits[index] * scale - targets[index] / mass if item >= 0 else 0)
            listed[i, index], other = gradient, items[item]
            for j in range(len(total)):
                total[j] += gradient * other[j]


@jit(**FAST_OPTIONS)
def _find_slot(slots: Any, sample: Any, item: Any) -> Any:
    """Return the slot of the hash table `slots` that holds the index of `item` in `sample`, or else an empty slot."""
    index = item & (len(slots) - 1)
    while slots[index] >= 0 and sample[slots[index]] != item:
        index = (index + 1) & (len(slots) - 1)
    return index


@jit(**FAST_OPTIONS)
def _apply_exp(logits: Any, powers: Any) -> Any:
    """Replace `logits` with `exp(logits - max(logits))` and return their sum. Numba's `exp` is not vectorized."""
    bits, highest = logits.view(np.int32), np.int32(-(2**31))
    for j in range(len(bits)):
        highest = max(highest, np.int32(flip_negative_bits(bits[j])))
    top, f = np.int32(flip_negative_bits(highest)).view(np.float32), np.float32
    for j in range(len(logits)):
        x = logits[j] - top
        x = x if x > f(-40) else f(-40)
        n = np.int32(x * f(1.442695) - f(0.5))
        r = x - f(n) * f(0.6931472)
        tail = f(1 / 24) + r * (f(1 / 120) + r * f(1 / 720))
        logits[j] = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * tail)))
        powers[j] = (n + 127) << 23
    scales, total = powers.view(np.float32), f(0)
    for j in range(len(logits)):
        logits[j] *= scales[j]
        total += logits[j]
    return total

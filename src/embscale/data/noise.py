"""Noise injection: false positives among the training pairs, or triples whose positive and negative are swapped."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from embscale.config.schema import NoiseConfig
from embscale.data.dataset import Dataset
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.events import Events
from embscale.runtime.randomness import create_rng

_FIRST_DRAW, _LARGEST_DRAW = 2**14, 2**24


def inject_noise(data: Dataset, noise: NoiseConfig, seed: int) -> Dataset:
    """Return `data` with `noise` injected. For one `seed`, the noise of a lower ratio is a subset of a higher one's."""
    if not noise.ratio:
        return data
    rng, n = create_rng(seed, "noise"), len(data.train)
    existing_noise = np.zeros(n, bool) if data.noisy is None else data.noisy
    if noise.kind == "swapped":
        swapped = rng.permutation(n) < round(noise.ratio * n)
        return replace(data, noisy=existing_noise | swapped, swapped=swapped)
    check_noise_capacity(data, noise)
    false_positives = _sample_false_positives(data, noise, rng)
    keys = np.append(data.train.keys, false_positives)
    order = np.argsort(keys)
    noisy = np.append(existing_noise, np.ones(len(keys) - n, bool))[order]
    events = None if data.events is None else _add_rows(data.events, false_positives, create_rng(seed, "noise times"))
    train = Pairs.from_keys(keys[order], data.n_users)
    return replace(data, train=train, noisy=noisy, observed=data.train, events=events)


def check_noise_capacity(data: Dataset, noise: NoiseConfig) -> None:
    """Raise a `UserError` if `noise` needs over half of the free pairs of `data`, which would skew its distribution."""
    if requested := noise.count_added_pairs(len(data.train)):
        drawable = data.popularity > 0 if noise.kind == "popularity" else np.ones(data.n_items, bool)
        taken = sum(int(drawable[part.items].sum()) for part in (data.train, data.valid, data.test))
        capacity = (np.count_nonzero(data.train.counts) * int(drawable.sum()) - taken) // 2
        if requested > capacity:
            max_ratio = np.floor(100 * capacity / (capacity + len(data.train))) / 100
            raise UserError(
                f"noise.ratio={noise.ratio} needs {requested:,} false positives, and {data.name} has room for "
                f"{capacity:,}: use at most {max_ratio}, or noise.kind=swapped"
            )


def _add_rows(events: Events, keys: NDArray[np.int64], rng: np.random.Generator) -> Events:
    """Return `events` with a row for each pair of `keys`, at the time of a random row of the same user.

    If there are event types, the new rows have the most frequent non-target one, so evaluation does not mask them.
    """
    users = keys >> 32
    sources = events.offsets[users] + (rng.random(len(keys)) * events.counts[users]).astype(np.int64)
    times = None if events.times is None else events.times[sources]
    types = None if events.types is None else np.ones(len(keys), np.int8)
    return Events.concatenate([events, Events.from_rows(users, keys & 0xFFFFFFFF, len(events.counts), times, types)])


def _sample_false_positives(data: Dataset, noise: NoiseConfig, rng: np.random.Generator) -> NDArray[np.int64]:
    """Return the keys of new pairs. Users are sampled by their pair count, so each gets about the same ratio."""
    taken = np.sort(np.concatenate([part.keys for part in (data.train, data.valid, data.test)]))
    users, n, requested = data.train.users, len(data.train), noise.count_added_pairs(len(data.train))
    accepted, size = np.empty(0, np.int64), _FIRST_DRAW
    while len(accepted) < requested:
        popular = noise.kind == "popularity"
        items = data.train.items[rng.integers(n, size=size)] if popular else rng.integers(data.n_items, size=size)
        keys = users[rng.integers(n, size=size)].astype(np.int64) << 32 | items
        accepted = np.append(accepted, keys[taken.take(np.searchsorted(taken, keys), mode="clip") != keys])
        accepted, size = accepted[np.sort(np.unique(accepted, return_index=True)[1])], min(2 * size, _LARGEST_DRAW)
    return accepted[:requested]

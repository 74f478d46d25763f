"""The synthetic dataset: interactions sampled from latent factors, with skewed popularity and known noise."""

import numpy as np
import pyarrow as pa

from embscale.config.dataset import SyntheticConfig
from embscale.data.interactions import InteractionTable
from embscale.ops.tiling import split_slice
from embscale.runtime.randomness import create_rng


def generate_interactions(tastes: SyntheticConfig) -> InteractionTable:
    """Return interactions sampled with the parameters `tastes`.

    Each user samples items without replacement, with weights exp(affinity) x popularity. With probability
    `tastes.noise`, a sample is a uniformly random item instead.
    """
    rng = create_rng(tastes.seed, "synthetic")
    importance = np.arange(1, tastes.rank + 1) ** -0.3  # decaying variance gives width diminishing returns
    item_factors = rng.standard_normal((tastes.items, tastes.rank))
    item_factors *= importance * tastes.sharpness / np.linalg.norm(importance)
    log_popularity = -tastes.skew * np.log(rng.permutation(tastes.items) + 1)
    item_counts = (tastes.per_user * rng.lognormal(-0.125, 0.5, tastes.users)).astype(int).clip(3, tastes.items // 2)
    genuine = item_counts - rng.binomial(item_counts, tastes.noise)

    picks = []
    for chunk in split_slice(slice(0, tastes.users), max(2**22 // tastes.items, 1)):
        logits = rng.standard_normal((chunk.stop - chunk.start, tastes.rank)) @ item_factors.T + log_popularity
        liked = _rank_descending(logits + rng.gumbel(size=logits.shape)) < genuine[chunk, None]
        users, items = np.nonzero(_rank_descending(rng.random(logits.shape) + liked) < item_counts[chunk, None])
        picks.append(np.stack([users + chunk.start, items, ~liked[users, items]]))
    users, items, noisy = np.concatenate(picks, axis=1).astype(np.int32)
    user_ids, item_ids = (pa.array(np.arange(n)).cast(pa.string()) for n in (tastes.users, tastes.items))
    return InteractionTable(users, items, user_ids, item_ids, {"noisy": noisy.astype(bool)}, rows=len(users))


def _rank_descending(scores: np.ndarray) -> np.ndarray:
    return np.argsort(np.argsort(-scores, axis=1), axis=1)

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from embscale.ranking.metrics import find_target_ranks
from embscale.ranking.ranker import Ranker
from embscale.ranking.scorer import Scorer
from tests.support import make_random_dataset


@given(seed=st.integers(0, 99), item_count=st.sampled_from([7, 128, 300]), k=st.sampled_from([1, 20, 400]))
def test_counted_ranks_are_those_of_the_lists(seed, item_count, k):
    """The scores have many ties, infinities and NaNs, and some targets are excluded."""
    data, other = (make_random_dataset(seed + offset, 12, item_count) for offset in (0, 1))
    values = np.random.default_rng(seed).choice([-1, 0, 0.5, 1, 2, np.inf], (12 + item_count, 1)).astype(np.float32)
    scorer, ranker, users = Scorer([torch.from_numpy(values)], 12), Ranker(data.popularity), np.arange(3, 12)
    excluded, targets = [data.train, data.valid], other.train.select_rows(users)
    expected = find_target_ranks(ranker.rank_items(scorer, users, excluded, k)[0], targets)
    np.testing.assert_array_equal(ranker.rank_targets(scorer, users, excluded, targets, k), expected)

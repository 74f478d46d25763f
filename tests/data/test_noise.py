import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.config.schema import NoiseConfig
from embscale.data.dataset import Dataset
from embscale.data.noise import inject_noise
from embscale.data.sampling import draw_triples, sample_triples, select_ranked_users
from embscale.ops.group import ProcessGroup
from embscale.ranking.evaluation import Evaluation
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from tests.support import TINY, make_learner, make_random_dataset, prepare_cells

ADDING = st.sampled_from(["uniform", "popularity"])


def add_noise(data, ratio, kind="uniform", seed=1):
    return inject_noise(data, NoiseConfig(ratio=ratio, kind=kind), seed)


@given(seed=st.integers(0, 99), ratio=st.floats(0.01, 0.6), kind=ADDING)
def test_false_positives_have_the_requested_ratio_and_are_new(seed, ratio, kind):
    data = make_random_dataset(seed)
    mixed = add_noise(data, ratio, kind, seed)
    keys = mixed.train.keys
    assert abs(mixed.noisy.sum() - ratio * len(keys)) <= 0.5
    assert (np.diff(keys) > 0).all()
    assert np.array_equal(keys[~mixed.noisy], data.train.keys)
    assert not np.isin(keys, np.append(data.valid.keys, data.test.keys)).any()
    assert np.isin(add_noise(data, ratio / 2, kind, seed).train.keys, keys).all()
    users, _, negatives = draw_triples(mixed, seed, 0).astype(np.int64)
    assert not np.isin(users << 32 | negatives - data.n_users, keys).any()


def test_items_follow_the_kind():
    users = np.arange(4000)
    train, none = Pairs.from_ids(users, np.minimum(users // 100, 20), 4000), Pairs.from_ids(users[:0], users[:0], 4000)
    data = Dataset(4000, 42, train, none, none)  # half of the users have item 20, and nobody has those after it
    uniform, popular = ((d := add_noise(data, 0.3, kind)).train.items[d.noisy] for kind in ("uniform", "popularity"))
    assert (uniform > 20).mean() == pytest.approx(21 / 41, abs=0.04)
    assert (popular > 20).mean() == 0
    assert 0.28 < (popular == 20).mean() < 0.36  # a third of the draws that are free, less the repeats


def test_the_same_pairs_are_swapped_in_every_epoch():
    data = make_random_dataset(0)
    mixed = add_noise(data, 0.25, "swapped")
    assert mixed.train is data.train
    assert mixed.swapped.sum() == round(len(data.train) / 4)
    for epoch in range(2):
        plain, drawn = draw_triples(data, 1, epoch), draw_triples(mixed, 1, epoch)
        marked = np.isin(plain[0].astype(np.int64) << 32 | plain[1] - data.n_users, data.train.keys[mixed.swapped])
        assert np.array_equal(drawn, np.where(marked, plain[[0, 2, 1]], plain))


def test_a_sample_marks_noisy_triples():
    mixed = add_noise(make_random_dataset(0), 0.3)
    (users, items, _), flags, _ = sample_triples(mixed, 1, 100)
    assert np.array_equal(flags, ~np.isin(users.astype(np.int64) << 32 | items - mixed.n_users, mixed.seen.keys))


def test_injected_pairs_enter_the_graph_and_stay_candidates_in_evaluation():
    data = make_random_dataset(0)
    assert make_learner("lightgcn", add_noise(data, 0.5)).model.graph.matrix.nnz == 4 * len(data.train)
    scorer = make_learner("bpr", data).scorer()
    evaluations = [Evaluation(variant, [20], ProcessGroup(), scorer.device) for variant in (data, add_noise(data, 0.5))]
    for part in ("valid", "test"):
        clean, with_noise = (
            variant.evaluate_scorer(scorer, part, select_ranked_users(data, part)) for variant in evaluations
        )
        assert clean == with_noise


def test_the_synthetic_datasets_noise_is_kept(tmp_path):
    (cell,) = prepare_cells(tmp_path, *TINY)
    data = cell.study.load_dataset(cell.data.fingerprint)
    assert add_noise(data, 0.5).noisy.sum() == data.noisy.sum() + len(data.train) > len(data.train)


def test_noise_is_a_setting_that_the_plan_counts(tmp_path):
    planned = prepare_cells(tmp_path, *TINY, "noise.ratio=0,0.5", "noise.kind=uniform,popularity,swapped")
    assert len({cell.curve for cell in planned}) == len(planned) == 4
    assert [cell.workload.pairs / cell.data.train for cell in planned] == [1, 2, 2, 1]


def test_too_much_noise_is_refused_with_the_maximum_ratio(tmp_path):
    with pytest.raises(UserError, match=r"has room for [\d,]+: use at most 0.7\d") as error:
        prepare_cells(tmp_path / "study", *TINY, "noise.ratio=0.1,0.99")
    assert not (tmp_path / "study").exists()
    assert prepare_cells(tmp_path / "study", *TINY, f"noise.ratio={str(error.value).split('at most ')[1][:4]}")

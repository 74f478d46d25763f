import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from embscale.config.dataset import DatasetConfig
from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.stored import load_original_ids
from embscale.ops import tiling
from embscale.ops.group import ProcessGroup
from embscale.ranking.evaluation import Evaluation, rank_test_targets
from embscale.ranking.exposure import measure_exposure
from embscale.ranking.metrics import compute_ndcg, find_target_ranks
from embscale.ranking.ranker import Ranker
from embscale.ranking.scorer import Scorer
from embscale.runtime.csr import Pairs
from embscale.solvers.matrices import build_matrix
from tests.data.support import get_row_frame, make_event_log
from tests.solvers import plain
from tests.support import make_learner, make_random_dataset


def evaluate_scorer(data, scorer, part, top_k=(5, 10, 20)):
    evaluation = Evaluation(data, top_k, ProcessGroup(), scorer.device)
    for users in np.array_split(np.flatnonzero(getattr(data, part).counts), 3):
        evaluation.add_users(scorer, part, users)
    return evaluation.compute_metrics(part)


def test_metrics_equal_recbole(fixtures, kernels):
    stored = np.load(fixtures / "reference/ranking.npz")
    data = load_dataset(compose_jobs(["dataset=file", f"dataset.path={fixtures}/data/ml-100k-split"])[0].config.dataset)
    tables = []
    for role in ("user", "item"):
        rows = {str(name): row for row, name in enumerate(stored[f"{role}_ids"])}
        tables.append(stored[f"{role}s"][[rows[name] for name in load_original_ids(data, role).to_pylist()]])
    scorer = Scorer(torch.from_numpy(np.concatenate(tables)).split(5, 1), data.n_users)
    actual = evaluate_scorer(data, scorer, "valid") | evaluate_scorer(data, scorer, "test")
    assert len(actual) == 36
    assert actual == pytest.approx({key: float(stored[key]) for key in actual}, abs=1e-6)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(seed=st.integers(0, 999), n_items=st.sampled_from([3, 40, 1500]), levels=st.integers(0, 6), k=st.integers(1, 25))
def test_scanning_and_pruning_equal_a_full_sort(seed, n_items, levels, k, kernels, monkeypatch):
    """Integer embeddings produce many ties."""
    monkeypatch.setitem(tiling.MAX_SCORES, False, 4000)
    data = make_random_dataset(seed, 25, n_items, density=min(12 / n_items, 0.7))
    table = np.random.default_rng(seed).integers(-levels, levels + 1, (25 + n_items, 3)).astype(np.float32)
    scorer, ranker = Scorer(torch.from_numpy(table).split(2, 1), 25), Ranker(data.popularity)
    expected = plain.rank_by_sorting(table[:25] @ table[25:].T, build_matrix(data.train, n_items), k)
    assert np.array_equal(ranker.rank_items(scorer, np.arange(25), [data.train], k)[0], expected)
    users = np.flatnonzero(data.test.counts)
    ranks = ranker.rank_targets(scorer, users, [data.train], data.test.select_rows(users), k)
    assert np.array_equal(ranks, find_target_ranks(expected, data.test))


def test_target_ranks_and_user_ndcg_match_the_lists_in_any_order_of_users():
    data, rng = make_random_dataset(0, 40, 60, density=0.3), np.random.default_rng(0)
    scorer, users = Scorer([torch.from_numpy(rng.normal(size=(100, 3))).float()], 40), np.flatnonzero(data.test.counts)
    evaluation = Evaluation(data, [20], ProcessGroup(), scorer.device)
    lists, _ = evaluation.ranker.rank_items(scorer, np.arange(40), [data.train, data.valid], 20)
    evaluation.evaluate_scorer(scorer, "test", np.array_split(users := rng.permutation(users), 3))
    expected = find_target_ranks(lists, data.test)
    assert 0 < np.count_nonzero(expected) < len(expected)
    np.testing.assert_array_equal(evaluation.target_ranks, expected)
    np.testing.assert_array_equal(rank_test_targets(scorer, data, 5), expected * (expected <= 5))
    np.testing.assert_allclose(evaluation.user_ndcg, compute_ndcg(lists[users], data.test.select_rows(users)), 1e-6)


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("target", [None, "event=buy"])
def test_metrics_of_a_log_equal_a_plain_loop_over_its_rows(target, repeats):
    log, rng = make_event_log(0), np.random.default_rng(0)
    data = load_dataset(DatasetConfig(path="unused", split="cutoff", target=target, repeats=repeats), log)
    table = rng.normal(size=(data.n_users + data.n_items, 4)).astype(np.float32)
    scorer, scores = Scorer([torch.from_numpy(table)], data.n_users), table[: data.n_users] @ table[data.n_users :].T
    user_ids, item_ids = (load_original_ids(data, role).to_pylist() for role in ("user", "item"))
    bounds = [*get_row_frame(data).groupby("part").timestamp.min()[1:], np.inf]
    targets = log[log.event == "buy"] if target else log
    for part, start, end in (("valid", *bounds[:2]), ("test", *bounds[1:])):
        recalls, listed = [], set()
        for user, rows in targets[targets.user.isin(log.user[log.timestamp < bounds[0]])].groupby("user"):
            masked = set() if repeats else {*rows.item[rows.timestamp < start]}
            if expected := {*rows.item[rows.timestamp.between(start, end, "left")]} - masked:
                ranking = [item_ids[i] for i in np.argsort(-scores[user_ids.index(user)])]
                top = {*[item for item in ranking if item not in masked][:5]}
                recalls.append(len(top & expected) / len(expected))
                listed |= top
        assert evaluate_scorer(data, scorer, part)[f"{part}_recall@5"] == pytest.approx(np.mean(recalls))
        assert any(recalls)
    exposure = measure_exposure(Ranker(data.popularity), scorer, data, [5])
    assert exposure["test_coverage@5"] == len(listed) / data.n_items


@pytest.mark.parametrize("name", ["bpr", "neumf"])
def test_pruning_skips_most_scores(name, monkeypatch):
    data = make_random_dataset(0, 900, 1500, density=0.004)
    scorer, ranker, users = make_learner(name, data).scorer(), Ranker(data.popularity), np.flatnonzero(data.test.counts)
    targets, score_grid, scored = data.test.select_rows(users), Scorer.score_grid, []
    expected = find_target_ranks(ranker.rank_items(scorer, users, [data.train], 20)[0], targets)

    def count_scores(self, users, items):
        scored.append(len(users) * len(items))
        return score_grid(self, users, items)

    monkeypatch.setattr(Scorer, "score_grid", count_scores)
    assert np.array_equal(ranker.rank_targets(scorer, users, [data.train], targets, 20), expected)
    assert expected.any()
    assert sum(scored) < len(users) * 1500 / 4


@pytest.mark.parametrize("value", [0.0, 0.3])
def test_constant_scores_give_chance_level_metrics(value):
    """The targets are the popular items, which the scan reaches first."""
    users, random = np.arange(3000), np.random.default_rng(0)
    train, targets = (Pairs.from_ids(users, random.integers(200, size=3000), 3000) for _ in range(2))
    scorer = Scorer([torch.full((5000, 7), value)], 3000)
    assert evaluate_scorer(Dataset(3000, 2000, train, targets, targets), scorer, "valid")["valid_hit@20"] < 0.03


def test_validation_items_are_excluded_in_the_test_only():
    data = Dataset(1, 4, *(Pairs.from_ids(np.array([0]), np.array([item]), 1) for item in (0, 2, 1)))
    scorer = Scorer([torch.tensor([[1.0], [9], [3], [5], [4]])], 1)
    evaluation = Evaluation(data, [2, 20], ProcessGroup(), scorer.device)
    for part, reciprocal_rank in (("valid", 1), ("test", 1 / 2)):
        evaluation.add_users(scorer, part, np.array([0]))
        assert evaluation.compute_metrics(part)[f"{part}_mrr@20"] == reciprocal_rank

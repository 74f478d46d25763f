from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp

from embscale.ranking.metrics import compute_ndcg
from embscale.ranking.top_k import ItemScores, rank_items
from embscale.runtime.csr import Pairs, get_csr_arrays
from embscale.runtime.events import Events
from embscale.search.search import Search
from embscale.solvers import candidate_kernels, features
from embscale.solvers.base import Problem
from embscale.solvers.baselines import BuyAgain, Popularity, Trending
from embscale.solvers.blend import Blend
from embscale.solvers.distilled import Distilled
from embscale.solvers.features import FeatureModel
from embscale.solvers.histories import Histories
from embscale.solvers.learned import Learned, split_folds
from embscale.solvers.lists import compute_teacher_lists, rank_users
from embscale.solvers.matrices import as_csr, build_matrix
from embscale.solvers.network import Examples, train_network
from tests.solvers import plain

SETTINGS = {"rank": 16, "knee": 4}
LOGS = {"times": {}, "repeats": {"repeats": True}, "types": {"has_types": True}}


@pytest.fixture(scope="module", params=LOGS)
def log(request, tmp_path_factory):
    problem, targets = plain.make_log(**LOGS[request.param])
    return replace(problem, cache_directory=tmp_path_factory.mktemp("cache")), targets


def compute_quality(model, problem, targets):
    users = np.flatnonzero(targets.counts)
    return compute_ndcg(rank_users(problem, model, users, 20, problem.seen), targets.select_rows(users)).mean()


def select_candidates(scores, candidates):
    return np.where(candidates >= 0, np.take_along_axis(scores, candidates[None].repeat(len(scores), 0), 2), 0)


@pytest.mark.parametrize("seed", range(3))
def test_kernels_equal_dense_products(seed):
    rng, x = np.random.default_rng(seed), plain.make_random_matrix(20, 30, 0.3, seed)
    history, graph = (
        as_csr(x * rng.random(x.shape)),
        as_csr(plain.make_random_matrix(30, 30, 0.4) * rng.random((30, 30))),
    )
    candidates = np.array([rng.permutation(np.arange(-1, 30))[:12] for _ in range(20)], np.int32)
    (vectors, outputs), ends = (rng.random((rows, 9), np.float32) for rows in (20, 30)), np.array([2, 9, 9])
    item_scales, user_scales = rng.random(30, np.float32), rng.random(20, np.float32)
    bands, links, walks = (np.zeros((count, 20, 12), np.float32) for count in (3, 3, 4))

    candidate_kernels.sum_bands(vectors, outputs, candidates, ends, bands)
    expected = [vectors[:, band] @ outputs[:, band].T for band in (slice(2), slice(2, 9), slice(9, 9))]
    np.testing.assert_allclose(bands, select_candidates(np.array(expected), candidates), 1e-5)

    candidate_kernels.sum_item_links(*get_csr_arrays(history), *get_csr_arrays(graph), item_scales, candidates, links)
    cosines = graph.toarray() * item_scales[:, None]
    expected = [history @ weights for weights in (graph.toarray(), cosines**2, cosines**4)]
    np.testing.assert_allclose(links, select_candidates(np.array(expected), candidates), 1e-5)

    recencies, selves = as_csr(x * rng.random(x.shape)), np.where(np.arange(20) % 2, np.arange(20), -1)
    neighbours = get_csr_arrays(as_csr(recencies.T))
    candidate_kernels.sum_user_links(*get_csr_arrays(history), selves, *neighbours, user_scales, candidates, walks)
    similarities = (history @ x.T).toarray() * user_scales * (np.arange(20) != selves[:, None])
    expected = [similarities**power * user_scales @ x for power in (1, 2, 4)] + [similarities * user_scales @ recencies]
    np.testing.assert_allclose(walks, select_candidates(np.array(expected), candidates), 1e-5)


def test_trending_and_buy_again_equal_their_definitions():
    problem, _ = plain.make_log(repeats=True)
    rows, users = problem.events, np.arange(300)
    ages = (rows.times.max() - rows.times) / (rows.times.max() - np.quantile(rows.times, 0.9))
    decayed = sp.coo_array((0.5 ** (ages / 2), (rows.users, rows.items)), problem.train.shape).toarray()
    for model, expected in ((Trending(2), np.tile(decayed.sum(0), (300, 1))), (BuyAgain(2), decayed)):
        lists = rank_users(problem, model, users, 5, problem.seen)
        np.testing.assert_allclose(np.take_along_axis(expected, lists, 1), -np.sort(-expected)[:, :5], atol=1e-3)


def test_folds_hold_out_later_rows_or_distinct_pairs(log):
    problem, _ = log
    folds = list(split_folds(problem))
    assert len(folds) == 3
    for fold, targets in folds:
        later = problem.events.filter_rows(problem.events.times > fold.events.times.max())
        assert len(fold.events) + len(later) == len(problem.events)
        assert np.isin(targets.keys, later.select_targets().to_pairs().keys).all()
        assert not np.isin(targets.keys, fold.seen.keys).any()
    for fold, targets in split_folds(Problem(problem.train)):
        assert 0.07 < len(targets) / problem.train.nnz < 0.13
        assert not np.isin(targets.keys, Pairs.from_matrix(fold.train).keys).any()


def test_the_learned_teacher_beats_its_blend_and_the_baselines_on_the_future(log):
    others = Blend(**SETTINGS), Popularity(), Trending(), BuyAgain()
    assert compute_quality(Learned(**SETTINGS), *log) > 1.1 * max(compute_quality(model, *log) for model in others)


def test_lists_hold_own_items_only_where_they_can_be_targets(log):
    problem, _ = log
    lists = rank_users(problem, Learned(**SETTINGS), np.arange(300), 20, Pairs.create_empty(300))
    assert (lists >= 0).all()
    assert not problem.seen.contains_items(lists).any()
    assert Pairs.from_matrix(problem.train).contains_items(lists).any() == problem.histories.allows_history_items


def test_cached_lists_equal_fresh_ones(log):
    (problem, _), teacher, users = log, Learned(**SETTINGS), np.arange(0, 300, 2)
    excluded = Pairs.from_matrix(plain.make_random_matrix(300, 120, 0.2))
    compute_teacher_lists(problem, teacher, 25)
    np.testing.assert_array_equal(*(rank_users(problem, teacher, users, 20, excluded, length) for length in (0, 25)))


def test_the_network_is_independent_of_thread_count_and_cache():
    problem, _ = plain.make_log(60, 40, 500)
    first, second = (Learned(**SETTINGS).fit(replace(problem, threads=threads)).network for threads in (1, 3))
    np.testing.assert_array_equal(first.hidden, second.hidden)
    assert problem.digest != replace(problem, events=replace(problem.events, times=problem.events.times + 1)).digest


def test_the_network_learns_a_target_that_is_not_linear():
    inputs = np.random.default_rng(0).normal(5, 3, (1000, 10, 3)).astype(np.float32)
    targets = np.abs(inputs[..., 1] - 5).argmax(1)
    examples = Examples(inputs.copy(), np.ones((1000, 10), bool), np.eye(10, dtype=np.float32)[targets])
    assert (train_network(examples, 0, 1).compute_scores(inputs).argmax(1) == targets).mean() > 0.8


def test_features_do_not_depend_on_the_batch_or_the_unit_of_time(log):
    problem, _ = log
    scaled = replace(problem, events=replace(problem.events, times=1e9 + 3600 * problem.events.times))
    results = []
    for data, users in ((problem, np.arange(40)), (scaled, np.arange(20, 40))):
        model = FeatureModel.from_blend(Blend(**SETTINGS).fit(data), 16, 0.5, data.histories, 0)
        results.append(model.compute_features(data.histories, users))
    np.testing.assert_array_equal(results[0][0][20:], results[1][0])
    np.testing.assert_allclose(results[0][1][:, 20:], results[1][1], atol=1e-4)


def test_an_item_keeps_its_most_recently_active_users(monkeypatch):
    monkeypatch.setattr(features, "MAX_NEIGHBOURS", 5)
    problem, _ = plain.make_log()
    model = FeatureModel.from_blend(Blend(**SETTINGS).fit(problem), 16, 0.5, problem.histories, 0)
    activity = problem.train.toarray().T * (1 + problem.events.times[problem.events.offsets[1:] - 1])
    np.testing.assert_array_equal(
        np.sort(activity * (model.neighbours.toarray() > 0))[:, -5:], np.sort(activity)[:, -5:]
    )
    assert np.diff(model.neighbours.indptr).max() == 5


def test_folded_in_users_with_times_score_as_well_as_trained_users(log):
    (problem, targets), student = log, Distilled(8, teacher="learned", **SETTINGS)
    users, (trained, items) = np.flatnonzero(targets.counts)[:60], student.fit(problem)
    fold_in, events = student.fold_in(problem, items), problem.events.select_users(users)

    def score_vectors(vectors):
        lists, _ = rank_items(ItemScores.from_vectors(vectors, items), np.arange(60), events.find_seen_pairs(), 20)
        return compute_ndcg(lists, targets.select_rows(users)).mean()

    assert fold_in.contains_histories
    assert score_vectors(fold_in(problem.train[users], items, events)) > 0.9 * score_vectors(trained[users])
    assert np.isfinite(
        fold_in(problem.train[users[:2]], items, replace(events.select_users(np.arange(2)), times=None))
    ).all()


@pytest.mark.parametrize("times", [None, [1.0, 1.0, 1.0], [1.0, 2.0, 3.0]])
def test_the_smallest_logs(times):
    events = Events(np.array([0, 2, 2, 3]), np.array([0, 1, 0], np.int32), times and np.array(times))
    problem = Problem(as_csr(np.array([[1, 1, 0], [0, 0, 0], [1, 0, 0]])), events=events)
    assert rank_users(problem, Learned(), np.array([0, 2]), 2, problem.seen).tolist() == [[-1, -1], [1, -1]]


def test_histories_with_the_same_items_at_different_times_are_distinct():
    events = Events(np.arange(5), np.zeros(4, np.int32), np.array([0.0, 99.0, 100.0, 100.0]))
    indices = Histories(as_csr(np.ones((4, 1))), events).distinct_rows[1]
    assert indices[0] != indices[2] == indices[3]


@pytest.mark.parametrize("teacher", ["blend", "ease"])
def test_times_do_not_change_the_student_of_a_teacher_that_ignores_them(teacher):
    (problem, _), student = plain.make_log(60, 40, 200), Distilled(4, teacher=teacher, epochs=2, **SETTINGS)
    np.testing.assert_array_equal(np.vstack(student.fit(problem)), np.vstack(student.fit(Problem(problem.train))))


def test_a_search_of_a_log_tunes_the_baselines_that_apply_and_distils_the_learned_teacher(tmp_path):
    problem, targets = plain.make_log(150, 60, 3000, repeats=True)
    search = Search(replace(problem, cache_directory=tmp_path), build_matrix(targets, 60), max_dim=8, has_refit=True)
    seconds, peak_bytes = search.estimate_resources()
    trials, outcome = list(search), search.outcome
    assert [*outcome.baselines] == ["popularity", "trending", "buy_again", "neighbours", "ease"]
    assert len({trial.settings["half_life"] for trial in trials if trial.family == "buy_again"}) > 1
    assert outcome.cells[0].settings["teacher"] == outcome.teacher.trial.family == "learned"
    assert outcome.cells[0].score > max(baseline.trial.score for baseline in outcome.baselines.values())
    assert (
        Search(outcome.teacher.problem, build_matrix(targets, 60), max_dim=8, completed=trials).estimate_resources()[0]
        < seconds
    )
    assert peak_bytes > max(trial.build_model().memory(150, 60, problem.train.nnz) for trial in trials)


def test_the_number_of_features_does_not_depend_on_the_rank_of_the_data():
    counts = set()
    for item_count in (10, 12, 16, 40):  # with 4 columns of iALS, below, at and above the rank
        problem = Problem(plain.make_random_matrix(50, item_count, 0.3))
        blend = Blend(**SETTINGS, ials_share=0.5, ials_dim=4).fit(problem)
        model = FeatureModel.from_blend(blend, 16, 0.5, problem.histories, 0)
        candidates, values = model.compute_features(problem.histories, np.arange(50))
        expected = np.where(
            candidates >= 0, np.take_along_axis(blend.score_items(problem.histories, np.arange(50)), candidates, 1), 0
        )
        means = np.abs(expected).sum(1, keepdims=True) / (candidates >= 0).sum(1, keepdims=True)
        np.testing.assert_allclose(values[0], np.arcsinh(expected / means), atol=1e-4)
        counts.add(len(values))
    assert len(counts) == 1

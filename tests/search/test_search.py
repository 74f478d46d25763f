import dataclasses
import itertools
import json
import time

import numpy as np
import pytest

from embscale.ranking.top_k import ItemScores
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.search.runner import TrialRunner
from embscale.search.search import Search
from embscale.search.teachers import select_teacher
from embscale.search.trial import Candidate, Trial
from embscale.search.tuning import limit_head
from embscale.search.validation import ValidationSample
from embscale.search.widths import list_widths
from embscale.solvers.base import Problem
from embscale.solvers.baselines import EASE
from embscale.solvers.blend import Blend
from embscale.solvers.families import SOLVERS
from embscale.solvers.histories import Histories
from embscale.solvers.matrices import as_csr
from tests.solvers import plain

TRAIN, VALID, _ = plain.make_planted_split(150, 80, items_per_user=12)


def run_search(directory, train=TRAIN, valid=VALID, **options):
    search = Search(Problem(train, cache_directory=directory), valid, **{"max_dim": 12} | options)
    return list(search), search.outcome


def get_scores(trials):
    return [(trial.key, trial.score) for trial in trials]


def get_best_score(trials):
    return max(trial.score for trial in trials)


@pytest.fixture(scope="module")
def unlimited(tmp_path_factory):
    """The trials and the outcome of a search with no time or memory limit."""
    return run_search(tmp_path_factory.mktemp("cache"))


def test_outcome_has_the_best_trial_at_each_width_and_of_each_baseline(unlimited):
    trials, outcome = unlimited
    assert len({trial.key for trial in trials}) == len(trials)
    assert {trial.family for trial in trials} == {*SOLVERS, "popularity", "neighbours", "ease", "blend", "learned"}
    assert [cell.dim for cell in outcome.cells] == [8, 12]
    for cell in outcome.cells:
        assert cell.score == get_best_score(trial for trial in trials if trial.dim == cell.dim)
    assert [*outcome.baselines] == ["popularity", "neighbours", "ease"]
    for family, baseline in outcome.baselines.items():
        assert baseline.trial.score == get_best_score(trial for trial in trials if trial.family == family)
    assert get_best_score(outcome.cells) > 1.5 * outcome.baselines["popularity"].trial.score
    assert get_best_score(outcome.cells) > 0.95 * get_best_score(trials)
    assert (outcome.notes, outcome.required_memory) == ([], None)


def test_cells_are_read_from_the_cache_and_equal_fresh_fits(unlimited, monkeypatch):
    _, outcome = unlimited
    fresh = [cell.build_model().fit(Problem(TRAIN)) for cell in outcome.cells]
    for model_class in SOLVERS.values():
        monkeypatch.setattr(model_class, "compute_vectors", None)
    for cell, vectors in zip(outcome.cells, fresh, strict=True):
        np.testing.assert_array_equal(np.vstack(cell.build_model().fit(outcome.teacher.problem)), np.vstack(vectors))
        assert ValidationSample(Problem(TRAIN), VALID).compute_score(ItemScores.from_vectors(*vectors)) == cell.score


@pytest.mark.parametrize("excluded", [as_csr(TRAIN.shape), VALID, plain.make_random_matrix(150, 80, 0.6)])
def test_lists_of_the_baselines_and_teacher_equal_those_of_a_fresh_fit(unlimited, excluded):
    users, (_, outcome) = np.arange(149, 0, -2), unlimited
    for baseline in (*outcome.baselines.values(), outcome.teacher):
        scores = baseline.trial.build_model().fit(Problem(TRAIN)).bind_histories(Histories(TRAIN))
        expected = plain.rank_all_users(scores, as_csr(TRAIN + excluded))[users]
        np.testing.assert_array_equal(
            baseline.rank_items(baseline.problem, users, 20, Pairs.from_matrix(excluded)), expected
        )


def test_a_resumed_search_runs_only_the_remaining_trials_with_the_same_result(unlimited, tmp_path):
    trials, outcome = unlimited
    interrupted = itertools.islice(Search(Problem(TRAIN, 0, 2, tmp_path / "lost"), VALID, max_dim=12), 30)
    completed = [Trial(**json.loads(json.dumps(dataclasses.asdict(trial)))) for trial in interrupted]
    remaining, resumed = run_search(tmp_path / "new", completed=completed)
    assert get_scores(completed + remaining) == get_scores(trials)
    assert get_scores(resumed.cells) == get_scores(outcome.cells)
    assert run_search(tmp_path / "new", completed=trials)[0] == []


def test_a_shortened_student_is_reused_only_under_a_deadline(unlimited, tmp_path):
    trials, outcome = unlimited
    completed = [
        Trial.from_candidate(trial.replace_settings(epochs=10), 1.0, 0) if trial.family == "distilled" else trial
        for trial in trials
    ]
    assert get_scores(run_search(tmp_path, completed=completed)[1].cells) == get_scores(outcome.cells)
    cells = run_search(tmp_path, completed=completed, deadline=np.inf)[1].cells
    assert [cell.settings["epochs"] for cell in cells] == [10, 10]


@pytest.mark.parametrize("slowdown", [10, 1000])
def test_search_ends_before_its_deadline(unlimited, slowdown, tmp_path, monkeypatch):
    """On a fake clock, each trial takes its estimate times `slowdown`."""
    now, readings, evaluate_candidate = [0.0], [], TrialRunner.evaluate_candidate

    def evaluate_slowly(runner, candidate):
        readings.extend([now[0], now[0] + slowdown * runner.costs.estimate_trial(candidate.build_model())])
        now[0] = readings[-1]
        return evaluate_candidate(runner, candidate)

    monkeypatch.setattr("time.monotonic", lambda: readings.pop(0) if readings else now[0])
    monkeypatch.setattr(TrialRunner, "evaluate_candidate", evaluate_slowly)
    monkeypatch.setattr("embscale.search.costs.CostModel.estimate_baseline", lambda costs, model: 0)
    monkeypatch.setattr("embscale.search.deadline._PRIOR_SECONDS", 1e-6)
    run_search(tmp_path / "unlimited")
    for limit in (0.3 * now[0], 0.7 * now[0]):
        now[0], cell_seconds = 0.0, 0.05 * limit
        trials, outcome = run_search(tmp_path / str(limit), deadline=limit, cell_seconds=lambda _, s=cell_seconds: s)
        assert now[0] + cell_seconds * len(outcome.cells) <= limit
        assert any(trial.family == "distilled" for trial in trials)
        assert get_best_score(outcome.cells) > 0.9 * get_best_score(unlimited[1].cells)
        assert "The time limit cut the search short" in outcome.notes


def test_an_expired_deadline_still_gives_one_cell(tmp_path):
    trials, outcome = run_search(tmp_path, deadline=time.monotonic())
    assert [trial.family for trial in trials] == ["popularity", "blend", "svd"]
    assert outcome.cells == trials[-1:]
    assert "The time or memory limit excluded width 8" in outcome.notes


def test_candidates_over_the_memory_limit_are_skipped(tmp_path):
    memory = 1.5 * EASE().memory(*TRAIN.shape, TRAIN.nnz)
    trials, outcome = run_search(tmp_path, memory=memory, max_dim=1024)
    assert all(trial.build_model().memory(*TRAIN.shape, TRAIN.nnz) <= memory for trial in trials)
    assert "ease" not in outcome.baselines
    assert outcome.notes[0] == "EASE was skipped: it does not fit in memory"
    assert outcome.notes[1].startswith("The learned teacher was skipped")
    assert "1024" in outcome.notes[2]
    assert memory < outcome.required_memory <= memory / 0.75


def test_ease_is_the_teacher_if_it_scores_highest(unlimited, tmp_path):
    ease = Trial.from_candidate(Candidate.from_settings("ease"), 1.0, 0)
    trials, outcome = run_search(tmp_path, completed=[*unlimited[0], ease])
    assert outcome.teacher.trial == ease
    assert {trial.settings["teacher"] for trial in trials if trial.family == "distilled"} == {"ease"}


def test_a_slow_ease_is_tuned_unless_it_is_far_below_another_baseline(unlimited, tmp_path, monkeypatch):
    monkeypatch.setattr("embscale.search.ease.SLOW_SECONDS", 0)
    others = [trial for trial in unlimited[0] if trial.family != "ease"]
    weak = Trial.from_candidate(Candidate.from_settings("ease"), 0.01, 0)
    trials, outcome = run_search(tmp_path, completed=[*others, weak])
    assert trials == []
    assert outcome.notes[0].startswith("EASE's l2 was not tuned")
    assert len(run_search(tmp_path, completed=others)[0]) == len(unlimited[0]) - len(others) > 1


def test_a_slow_ease_is_skipped_if_the_models_like_it_are_far_below_another_baseline(unlimited, tmp_path, monkeypatch):
    monkeypatch.setattr("embscale.search.ease.SLOW_SECONDS", 0)
    popularity = Trial.from_candidate(Candidate.from_settings("popularity"), 1.0, 0)
    outcome = run_search(tmp_path, completed=[*unlimited[0], popularity])[1]
    assert "ease" not in outcome.baselines
    assert outcome.notes[0].startswith("EASE was skipped: its fits are slow")


def test_more_memory_is_not_advised_for_an_ease_that_the_deadline_excludes(unlimited, tmp_path, monkeypatch):
    monkeypatch.setattr(EASE, "seconds", lambda *_: 1e9)
    monkeypatch.setattr(EASE, "memory", lambda *_: 2**50)
    completed = [trial for trial in unlimited[0] if trial.family != "ease"]
    outcome = run_search(tmp_path, completed=completed, memory=2**40, deadline=time.monotonic() + 1e4)[1]
    assert (outcome.notes[0], outcome.required_memory) == ("EASE was skipped: it does not fit in the time limit", None)


def test_the_head_shrinks_with_the_measured_speed_and_a_blend_with_a_larger_one_is_no_teacher(tmp_path, monkeypatch):
    monkeypatch.setattr(Blend, "estimate_user_seconds", lambda blend, *_: 1e-7 * blend.head)
    runner = TrialRunner(Problem(TRAIN, cache_directory=tmp_path), VALID, np.inf, time.monotonic() + 100, [])
    wide = Trial.from_candidate(limit_head(runner, Candidate.from_settings("blend")), 0.2, 0)
    runner.deadline.record_timing("blend", 100, 3000)
    narrow = Trial.from_candidate(limit_head(runner, wide), 0.1, 0)
    assert (wide.settings["head"], narrow.settings["head"]) == (65536, 16384)
    runner.trials = {trial.key: trial for trial in (wide, narrow)}
    assert select_teacher(runner, narrow)[0] == narrow


@pytest.mark.parametrize(
    ("train", "valid"), [([[1, 0]], [[0, 1]]), ([[1, 0, 0], [0, 0, 0], [1, 1, 0]], np.eye(3)[::-1])]
)
def test_the_smallest_datasets(train, valid, tmp_path):
    train = np.array(train)
    _, outcome = run_search(tmp_path, as_csr(train), as_csr(np.array(valid) * (train == 0)), max_dim=1)
    assert [cell.dim for cell in outcome.cells] == [1]
    assert 0 <= outcome.cells[0].score <= 1


def test_no_validation_pairs_is_an_error(tmp_path):
    with pytest.raises(UserError, match="No user has a validation item"):
        run_search(tmp_path, valid=as_csr(TRAIN.shape))


def test_list_widths():
    assert [list_widths(dim) for dim in (5, 8, 48, 64)] == [[5], [8], [8, 16, 32, 48], [8, 16, 32, 64]]

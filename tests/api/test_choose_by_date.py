"""`embscale choose` on a log with times, under a budget in bytes."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import embscale as package
from embscale.analysis.advice import advise_datasets
from embscale.analysis.csv_import import read_results_table
from embscale.analysis.snapshot import StudySnapshot
from embscale.api import choosing, searching
from embscale.data.merging import merge_parts
from embscale.ranking.metrics import compute_ndcg
from embscale.report.charts import build_frontier_figure
from embscale.search.search import Search
from embscale.search.trial import Candidate
from embscale.solvers.base import Problem
from embscale.solvers.distilled import Distilled
from embscale.solvers.families import BASELINES
from embscale.solvers.lists import rank_users
from embscale.study.record import TEST, VALID
from embscale.study.store import Study
from tests.api.support import CLICKS, STUDY, TIMED_CLICKS, patch_choose, read_state
from tests.support import read_results

IS_TEST = TIMED_CLICKS.timestamp.rank() > 0.9 * len(TIMED_CLICKS)
REPEATS = TIMED_CLICKS[~IS_TEST][:480].assign(timestamp=lambda rows: rows.timestamp + 60)
LOG = pd.concat([TIMED_CLICKS, REPEATS])


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The result of a search within 16 bytes, its study, and the number of training pairs of each student's fit."""
    compute_vectors, fits = Distilled.compute_vectors, []

    def record_fit(solver, problem):
        fits.append((solver, problem.train.nnz))
        return compute_vectors(solver, problem)

    with pytest.MonkeyPatch.context() as patch:
        patch_choose(patch, directory := tmp_path_factory.mktemp("timed"))
        patch.setattr(Distilled, "compute_vectors", record_fit)
        return package.choose(LOG, max_bytes=16), Study.open(directory / STUDY), fits


@pytest.fixture(scope="module")
def advice(finished):
    return StudySnapshot(finished[1]).select_advice()


def test_every_width_and_type_within_the_bytes_is_a_refitted_cell(finished, advice):
    choice, study, fits = finished
    records = study.read_records()
    expected = {(4, "float32"), (4, "float16"), (8, "float16"), (4, "int8"), (8, "int8"), (16, "int8")}
    assert {(record.dim, record.dtype) for record in records} == expected
    assert all(record.config.protocol.refit and record.config.dataset.split == "cutoff" for record in records)
    assert choice.metrics[VALID] == max(record.metrics[VALID] for record in records)
    assert len(fits) == len(set(fits))

    (entry,) = json.loads((study.path / "advice.json").read_text())
    best = advice.selection.record
    assert (entry["dtype"], entry["vector_bytes"]) == (best.dtype, best.dim * np.dtype(best.dtype).itemsize)
    assert (entry["max_dim"], entry["max_bytes"], entry["refit"]) == (None, 16, True)
    assert f"width {best.dim} in {best.dtype} ({best.vector_bytes} bytes a vector)" in advice.headline
    assert {(row["dtype"], row["vector_bytes"]) for row in read_results(study.path) if row["dim"] == "8"} == {
        ("float16", "16"),
        ("int8", "8"),
    }
    assert not any("unfinished" in line or "overstates" in line for line in advice.caveats)
    assert any(line.startswith("25% of the log's") and "`dataset.repeats=true`" in line for line in advice.caveats)
    assert {"popularity", "trending"} <= advice.contrasts_with_baselines.keys()
    assert any("new_users.npz" in line for line in advice.details)
    lines = {series.name: series.x for series in build_frontier_figure([advice]).panels[0].series if series.x}
    assert lines == {"float32": [16], "float16": [8, 16], "int8": [4, 8, 16]}


def test_results_csv_gives_the_same_choice(finished, advice):
    (imported,) = advise_datasets(*read_results_table(finished[1].path / "results.csv")[:2])
    keys = "cell", "dtype", "max_dim", "max_bytes", "baselines", "best_baseline", "refit", "unreachable_fraction"
    assert [imported.as_json()[key] for key in keys] == [advice.as_json()[key] for key in keys]


def test_baselines_are_refitted_and_paired_with_the_advised_cell_over_users(finished, advice):
    study, record, state = finished[1], advice.selection.record, read_state(finished[1].path)
    merged = merge_parts(study.load_dataset(record.data.fingerprint), False)
    users, advised_scores = np.flatnonzero(merged.test.counts), advice.selection.cell.read_user_ndcg()
    assert len(merged.train) == (~IS_TEST).sum()
    for name, baseline in state.baselines.items():
        model = Candidate.from_settings(name, baseline.settings).build_model()
        lists = rank_users(Problem.from_dataset(merged, record.seed), model, users, 20, merged.train)
        scores, contrast = compute_ndcg(lists, merged.test.select_rows(users)), advice.contrasts_with_baselines[name]
        low, high = stats.ttest_rel(advised_scores, scores).confidence_interval()
        assert baseline.test == pytest.approx(scores.mean())
        assert (contrast.difference.value, contrast.difference.margin) == pytest.approx(
            ((low + high) / 2, (high - low) / 2), abs=1e-6
        )
    assert {key: state.baselines["popularity"].metrics[key] for key in record.popular} == pytest.approx(record.popular)


def test_test_rows_do_not_affect_the_choice(finished, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    log, rng = TIMED_CLICKS.copy(), np.random.default_rng(0)
    for user, rows in log[IS_TEST].groupby("user"):  # other new items at the same times keep the cutoff's dates
        new_items = np.setdiff1d(CLICKS.item.unique(), CLICKS.item[CLICKS.user == user])
        log.loc[rows.index, "item"] = rng.choice(new_items, len(rows), replace=False)
    swapped, original = package.choose(pd.concat([log, REPEATS]), max_bytes=16), finished[0]

    def describe_choices(choice):
        snapshot, state = StudySnapshot(Study.open(choice.study)), read_state(choice.study)
        advice = snapshot.select_advice()
        trials = [trial | {"seconds": 0} for trial in state.trials]
        cells = {(record.dim, record.dtype): record.metrics[VALID] for record in snapshot.records}
        return choice.model, choice.dim, choice.settings, advice.dtype, advice.best_baseline, trials, cells

    assert describe_choices(swapped) == describe_choices(original)
    np.testing.assert_array_equal(swapped.tested().item_vectors, original.tested().item_vectors)
    assert original.metrics[TEST] > 2 * swapped.metrics[TEST]


@pytest.mark.slow
@pytest.mark.parametrize("override", ["dataset.repeats=true", "dataset.target='event=buy'"])
def test_baselines_and_cells_mask_the_same_items(override, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    rng = np.random.default_rng(0)
    log = pd.concat([TIMED_CLICKS, TIMED_CLICKS.assign(timestamp=rng.permutation(TIMED_CLICKS.timestamp))])
    package.choose(log.assign(event=rng.choice(["view", "buy"], len(log))), override, max_dim=4)
    advice = StudySnapshot(Study.open(Path(STUDY))).select_advice()
    record, contrasts = advice.selection.record, advice.contrasts_with_baselines
    assert {key: advice.baseline_metrics["popularity"][key] for key in record.popular} == pytest.approx(record.popular)
    assert all(contrast.difference.covers == ("users",) for contrast in contrasts.values())


def test_a_later_budget_without_bytes_advises_float32(finished, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    shutil.copytree(finished[1].path, STUDY)
    package.choose(LOG, max_dim=4)
    advice = StudySnapshot(Study.open(Path(STUDY))).select_advice()
    assert [(cell.dim, cell.record.dtype) for cell in advice.frontier] == [(4, "float32")]


def test_a_later_search_without_a_refit_advises_its_own_cells(finished, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    shutil.copytree(finished[1].path, STUDY)
    package.choose(LOG, "protocol.refit=false", max_dim=4)
    advice = StudySnapshot(Study.open(Path(STUDY))).select_advice()
    assert not advice.selection.curve.is_refitted
    assert "trending" in advice.baseline_scores


def test_a_deadline_leaves_the_worse_widths_untested_and_the_search_finished(finished, monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    shutil.copytree(finished[1].path, STUDY, ignore=shutil.ignore_patterns("*-1-*"))
    run_search = searching.run_search

    def run_slow_search(*arguments):
        state = run_search(*arguments)
        state.cells = [cell | {"seconds": 3600} for cell in state.cells]
        return state

    monkeypatch.setattr(choosing, "run_search", run_slow_search)
    choice = package.choose(LOG, max_bytes=16, minutes=30)
    best = max(read_state(finished[1].path).cells, key=lambda cell: cell["score"])
    assert {record.dim for record in Study.open(Path(STUDY)).read_records()} == {best["dim"]} == {choice.dim}
    caveats = " ".join(json.loads(Path(STUDY, "advice.json").read_text())[0]["caveats"])
    assert "The time limit left width" in caveats
    assert "unfinished" not in caveats


def test_an_expired_deadline_still_tests_a_cell_against_the_best_baseline(monkeypatch, tmp_path):
    patch_choose(monkeypatch, tmp_path)
    package.choose(LOG, max_dim=8, minutes=1e-6)
    advice, state = StudySnapshot(Study.open(Path(STUDY))).select_advice(), read_state()
    best = max((trial for trial in state.trials if trial["family"] in BASELINES), key=lambda trial: trial["score"])
    assert advice.contrasts_with_baselines.keys() == {"popularity", best["family"]}
    assert any(re.fullmatch("The time limit left .*teacher.* untested.", line) for line in advice.caveats)


def test_repeats_and_a_long_search_are_announced_before_it_starts(monkeypatch, tmp_path, capsys):
    patch_choose(monkeypatch, tmp_path)
    monkeypatch.setattr(Search, "estimate_resources", lambda _: (600, 2**31))
    monkeypatch.setattr(Search, "__iter__", lambda _: pytest.fail("started"))
    with pytest.raises(pytest.fail.Exception, match="started"):
        package.choose(LOG, max_bytes=1024)
    output = "".join(capsys.readouterr())
    assert re.search("25.0% of the rows repeat.*dataset.repeats=true", output)
    assert "up to width 1,024" in output
    assert "Forecast: about 10 min and 2.0 GiB" in output

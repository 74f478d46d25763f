"""The advice's comparisons and caveats, on invented scores per user."""

import numpy as np
import pytest

from embscale.analysis.comparison_table import build_comparison_rows
from embscale.analysis.snapshot import StudySnapshot
from embscale.report.page import Page
from embscale.report.view import build_dataset_views
from embscale.study.external import ExternalResult, write_external_result
from embscale.study.record import TEST, VALID
from embscale.study.searched import BaselineResult, Budget, SearchState
from embscale.study.store import Study
from tests.analysis.support import add_cells

RNG = np.random.default_rng(0)
USER_EFFECTS, NOISE = ((row - row.mean()) / row.std(ddof=1) for row in RNG.normal(size=(2, 400)))
SOURCE, FINGERPRINT = "aaaaaa11", "aaaaaa110"


def build_user_scores(mean, noise=0.1):
    """Return 400 scores with `mean`. Their paired difference from those without noise has the margin 0.0098."""
    return (mean + 0.2 * USER_EFFECTS + noise * NOISE).astype(np.float32)


@pytest.fixture
def study(tmp_path):
    """A study with one cell, which tests at 0.3."""
    add_cells(study := Study.create(tmp_path), {8: 0.3}, "model=svd")
    study.get_cell_directory(study.read_records()[0].id).write_user_ndcg(build_user_scores(0.3, 0))
    return study


def add_search(study, has_refit=False, **scores):
    """Store a search whose baselines and `teacher` have the validation and test `scores`, and return the advice."""
    results = {
        name: BaselineResult(settings={}, test=test, metrics={VALID: valid}) for name, (valid, test) in scores.items()
    }
    teacher, path = results.pop("teacher", None), study.get_search_path(SOURCE)
    state = SearchState(fingerprint=FINGERPRINT, seed=1, max_dim=8, baselines=results, teacher=teacher)
    state.model_copy(update={"has_refit": has_refit}).write(path)
    SearchState.write_user_ndcg(path, {name: build_user_scores(test) for name, (_, test) in scores.items()})
    return StudySnapshot(study).select_advice()


@pytest.mark.parametrize(
    ("test", "start", "verdict", "cost"),
    [
        (0.305, "Against ease", "tied, -0.0050 ± 0.0098", "nothing measurable"),
        (0.295, "Against ease", "tied, +0.0050 ± 0.0098", "nothing measurable"),
        (0.4, "A simple baseline beats it: ease", "behind on test, -0.1000 ± 0.0098", "25.0% ± 2.5%"),
        (0.2, "It is 50.0% ± 4.9% above ease", "ahead, +0.1000 ± 0.0098", "nothing"),
    ],
)
def test_a_comparison_is_paired_and_a_tie_is_called_a_tie(study, test, start, verdict, cost):
    baseline, teacher, _ = add_search(study, ease=(0.3, test), teacher=(0.3, test)).caveats
    assert baseline.startswith(f"{start}, the best baseline on validation, which tests at {test:.4f} ± 0.02")
    assert teacher.startswith(f"Its width costs {cost} against the wide teacher, which tests at {test:.4f} ± 0.02")
    assert baseline.endswith(f"{verdict} over users.")
    assert teacher.endswith(f"{verdict} over users.")


def test_the_best_baseline_is_picked_on_validation_and_the_cost_is_against_the_teacher(study):
    advice = add_search(study, neighbours=(0.1, 0.25), ease=(0.2, 0.2), trending=(0.15, 0.6), teacher=(0.4, 0.4))
    text = " ".join(advice.caveats)
    assert advice.best_baseline == "ease"
    assert "neighbours" not in text
    assert "A simple baseline beats it: trending, which tests at 0.6000" in text
    assert "Its width costs 25.0%" in text
    assert [(row["model"], row["difference"]) for row in build_comparison_rows(advice)][:2] == [
        ("svd", "advised"),
        ("neighbours", "-0.0500 ± 0.0098"),
    ]


def test_scores_per_user_of_another_outcome_are_not_paired(study):
    add_search(study, ease=(0.3, 0.2))
    SearchState.write_user_ndcg(study.get_search_path(SOURCE), {"ease": build_user_scores(0.25)})
    assert "+0.1000, with no interval" in StudySnapshot(study).select_advice().caveats[0]


def test_a_tie_with_popularity_is_a_warning(study):
    (record,) = study.read_records()
    directory = study.get_cell_directory(record.id)
    directory.write_record(record.model_copy(update={"popular": {TEST: 0.293}}))
    assert StudySnapshot(study).select_advice().warning is None
    directory.write_popularity_ndcg(build_user_scores(0.293))
    assert StudySnapshot(study).select_advice().warning.endswith("tied, +0.0070 ± 0.0098 over users.")
    directory.write_record(record.model_copy(update={"popular": {TEST: 0.301}}))
    assert StudySnapshot(study).select_advice().warning.startswith("It does not beat recommending")


def test_refitted_cells_are_compared_only_with_refitted_cells_and_baselines(study):
    assert not add_search(study, has_refit=True, ease=(0.3, 0.9)).baseline_scores
    add_cells(study, {8: 0.1}, "model=ials protocol.refit=true")
    advice = StudySnapshot(study).select_advice()
    assert (advice.selection.record.model, advice.runner_up, advice.baseline_scores) == ("ials", None, {"ease": 0.9})
    assert "Not compared: 1 cell with no protocol.refit=true." in advice.caveats


def test_the_limits_of_a_test_are_named(tmp_path):
    add_cells(study := Study.create(tmp_path), {8: 0.01}, "dataset.split=time")
    (record,) = study.read_records()
    directory = study.get_cell_directory(record.id)
    directory.write_record(record.model_copy(update={"unreachable_fraction": 0.94}))
    directory.write_user_ndcg(np.float32(np.arange(882) < 17) / 2)
    split, unreachable, hits, _ = StudySnapshot(study).select_advice().caveats
    assert split.startswith("dataset.split=time overstates")
    assert unreachable.startswith("No collaborative model can reach 94% of the test pairs")
    assert hits.startswith("Only 17 of 882 test users get a hit")


def test_tuned_settings_are_counted_instead_of_listed(study):
    tuned = "model.neighbours=9 model.rank=8 model.knee=2 model.prior=0.3 model.epochs=3"
    add_cells(study, {8: 0.4}, f"model=distilled {tuned} dataset.k_core=5")
    advice = add_search(study, ease=(0.3, 0.2))
    assert advice.details[1].startswith("Settings: `dataset.k_core=5` and 5 tuned ones")
    assert StudySnapshot(study).as_json()[0]["settings"]["model.neighbours"] == 9


def test_an_outside_model_is_shown_and_never_advised(study):
    name, warning = "<b>ALS</b>", "It looks trained on the test part."
    vector = {"input_type": "vectors", "dim": 16, "dtype": "float32", "vector_bytes": 64}
    scores = {"metrics": {TEST: 0.4}, "user_ndcg": build_user_scores(0.4), "warnings": [warning]}
    write_external_result(study, ExternalResult(name=name, fingerprint=FINGERPRINT, **vector, **scores))
    snapshot = StudySnapshot(study)
    advice = snapshot.select_advice()
    assert advice.selection.record.model == "svd"
    assert any(line.endswith(f"behind on test, -0.1000 ± 0.0098 over users. {warning}") for line in advice.details)
    page = Page("study", build_dataset_views(snapshot.curves, [advice]))
    html = page.render_html()
    assert "+0.1000 ± 0.0098" in html
    assert name not in html
    assert [series.x for series in page.files["scaling"].series if name in series.name] == [[16]]


@pytest.mark.parametrize("max_dim", [None, 1, 20, 300])
@pytest.mark.parametrize("max_bytes", [1, 3, 64, 100, 2048])
def test_the_largest_widths_fill_the_budget(max_dim, max_bytes):
    budget = Budget(max_dim, max_bytes, ("float32", "float16", "int8"))
    allowed = ([d for d in range(1, (max_dim or 4096) + 1) if d * size <= max_bytes] for size in (4, 2, 1))
    assert budget.list_max_dims() == sorted({dims[-1] for dims in allowed if dims})

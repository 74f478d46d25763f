"""The rule that selects a cell, on studies of invented results."""

import json
import shutil

import hypothesis
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.analysis.snapshot import StudySnapshot
from embscale.launch.maintenance import refresh_study
from embscale.runtime.errors import UserError
from embscale.study.record import TEST, VALID
from embscale.study.searched import SearchState
from embscale.study.store import Study
from tests.analysis.support import add_cells, list_shape_rows
from tests.support import read_results


@pytest.fixture
def study(tmp_path):
    return Study.create(tmp_path)


def select_cell_key(study, **flags):
    record = StudySnapshot(study).select_advice(**flags).selection.record
    return record.model, record.dim, record.seed


def format_advice(study):
    advice = StudySnapshot(study).advise_datasets()[0]
    return " ".join([advice.headline, *advice.details])


def test_every_entry_point_selects_the_same_cell(study):
    add_cells(study, {8: 0.2, 16: 0.299, 32: 0.29}, seed=1)
    add_cells(study, {8: 0.21, 16: 0.3, 32: 0.312}, seed=2)  # the best single cell, and the best mean, are at 32
    add_cells(study, {8: 0.25, 16: 0.27, 32: 0.28}, "model=lightgcn")
    snapshot = refresh_study(study)
    (entry,) = json.loads((study.path / "advice.json").read_text())
    assert (entry["model"], entry["dim"], entry["best_dim"], entry[VALID]) == ("bpr", 16, 32, 0.3)
    assert entry["cell"] == snapshot.select_advice().selection.record.id
    assert list_shape_rows(snapshot.curves)[0]["smallest_dim_within_1%"] == 16
    assert (
        select_cell_key(study)
        == select_cell_key(study, model="bpr")
        == select_cell_key(study, max_dim=31)
        == ("bpr", 16, 2)
    )
    assert select_cell_key(study, max_dim=15) == select_cell_key(study, dim=8) == ("lightgcn", 8, 1)
    with pytest.raises(UserError, match="--max-dim 4; there are 8, 16, 32"):
        select_cell_key(study, max_dim=4)


@pytest.mark.parametrize(
    ("best_cell", "reason"),
    [
        ({"overrides": "model=sgl protocol.valid_users=200"}, "fewer validation users"),
        ({"overrides": "model=sgl trainer.limit_val_batches=1"}, "fewer validation users"),
        ({"overrides": "model=sgl noise.ratio=0.1"}, "more injected noise"),
        ({"overrides": "model=sgl", "split": 1}, "another dataset.split_seed"),
        ({"split": 1}, "another dataset.split_seed"),
    ],
)
def test_only_what_is_comparable_is_compared(study, best_cell, reason):
    add_cells(study, {8: 0.2, 16: 0.3})
    add_cells(study, {32: 0.9}, **best_cell)
    assert select_cell_key(study) == ("bpr", 16, 1)
    assert f"Not compared: 1 cell with {reason}." in format_advice(study)
    assert select_cell_key(study, dim=32)[1] == 32


def test_a_predicate_selects_by_any_setting(study):
    add_cells(study, {8: 0.2})
    add_cells(study, {16: 0.3}, "loss=drop")
    assert select_cell_key(study, model="bpr", predicate=lambda record: record.loss == "default") == ("bpr", 8, 1)
    with pytest.raises(UserError, match="no finished cell has --dim 16 and the requested settings"):
        select_cell_key(study, dim=16, predicate=lambda record: record.loss == "default")


def test_a_budget_is_spent_on_the_best_width_within_it(study):
    add_cells(study, {8: 0.299, 16: 0.3, 32: 0.4})
    assert select_cell_key(study, max_dim=16)[1] == 8
    SearchState(fingerprint="", seed=1, max_dim=16).write(study.get_search_path("aaaaaa11"))
    assert [select_cell_key(study)[1], select_cell_key(study, max_dim=32)[1]] == [16, 32]
    assert "The width budget is 16, and width 8 is within 1% of it" in format_advice(study)


def test_an_easy_split_that_one_curve_has_does_not_make_it_win(study):
    add_cells(study, {8: 0.3})
    add_cells(study, {8: 0.29}, "model=sgl")
    add_cells(study, {8: 0.5}, "model=sgl", split=1)
    assert select_cell_key(study)[0] == "bpr"


def test_the_advice_names_every_setting_that_its_score_needs(study):
    settings = "loss=drop protocol=scaled model.layers=0 loss.save_ratio=0.9 dataset.k_core=5 protocol.l2=0.01"
    settings += " noise.ratio=0.1 trainer.max_epochs=9"
    add_cells(study, {8: 0.3}, f"model=lightgcn {settings} trainer.threads=2")
    (advice,) = StudySnapshot(study).advise_datasets()
    assert advice.headline == (
        "On clicks, use lightgcn loss=drop at width 8, with test NDCG@20 0.3000 from one seed, with no interval."
    )
    assert advice.details[0] == "That width is the best on validation."
    assert {*advice.details[1].removeprefix("Settings: ").strip("`").split()} == {*settings.split()}


def test_a_name_means_its_most_recently_trained_version(study):
    add_cells(study, {8: 0.9}, "model=neumf", source="aaaaaa11")
    add_cells(study, {8: 0.2}, source="bbbbbb22", day=7)
    add_cells(study, {8: 0}, source="cccccc33", status="incomplete")
    assert select_cell_key(study) == select_cell_key(study, dataset="clicks") == ("bpr", 8, 1)
    assert select_cell_key(study, dataset="aaaaaa") == ("neumf", 8, 1)
    with pytest.raises(
        UserError, match=r"--model neumf; there are bpr.*aaaaaa with 5,000 interactions, trained 2021-01-04"
    ):
        select_cell_key(study, model="neumf")
    (entry,) = refresh_study(study).as_json()
    assert (entry["digest"], entry["older_versions"][0]["digest"]) == ("bbbbbb", "aaaaaa")
    assert entry["older_versions"][0]["trained_at"].startswith("2021-01-04")


def test_a_renamed_file_is_one_dataset(study):
    add_cells(study, {8: 0.2, 16: 0.4})
    add_cells(study, {32: 0.3}, name="january", day=1)
    snapshot = refresh_study(study)
    assert [(curve.dataset, curve.dims) for curve in snapshot.curves] == [("january", [8, 16, 32])]
    assert {row["dataset"] for row in read_results(study.path)} == {"january"}
    assert (
        select_cell_key(study)
        == select_cell_key(study, dataset="clicks")
        == select_cell_key(study, dataset="january")
        == ("bpr", 16, 1)
    )


def test_datasets_are_listed_newest_first_and_never_mixed(study):
    add_cells(study, {8: 0.9})
    add_cells(study, {8: 0.5}, "dataset.split=time", source="bbbbbb22", day=1)
    add_cells(study, {8: 0.2}, name="books", source="cccccc33", day=2)
    assert [(entry["dataset"], entry[VALID]) for entry in StudySnapshot(study).as_json()] == [
        ("books", 0.2),
        ("clicks", 0.5),
        ("clicks", 0.9),
    ]
    with pytest.raises(UserError, match="--dataset with one of books, clicks"):
        select_cell_key(study)


def test_an_outside_models_earlier_code_does_not_compete(study):
    add_cells(study, {8: 0.9}, code="old")
    add_cells(study, {16: 0.2}, code="new", day=1)
    assert select_cell_key(study)[1] == 16
    study.record_launch("old", "bpr")
    assert select_cell_key(study)[1] == 8


def test_a_plain_launch_on_another_split_does_not_displace_what_choose_chose(study):
    add_cells(study, {8: 0.2}, "dataset.split=time")
    SearchState(fingerprint="", seed=1, max_dim=16).write(path := study.get_search_path("aaaaaa11"))
    add_cells(study, {16: 0.5}, source="bbbbbb22", day=1)
    assert select_cell_key(study)[1] == 8
    path.write_text("{")
    notes = " ".join(StudySnapshot(study).select_advice().notes)
    assert "is damaged" in notes
    assert "Also named clicks, for --dataset DIGEST: bbbbbb with dataset.split=random" in notes


def test_the_advice_counts_unfinished_wider_cells(study):
    add_cells(study, {8: 0.2, 16: 0.3})
    (no_wider,) = (line for line in StudySnapshot(study).select_advice().caveats if "wider" in line)
    add_cells(study, {256: 0.9})
    add_cells(study, {32: 0}, status="failed")
    add_cells(study, {64: 0, 128: 0}, status="too_large")
    (cut := next(study.path.glob("cells/bpr-256-*/record.json"))).write_text(cut.read_text()[:99])
    text = format_advice(study)
    assert "1 cell failed, including its own wider ones at 32." in text
    assert "2 cells too large, including its own wider ones at 64, 128." in text
    assert f"{cut.parent.name} is unreadable" in text
    assert no_wider not in text


@hypothesis.settings(max_examples=12)
@given(st.dictionaries(st.tuples(st.integers(1, 5), st.integers(1, 3)), st.integers(290, 305), min_size=1, max_size=8))
def test_whatever_can_be_advised_has_its_weights_in_any_order_of_launches(tmp_path_factory, finished):
    study = Study.create(tmp_path_factory.mktemp("order"))
    for (dim, seed), level in finished.items():
        add_cells(study, {dim: level / 1000}, seed=seed)
        snapshot = refresh_study(study)
    dims = {dim for dim, _ in finished}
    for flags in ({}, *({key: dim} for dim in dims for key in ("dim", "max_dim"))):
        assert study.get_cell_directory(snapshot.select_advice(**flags).selection.record.id).weights.exists()
    assert len(list(study.path.glob("cells/*/weights"))) == len(dims)


def test_a_seed_that_stores_no_weights_is_not_served_and_costs_no_other_its_own(study):
    add_cells(study, {8: 0.2})
    add_cells(study, {8: 0.3}, "trainer.keep_weights=none", seed=2)
    shutil.rmtree(next(study.path.glob("cells/bpr-8-2-*/weights")))
    assert study.get_cell_directory(refresh_study(study).select_advice().selection.record.id).weights.exists()


@pytest.mark.parametrize(("gap", "verdict"), [(0.002, "tied"), (0.05, "ahead")])
def test_seeds_that_agree_do_not_hide_that_users_differ(study, gap, verdict):
    user_effects = np.random.default_rng(0).normal(0, 0.1, 400)
    for seed in (1, 2, 3):
        add_cells(study, {8: 0.3 + gap + seed * 1e-5}, seed=seed)
        add_cells(study, {8: 0.3}, "model=sgl", seed=seed)
    for record in study.read_records():
        offsets = (user_effects - user_effects.mean()) * (record.model == "bpr")
        study.get_cell_directory(record.id).write_user_ndcg((record.metrics[TEST] + offsets).astype(np.float32))
    runner_up = StudySnapshot(study).advise_datasets()[0].runner_up
    assert runner_up.difference.margin == pytest.approx(1.966 * user_effects.std(ddof=1) / 20, rel=0.01)
    assert f"sgl at width 8: {verdict}, +{gap:.4f} ± 0.0098 over seeds and users" in format_advice(study)

"""Refitting on the study's data and on later logs, and new users."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import embscale as package
from embscale.data.stored import load_original_ids
from embscale.production.refit import fit_artifact
from embscale.runtime.csr import Pairs
from embscale.serving.model import SavedModel
from embscale.study.store import Study
from tests.production.support import compute_ndcg, get_vectors
from tests.serving.support import FORMAT_1, read_files
from tests.support import BUILTIN_MODELS, train_in_process

INPUTS = Path(__file__).parent / "inputs"


def train_on_file(study, path, *overrides):
    train_in_process(
        study, "dataset=file", f"dataset.path={path}", "model=svd", "model.dim=4", "logger=none", *overrides
    )
    return study


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_a_refit_learns_every_pair_of_the_study(study, clicks, name, embscale, tmp_path):
    embscale("refit", study.path, "--model", name, "--out", tmp_path)
    model = package.load(tmp_path)
    assert {*model.item_ids} == set().union(*clicks.values())
    assert model.artifact.popularity.sum() == sum(map(len, clicks.values()))
    assert {*model.recommend("007", k=999)["item"]} == {*model.item_ids} - clicks["007"]


@pytest.mark.parametrize("name", ["lightgcn", "neumf", "distilled"])
def test_a_refit_on_the_training_part_is_the_tested_cell(study, name):
    """So it has the cell's settings, and runs for the epochs that were tested."""
    (record,) = (record for record in study.read_records() if record.model == name)
    refitted = SavedModel(fit_artifact(record, study.load_dataset(record.data.fingerprint), "the training part"))
    pd.testing.assert_frame_equal(refitted.recommend(), package.load(study.path, model=name).recommend())


def test_neumf_is_not_refitted_in_another_type(study, embscale, tmp_path):
    output = embscale("refit", study.path, "--model", "neumf", "--dtype", "int8", "--out", tmp_path, expect=2)
    assert "cannot be stored in int8" in output
    assert "Refitting" not in output


def test_the_test_part_can_be_omitted(study, embscale, tmp_path):
    embscale("refit", study.path, "--model", "svd", "--without-test", "--out", tmp_path)
    data = study.read_records()[0].data
    assert package.load(tmp_path).artifact.popularity.sum() == data.train + data.valid


def test_a_cutoff_study_is_refitted_with_its_newest_users_and_on_a_newer_log(tmp_path, embscale):
    rows = [(f"u{n % 30}", n * n % 47, "buy", f"{1 + n // 20:02}/01/2026") for n in range(600)]
    rows += [("late", item, "buy", "31/01/2026") for item in (1, 2, 3)] + [("viewer", 1, "view", "31/01/2026")]
    (frame := pd.DataFrame(rows, columns=["who", "item", "event", "when"])).to_csv(
        log := tmp_path / "log.csv", index=False
    )
    reading = "dataset.user=who", "dataset.time=when", "dataset.day_first=true", "dataset.where=event=buy"
    study, model = train_on_file(tmp_path / "study", log, *reading, "dataset.split=cutoff"), tmp_path / "model"
    assert "late" not in package.load(study).user_ids
    embscale("refit", study, "--out", model)
    assert "late" in package.load(model).user_ids

    pd.concat([frame, frame[-9:].assign(who="today")]).to_csv(log, index=False)
    assert "Aligned" in embscale("refit", study, f"dataset.path={log}", "--out", model)
    assert {"today", "late", "viewer"} & {*package.load(model).user_ids} == {"today", "late"}
    frame[:560].to_csv(log, index=False)
    output = embscale("refit", study, f"dataset.path={log}", "--out", model, expect=2)
    assert "latest timestamp: 2026-01-28 00:00:00, previously 2026-01-31 00:00:00  FAILED" in output
    frame[:3].to_csv(log, index=False)
    assert "may be truncated" in embscale("refit", study, f"dataset.path={log}", "--out", tmp_path / "first", expect=2)
    assert "remove model.rank=9" in embscale("refit", study, "model.rank=9", "--out", model, expect=2)
    assert "today" in package.load(model).user_ids
    embscale("refit", study, f"dataset.path={log}", "--out", model, "--force")
    assert len(package.load(model).user_ids) == 3


@pytest.mark.parametrize("is_released", [False, True])
def test_a_later_log_is_read_by_the_schema_of_the_study(tmp_path, embscale, is_released):
    study, model, log = tmp_path / "study", tmp_path / "model", tmp_path / "log.csv"
    if is_released:
        shutil.copytree(FORMAT_1 / "study", study)
        shutil.copytree(FORMAT_1 / "models/distilled", model)
    else:
        embscale("refit", train_on_file(study, FORMAT_1 / "orders.csv"), "--out", model)
    expected, orders = package.load(model), pd.read_csv(FORMAT_1 / "orders.csv")
    orders.assign(user_id=orders.index % 7, location_id=orders.index % 9).iloc[:, ::-1].astype(
        {"customer_id": float}
    ).to_csv(log, index=False)
    embscale("refit", study, f"dataset.path={log}", "--out", model)
    actual = package.load(model)
    assert (actual.user_ids, actual.item_ids) == (expected.user_ids, expected.item_ids)
    np.testing.assert_allclose(actual.item_vectors, expected.item_vectors, atol=1e-3)

    old_files = read_files(model)
    for content in (
        orders.drop(columns="label").to_csv(index=False),
        orders.to_csv(index=False) + "101,sku1,Fal,2026-01-28",
    ):
        log.write_text(content)
        assert "label" in embscale("refit", study, f"dataset.path={log}", "--out", model, expect=2)
    assert read_files(model) == old_files

    rows = pd.DataFrame(
        {"customer_id": [1, 1, 1, 2], "item_id": ["sku3", "sku6", "sku9", "sku9"], "label": [1, 1, 0, 0]}
    )
    with pytest.warns(UserWarning, match=f"{'trending' if is_released else 'popular'} items: 1"):
        lists = actual.recommend_for(rows, k=99).groupby("user")["item"].agg(list)
    assert lists["1"] == [item for item in actual.recommend_for(["sku3", "sku6"], k=99)["item"] if item != "sku9"]
    assert {*lists["2"]} == {*actual.item_ids} - {"sku9"}
    assert actual.recommend(rows.assign(customer_id=101))["user"].unique().tolist() == ["101"]


def test_disliked_items_are_never_listed(tmp_path, embscale):
    ratings = pd.read_csv(INPUTS / "disliked-listed.csv")
    critic = pd.DataFrame({"user_id": 999, "item_id": ratings["item_id"].unique()[:9], "rating": 1})
    (ratings := pd.concat([ratings, critic])).to_csv(log := tmp_path / "log.csv", index=False)
    study = train_on_file(tmp_path / "study", log, "dataset.min_rating=4")
    embscale("refit", study, "--out", tmp_path / "copy")
    embscale("refit", study, f"dataset.path={log}", "--out", tmp_path / "newer")
    for model in map(package.load, (study, tmp_path / "copy", tmp_path / "newer")):
        with pytest.warns(UserWarning, match="popular items: 1"):
            listed = model.recommend(ratings, k=999)
        for user, rated in ratings.astype(str).groupby("user_id")["item_id"]:
            assert {*listed["item"][listed["user"] == user]} == {*model.item_ids} - {*rated}
    history = pd.read_csv(INPUTS / "new-user-negatives.csv")
    expected = model.recommend_for(history["item"][history["rating"] >= 4], k=999)
    assert model.recommend_for(history, k=999)["item"].tolist() == [
        item for item in expected["item"] if int(item) not in {*history["item"]}
    ]
    assert model.rank_for_users(INPUTS / "users-line-break.csv", 1).query_ids == ["101", "105"]


def test_a_study_of_a_sample_is_refitted_on_all_users(tmp_path, embscale):
    study = train_on_file(tmp_path / "study", FORMAT_1 / "orders.csv", "dataset.sample_users=0.25")
    embscale("export", study, "--out", model := tmp_path / "model")
    assert len(package.load(model).user_ids) == 10
    embscale("refit", study, "--out", model)
    assert len(package.load(model).user_ids) == 40


def test_a_terminated_refit_leaves_no_temporary_file(study, tmp_path, embscale, monkeypatch):
    def terminate_process(*_):
        assert any((tmp_path / "tmp").iterdir())
        os.kill(os.getpid(), 15)

    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr("embscale.solvers.svd.FilteredSVD.fit", terminate_process)
    embscale("refit", study.path, "--model", "svd", "--out", tmp_path / "model", expect=128 + 15)
    assert list(tmp_path.rglob("*")) == [tmp_path / "tmp"]


@pytest.mark.parametrize(("name", "fraction"), [("svd", 0.95), ("ials", 0.95), ("distilled", 0.95), ("bpr", 0.85)])
def test_new_users_score_nearly_as_well_as_trained_ones(tmp_path, name, fraction):
    tastes = (f"dataset.tastes.{setting}" for setting in ("users=1500", "items=150", "per_user=25", "rank=4"))
    quick = "protocol.lr=0.02", "trainer.max_epochs=10", "logger=none"
    (record,) = train_in_process(tmp_path, *tastes, f"model={name}", "model.dim=8", *quick)
    data = Study.open(tmp_path).load_dataset(record.data.fingerprint)
    user_ids, item_ids = (np.array(load_original_ids(data, role).to_pylist()) for role in ("user", "item"))
    train, seen, test = (
        pd.DataFrame({"user": user_ids[pairs.users], "item": item_ids[pairs.items]})[pairs.users % 10 == 0]
        for pairs in (data.train, data.train | data.valid, data.test)
    )
    remaining = Pairs.from_keys(data.train.keys[data.train.users % 10 > 0], data.n_users)
    model = SavedModel(fit_artifact(record, replace(data, train=remaining, noisy=None), "nine tenths of the users"))
    assert {*train["user"]}.isdisjoint(model.user_ids)
    trained = compute_ndcg(*get_vectors(package.load(tmp_path)), seen, test)
    folded = compute_ndcg(model.embed_new_users(train), get_vectors(model)[1], seen, test)
    assert folded > fraction * trained > record.popular["test_ndcg@20"]

"""`embscale split`."""

import shutil

import numpy as np
import pandas as pd
import pytest

from embscale.data.cache import load_dataset
from embscale.data.stored import load_original_ids
from embscale.study.store import Study
from tests.support import ROOT, compose_settings

PARTS = ("train", "valid", "test")


def read_part(path):
    return pd.read_csv(path, dtype={"user": str, "item": str}, keep_default_na=False)


def list_pairs(data, pairs):
    users, items = (np.array(load_original_ids(data, role).to_pylist()) for role in ("user", "item"))
    return set(zip(users[pairs.users], items[pairs.items], strict=True))


@pytest.mark.parametrize(
    ("fixture", "overrides"),
    [
        ("random_study", ()),
        ("dated_study", ()),
        ("events_study", ("dataset.repeats=true", "dataset.target='event=buy'")),
    ],
)
def test_the_files_read_back_as_the_same_split(fixture, overrides, request, tmp_path, embscale):
    study = Study.open(request.getfixturevalue(fixture).path)
    embscale("split", study.path, "--out", tmp_path / "split")
    expected = study.load_dataset(study.read_records()[0].data.fingerprint)
    actual = load_dataset(compose_settings("dataset=file", f"dataset.path={tmp_path / 'split'}", *overrides).dataset)
    for part in (*PARTS, "seen"):
        assert list_pairs(actual, getattr(actual, part)) == list_pairs(expected, getattr(expected, part))


def test_train_and_valid_have_every_pair_before_the_test_date(dated_study, log, tmp_path, embscale):
    assert "train.csv and valid.csv together" in embscale("split", dated_study.path, "--out", tmp_path)
    train, valid, test = (read_part(tmp_path / f"{part}.csv") for part in PARTS)
    pairs, known = log.drop_duplicates(["user", "item"]), pd.concat([train, valid])
    assert {*valid["user"]} - {*train["user"]}
    assert known["time"].max() < test["time"].min()
    assert {*known.itertuples(index=False)} == {*pairs[pairs["time"] <= known["time"].max()].itertuples(index=False)}
    expected_test = pairs[(pairs["time"] > known["time"].max()) & pairs["user"].isin(train["user"])]
    assert {*test.itertuples(index=False)} == {*expected_test.itertuples(index=False)}
    pd.testing.assert_frame_equal(dated_study.parts["valid"], valid)


def test_dates_and_event_types_are_those_of_the_log(events_study, tmp_path, embscale):
    assert "event=buy" in embscale("split", events_study.path, "--out", tmp_path)
    train, test = read_part(tmp_path / "train.csv"), read_part(tmp_path / "test.csv")
    source = read_part(events_study.path.parent / "log.csv").replace({"action": {"a": "other", "b": "other"}})
    assert {*train.itertuples(index=False)} == {*source[source["time"] <= train["time"].max()].itertuples(index=False)}
    assert {*test["event"]} == {"buy"}


def test_ids_are_written_verbatim_unless_they_are_formulas(create_study, tmp_path, embscale):
    ids = ["007", "7", "=1+1", "-x", 'a "b", c', "NA", "é😀", "#1", "x;y", "'q", "12345678901234567890", "7.0"]
    rows = pd.DataFrame([(user, item) for i, user in enumerate(ids) for item in (ids * 2)[i : i + 6]])
    study = create_study(rows.set_axis(["user", "item"], axis=1), "dataset.verbatim_ids=true")
    embscale("split", study.path, "--out", tmp_path)
    written = pd.concat(read_part(tmp_path / f"{part}.csv") for part in PARTS)
    escaped = rows.replace({"=1+1": "'=1+1", "-x": "'-x"})
    assert sorted(written.itertuples(index=False)) == sorted(escaped.itertuples(index=False))
    output = embscale("evaluate", study.path, "--lists", write_test_lists(tmp_path), "--json")
    assert '"test_ndcg@20": 1.0' in output


def write_test_lists(directory):
    read_part(directory / "test.csv").assign(rank=1).to_csv(path := directory / "lists.csv", index=False)
    return path


def test_a_study_of_release_0_2_is_split_and_evaluated(tmp_path, embscale):
    study = shutil.copytree(ROOT / "tests/serving/format-1/study", tmp_path / "study")
    embscale("split", study, "--out", tmp_path / "split")
    record = Study.open(study).read_records()[0]
    assert len(read_part(tmp_path / "split/train.csv")) == record.data.train
    embscale("export", study, "--out", tmp_path / "model")
    assert '"difference": 0.0,' in embscale("evaluate", study, "--vectors", tmp_path / "model", "--json")


def test_other_files_are_replaced_only_with_force(random_study, tmp_path, embscale):
    (tmp_path / "test.csv").write_text("user,item\n1,2\n")
    assert "--force" in embscale("split", random_study.path, "--out", tmp_path, expect=2)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"test.csv": "user,item\n1,2\n"}
    embscale("split", random_study.path, "--out", tmp_path, "--force")
    assert "train.csv alone" in embscale("split", random_study.path, "--out", tmp_path)
    assert "is a file" in embscale("split", random_study.path, "--out", tmp_path / "test.csv", expect=2)

"""The format of a model directory, and the independence of a loaded model."""

import json
import pickle
import shutil
from functools import partial

import numpy as np
import pytest

import embscale as package
from embscale.serving.directory import FILES
from tests.serving.support import FORMAT_1, get_lists, make_model, read_files

RELEASED_LISTS = json.loads((FORMAT_1 / "lists.json").read_bytes())


@pytest.mark.parametrize("name", RELEASED_LISTS)
def test_a_released_study_or_model_gives_the_same_lists_also_when_saved_again_or_pickled(name, tmp_path):
    released = package.load(shutil.copytree(FORMAT_1 / name, tmp_path / "released"))
    unused = pickle.loads(pickle.dumps(released))
    released.save(tmp_path / "model")
    get_lists(released)
    arguments = {"recommend": ["101", "102", "120", "140"], "similar_items": "sku3", "recommend_for": ["sku3", "sku6"]}
    for model in (released, unused, pickle.loads(pickle.dumps(released)), package.load(tmp_path / "model")):
        for method, expected in RELEASED_LISTS[name].items():
            actual = getattr(model, method)(arguments[method], k=5)
            assert actual["item"].tolist() == expected["item"]
            assert actual["score"].tolist() == pytest.approx(expected["score"], rel=1e-3, abs=1e-5)
    for path in (tmp_path / "model").iterdir():
        stored = json.loads(path.read_text()) if path.suffix == ".json" else np.load(path, allow_pickle=False)
        assert len(dict(stored) if path.suffix == ".npz" else stored)


def test_a_loaded_model_does_not_depend_on_its_files(model, directory, tmp_path):
    loaded = package.load(directory)
    make_model(seed=1, user_count=8, item_count=9).save(tmp_path / "smaller")
    for name, content in read_files(tmp_path / "smaller").items():
        (directory / name).write_bytes(content)  # in place, as cp does
    assert get_lists(loaded) == get_lists(model)


def test_histories_can_be_omitted(tmp_path):
    model = make_model(fallback_histories={"guest": [1]})
    assert "histories.npz" not in model.save(tmp_path, histories=False)
    assert not any(b"guest" in content for content in read_files(tmp_path).values())
    with pytest.warns(UserWarning, match="no histories"):
        assert {*package.load(tmp_path).recommend("007", k=999)["item"]} == {*model.item_ids}


def test_the_file_for_new_users_can_be_omitted_and_is_then_not_built(model, directory, embscale):
    make_model(fold_in=partial(pytest.fail, "it was built")).save(directory, new_users=False, dtype="int8")
    assert not (directory / "new_users.npz").exists()
    assert "rank" in embscale("recommend", directory, "--user", "007")
    assert "without --no-new-users" in embscale("recommend", directory, "--item", "=i3", expect=2)
    with pytest.raises(package.UserError, match=r"saved without new_users\.npz"):
        package.load(directory).embed_new_users("=i3")
    model.save(directory, new_users=False)
    assert len(model.recommend_for("=i3")) == 20


@pytest.mark.parametrize("name", [name for name in FILES if name != "weights.npz"])
def test_a_damaged_missing_or_foreign_file_is_reported(tmp_path, name, monkeypatch):
    make_model(trend=np.ones(200)).save(directory := tmp_path)
    monkeypatch.setattr("time.sleep", lambda _: None)
    original = (directory / name).read_bytes()
    variants = [b"", b"[]", original[:-9]]
    variants += [original[:index] + bytes([original[index] ^ 1]) + original[index + 1 :] for index in (30, -12)]
    if name != "model.json":
        foreign = FORMAT_1 / "models/svd" / name
        variants.append((foreign if foreign.exists() else foreign.with_name("popularity.npy")).read_bytes())
    for content in variants:
        (directory / name).write_bytes(content)
        with pytest.raises(package.UserError, match=f"{name} is damaged"):
            package.load(directory)
    (directory / name).unlink()
    with pytest.raises(package.UserError, match=f"{name} is missing"):
        package.load(directory)


@pytest.mark.parametrize(("source", "name"), [("bpr", "users.npy"), ("bpr", "new_users.npz"), ("neumf", "weights.npz")])
def test_damage_to_a_released_model_is_reported(tmp_path, source, name, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    path = shutil.copytree(FORMAT_1 / "models" / source, tmp_path / "model") / name
    original = path.read_bytes()
    for content in (b"", original[:-9], original[:200] + bytes([original[200] ^ 1]) + original[201:]):
        path.write_bytes(content)
        with pytest.raises(package.UserError, match=f"{name} is damaged"):
            package.load(path.parent)


def test_a_later_format_and_unrelated_files_are_not_overwritten(model, directory, tmp_path):
    (tmp_path / "cell.json").write_text('{"unrelated": 1}')
    with pytest.raises(package.UserError, match="not part of a model"):
        model.save(tmp_path)
    (directory / "model.json").write_text('{"format": 3}')
    for operation in (package.load, model.save):
        with pytest.raises(package.UserError, match="upgrade"):
            operation(directory)

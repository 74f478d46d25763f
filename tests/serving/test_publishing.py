"""The checks and the alignment of a model that replaces another."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ortho_group

import embscale as package
from embscale.serving.model import SavedModel
from embscale.serving.new_users import NewUsers
from embscale.solvers.folding import Projection
from tests.serving.support import FORMAT_1, get_lists, make_model, read_files

DAY = 24 * 3600
OLD = make_model(latest_time=10 * DAY, trained_on="all the data").artifact


@pytest.mark.parametrize(
    ("changes", "failure"),
    [
        ({"popularity": OLD.popularity // 2}, rf"interactions: \d+, previously {OLD.popularity.sum()} "),
        ({"popularity": OLD.popularity * 4}, r"interactions: .*\+300"),
        ({"latest_time": 8 * DAY}, "latest timestamp: 1970-01-09 00:00:00, previously 1970-01-11"),
        ({"user_ids": [f"{user}.5" for user in OLD.user_ids]}, "user ids retained: 0 of 40"),
        ({"item_ids": OLD.item_ids[:60] + [f"location{n}" for n in range(140)]}, "item ids retained: 60 of 200"),
        ({"users": OLD.users[::-1]}, "list agreement"),
        ({"users": np.ones_like(OLD.users)}, "list agreement"),
    ],
)
def test_a_failed_check_leaves_the_old_model_unless_forced(tmp_path, changes, failure):
    SavedModel(OLD).save(tmp_path)
    old_files, new = read_files(tmp_path), SavedModel(replace(OLD, **changes))
    with pytest.raises(package.UserError, match=f"{failure}.*FAILED") as error:
        new.save(tmp_path)
    assert str(error.value).count("FAILED") == 1
    assert read_files(tmp_path) == old_files
    new.save(tmp_path, force=True)
    assert read_files(tmp_path) != old_files


def test_a_damaged_model_is_replaced(model, directory, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    (directory / "items.npy").write_bytes(b"")
    model.save(directory)
    assert get_lists(package.load(directory)) == get_lists(model)


def test_a_refit_is_rotated_into_the_replaced_space_whatever_the_order_of_its_rows(tmp_path):
    SavedModel(OLD).save(tmp_path)
    rotation = ortho_group.rvs(6, random_state=0).astype(np.float32)
    users, items = OLD.users[::-1] @ rotation, OLD.items[::-1] @ rotation
    ids = {"user_ids": OLD.user_ids[::-1], "item_ids": OLD.item_ids[::-1]}
    fold_in = NewUsers(Projection(items), np.ones(len(items), bool))
    new = SavedModel(replace(OLD, users=users, items=items, history=None, fold_in=fold_in, **ids))
    new.embed_new_users("=i3")
    new.save(tmp_path)
    for model in (new, package.load(tmp_path)):
        np.testing.assert_allclose(model.user_vectors[::-1], OLD.users, atol=1e-5)
        np.testing.assert_allclose(model.item_vectors[::-1], OLD.items, atol=1e-5)
        np.testing.assert_allclose(model.embed_new_users("=i3"), OLD.items[[3]], atol=1e-5)


@pytest.mark.parametrize("name", ["bpr", "svd", "ials", "distilled"])
def test_alignment_rotates_new_users_too_and_changes_no_list(tmp_path, name):
    model = package.load(FORMAT_1 / "models" / name)
    history, items = ["sku3", "sku6"], model.item_vectors
    vector, expected = model.embed_new_users(history).to_numpy(), model.recommend(k=5)
    for seed in range(2):
        rotation, original = (
            ortho_group.rvs(4, random_state=seed).astype(np.float32),
            package.load(FORMAT_1 / "models" / name),
        )
        reference = replace(original.artifact, users=original.user_vectors @ rotation, items=items @ rotation)
        model.save(tmp_path, align_to=SavedModel(reference))
        model = package.load(tmp_path)
        np.testing.assert_allclose(model.item_vectors, reference.items, atol=1e-4)
        np.testing.assert_allclose(model.embed_new_users(history), vector @ rotation, atol=2e-3)
        assert model.recommend(k=5)["item"].equals(expected["item"])


def test_another_width_is_not_aligned(model, directory, capsys):
    users, items = (np.pad(vectors, ((0, 0), (0, 1))) for vectors in (OLD.users, OLD.items))
    wider = SavedModel(replace(OLD, users=users, items=items, fold_in=None))
    with pytest.raises(package.UserError, match="width changes from 6 to 7"):
        wider.save(directory, align_to=directory)
    wider.save(directory)
    assert "Not aligned, since the width changes" in capsys.readouterr().err
    np.testing.assert_array_equal(package.load(directory).item_vectors, items)

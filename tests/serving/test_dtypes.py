"""Lists, new users, checks and alignment in each stored data type."""

import runpy
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from scipy.stats import ortho_group

import embscale as package
from embscale.runtime.quantization import DTYPES, quantize_vectors
from embscale.serving.model import SavedModel
from tests.serving.support import FORMAT_1, make_model
from tests.support import write_examples


def normalize_rows(vectors):
    vectors = np.asarray(vectors, np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def compute_listed_scores(model, user, items):
    """Return the exact dot products of the stored rows of `user` and `items`."""
    rows = [model.item_ids.index(item) for item in items]
    return model.item_vectors[rows].astype(np.float64) @ model.user_vectors[model.user_ids.index(user)]


@pytest.mark.parametrize("dtype", DTYPES)
def test_lists_are_the_top_dot_products_of_the_stored_rows(model, tmp_path, dtype):
    model.save(tmp_path, dtype=dtype)
    stored, history = package.load(tmp_path), model.artifact.history
    assert (model.dtype, stored.dtype, np.load(tmp_path / "users.npy").dtype) == ("float32", dtype, dtype)
    users, items = quantize_vectors(model.user_vectors, model.item_vectors, dtype)
    np.testing.assert_array_equal(stored.user_vectors, users)
    np.testing.assert_array_equal(stored.item_vectors, items)
    scores = users.astype(np.float64) @ items.T
    scores[history.users, history.items] = -np.inf
    expected = np.lexsort((np.broadcast_to(model.artifact.tie_priorities, scores.shape), scores))[:, :-21:-1]
    np.testing.assert_array_equal(stored.rank_for_users(None, 20).items, expected)
    cosines = stored.similar_items("=i3", k=999).set_index("item")["score"]
    exact = model.similar_items("=i3", k=999).set_index("item")["score"]
    np.testing.assert_allclose(cosines[exact.index], exact, atol=0.04)


@pytest.mark.parametrize(("name", "dtype"), list(product(["bpr", "svd", "ials", "distilled"], DTYPES[1:])))
def test_a_released_model_is_converted_and_its_new_users_have_the_stored_type(tmp_path, name, dtype):
    (model := package.load(FORMAT_1 / "models" / name)).save(tmp_path, dtype=dtype)
    stored, history = package.load(tmp_path), ["sku3", "sku6"]
    vector = stored.embed_new_users(history).to_numpy()
    assert vector.dtype == dtype
    scores = vector.astype(np.float32) @ stored.item_vectors.T
    expected = model.embed_new_users(history).to_numpy() @ model.item_vectors.T
    assert np.linalg.norm(normalize_rows(scores) - normalize_rows(expected)) < 0.04
    table = stored.recommend_for(history, k=5)
    np.testing.assert_allclose(table["score"], scores[0, list(map(stored.item_ids.index, table["item"]))], rtol=1e-6)


@pytest.mark.parametrize(("old_dtype", "new_dtype"), list(product(DTYPES, DTYPES)))
def test_a_refit_of_any_type_passes_the_checks_and_is_aligned(tmp_path, capsys, old_dtype, new_dtype):
    (original := make_model(trained_on="all the data")).save(tmp_path, dtype=old_dtype)
    old, rotation = package.load(tmp_path), ortho_group.rvs(6, random_state=0).astype(np.float32)
    rotated = replace(
        original.artifact,
        users=original.user_vectors @ rotation,
        items=original.item_vectors @ rotation,
        fold_in=original.artifact.new_users.apply_rotation(rotation),
    )
    SavedModel(rotated).save(tmp_path, dtype=new_dtype)
    new = package.load(tmp_path)
    assert new.dtype == new_dtype
    assert ("The data type changes" in capsys.readouterr().err) == (old_dtype != new_dtype)
    for get_vectors in (lambda m: m.user_vectors, lambda m: m.item_vectors, lambda m: m.embed_new_users("=i3")):
        assert (normalize_rows(get_vectors(new)) * normalize_rows(get_vectors(old))).sum(1).mean() > 0.999
    with pytest.raises(package.UserError, match=r"list agreement.*FAILED"):
        SavedModel(replace(rotated, users=rotated.users[::-1])).save(tmp_path, dtype=new_dtype)


@pytest.mark.parametrize(("factor", "largest", "keeps_scale"), [(0.9, 114, True), (1.5, 127, False), (0.1, 95, False)])
def test_int8_items_keep_their_scale_while_they_fit_the_range(tmp_path, factor, largest, keeps_scale):
    (original := make_model(trained_on="all the data")).save(tmp_path, dtype="int8")
    old = package.load(tmp_path)
    SavedModel(replace(original.artifact, items=original.item_vectors * factor)).save(tmp_path, dtype="int8")
    new = package.load(tmp_path)
    assert np.abs(new.item_vectors).max() == largest
    assert (new.artifact.item_scale == old.artifact.item_scale) == keeps_scale


@pytest.mark.parametrize(("dtype", "dim"), list(product(DTYPES, [6, 64])))
def test_the_faiss_index_of_the_manual_stores_the_type_and_lists_the_same_scores(tmp_path, monkeypatch, dtype, dim):
    monkeypatch.chdir(tmp_path)
    write_examples(tmp_path)
    make_model(dim=dim).save("model", dtype=dtype)
    model, example = package.load("model"), runpy.run_path("serve.py")
    assert example["index"].code_size == model.item_vectors[0].nbytes
    for user, rows in model.recommend(k=10).groupby("user"):
        expected = compute_listed_scores(model, user, rows["item"])  # FAISS has another order of ties
        np.testing.assert_array_equal(compute_listed_scores(model, user, example["recommend"](user)), expected)

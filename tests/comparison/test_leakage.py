"""The warning that an outside model looks trained on the test part."""

import pandas as pd
import pytest

from embscale.api.evaluation import evaluate
from tests.comparison.support import PlainModel


@pytest.fixture(params=["random_study", "dated_study"])
def study(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("dim", [2, 32])
@pytest.mark.parametrize("names", [("train",), ("train", "valid")])
def test_a_model_without_the_test_part_has_no_warning(study, names, dim, tmp_path):
    model = PlainModel.fit_als(*(parts := [study.parts[name] for name in names]), dim=dim)
    assert not evaluate(study.path, vectors=model.save_vectors(tmp_path))["warnings"]
    assert not evaluate(study.path, lists=model.list_items(*parts))["warnings"]


@pytest.mark.parametrize("user_value", [0, 1])
@pytest.mark.parametrize("item_scale", [0, 1])
def test_vectors_that_are_equal_for_all_users_have_no_warning(random_study, user_value, item_scale, tmp_path):
    train = random_study.parts["train"]
    users = pd.DataFrame(user_value, train["user"].unique(), [0])
    model = PlainModel(users, item_scale * train["item"].value_counts().to_frame())
    assert not evaluate(random_study.path, vectors=model.save_vectors(tmp_path))["warnings"]


@pytest.mark.parametrize("dim", [4, 32])
def test_vectors_that_depend_on_the_test_part_have_a_warning(study, dim, tmp_path):
    model = PlainModel.fit_als(*study.parts.values(), dim=dim)
    (warning,) = evaluate(study.path, vectors=model.save_vectors(tmp_path))["warnings"]
    assert "trained on the test part: its user vectors depend" in warning


def test_lists_with_too_many_or_too_few_test_items_have_a_warning(study):
    train, valid, test = study.parts.values()
    model = PlainModel.fit_als(train, valid, test, dim=64)
    (warning,) = evaluate(study.path, lists=model.list_items(train, valid))["warnings"]
    assert "trained on the test part: it scores" in warning
    (warning,) = evaluate(study.path, lists=model.list_items(train, valid, test))["warnings"]
    assert "its lists contain 0 of their users' test items" in warning


def test_a_weak_study_causes_no_warning(log, create_study):
    study = create_study(log, "model.popularity_power=-3")
    known = study.parts["train"], study.parts["valid"]
    result = evaluate(study.path, lists=PlainModel.fit_als(*known, dim=6).list_items(*known))
    assert result["difference"] > result["advised"]["test_ndcg@20"]
    assert not result["warnings"]


def test_lists_without_repeats_have_no_warning(events_study):
    known = events_study.parts["train"], events_study.parts["valid"]
    assert not evaluate(events_study.path, lists=PlainModel.fit_als(*known).list_items(*known))["warnings"]

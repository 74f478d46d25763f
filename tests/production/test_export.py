"""Selecting a study's cell, and serving it as it was tested."""

import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import embscale as package
from embscale.data.stored import load_original_ids
from embscale.study.store import Study
from embscale.training.fitting import load_fitted_model
from tests.serving.support import FORMAT_1
from tests.support import BUILTIN_MODELS, TINY, train_in_process


@pytest.mark.parametrize("name", BUILTIN_MODELS)
def test_a_study_and_its_export_list_what_the_tested_cell_scores(study, clicks, name, embscale, tmp_path):
    (record,) = (record for record in study.read_records() if record.model == name)
    data = study.load_dataset(record.data.fingerprint)
    users, items = (load_original_ids(data, role).to_pylist() for role in ("user", "item"))
    scores = (
        load_fitted_model(study, record).scorer.score_grid(torch.arange(len(users)), torch.arange(len(items))).numpy()
    )
    trained = {item for item, count in zip(items, data.popularity, strict=True) if count}
    assert len(trained) < len(items)
    embscale("export", study.path, "--model", name, "--out", tmp_path)
    assert {*json.loads((tmp_path / "item_ids.json").read_text())} == trained
    for model in (pickle.loads(pickle.dumps(package.load(study.path, model=name))), package.load(tmp_path)):
        table = model.recommend(k=999)
        assert (list(table), table["user"].nunique()) == (["user", "rank", "item", "score"], 40)
        for user, top in table.groupby("user"):
            assert set(top["item"]) == trained - clicks[user]
            assert top["score"].is_monotonic_decreasing
        expected = scores[list(map(users.index, table["user"])), list(map(items.index, table["item"]))]
        assert table["score"].to_numpy() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("name", "dtype"), [("svd", "int8"), ("ials", "float16"), ("bpr", "int8")])
def test_a_cell_is_exported_and_refitted_in_the_type_that_was_evaluated(name, dtype, embscale, tmp_path):
    """The wide catalogue has untrained items, which evaluation rounds together with the others."""
    settings = f"model={name}", "model.dim=4", f"protocol.dtype={dtype}", "trainer.max_epochs=2", "logger=none"
    (record,) = train_in_process(study := tmp_path / "study", TINY[0], *TINY[2:], "dataset.tastes.items=900", *settings)
    data, fitted = Study.open(study).load_dataset(record.data.fingerprint), load_fitted_model(Study.open(study), record)
    assert not data.popularity.all()
    output = embscale("export", study, "--out", tmp_path / "tested")
    assert f"{(tmp_path / 'tested/new_users.npz').stat().st_size / 1000:.1f} kB" in output
    model, (users, items) = package.load(tmp_path / "tested"), fitted.round_vectors(dtype).vectors
    np.testing.assert_array_equal(model.user_vectors, users)
    np.testing.assert_array_equal(model.item_vectors, items[data.popularity > 0])
    assert model.dtype == package.load(study).dtype == dtype
    for flags, expected in (([], dtype), (["--dtype", "float32", "--no-new-users"], "float32")):
        embscale("refit", study, "--out", tmp_path / expected, *flags)
        assert np.load(tmp_path / expected / "items.npy").dtype == expected
        assert (tmp_path / expected / "new_users.npz").exists() == (not flags)


def test_a_cell_is_selected_by_any_setting_and_named(tmp_path, embscale, capsys):
    sweep = "model=bpr", "model.dim=4", "trainer.max_epochs=8", "logger=none", "protocol.batch_size=128", *TINY[:3]
    (plain,) = train_in_process(tmp_path, *sweep, "protocol.lr=1e-6")
    drops = train_in_process(tmp_path, *sweep, "loss=drop", "protocol.lr=0.05,0.02")
    best = max(plain, *drops, key=lambda record: record.metrics["valid_ndcg@20"])
    assert best is not plain
    assert package.load(tmp_path).cell == package.load(tmp_path, model="bpr", loss="drop").cell == best.id
    capsys.readouterr()
    assert package.load(tmp_path, model="bpr", dim=4).cell == plain.id
    assert plain.id in capsys.readouterr().err
    for record in drops:
        rate = record.config.protocol.lr
        model = package.load(tmp_path, f"protocol.lr={rate}", "model.dim=4", model="bpr")
        assert (model.cell, "loss=drop" in repr(model)) == (record.id, True)
        assert record.id in embscale(
            "similar", tmp_path, "--item", 1, "--loss", "drop", "--setting", f"protocol.lr={rate}"
        )
    for arguments, keywords, message in [
        (["protocol.lr=3"], {}, "protocol.lr=3; there are 0.02, 0.05, 1e-06"),
        ([], {"width": 4}, "width is not a setting"),
        ([], {"dim": 4.5}, "dim must be an integer"),
        ([], {"dim": 3}, "--dim 3; there are 4"),
        (["bpr"], {}, "KEY=VALUE"),
    ]:
        with pytest.raises(package.UserError, match=message):
            package.load(tmp_path, *arguments, **keywords)


def test_a_study_of_several_datasets_needs_the_name_of_one(study, embscale, tmp_path):
    train_in_process(both := shutil.copytree(study.path, tmp_path / "both"), *TINY, "model=svd", "logger=none")
    assert "--dataset with one of clicks, synthetic" in embscale("recommend", both, "--user", "007", expect=2)
    assert "rank" in embscale("recommend", both, "--user", "007", "--dataset", "clicks")


def test_caveats_are_printed_and_an_unfinished_search_is_not_shipped(embscale, tmp_path):
    study, model = shutil.copytree(FORMAT_1 / "study", tmp_path / "study"), tmp_path / "model"
    for command in (["export", "--out", model], ["recommend", "--user", 101], ["similar", "--item", "sku3"]):
        assert "A simple baseline beats it" in embscale(command[0], study, *command[1:])
    shutil.rmtree(model)
    (remaining,), (untrained,) = (list(study.glob(f"cells/distilled-{dim}-*")) for dim in (4, 8))
    shutil.rmtree(untrained)
    for command in ("refit", "export"):
        assert f"--cell {remaining.name}" in embscale(command, study, "--out", model, expect=2)
    assert not model.exists()
    assert "choose" in package.load(study).artifact.warnings[0]
    embscale("export", study, "--cell", remaining.name, "--out", model)


def test_solvers_are_refitted_and_dot_product_models_served_without_torch(study, tmp_path):
    model = str(tmp_path / "model")
    commands = [
        ["export", str(study.path), "--model", "lightgcn", "--out", model],
        ["refit", str(study.path), "--model", "svd", "--out", model, "--force"],
        ["recommend", model, "--item", "=i3"],
        ["recommend", model, "--all", "--out", str(tmp_path / "top.csv")],
    ]
    script = "import sys; from embscale.cli import main; assert not any(map(main, {})); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script.format(commands)], text=True).split()
    assert "embscale.production.refit" in modules
    assert "torch" not in modules
    commands = [["recommend", model, "--user", "007"], ["similar", model, "--item", "=i3"]]
    modules = subprocess.check_output([sys.executable, "-c", script.format(commands)], text=True).split()
    assert {"torch", "numba", "scipy", "pandas", "pyarrow", "embscale.training"}.isdisjoint(modules)

"""The built-in models under a stock Trainer, with no study and no launcher.

As a program, given a directory, this trains every model under torch's DDP and stores the results there.
"""

import runpy
import subprocess
import sys
from functools import cache
from pathlib import Path

import hydra
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint

import embscale
from embscale.config.options import CONFIG_DIRECTORY, load_option
from embscale.runtime.errors import UserError
from tests.support import MODELS, ROOT, TINY, train_in_process

compose_config = cache(embscale.compose_config)
DDP_LOSSES = dict(zip(MODELS, ["truncated", "default", "reweighted", "drop", "bpr"], strict=False))


def build_model(*overrides):
    config = compose_config(*TINY, "model.dim=6", *overrides)
    datamodule = hydra.utils.instantiate(config.dataset)
    return embscale.build_model(config, datamodule), datamodule


def build_trainer(**arguments):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return pl.Trainer(**quiet | {"max_epochs": 2, "enable_checkpointing": "callbacks" in arguments} | arguments)


def fit_and_test(*overrides, **arguments):
    """Return the weights and the test metrics after training."""
    (model, datamodule), trainer = build_model(*overrides), build_trainer(**arguments)
    trainer.fit(model, datamodule)
    (metrics,) = trainer.test(model, datamodule, verbose=False)
    return model.state_dict(), metrics


@pytest.mark.usefixtures("examples")
def test_the_manuals_example_runs():
    names = runpy.run_path("own_trainer.py")
    assert type(names["model"]).__name__ == "SGL"
    assert names["trainer"].callback_metrics["test_ndcg@20"] > 0
    (checkpoint,) = Path("lightning_logs").glob("*/checkpoints/*.ckpt")
    assert torch.load(checkpoint, weights_only=True)["state_dict"]["declared_weights.embedding"].shape[1] == 16


def test_every_dataset_config_instantiates_a_datamodule():
    paths = (CONFIG_DIRECTORY / "dataset").glob("*.yaml")
    for name in sorted({path.stem for path in paths} - {"file"}):
        assert isinstance(hydra.utils.instantiate(load_option("dataset", name)), pl.LightningDataModule)


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "neumf")) for name in MODELS])
def test_resuming_from_a_checkpoint_changes_no_number(name, tmp_path):
    callbacks = [
        ModelCheckpoint(tmp_path, "epoch-{epoch}", save_top_k=-1, auto_insert_metric_name=False),
        ModelCheckpoint(tmp_path, "step-{step}", save_top_k=-1, every_n_train_steps=3, auto_insert_metric_name=False),
    ]
    weights, metrics = fit_and_test(f"model={name}", callbacks=callbacks)
    for checkpoint in ("epoch-0.ckpt", "step-3.ckpt"):
        model, datamodule = build_model(f"model={name}")
        build_trainer().fit(model, datamodule, ckpt_path=tmp_path / checkpoint)
        torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    loaded = build_trainer().test(*build_model(f"model={name}"), ckpt_path=tmp_path / "epoch-1.ckpt", verbose=False)
    assert loaded == [metrics]


def test_the_results_are_the_launchers(tmp_path):
    overrides = "model=neumf", "noise.ratio=0.1", "protocol.negatives=2", "seed=3"
    (record,) = train_in_process(tmp_path, *TINY, "model.dim=6", *overrides, "trainer.max_epochs=1", "logger=none")
    (model, datamodule), trainer = build_model(*overrides), build_trainer(max_epochs=1)
    trainer.validate(model, datamodule, verbose=False)  # in inference mode, which must not affect what follows
    trainer.fit(model, datamodule)
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(record.history["loss"][0])
    (metrics,) = trainer.test(model, datamodule, verbose=False)
    assert metrics == pytest.approx({name: record.metrics[name] for name in metrics}, abs=1e-6)


def test_the_trainers_precision_applies():
    (single, _), (double, _) = (fit_and_test("model=sgl", precision=precision) for precision in ("32-true", "64-true"))
    assert {weight.dtype for weight in double.values()} == {torch.float64}
    torch.testing.assert_close(single, double, check_dtype=False, rtol=0, atol=1e-3)


def test_a_datamodule_of_another_split_is_refused():
    with pytest.raises(UserError, match="another split"):
        build_trainer().fit(build_model()[0], build_model("dataset.split_seed=5")[1])


def test_a_solver_is_refused():
    with pytest.raises(UserError, match="svd is a solver"):
        build_model("model=svd")


@pytest.mark.slow
def test_torchs_ddp_gives_one_devices_results(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    subprocess.run([sys.executable, __file__, tmp_path], check=True, timeout=600)
    for name, loss in DDP_LOSSES.items():
        weights, metrics = fit_and_test(f"model={name}", f"loss={loss}")
        actual_weights, actual_metrics = torch.load(tmp_path / f"{name}.pt")
        torch.testing.assert_close(actual_weights, weights, rtol=0, atol=1e-3)
        assert actual_metrics == pytest.approx(metrics, abs=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_gpu_gives_the_cpus_results(name):
    overrides = f"model={name}", "loss=reweighted", "protocol.negatives=2", "protocol.l2=0.01"
    expected = fit_and_test(*overrides, gradient_clip_val=1.0)
    weights, metrics = fit_and_test(*overrides, gradient_clip_val=1.0, accelerator="gpu", devices=1)
    torch.testing.assert_close(weights, expected[0], rtol=0, atol=1e-2)
    assert metrics == pytest.approx(expected[1], abs=0.02)
    for precision in ("bf16-mixed", "16-mixed"):
        mixed = fit_and_test(*overrides, gradient_clip_val=1.0, accelerator="gpu", devices=1, precision=precision)
        assert mixed[1]["test_ndcg@20"] == pytest.approx(metrics["test_ndcg@20"], abs=0.05)


if __name__ == "__main__":
    for model_name, loss_name in DDP_LOSSES.items():
        results = fit_and_test(f"model={model_name}", f"loss={loss_name}", strategy="ddp", devices=2)
        if torch.distributed.get_rank() == 0:
            torch.save(results, Path(sys.argv[1]) / f"{model_name}.pt")

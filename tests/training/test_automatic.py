"""Cells under Lightning's automatic optimization: the same results as the fused step, and Lightning's features."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback

from embscale.models.module import RecommenderModule
from embscale.study.store import Study
from embscale.training.fitting import fit_model, load_fitted_model
from embscale.training.plans import FixedEpochs
from embscale.training.worker_env import WorkerEnv
from tests.support import MODELS, TINY, prepare_cells, read_wandb_runs, train_in_process

CELL = *TINY, "model.dim=6", "logger=none"
OBSERVER = f"+callbacks.observer._target_={__name__}.Observer"


class Observer(Callback):
    """Records what Lightning's hooks see, in class attributes."""

    calls, steps, gradient_norms, rates = Counter(), [], [], []

    def on_fit_start(self, trainer, module):
        for collection in (self.calls, self.steps, self.gradient_norms, self.rates):
            collection.clear()

    def on_train_epoch_start(self, trainer, module):
        self.rates.append(trainer.optimizers[0].param_groups[0]["lr"])

    def on_before_backward(self, trainer, module, loss):
        self.calls["before_backward"] += 1
        self.steps.append(module.global_step)
        module.log("probe", float(module.global_step))

    def on_after_backward(self, trainer, module):
        self.calls["after_backward"] += 1

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.calls["before_optimizer_step"] += 1

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.gradient_norms.append(
            torch.nn.utils.get_total_norm([weight.grad for weight in module.parameters()]).item()
        )


def count_batches(record):
    return -(-record.data.train // 128)


def test_fused_and_automatic_cells_have_the_same_results(tmp_path):
    sweep = *CELL, f"model={','.join(MODELS)}", "trainer.max_epochs=2", "protocol.l2=0.01", "noise.ratio=0.1"
    records = train_in_process(tmp_path, *sweep, "trainer.fused_step=auto,false")
    assert len(records) == 2 * len(MODELS)
    for fused, automatic in zip(records[::2], records[1::2], strict=True):
        assert (fused.optimization, automatic.optimization) == ("fused", "automatic")
        assert automatic.optimization_reason == "trainer.fused_step=false"
        assert automatic.history["loss"] == pytest.approx(fused.history["loss"], rel=1e-5)
        assert automatic.metrics == pytest.approx(fused.metrics, abs=1e-6)
        assert automatic.fit == pytest.approx(fused.fit, abs=1e-3)
        vectors = [load_fitted_model(Study.open(tmp_path), record).vectors for record in (fused, automatic)]
        np.testing.assert_allclose(*map(np.vstack, vectors), atol=1e-4)


def test_every_hook_fires_at_every_step_and_clipping_applies(tmp_path):
    (record,) = train_in_process(tmp_path, *CELL, OBSERVER, "trainer.max_epochs=2", "trainer.gradient_clip_val=0.001")
    step_count = 2 * count_batches(record)
    assert list(Observer.calls.values()) == [step_count] * 3
    assert Observer.steps == list(range(step_count))
    assert Observer.gradient_norms == pytest.approx([0.001] * step_count, rel=1e-3)


def test_batches_can_be_limited_and_accumulated(tmp_path):
    arguments = "trainer.max_epochs=2", "trainer.limit_train_batches=4", "trainer.accumulate_grad_batches=2"
    (record,) = train_in_process(tmp_path, *CELL, OBSERVER, *arguments)
    assert Observer.steps == [0, 0, 1, 1, 2, 2, 3, 3]
    assert record.history["loss"][0] == pytest.approx(np.log(2), abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "epochs", "validated_epochs", "stop_reason"),
    [
        ("max_epochs=5 check_val_every_n_epoch=2", 5, [2, 4, 5], "max_epochs"),
        ("max_epochs=9 check_val_every_n_epoch=4 max_steps=7", 2, [2], "max_steps"),
        ("fast_dev_run=true", 1, None, "max_epochs"),
    ],
)
def test_the_last_epoch_is_always_validated(tmp_path, arguments, epochs, validated_epochs, stop_reason):
    (record,) = train_in_process(tmp_path, *CELL, *(f"trainer.{argument}" for argument in arguments.split()))
    assert (record.epochs, record.history.get("epoch"), record.stop_reason) == (epochs, validated_epochs, stop_reason)
    assert record.metrics["valid_ndcg@20"] == max(record.history["valid_ndcg@20"])


def test_mixed_precision_changes_the_rounding_only(tmp_path):
    sweep = *CELL, "model=neumf,sgl", "trainer.max_epochs=1", "trainer.gradient_clip_val=1000"
    records = train_in_process(tmp_path, *sweep, "trainer.precision=float32,bf16-mixed")
    (neumf, neumf_mixed), (sgl, sgl_mixed) = np.reshape([record.history["loss"][0] for record in records], (2, 2))
    assert neumf_mixed != neumf
    assert [neumf_mixed, sgl_mixed] == pytest.approx([neumf, sgl], rel=0.01)


def test_the_profiler_writes_into_the_cells_directory(tmp_path):
    (record,) = train_in_process(tmp_path, *CELL, "trainer.max_epochs=1", "trainer.profiler=simple")
    assert "training_step" in (Study.open(tmp_path).get_cell_directory(record.id).path / "fit-profile.txt").read_text()


def test_each_optimizer_trains_differently(tmp_path):
    records = train_in_process(tmp_path, *CELL, "trainer.max_epochs=1", "optimizer=adam,adamw,sgd,adagrad")
    assert len({record.history["loss"][0] for record in records}) == 4


def test_the_cosine_scheduler_steps_once_per_epoch(tmp_path):
    (record,) = train_in_process(tmp_path, *CELL, OBSERVER, "trainer.max_epochs=4", "scheduler=cosine")
    assert record.history["lr"] == Observer.rates == pytest.approx(0.01 + 0.01 * np.cos(np.arange(4) * np.pi / 4))


def test_a_refit_replays_the_rates_of_a_plateau_scheduler(tmp_path, monkeypatch):
    sweep = *CELL, "trainer.max_epochs=5", "scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=10"
    ((cell,), (record,)) = prepare_cells(tmp_path, *sweep), train_in_process(tmp_path, *sweep)
    rates = []
    monkeypatch.setattr(
        RecommenderModule, "on_train_epoch_start", lambda model: rates.append(model.optimizers().param_groups[0]["lr"])
    )
    fit_model(cell, cell.study.load_dataset(cell.data.fingerprint), WorkerEnv(1), FixedEpochs(5, record.history))
    assert rates == pytest.approx(record.history["lr"])
    assert rates == pytest.approx([0.02, 0.02, 0.01, 0.005, 0.0025])


@pytest.mark.parametrize("logger", ["csv", "wandb"])
def test_what_is_logged_at_each_step_reaches_the_logger(tmp_path, logger):
    (record,) = train_in_process(tmp_path, *CELL[:-1], OBSERVER, "trainer.max_epochs=2", f"logger={logger}")
    if logger == "csv":
        table = pd.read_csv(*Path(tmp_path).glob("cells/*/csv/*/metrics.csv"))
    else:
        table = pd.DataFrame(read_wandb_runs(tmp_path)[0]["history"])
    assert table["probe"].dropna().tolist() == list(range(2 * count_batches(record)))
    assert table["train_loss"].dropna().tolist() == pytest.approx(record.history["loss"])
    assert table["valid_ndcg@20"].dropna().tolist() == pytest.approx(record.history["valid_ndcg@20"])
    assert table["test_recall@5"].dropna().tolist() == pytest.approx([record.metrics["test_recall@5"]])


def test_the_logger_gets_the_same_validation_rows_with_and_without_a_callback(tmp_path):
    tables = []
    for name, callbacks in (("observed", [OBSERVER]), ("unobserved", [])):
        settings = *CELL[:-1], *callbacks, "trainer.fused_step=false", "trainer.max_epochs=2", "logger=csv"
        train_in_process(tmp_path / name, *settings)
        table = pd.read_csv(*(tmp_path / name).glob("cells/*/csv/*/metrics.csv"))
        tables.append(table.filter(regex="valid_|step|epoch").dropna().reset_index(drop=True))
    assert len(tables[0]) == 2
    pd.testing.assert_frame_equal(*tables, check_dtype=False)

"""An interrupted cell ends with exactly the numbers of an uninterrupted one."""

import itertools
from unittest import mock

import pytest
import torch

from embscale.training import checkpoints, loop, shards
from embscale.training.fused.learner import FusedLearner
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv
from tests.support import (
    MODELS,
    TINY,
    edit_example,
    get_deterministic_fields,
    interrupt_cell,
    prepare_cells,
    train_in_process,
)

pytestmark = pytest.mark.slow

CELL = "logger=none", "model.dim=5"
ALWAYS_SAVE = "trainer.checkpoint_seconds=0"
SPARSE = "dataset.tastes.users=60", "dataset.tastes.items=300", "dataset.tastes.per_user=4", "protocol.batch_size=8"
EARLY_STOPPING = (
    "+callbacks.stop._target_=pytorch_lightning.callbacks.EarlyStopping",
    *("+callbacks.stop.monitor=train_loss", "+callbacks.stop.mode=max"),
)


def assert_resumes_exactly(directory, settings, batch_count, config_dir=None):
    """Interrupt the cell of `settings` after every `batch_count` batches, and compare it with an uninterrupted one."""
    (expected,) = train_in_process(directory / "whole", *settings, *CELL, config_dir=config_dir)
    (cell,), starts = prepare_cells(directory / "interrupted", *settings, *CELL, ALWAYS_SAVE, config_dir=config_dir), []
    while not cell.is_finished(cell.directory.read_record()):
        starts.append(interrupt_cell(cell, batch_count))
        assert all(earlier < later for earlier, later in itertools.pairwise(starts))
    assert len(starts) > 2
    assert get_deterministic_fields(cell.directory.read_record()) == get_deterministic_fields(expected)
    assert not cell.directory.checkpoint.exists()


@pytest.fixture(autouse=True)
def _short_iterations(monkeypatch):
    monkeypatch.setattr(loop, "_ITERATION_SECONDS", 0.002)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("data", "batch_count"),
    [pytest.param(TINY, 7, marks=pytest.mark.slow, id="dense"), pytest.param(SPARSE, 19, id="deferred")],
)
def test_resuming_the_fused_step_changes_no_number(name, data, batch_count, tmp_path):
    settings = *data, f"model={name}", "trainer.max_epochs=3", "loss=drop", "protocol=scaled", "noise.ratio=0.1"
    assert_resumes_exactly(tmp_path, settings, batch_count)


@pytest.mark.parametrize(
    "settings",
    [
        ("model=sgl", "scheduler=plateau", "scheduler.patience=0", "+scheduler.threshold=10", "loss=truncated"),
        ("model=neumf", "optimizer=adagrad", "trainer.accumulate_grad_batches=2", "trainer.limit_train_batches=5"),
        ("scheduler=cosine", "scheduler.interval=step", "trainer.check_val_every_n_epoch=2", "trainer.max_steps=19"),
        EARLY_STOPPING,
    ],
    ids=["plateau", "accumulation", "max_steps", "callback"],
)
def test_resuming_automatic_optimization_changes_no_number(settings, tmp_path):
    assert_resumes_exactly(tmp_path, (*TINY, "trainer.max_epochs=5", *settings), 8)


@pytest.mark.usefixtures("examples")
def test_resuming_a_users_model_with_dropout_changes_no_number(tmp_path):
    edit_example("cosine.py", "users[batch.users]", "F.dropout(users[batch.users])")
    assert_resumes_exactly(tmp_path, (*TINY, "model=cosine", "trainer.max_epochs=3"), 7, "mine")


@pytest.mark.usefixtures("examples")
def test_a_users_model_resumes_from_the_earlier_checkpoint_format():
    settings = *TINY, *CELL, ALWAYS_SAVE, "model=cosine", "trainer.max_epochs=3"
    (cell,) = prepare_cells("interrupted", *settings, config_dir="mine")
    interrupt_cell(cell, 8)
    saved = torch.load(path := next(cell.directory.checkpoint.glob("*/0.pt")))
    state = {key: saved["state"][key] for key in ("steps", "loss_sum", "progress", "callbacks")}
    del state["progress"]["epochs"]
    tensors = {kind: [piece[kind] for piece in saved["pieces"]] for kind in ("value", "best")}
    torch.save({"shards": 1, "state": state, "optimizer": saved["state"]["optimizers"][0], **tensors}, path)
    assert interrupt_cell(cell) == 8
    (expected,) = train_in_process("whole", *settings, config_dir="mine")
    assert get_deterministic_fields(cell.directory.read_record()) == get_deterministic_fields(expected)


def test_automatic_optimization_resumes_a_checkpoint_of_the_fused_step(tmp_path):
    settings = *SPARSE, *CELL, ALWAYS_SAVE, "model=neumf", "trainer.max_epochs=2"
    interrupt_cell(*prepare_cells(tmp_path / "interrupted", *settings), 45)
    (cell,) = prepare_cells(tmp_path / "interrupted", *settings, "trainer.detect_anomaly=true")
    assert 40 < interrupt_cell(cell) <= 45
    record, (expected,) = (
        cell.directory.read_record(),
        train_in_process(tmp_path / "whole", *settings[:-3], *settings[-2:]),
    )
    assert record.optimization == "automatic"
    assert record.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-5)
    assert record.spectrum.values == pytest.approx(expected.spectrum.values, rel=1e-4)


@pytest.mark.parametrize("is_truncated", [True, False])
def test_a_damaged_checkpoint_restarts_the_cell(tmp_path, is_truncated):
    settings = *TINY, *CELL, ALWAYS_SAVE, "trainer.max_epochs=2"
    (cell,) = prepare_cells(tmp_path / "interrupted", *settings)
    interrupt_cell(cell, 7)
    (file,) = cell.directory.checkpoint.glob("*/*.pt")
    saved, content = torch.load(file, weights_only=True), file.read_bytes()
    assert saved["state"]["steps"] > 0
    values = saved["pieces"][0]["value"].numpy().tobytes()
    file.write_bytes(content[:-200] if is_truncated else content.replace(values, bytes(len(values))))
    assert interrupt_cell(cell) == 0
    (expected,) = train_in_process(tmp_path / "whole", *settings)
    assert get_deterministic_fields(cell.directory.read_record()) == get_deterministic_fields(expected)


def test_checkpoints_take_under_a_twentieth_of_the_time(tmp_path, monkeypatch):
    """On a fake clock, with steps of a minute and a disk that takes twelve seconds."""
    elapsed = {"steps": 0, "saving": 0}

    def add_duration(seconds, activity, function):
        return lambda *arguments: elapsed.update({activity: elapsed[activity] + seconds}) or function(*arguments)

    monkeypatch.setattr(loop, "_ITERATION_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "time", mock.Mock(monotonic=lambda: sum(elapsed.values())))
    monkeypatch.setattr(FusedLearner, "step", add_duration(60, "steps", FusedLearner.step))
    monkeypatch.setattr(shards, "write_shards", add_duration(12, "saving", shards.write_shards))
    (cell,) = prepare_cells(tmp_path, *TINY, *CELL, "trainer.max_epochs=10", "trainer.keep_weights=none")
    run_cell(cell, WorkerEnv(threads=1))
    assert 0.02 < elapsed["saving"] / elapsed["steps"] < 0.05

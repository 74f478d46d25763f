"""When a cell saves: early at first, and immediately when it is preempted."""

import signal

import pytest

from embscale.training import checkpoints, loop, shards
from embscale.training.fused.learner import FusedLearner
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv
from tests.support import TINY, get_deterministic_fields, prepare_cells, train_in_process

CELL = *TINY, "logger=none", "model.dim=5", "trainer.max_epochs=4", "trainer.keep_weights=none"


@pytest.fixture
def before_steps(monkeypatch):
    """Have a function called with the number of each step, each in its own iteration of Lightning's loop."""
    step = FusedLearner.step
    monkeypatch.setattr(loop, "_ITERATION_SECONDS", 0)
    yield lambda hook: monkeypatch.setattr(
        FusedLearner, "step", lambda self, ids: (hook(self.steps), step(self, ids))[1]
    )
    checkpoints.PREEMPTION_EVENT.clear()


def test_preemption_stops_a_cell_at_a_checkpoint_from_which_it_resumes(tmp_path, before_steps):
    (whole,), (cell,) = train_in_process(tmp_path / "whole", *CELL), prepare_cells(tmp_path / "cut", *CELL)
    seen = []
    before_steps(lambda step: seen.append(step) or (step == 6 and checkpoints.PREEMPTION_EVENT.set()))
    with pytest.raises(checkpoints.Preempted):
        run_cell(cell, WorkerEnv(threads=1))
    assert (seen[-1], cell.directory.read_record().status) == (6, "incomplete")
    checkpoints.PREEMPTION_EVENT.clear()
    run_cell(cell, WorkerEnv(threads=1))
    assert seen == list(range(len(seen)))
    assert get_deterministic_fields(cell.directory.read_record()) == get_deterministic_fields(whole)


def test_the_first_checkpoint_of_the_widest_cell_comes_within_ten_minutes(tmp_path, monkeypatch, before_steps):
    """On a fake clock, with steps of a minute and a disk that is expected to take hours."""
    steps, saved_at, write = [], [], shards.write_shards
    before_steps(steps.append)
    monkeypatch.setattr(checkpoints, "_ASSUMED_DISK_SPEED", 1)
    monkeypatch.setattr(checkpoints, "time", type("Clock", (), {"monotonic": lambda: 60 * len(steps)}))
    monkeypatch.setattr(shards, "write_shards", lambda *arguments: saved_at.append(len(steps)) or write(*arguments))
    train_in_process(tmp_path, *CELL)
    assert saved_at[0] == 10


def test_training_leaves_sigterm_to_the_launcher(tmp_path, before_steps):
    handlers = set()
    before_steps(lambda _: handlers.add(signal.getsignal(signal.SIGTERM)))
    train_in_process(tmp_path, *CELL)
    assert handlers == {signal.getsignal(signal.SIGTERM)}

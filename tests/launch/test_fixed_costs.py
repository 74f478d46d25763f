"""Work that cells share is done once per launch, with the same result as doing it for each cell."""

import pickle
import subprocess
import sys
from unittest import mock

import pytest
from hydra import compose as hydra_compose
from hydra import initialize_config_dir
from omegaconf import OmegaConf

from embscale.config.jobs import compose_jobs, validate_config
from embscale.config.options import CONFIG_DIRECTORY
from embscale.launch import pool, sweep
from embscale.launch.planning import plan_sweep
from embscale.ranking.evaluation import Evaluation
from embscale.study.directory import CellDirectory
from embscale.study.record import TEST, VALID
from embscale.training import measurement
from tests.support import TINY, InProcessExecutor, prepare_cells, train_in_process

pytestmark = pytest.mark.slow

SHORT = *TINY, "trainer.max_epochs=1", "logger=none"


def spy_on_method(owner, method):
    return mock.patch.object(owner, method, autospec=True, side_effect=getattr(owner, method))


def test_jobs_share_a_template_and_are_what_hydra_composes():
    sweep = "model=neumf", "embedding_dim=2,4", "model.hidden=[8],[6,3]", "seed=${embedding_dim},1", "loss=default,drop"
    with mock.patch.object(OmegaConf, "create", wraps=OmegaConf.create) as create:
        jobs = compose_jobs(sweep)
    assert sum(isinstance(call.args[0], dict) and "seed" in call.args[0] for call in create.mock_calls if call.args) < 8
    assert len(jobs) == 16
    with initialize_config_dir(str(CONFIG_DIRECTORY), version_base="1.3"):
        for job in jobs[::3]:
            assert job.config == validate_config(hydra_compose("config", list(job.overrides)))


def test_no_worker_starts_without_a_task(tmp_path, embscale, monkeypatch):
    train_in_process(tmp_path, *SHORT, "seed=1,2")
    monkeypatch.setattr(pool.Machine, "detect_local", lambda: pool.Machine(8, 2**34))
    monkeypatch.setattr("embscale.launch.summary.write_figures", lambda *_: None)
    with mock.patch.object(pool, "Worker") as worker:
        embscale("train", "seed=2,1", *SHORT, f"study={tmp_path}")
        assert worker.call_count == 0
        worker().receive_message = lambda: [cell.config for cell in worker.return_value.send_task.call_args.args[1]]
        worker.reset_mock()
        embscale("plan", "seed=range(9)", *SHORT, f"study={tmp_path}")
        assert worker.call_count == 1


class InstantExecutor(InProcessExecutor):
    """Finishes each cell immediately, with a score derived from its seed."""

    def iter_events(self):
        for cell in self._waiting:
            cell.directory.weights.mkdir()
            cell.record_status("done", metrics=dict.fromkeys((VALID, TEST), cell.config.seed * 7 % 30 / 30))
            yield cell.directory.read_record()


@pytest.mark.parametrize(("keep", "kept"), [("best", [17]), ("all", list(range(30)))])
def test_the_end_of_a_cell_costs_the_same_however_many_seeds_have_ended(tmp_path, keep, kept):
    planned = plan_sweep(
        compose_jobs([*SHORT, "seed=range(30)", f"trainer.keep_weights={keep}", f"study={tmp_path}"]), InstantExecutor()
    )
    sweep.prepare_study(planned)
    with spy_on_method(CellDirectory, "__init__") as constructor:
        sweep.run_missing_cells(planned, InstantExecutor())
    assert constructor.call_count < 8 * 30
    assert [cell.config.seed for cell in planned.cells if cell.directory.weights.exists()] == kept


def test_popularity_is_ranked_once_for_the_cells_that_share_it(tmp_path, monkeypatch):
    class NonCachingDict(dict):
        def __contains__(self, key):
            return False

    sweep = *SHORT, "model.dim=2", "seed=1,2", "noise.ratio=0,0.3", "protocol.valid_users=null,9"
    monkeypatch.setattr(measurement, "_popularity_cache", {})
    with spy_on_method(Evaluation, "build_popularity_scorer") as ranked:
        records = train_in_process(tmp_path / "once", *sweep)
    assert (len(records), ranked.call_count) == (8, 2 * 6)  # six distinct cases, each on validation and on test
    monkeypatch.setattr(measurement, "_popularity_cache", NonCachingDict())
    assert [r.popular for r in records] == [r.popular for r in train_in_process(tmp_path / "each", *sweep)]


def test_a_solvers_cell_loads_no_lightning(tmp_path):
    script = (
        "import pickle, sys\n"
        "from embscale.inspection.cells import inspect_cells\n"
        "from embscale.training import run, worker_env\n"
        "inspect_cells([cell := pickle.load(sys.stdin.buffer)])\n"
        "print(run.run_cell(cell, worker_env.WorkerEnv(1)), 'lightning_fabric' in sys.modules)"
    )
    (cell,) = prepare_cells(tmp_path, *SHORT, "model=svd", "model.dim=2")
    assert subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(cell)) == b"trained False\n"

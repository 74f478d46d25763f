import json
import math
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from pytorch_lightning import Callback

from embscale import tracking
from embscale.config.schema import LoggerConfig
from embscale.runtime.errors import UserError
from embscale.study.store import Study
from embscale.tracking import account, offline
from embscale.tracking.client import import_wandb
from embscale.training.run import run_cell
from embscale.training.worker_env import WorkerEnv
from tests.support import ROOT, TINY, prepare_cells, read_results, read_wandb_runs, run_training, train_in_process
from tests.tracking.wandb_server import GROUP_ENTITY, OPEN_ENTITY, USER, run_server

LOGGER = LoggerConfig(name="wandb", project="widths")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Yield a fake W&B server that this process is logged in to, and afterwards assert that it got no private data."""
    import_wandb().teardown()
    with run_server() as server:
        for name, value in server.get_environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        monkeypatch.chdir(tmp_path)  # where `wandb sync` writes its logs
        yield server
        import_wandb().teardown()
    assert_no_private_data(server, tmp_path)


def assert_no_private_data(server, directory):
    """Assert that each request has a known type and known fields, and names no path, host or id from the data."""
    read_operations = {
        "Viewer",
        "GetViewer",
        "GetProject",
        "ServerFeatures",
        "ServerFeaturesQuery",
        "RunResumeStatus",
        "RunStoppedStatus",
    }
    run_fields = {"id", "name", "project", "entity", "groupName", "displayName", "jobType", "config", "program"}
    for request in server.requests:
        operation, body = request["operation"], request["body"]
        assert request["Host"] == server.url.removeprefix("http://")
        assert operation in read_operations | {"UpsertBucket", "CreateRunFiles", "upload", "file_stream", "UpsertView2"}
        if operation == "UpsertBucket":
            assert {key for key, value in body["variables"].items() if value} <= run_fields
            assert body["variables"]["program"] in ("embscale", "-m wandb.__main__", None)
            client_info = json.loads(body["variables"]["config"])["_wandb"]["value"]
            assert {*client_info} <= {"cli_version", "python_version", "t", "m"}
        elif operation == "upload":
            assert Path(request["path"]).name in ("config.yaml", "wandb-summary.json")
        elif operation == "file_stream":
            assert {*body.get("files", ())} <= {"wandb-history.jsonl", "wandb-summary.json"}
    sent = json.dumps([request | {"path": ""} for request in server.requests])
    for private in (directory, ROOT, sys.prefix, Path.home(), "secret"):
        assert str(private) not in sent
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", sent)


def write_secret_data(directory):
    rows = (f"secret-user-{n % 9},secret-item-{n % 23},secret-kind\n" for n in range(90))
    (path := directory / "clicks.csv").write_text("user,item,kind\n" + "".join(rows))
    return "dataset=file", f"dataset.path={path}", "dataset.where=kind=secret-kind"


def log_run(study, run_id, logger=LOGGER):
    run = tracking.WandbRun(logger, study, run_id, name=run_id)
    for step in (1, 2):
        run.log_metrics({"epoch": step}, step)
    run.finish({"status": "done"})


def run_printed_command(output, **env):
    """Run the upload command in `output` without the virtual environment on the PATH."""
    (command,) = re.findall(r"To upload:\n  (.*)", output)
    done = subprocess.run(shlex.split(command), env=os.environ | {"PATH": ""} | env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class FaultyCallback(Callback):
    """Logs the global step at every batch, and raises in the third epoch while `is_armed`."""

    is_armed = False

    def on_train_batch_end(self, trainer, module, *_):
        module.log("custom", float(trainer.global_step))
        if self.is_armed and trainer.current_epoch == 2:
            raise RuntimeError("injected fault")


def select_epoch_rows(history):
    return [row for row in history if "epoch" in row]


def test_a_run_per_cell_grouped_by_curve_and_free_of_ids(tmp_path):
    records = train_in_process(
        tmp_path, *write_secret_data(tmp_path), "model=bpr,lightgcn", "model.dim=2,4", "trainer.max_epochs=2"
    )
    runs = {run["run"].run_id: run for run in read_wandb_runs(tmp_path)}
    assert len(runs) == 4
    assert len({(record.curve, runs[record.run_id]["run"].run_group) for record in records}) == 2
    assert len({run["run"].run_group for run in runs.values()}) == 2
    for record in records:
        run = runs[record.run_id]
        assert [row["epoch/valid_ndcg@20"] for row in select_epoch_rows(run["history"])] == record.history[
            "valid_ndcg@20"
        ]
        assert run["summary"]["test_ndcg@20"] == record.metrics["test_ndcg@20"]
        assert {item.key: json.loads(item.value_json) for item in run["run"].config.update}["dim"] == record.dim
        assert b"secret" not in run["bytes"]
        assert str(tmp_path).encode() not in run["bytes"]


def test_online_a_cell_sends_its_settings_and_metrics(server, tmp_path):
    (record,) = train_in_process(
        tmp_path, *write_secret_data(tmp_path), "trainer.max_epochs=3", f"logger.entity={GROUP_ENTITY}"
    )
    ((run_id, run),) = server.runs.items()
    assert (run_id, run["entity"], run["project"], run["exitcode"]) == (record.run_id, GROUP_ENTITY, "embscale", 0)
    assert [row["epoch/valid_ndcg@20"] for row in select_epoch_rows(server.get_history(run_id))] == record.history[
        "valid_ndcg@20"
    ]
    assert server.get_summary(run_id).items() >= (record.metrics | {"status": "done"}).items()
    config = server.get_config(run_id)
    assert config.items() >= {"dataset": "clicks", "dim": record.dim, "trainer_max_epochs": 3}.items()
    (uploaded,) = (request["body"] for request in server.requests if request["path"].endswith("config.yaml"))
    assert {*yaml.safe_load(uploaded)} == {*config}
    assert tracking.get_sync_warning(tmp_path, [run_id]) == ""


def test_no_path_and_no_argument_of_a_datamodule_is_public():
    settings = {"model.features": "/home/me/items.npy", "model.files": ["~/a.npy"], "study": "x", "model.layers": 2}
    settings |= {"dataset.password": "secret", "dataset.k_core": 5}
    assert tracking.filter_public_settings(settings) == {"model.layers": 2, "dataset.k_core": 5}


@pytest.mark.parametrize("first", ["offline", "online", pytest.param("deleted", marks=pytest.mark.slow)])
def test_a_resumed_cell_is_one_run_with_everything_that_was_logged(first, tmp_path, monkeypatch, request):
    server = None if first == "offline" else request.getfixturevalue("server")
    callback = f"+callbacks.faulty._target_={__name__}.FaultyCallback", "trainer.log_every_n_steps=1"
    (cell,) = prepare_cells(tmp_path, *TINY, *callback, "trainer.max_epochs=5", "trainer.checkpoint_seconds=0")
    with monkeypatch.context() as patch:
        patch.setattr(FaultyCallback, "is_armed", True)
        assert run_cell(cell, WorkerEnv(1)) == "failed"
    if first == "deleted":
        server.delete_runs()
        monkeypatch.setattr("embscale.tracking.run.TIMEOUT_SECONDS", 3)  # for which the client retries
    assert run_cell(cell, WorkerEnv(1)) == "trained"
    (history,) = map(server.get_history, server.runs) if server else (r["history"] for r in read_wandb_runs(tmp_path))
    assert [row["epoch"] for row in select_epoch_rows(history)] == [1, 2, 3, 4, 5]
    step_count = 5 * math.ceil(cell.data.train / cell.workload.batch_size)
    logged = [(row["trainer/global_step"], row["custom"]) for row in history if "custom" in row]
    assert logged == [(step, step + 1) for step in range(step_count)]
    assert not list(tmp_path.glob("wandb/*.jsonl"))


def test_a_broken_client_fails_no_cell(tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.Run.log", lambda *_, **__: 1 / 0)
    assert train_in_process(tmp_path / "a", *TINY, "trainer.max_epochs=1")[0].status == "done"
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0)
    (record,) = train_in_process(tmp_path / "b", *TINY, "trainer.max_epochs=1")
    assert record.status == "done"
    assert tracking.get_sync_warning(tmp_path / "b", [record.run_id]) == "W&B logged nothing: division by zero"


@pytest.mark.parametrize(
    "name", ["lab/widths", "a:b", "50%", "a#1", "a?", "a\\b", "x" * 129], ids=lambda name: name[:9]
)
def test_a_name_that_wandb_would_reject_is_rejected_offline_too(name, tmp_path):
    with pytest.raises(import_wandb().errors.UsageError):
        import_wandb().Settings(project=name)
    for key in ("project", "entity"):
        with pytest.raises(UserError, match=f"{key} cannot be"):
            tracking.check_settings([LoggerConfig(name="wandb", **{key: name})], tmp_path)
    tracking.check_settings([LoggerConfig(name="wandb", project="Ünter bpr+drop " + "x" * 113)], tmp_path)


def test_only_a_definite_rejection_is_an_account_error(server, monkeypatch):
    assert [
        account.get_account_error("widths", entity) for entity in ("", USER, GROUP_ENTITY.upper(), OPEN_ENTITY)
    ] == [""] * 4
    assert account.get_account_error("widths", "lba").endswith(
        "no entity 'lba' that you belong to: choose from lab, me"
    )
    server.error_statuses = {"Viewer": 401}
    assert "API key" in account.get_account_error("widths", "")
    for operation in ("Viewer", "GetProject"):
        server.error_statuses = {operation: 403}
        with pytest.raises((ValueError, import_wandb().Error)):
            account.get_account_error("widths", "lba")
    import_wandb().teardown()
    monkeypatch.setenv("WANDB_MODE", "ofline")
    assert "mode" in account.get_account_error("widths", "")
    assert not server.runs


@pytest.mark.parametrize(
    ("operation", "status", "reason"),
    [
        ("file_stream", 403, "403 Forbidden"),
        pytest.param("UpsertBucket", 403, "not allowed", marks=pytest.mark.slow),
        pytest.param("UpsertBucket", 429, "rate limit", marks=pytest.mark.slow),
        pytest.param("file_stream", 429, "rate limit", marks=pytest.mark.slow),
    ],
)
def test_a_server_failure_pauses_uploads_and_loses_no_run(server, tmp_path, monkeypatch, operation, status, reason):
    monkeypatch.setattr("embscale.tracking.run.TIMEOUT_SECONDS", 3)
    (study := tmp_path / "my study").mkdir()
    server.error_statuses = {operation: status}
    log_run(study, "first")
    request_count = len(server.requests)
    log_run(study, "second")
    assert len(server.requests) == request_count
    warning = tracking.get_sync_warning(study, ["first", "second"])
    assert warning.startswith("2 W&B runs stayed offline")
    assert warning.count(reason) == 1

    server.error_statuses = {}
    monkeypatch.setattr(offline, "PAUSE_SECONDS", 0)
    log_run(study, "third")
    assert tracking.get_sync_warning(study, ["third"]) == ""
    run_printed_command(warning)
    for run_id in ("first", "second", "third"):
        assert [row["epoch"] for row in server.get_history(run_id)] == [1, 2]
        assert (server.get_summary(run_id)["status"], server.runs[run_id]["exitcode"]) == ("done", 0)
    assert tracking.get_sync_warning(study, ["first", "second"]) == ""


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Return a study with twelve seeds, which exceeds a W&B panel's default limit of ten runs."""
    directory = tmp_path_factory.mktemp("secret")
    sweep = *write_secret_data(directory), "model.dim=2,4", "trainer.max_epochs=1", "logger=none"
    trained = {record.dim: record for record in train_in_process(directory / "bpr+drop", *sweep, "seed=1")}
    for cell in prepare_cells(directory / "bpr+drop", *sweep, "seed=1,2,3,...,12"):
        metrics = trained[cell.config.model.dim].metrics | {
            "test_ndcg@20": cell.config.seed / 9 / cell.config.model.dim
        }
        with cell.directory.acquire_lock():
            cell.directory.write_record(cell.create_record().model_copy(update={"status": "done", "metrics": metrics}))
    return Study.open(directory / "bpr+drop")


@pytest.mark.slow
def test_the_dashboard_bands_every_seed_also_after_its_runs_are_deleted(server, study, embscale):
    for _ in range(2):
        server.delete_runs()
        output = embscale("dashboard", study.path, "--project", "widths")
        assert f"Dashboard: {server.url}/{USER}/widths?nw=" in output
        view = server.views.pop()
        assert (view["entityName"], view["projectName"], view["displayName"]) == (USER, "widths", "bpr_drop")
        spec = json.loads(view["spec"])["section"]
        (panel,) = (panel for section in spec["panelBankConfig"]["sections"] for panel in section["panels"])
        config = panel["config"]
        assert (config["xAxis"], config["xLogScale"], config["groupArea"]) == ("dim", True, "stderr")
        assert config["groupBy"].startswith("curve")
        assert config["limit"] == spec["workspaceSettings"]["linePlot"]["maxRuns"] == len(server.runs) == 12
        (edition,) = {server.get_config(run)["edition"] for run in server.runs}
        assert edition in str(spec["runSets"][0]["filters"])
        logged = [(row["dim"], row[config["metrics"][0]]) for run in server.runs for row in server.get_history(run)]
        assert sorted(logged) == sorted((record.dim, record.metrics["test_ndcg@20"]) for record in study.read_records())


def test_offline_the_dashboard_keeps_one_edition(study, embscale):
    for _ in range(2):
        assert "12 W&B runs stayed offline. To upload" in embscale("dashboard", study.path)
    assert len(read_wandb_runs(study.path)) == 12


@pytest.mark.slow
def test_the_dashboard_reports_what_wandb_rejects(server, study, embscale):
    assert "choose from lab, me" in embscale("dashboard", study.path, "--entity", "lba", expect=2)
    assert "two settings" in embscale("dashboard", study.path, "--project", "lab/widths", expect=2)
    assert not server.runs
    server.error_statuses = {"UpsertView2": 403}
    assert "rejected their dashboard: not allowed" in embscale("dashboard", study.path, expect=2)


@pytest.mark.slow
def test_a_launch_and_its_dashboard_online(server, tmp_path, embscale):
    sweep = *write_secret_data(tmp_path), "trainer.max_epochs=2", "model.dim=2,4", f"study={tmp_path}/study"
    assert "choose from lab, me" in embscale("train", "hydra/launcher=basic", *sweep, "logger.entity=lba", expect=2)
    assert "two settings" in embscale("train", "hydra/launcher=basic", *sweep, "logger.project=lab/widths", expect=2)
    assert not (tmp_path / "study").exists()
    assert "offline" not in run_training(*sweep, env={"WANDB_SERVICE": "that of a caller who uses W&B too"})
    assert [len(select_epoch_rows(server.get_history(run))) for run in server.runs] == [2, 2]
    command = [Path(sys.executable).with_name("embscale"), "dashboard", tmp_path / "study"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.startswith("Dashboard: ")
    assert (len(server.runs), len(server.views)) == (3, 1)


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["not logged in", "HTTP 503", "WANDB_MODE"])
def test_without_wandb_a_launch_says_once_why_and_how_to_sync(server, tmp_path, cause):
    env = {"not logged in": {"WANDB_API_KEY": ""}, "HTTP 503": {}, "WANDB_MODE": {"WANDB_MODE": "offline"}}[cause]
    server.error_statuses = dict.fromkeys(["Viewer", "RunResumeStatus"], 503)
    output = run_training(*TINY, "trainer.max_epochs=1", "model.dim=2,4,8", f"study={tmp_path}", env=env)
    assert bool(server.requests) == (cause == "HTTP 503")
    assert output.count(cause) == (cause != "WANDB_MODE")
    assert [row["status"] for row in read_results(tmp_path)] == ["done"] * 3
    server.error_statuses = {}
    run_printed_command(output, WANDB_MODE=env.get("WANDB_MODE", "online"))
    assert [len(select_epoch_rows(server.get_history(run))) for run in server.runs] == [1, 1, 1]

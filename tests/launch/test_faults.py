"""Launches whose processes are signalled or killed, or whose disk fills up."""

import json
import os
import random
import shutil
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest

from embscale.study.store import Study
from tests.support import (
    TINY,
    get_deterministic_fields,
    launch_in_process,
    read_results,
    read_wandb_runs,
    start_training,
    train_in_process,
    wait_until,
)

pytestmark = pytest.mark.slow

SWEEP = "model=neumf,sgl", "model.dim=4,8", *TINY, "trainer.max_epochs=40", "protocol.patience=40", "trainer.threads=1"
CHECKPOINT_EVERY_STEP = "trainer.checkpoint_seconds=0"
CHECKPOINTS = "cells/*/checkpoint/step-*"
EXIT_CODES = {signal.SIGINT: {130}, signal.SIGTERM: {143}, signal.SIGKILL: {-9}, "kill workers": {1, 2}}


@pytest.fixture(scope="module")
def reference_results(tmp_path_factory):
    return {
        r.id: get_deterministic_fields(r)
        for r in train_in_process(tmp_path_factory.mktemp("whole"), *SWEEP, "logger=none")
    }


def read_deterministic_fields(study):
    return {record.id: get_deterministic_fields(record) for record in Study.open(study).read_records()}


def list_workers(launch):
    return [child for child in psutil.Process(launch.pid).children() if "embscale.launch.worker" in child.cmdline()]


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def inject_fault(study, fault, phase, rng):
    """Start a launch, inject `fault` at a random moment of `phase`, and return the exit code.

    The test fails if the launch has nothing left to train at that moment.
    """
    checkpoints = set(study.glob(CHECKPOINTS))
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with start_training(*SWEEP, CHECKPOINT_EVERY_STEP, f"study={study}", preexec_fn=restore_sigint) as launch:
        wait_until(lambda: launch.poll() is not None or list_workers(launch))
        for _ in range(rng.randint(1, 6) if phase == "training" else 0):
            wait_until(lambda: launch.poll() is not None or set(study.glob(CHECKPOINTS)) - checkpoints)
            checkpoints.update(study.glob(CHECKPOINTS))
        time.sleep(rng.uniform(0, 0.02 if phase == "training" else 1))
        assert launch.poll() is None, f"the launch ended before the fault was injected:\n{launch.stdout.read()}"
        descendants = psutil.Process(launch.pid).children(recursive=True)
        for process in list_workers(launch) if fault == "kill workers" else [launch]:
            process.send_signal(signal.SIGKILL if fault == "kill workers" else fault)
        output = launch.communicate(timeout=120)[0]
    assert "Traceback" not in output, output
    wait_until(lambda: all(map(has_exited, descendants)), 20)
    return launch.returncode


@pytest.mark.parametrize(("phase", "seed"), [("start-up", 0), ("training", 1)])
def test_any_interruption_leaves_a_study_that_resumes(tmp_path, reference_results, embscale, phase, seed):
    rng, study = random.Random(seed), Study.create(tmp_path)
    train_in_process(tmp_path, *SWEEP[2:], "model=neumf", "model.dim=4")
    for fault in [*rng.sample([*EXIT_CODES][:3], 3), "kill workers"]:
        done = {record.id: record for record in study.read_records() if record.status == "done"}
        code = inject_fault(tmp_path, fault, phase, rng)
        records = {record.id: record for record in study.read_records()}
        assert code in EXIT_CODES[fault]
        assert sum(record.status == "done" for record in records.values()) < 4, "the fault interrupted no work"
        assert done.items() <= records.items()
        wait_until(lambda: "running" not in embscale("status", tmp_path), 5)
        if code == 1:
            assert "killed" in {row["stop_reason"] for row in read_results(tmp_path)}
    assert launch_in_process(tmp_path, *SWEEP).ok
    assert read_deterministic_fields(tmp_path) == reference_results
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 4
    assert not list(tmp_path.glob("cells/*/checkpoint"))


@pytest.mark.parametrize("ending", ["head", "hang-up"])
def test_a_closed_pipe_or_terminal_ends_a_launch_cleanly(tmp_path, ending):
    read_end, write_end = os.pipe() if ending == "head" else os.openpty()
    within = ["setsid", "--ctty"] * (ending == "hang-up")
    launch = start_training(
        *SWEEP,
        "seed=1,2,3",
        f"study={tmp_path}",
        stdin=write_end,
        stdout=write_end,
        stderr=subprocess.PIPE,
        within=within,
    )
    os.close(write_end)
    output = b""
    while "✓".encode() not in output:
        output += os.read(read_end, 4096)
    descendants = psutil.Process(launch.pid).children(recursive=True)
    os.close(read_end)
    assert (launch.communicate(timeout=120)[1], launch.returncode) == ("", 141 if ending == "head" else 129)
    wait_until(lambda: all(map(has_exited, descendants)), 20)
    assert {row["status"] for row in read_results(tmp_path)} == {"done", "incomplete"}
    assert json.loads((tmp_path / "advice.json").read_text())[0]["cell"]


def test_two_launches_share_the_cells(tmp_path, reference_results):
    launches = [start_training(*SWEEP, f"study={tmp_path}") for _ in range(2)]
    for launch in launches:
        output = launch.communicate(timeout=300)[0]
        assert launch.returncode == 0, output
    assert read_deterministic_fields(tmp_path) == reference_results
    assert len(read_wandb_runs(tmp_path)) == 4


def test_a_cell_that_another_launch_holds_is_waited_for_and_not_repeated(tmp_path):
    sweep = *TINY, "trainer.max_epochs=1", "logger=none"
    (record,) = train_in_process(tmp_path / "elsewhere", *sweep)
    directory = Study.create(tmp_path / "study").get_cell_directory(record.id)
    with directory.acquire_lock():
        launch = start_training(*sweep, f"study={tmp_path}/study")
        assert any("running in another launch" in line for line in launch.stdout)
        shutil.copytree(tmp_path / "elsewhere/cells" / record.id / "weights", directory.weights)
        directory.write_record(record)
    launch.communicate(timeout=60)
    assert (launch.returncode, directory.read_record()) == (0, record)


def test_a_killed_rank_fails_only_its_cell(tmp_path):
    launch = start_training(
        *TINY,
        "seed=1,2",
        "protocol.patience=99",
        "trainer.max_epochs=99",
        "trainer=ddp",
        CHECKPOINT_EVERY_STEP,
        f"study={tmp_path}",
    )
    wait_until(lambda: list(tmp_path.glob(CHECKPOINTS)))
    list_workers(launch)[-1].kill()
    launch.communicate(timeout=120)
    assert (launch.returncode, [row["status"] for row in read_results(tmp_path)]) == (1, ["failed", "done"])


@pytest.mark.parametrize("kibibytes", [40, 90, 250])
def test_a_full_disk_leaves_a_study_that_resumes(tmp_path, reference_results, require, kibibytes):
    """The study is on a small tmpfs in a private mount namespace, and is copied out at the end."""
    require(shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"]).returncode, "mount namespaces")
    (disk := tmp_path / "disk").mkdir()
    script = (
        f'mount -t tmpfs -o size={kibibytes}k none {disk} && "$@"; code=$?; cp -a {disk} {tmp_path}/copy; exit $code'
    )
    launch = start_training(
        *SWEEP, CHECKPOINT_EVERY_STEP, f"study={disk}", within=["unshare", "-rm", "sh", "-c", script, "-"]
    )
    output = launch.communicate(timeout=300)[0]
    assert "Traceback" not in output, output
    assert launch.returncode != 0
    assert "No space left" in output
    assert launch_in_process(tmp_path / "copy", *SWEEP).ok
    assert read_deterministic_fields(tmp_path / "copy") == reference_results

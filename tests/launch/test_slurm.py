"""Against a real Slurm, whose nodes, partitions and policies are in `real_slurm.py`."""

import os
import re
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from embscale.study.store import Study
from tests.launch.real_slurm import PROGRAMS, run_cluster
from tests.support import (
    ROOT,
    TINY,
    get_deterministic_fields,
    read_results,
    run_training,
    start_training,
    train_in_process,
    wait_until,
)

pytestmark = pytest.mark.slow

CELL = *TINY, "logger=none", "trainer.max_epochs=2"
LONGER = *TINY, "logger=none", "model=neumf", "model.dim=5", "trainer.max_epochs=7", "trainer.checkpoint_seconds=9999"
ON_CPUS, NO_WAIT = "hydra.launcher.gpus_per_node=0", "hydra.launcher.wait=false"
HELD = NO_WAIT, "+hydra.launcher.additional_parameters.hold=true"
TWO_NODES = ON_CPUS, "hydra.launcher.partition=pair", "trainer=sharded"


@pytest.fixture(scope="module")
def shared_cluster(require):
    require(all(map(shutil.which, PROGRAMS)) and os.geteuid() == 0, f"root, and {', '.join(PROGRAMS)}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory, run_cluster(Path(directory)) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    for name, value in (shared_cluster.env | {"PYTHONPATH": str(ROOT)}).items():
        monkeypatch.setenv(name, value)
    yield shared_cluster
    shared_cluster.run_command("scancel", "--user=root")
    wait_until(lambda: not shared_cluster.run_command("squeue", "--noheader"))


@pytest.fixture
def launch(cluster, embscale, tmp_path, monkeypatch):
    monkeypatch.setattr("embscale.launch.summary.write_figures", lambda *_: None)
    return lambda *arguments, expect=0: embscale(
        "train", "hydra/launcher=slurm", f"study={tmp_path}", *arguments, expect=expect
    )


def list_cell_directories(study):
    return [Study.open(study).get_cell_directory(record.id) for record in Study.open(study).read_records()]


def add_pause_callback(*epochs, ignore_signal=False):
    return [
        f"+callbacks.pause={{_target_:tests.launch.pause.Pause,epochs:{list(epochs)},ignore_signal:{ignore_signal}}}"
    ]


def wait_for_state(cluster, directory, state):
    transient = {"PENDING", "RUNNING", "SIGNALING", "COMPLETING"} - {state}
    job = wait_until(
        lambda: time.sleep(0.2) or ((job := cluster.get_job(directory))["JobState"] not in transient and job)
    )
    assert job["JobState"] == state
    return job


def inject_interruption(cluster, directory, epoch, cause, ranks=1):
    """Interrupt a paused job, and assert that it saved at `epoch` and is queued again."""
    wait_until(lambda: len(list(directory.path.glob(f"paused-{epoch}-*"))) == ranks)
    job = cluster.get_job(directory)["JobId"]
    if cause == "time limit":
        cluster.run_command("scancel", "--signal=USR2", job)
    else:
        cluster.run_command("sbatch", "--partition=urgent", "--cpus-per-task=16", "--wrap=true")
    wait_for_state(cluster, directory, "PENDING")
    assert (directory.read_record().status, directory.read_record().epochs) == ("incomplete", epoch)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("gpus_per_node=0", {"Partition": "main", "TimeLimit": "04:00:00", "MinMemoryNode": "2G", "Requeue": "1"}),
        ("partition=short", {"TimeLimit": "00:30:00"}),
        ("partition=by-qos", {"TimeLimit": "00:20:00"}),
        ("qos=brief", {"TimeLimit": "00:20:00"}),
        ("partition=hidden", {"Partition": "hidden", "TresPerNode": "gres:gpu:1", "CPUs/Task": "2"}),
        ("partition=urgent,short", {"Partition": "urgent,short", "TimeLimit": "00:30:00"}),
        ("partition=short,hidden", {"Partition": "hidden", "TimeLimit": "04:00:00"}),
        ("exclude=cards,plain", {"ExcNodeList": "cards,plain", "TresPerNode": None}),
        ("constraint=intel|nvlink&amd gpu_type=t4", {"Features": "intel|nvlink&amd", "TresPerNode": "gres:gpu:t4:1"}),
        ("constraint=intel", {"Features": "intel", "TresPerNode": None}),
        ("gres=gpu:a100:2,scratch:1", {"TresPerNode": "gres:gpu:a100:1,gres:scratch:1"}),
        ("partition=by-cpu", {"MinMemoryCPU": "409M", "CPUs/Task": "5"}),
        ("partition=by-gpu", {"MemPerTres": "gres:gpu:4096", "CPUs/Task": "3"}),
        ("partition=fixed", {"MinMemoryCPU": "700M", "CPUs/Task": "3"}),
        ("partition=short mem_per_cpu=1G", {"MinMemoryCPU": "1G", "CPUs/Task": "2"}),
        ("mem_per_gpu=5G", {"MemPerTres": "gres:gpu:5120"}),
        ("partition=short mem_gb=3 cpus_per_task=3", {"MinMemoryNode": "3G", "CPUs/Task": "3"}),
    ],
)
def test_jobs_are_fitted_to_the_cluster(cluster, launch, tmp_path, settings, expected):
    launch(*CELL, *HELD, *(f"hydra.launcher.{setting}" for setting in settings.split()))
    job = cluster.get_job(*list_cell_directories(tmp_path))
    assert {key: job.get(key) for key in expected} == expected


def test_an_experiment_that_names_the_launcher_is_submitted(cluster, embscale, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/far.yaml").write_text(
        "# @package _global_\ndefaults: [override /hydra/launcher: slurm]\n"
        "hydra: {launcher: {partition: [closed, short], timeout_min: 9, signal_delay_s: 100}}"
    )
    embscale("train", "--config-dir", tmp_path, "experiment=far", *CELL, *HELD, f"study={tmp_path}/study")
    job = cluster.get_job(*list_cell_directories(tmp_path / "study"))
    assert (job["JobState"], set(job["Partition"].split(","))) == ("PENDING", {"closed", "short"})
    assert "--signal=USR2@100" in cluster.run_command("scontrol", "write", "batch_script", job["JobId"], "-")


def test_sbatch_s_variables_are_defaults_only(cluster, launch, tmp_path, monkeypatch):
    for name, value in {"SBATCH_PARTITION": "short", "SBATCH_QOS": "brief", "SQUEUE_PARTITION": "plain"}.items():
        monkeypatch.setenv(name, value)
    launch(*CELL, *HELD, "hydra.launcher.qos=few")
    job = cluster.get_job(*list_cell_directories(tmp_path))
    assert (job["Partition"], job["QOS"], job["TimeLimit"]) == ("short", "few", "00:30:00")
    assert "in the queue already" in launch(*CELL, *HELD)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("partition=main,nowhere", "no partition 'nowhere'"),
        ("constraint=arm", "has no node, with hydra.launcher.constraint=arm"),
        ("gpu_type=h100", "no nodes for 1 GPU, with hydra.launcher.gpu_type=h100"),
        ("qos=closed", "none in its queue: QOSMaxSubmitJobPerUserLimit"),
        ("account=nobody", "Slurm rejected the jobs"),
    ],
)
def test_impossible_jobs_are_refused(launch, setting, message):
    assert message in launch(*CELL, f"hydra.launcher.{setting}", expect=2)


def test_a_gpu_cell_is_checked_against_the_memory_of_a_node_with_gpus(launch):
    output = launch(*CELL, "trainer=ddp", "trainer.devices=3", expect=1)
    assert "of main memory, and 7.8 GiB is available" in output


def test_arrays_keep_to_max_array_size_and_status_says_why_they_wait(launch, embscale, tmp_path):
    output = launch(*CELL, NO_WAIT, "hydra.launcher.partition=closed", "seed=1,2,3,...,8")
    assert re.findall(r"Submitted job \d+: (\d) cell", output) == ["3", "3", "2"]
    wait_until(
        lambda: len(re.findall(r"queued +Slurm job \S+ waits: PartitionDown", embscale("status", tmp_path))) == 8
    )
    with start_training("hydra/launcher=slurm", *CELL, f"study={tmp_path}", within=["timeout", "120"]) as waiting:
        assert any("waits: PartitionDown" in line for line in waiting.stdout)
        waiting.terminate()


def test_arrays_by_size_under_max_submit_jobs_with_a_failing_and_a_too_large_cell(cluster, launch, tmp_path):
    sweep = *TINY[:-1], *CELL[len(TINY) :], ON_CPUS, "hydra.launcher.qos=few"
    output = launch(*sweep, "protocol.lr=0.01,1e30", "model.dim=4,500000,9000000", expect=1)
    assert sorted((row["dim"], row["status"]) for row in read_results(tmp_path)) == [
        *((dim, status) for dim in ("4", "500000") for status in ("done", "failed")),
        *[("9000000", "too_large")] * 2,
    ]
    assert "15.6 GiB is available" in output  # the node's, which is not this machine's
    assert output.count("accepts no more jobs for now (QOSMaxSubmitJobPerUserLimit)") == 1
    jobs = [cluster.get_job(directory) for directory in list_cell_directories(tmp_path) if directory.job.exists()]
    assert [job["MinMemoryNode"] for job in jobs] == ["2G", "4G"] * 2
    assert sorted(job["JobState"] for job in jobs) == ["COMPLETED"] * 2 + ["FAILED"] * 2
    all_jobs = cluster.run_command("squeue", "--noheader", "--states=all", "--format=%i")
    assert "1 done already, 0 to train" in launch(*sweep, "protocol.lr=0.01", "model.dim=4")
    assert cluster.run_command("squeue", "--noheader", "--states=all", "--format=%i") == all_jobs


def test_a_node_whose_memory_slurm_does_not_know_and_another_sweeper(launch, tmp_path):
    launch(*CELL, "hydra.launcher.partition=plain", "hydra/sweeper=basic")
    assert [row["status"] for row in read_results(tmp_path)] == ["done"]


def test_launching_from_inside_an_allocation(cluster, tmp_path):
    allocation = [cluster.directory / "bin/srun", "--mem-per-cpu=100M", "--partition=hidden", "--gpus-per-node=1"]
    run_training("hydra/launcher=slurm", *CELL, ON_CPUS, "trainer=ddp", f"study={tmp_path}", within=allocation)
    (directory,), (reference,) = list_cell_directories(tmp_path), train_in_process(tmp_path / "one", *CELL)
    assert (cluster.get_job(directory)["NumNodes"], directory.read_record().device[:7]) == ("1", "2 x cpu")
    assert directory.read_record().metrics == pytest.approx(reference.metrics, abs=1e-4)


def test_a_job_whose_gpus_torch_cannot_see_fails(cluster, launch, tmp_path):
    output = launch(*CELL, expect=1)
    assert "failed: on cards, Slurm gave this job 1 GPU, and torch can use none" in output
    assert cluster.get_job(*list_cell_directories(tmp_path))["JobState"] == "FAILED"


def test_a_job_saves_and_resumes_at_the_time_limit_and_when_pre_empted(cluster, launch, tmp_path):
    assert "embscale status" in launch(*LONGER, *add_pause_callback(2, 5), NO_WAIT, "hydra.launcher.constraint=intel")
    (directory,) = list_cell_directories(tmp_path)
    inject_interruption(cluster, directory, 2, "time limit")
    saved = directory.read_record().history["seconds"]
    inject_interruption(cluster, directory, 5, "pre-emption")
    assert wait_for_state(cluster, directory, "COMPLETED")["Restarts"] == "2"
    assert directory.read_record().history["seconds"][:2] == saved
    assert get_deterministic_fields(directory.read_record()) == get_deterministic_fields(
        train_in_process(tmp_path / "whole", *LONGER, *add_pause_callback())[0]
    )
    assert [row["status"] for row in read_results(tmp_path)] == ["done"]


def test_a_cancelled_job_stays_cancelled(cluster, launch, embscale, tmp_path):
    launch(*LONGER, *add_pause_callback(2), NO_WAIT, ON_CPUS)
    (directory,) = list_cell_directories(tmp_path)
    wait_until(lambda: list(directory.path.glob("paused-*")))
    cluster.run_command("scancel", "--name=embscale")
    wait_for_state(cluster, directory, "CANCELLED")
    assert "ended before the cell did" in embscale("status", tmp_path)


def test_a_job_that_cannot_save_still_exits_in_time_and_its_timeouts_are_counted(cluster, launch, tmp_path):
    limits = [f"hydra.launcher.{setting}" for setting in ("timeout_min=10", "signal_delay_s=1", "max_num_timeout=0")]
    launch(*LONGER, *add_pause_callback(2, ignore_signal=True), NO_WAIT, ON_CPUS, *limits)
    (directory,) = list_cell_directories(tmp_path)
    wait_until(lambda: list(directory.path.glob("paused-*")))
    cluster.run_command("scancel", "--signal=USR2", cluster.get_job(directory)["JobId"])
    wait_for_state(cluster, directory, "FAILED")
    assert "timed out too many times" in directory.read_record().message


def test_a_cell_across_two_nodes_is_pre_empted_and_resumes(cluster, launch, tmp_path):
    launch(*LONGER, *add_pause_callback(3), NO_WAIT, *TWO_NODES)
    (directory,), (reference,) = list_cell_directories(tmp_path), train_in_process(tmp_path / "one", *LONGER)
    inject_interruption(cluster, directory, 3, "pre-emption", ranks=2)
    job = wait_for_state(cluster, directory, "COMPLETED")
    assert (set(job["NodeList"].split(",")), job["Restarts"]) == ({"fat", "cards"}, "1")
    assert directory.read_record().device.startswith("2 x")
    assert directory.read_record().metrics == pytest.approx(reference.metrics, abs=1e-4)


@pytest.mark.parametrize("host", ["fat", "cards"])
def test_the_ranks_agree_that_a_cell_is_too_large_for_one_of_their_nodes(cluster, launch, tmp_path, host):
    cluster.run_script("sed 's/^MemAvailable.*/MemAvailable: 102400 kB/' /proc/meminfo >meminfo")
    cluster.run_command("mount", "--bind", "meminfo", "/proc/meminfo", host=host)
    try:
        output = launch(*CELL, *TWO_NODES, expect=1)
    finally:
        cluster.run_command("umount", "/proc/meminfo", host=host)
    assert re.search(f"too large: on {host}, needs .* and 100 MiB is available", output)
    assert cluster.get_job(*list_cell_directories(tmp_path))["JobState"] == "COMPLETED"

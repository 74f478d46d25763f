import os

import pytest

from embscale.launch import machine
from embscale.launch.machine import Machine
from embscale.runtime.errors import UserError
from embscale.study.cost import Workload
from tests.support import prepare_cells

GIB = 2**30


def test_threads_follow_from_the_shape_and_the_machine(tmp_path):
    narrow, wide = prepare_cells(tmp_path, "model=lightgcn", "model.dim=8,65536")
    assert [Machine(cores, 99 * GIB).plan_resources(cell).threads for cores in (2, 8) for cell in (narrow, wide)] == [
        1,
        2,
        1,
        8,
    ]


def test_the_devices_that_a_rejection_names_suffice(tmp_path):
    test_machine, wide = Machine(64, 500 * GIB, (16 * GIB,) * 8), "model.dim=2000000"
    needed = int(test_machine.plan_resources(*prepare_cells(tmp_path, wide)).too_large.rpartition("=")[2].rstrip(")"))
    fewer, sufficient = prepare_cells(
        tmp_path, wide, "trainer=sharded", f"trainer.devices={needed - 1}"
    ) + prepare_cells(tmp_path, wide, "trainer=sharded", f"trainer.devices={needed}")
    assert test_machine.plan_resources(fewer).too_large
    assert not test_machine.plan_resources(sufficient).too_large
    with pytest.raises(UserError, match="needs 9 GPUs"):
        test_machine.plan_resources(*prepare_cells(tmp_path, "trainer=ddp", "trainer.devices=9"))


def test_a_loss_within_the_batch_is_not_planned_as_one_against_all_nodes(tmp_path):
    beauty = {"users": 1_210_271, "items": 249_274, "train": 1_600_000}
    planned_cells = prepare_cells(tmp_path, "model=lightgcn,simgcl,sgl", "model.dim=256")
    lightgcn, simgcl, sgl = (
        Workload(cell.config, cell.data.model_copy(update=beauty)).step_seconds for cell in planned_cells
    )
    assert lightgcn < simgcl < 4 * lightgcn < sgl / 5


@pytest.mark.parametrize(("width", "rows"), [(64, 10**6), (256, 10**6 - 10**5)])
def test_the_plan_counts_infonces_gradient_where_training_holds_it(tmp_path, width, rows):
    """A low-temperature or sharded loss holds a gradient for all users. Otherwise a wide one holds it for the items."""

    def memory(devices, *overrides):
        record = prepare_cells(tmp_path, "model=sgl", f"model.dim={width * devices}", *overrides)[0].create_record()
        return Workload(record.config, record.data.model_copy(update={"users": 10**6, "items": 10**5})).estimate_memory(
            devices, gpu=False
        )

    gradient = 4 * width * rows
    assert memory(1, "model.temperature=0.01") == pytest.approx(memory(1) + gradient, abs=1)
    assert memory(2, "trainer=sharded") == pytest.approx(memory(1) + gradient, abs=1)


def test_a_gpu_cell_gets_headroom_and_a_ddp_cell_gets_more_for_nccl(tmp_path):
    (single,), (ddp,) = (
        prepare_cells(tmp_path, "model.dim=2000000"),
        prepare_cells(tmp_path, "model.dim=2000000", "trainer=ddp"),
    )
    planned, large_machine = single.workload.estimate_memory(1, gpu=True), Machine(8, 500 * GIB, (999 * GIB,) * 2)
    assert Machine(8, 500 * GIB, (1.05 * planned,)).plan_resources(single).too_large
    assert large_machine.plan_resources(single).gpu_memory == pytest.approx(1.1 * planned)
    assert large_machine.plan_resources(ddp).gpu_memory == pytest.approx(
        1.1 * ddp.workload.estimate_memory(2, gpu=True) + GIB
    )


def test_a_slurm_job_whose_gpus_torch_cannot_see_does_not_train_on_its_cpu(tmp_path, monkeypatch):
    auto, on_cpu, solved = (
        prepare_cells(tmp_path, override)[0] for override in ("seed=1", "trainer.accelerator=cpu", "model=svd")
    )
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "2")
    with pytest.raises(UserError, match="Slurm gave this job 2 GPUs, and torch can use none"):
        Machine.detect_local().plan_resources(auto)
    assert [Machine.detect_local().plan_resources(cell).gpu_memory for cell in (on_cpu, solved)] == [0, 0]


V1 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc"


@pytest.mark.parametrize(
    ("process_cgroups", "files", "cores"),
    [
        ("0::/box/job", {"box/memory.max": GIB, "box/job/memory.max": "max", "cpu.max": "50000 100000"}, 1),
        ("0::/", {"memory.max": GIB, "cpu.max": "max 100000"}, 64),
        *(
            (
                V1,
                {"memory/memory.limit_in_bytes": GIB}
                | {f"{directory}/cpu.cfs_quota_us": quota, f"{directory}/cpu.cfs_period_us": 100000},
                cores,
            )
            for directory, quota, cores in (
                ("cpu,cpuacct", 250000, 3),
                ("cpu,cpuacct/docker", 400000, 4),
                ("cpu,cpuacct", -1, 64),
            )
        ),
    ],
)
def test_container_and_slurm_limits(tmp_path, monkeypatch, process_cgroups, files, cores):
    for name, content in {"own": process_cgroups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "PROCESS_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (Machine.detect_local().memory, Machine.detect_local().cores) == (GIB, cores)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "300")
    assert Machine.detect_local().memory == 300 * 2**20

from dataclasses import replace

import pytest

from embscale.launch.machine import Machine, ResourceRequest
from embscale.launch.scheduling import CellScheduler, Task
from tests.support import prepare_cells

GIB = 2**30
EIGHT_GPUS = Machine(64, 500 * GIB, (80 * GIB,) * 8)
DOUBAN = {"users": 13_000, "items": 22_000, "train": 632_000, "valid": 79_000, "test": 79_000}


def assign_gpus(machine, requests):
    """Yield the GPUs on which each of the requests starts, or None if it must wait."""
    scheduler = CellScheduler(machine, cells_per_gpu=4)
    for resources in requests:
        scheduler.waiting = [task := Task(None, resources)]
        yield task.gpus if scheduler.start_tasks(now=0) else None


def request_gpu(gibibytes, devices=1):
    return ResourceRequest(devices, 1, GIB, gibibytes * GIB, None, shares_gpu=devices == 1)


def test_every_gpu_gets_a_cell_before_any_gets_two():
    machine = Machine(64, 500 * GIB, (80 * GIB,) * 8)
    assert list(assign_gpus(machine, [request_gpu(1)] * 33)) == [[n % 8] for n in range(32)] + [None]
    assert list(assign_gpus(Machine(4, machine.memory, machine.gpus), [request_gpu(1)] * 9)) == [
        [n] for n in range(8)
    ] + [None]


def test_gpus_are_packed_by_memory_and_multi_gpu_cells_do_not_share():
    machine = Machine(64, 500 * GIB, (80 * GIB, 80 * GIB, 20 * GIB))
    assert list(assign_gpus(machine, map(request_gpu, [50, 50, 50, 30, 15]))) == [[0], [1], None, [0], [2]]
    assert list(assign_gpus(machine, [request_gpu(1, 2), request_gpu(1, 2), request_gpu(1), request_gpu(1)])) == [
        [0, 1],
        None,
        [2],
        [2],
    ]


def test_cpu_cells_share_cores_and_memory():
    requests = [
        ResourceRequest(1, threads, memory * GIB, 0, None)
        for threads, memory in ((2, 5), (1, 4), (4, 1), (2, 1), (1, 1))
    ]
    assert list(assign_gpus(Machine(4, 8 * GIB), requests)) == [[], None, None, [], None]


def test_an_exclusive_gpu_takes_one_cell_at_a_time():
    machine = Machine(64, 500 * GIB, (80 * GIB,) * 2, exclusive_gpus=frozenset({0}))
    assert list(assign_gpus(machine, [request_gpu(1)] * 6)) == [[0], [1], [1], [1], [1], None]


@pytest.fixture(scope="module")
def douban(tmp_path_factory):
    sweep = "model=bpr,neumf,lightgcn,sgl", "model.dim=2,4,...,65536", "seed=1,2,3"
    planned_cells = prepare_cells(tmp_path_factory.mktemp("study"), *sweep)
    return [replace(cell, data=cell.data.model_copy(update=DOUBAN)) for cell in planned_cells]


def create_scheduler(machine, cells):
    scheduler = CellScheduler(machine, cells_per_gpu=4)
    for cell in cells:
        if not (resources := machine.plan_resources(cell)).too_large:
            scheduler.add_task(Task(cell, resources))
    return scheduler


def simulate_makespan_ratio(scheduler):
    """Return the time until all cells end, relative to the lower bound. Cells on one GPU share its time evenly."""
    remaining = {task: task.cell.workload.epoch_seconds for task in scheduler.waiting}
    now, lower_bound = 0, max(*remaining.values(), sum(remaining.values()) / len(scheduler.machine.gpus))
    while scheduler.start_tasks(now) or scheduler.running:
        task_counts = {task: len(scheduler.get_gpu_tasks(*task.gpus)) for task in scheduler.running}
        first = min(task_counts, key=lambda task: remaining[task] * task_counts[task])
        now += (step := remaining[first] * task_counts[first])
        remaining |= {task: remaining[task] - step / n for task, n in task_counts.items()}
        scheduler.running.remove(first)
    assert not scheduler.waiting
    return now / lower_bound


def test_a_sweep_on_eight_gpus_ends_almost_as_early_as_any_order_could(douban):
    assert simulate_makespan_ratio(create_scheduler(EIGHT_GPUS, douban)) < 1.02
    narrowest_first = create_scheduler(EIGHT_GPUS, douban)
    narrowest_first.waiting.sort(key=lambda task: task.cell.config.model.dim)
    assert simulate_makespan_ratio(narrowest_first) > 1.1


@pytest.mark.parametrize("gpus", [(), (80 * GIB,)])
def test_on_one_device_cells_start_in_submission_order(douban, gpus):
    assert [task.cell for task in create_scheduler(Machine(64, 500 * GIB, gpus), douban[:60]).waiting] == douban[:60]

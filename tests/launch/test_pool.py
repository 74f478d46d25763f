"""The pool's reuse of its workers, and its handling of GPU faults."""

import itertools
from contextlib import closing
from multiprocessing import Pipe

import pytest

from embscale.launch import pool, worker
from embscale.launch.machine import Machine
from embscale.launch.pool import WorkerPool
from embscale.study.record import Record
from embscale.study.store import Study
from embscale.training.worker_env import OUT_OF_MEMORY, UnusableGpu
from tests.support import ROOT, TINY, prepare_cells

GIB = 2**30
SHORT = *TINY, "trainer.max_epochs=1", "logger=none"


@pytest.fixture
def set_gpu_count(monkeypatch):
    """Return a function that makes this machine appear to have `gpus` GPUs."""

    def set_machine(gpus, **fields):
        monkeypatch.setattr(Machine, "detect_local", lambda: Machine(64, 500 * GIB, (80 * GIB,) * gpus, **fields))

    return set_machine


@pytest.fixture
def fake_worker(monkeypatch):
    """Return a worker class without a process. Instances reply with `get_reply(cell)`, in the order of their tasks."""

    class FakeWorker:
        started, pending, gpu_process_counts = [], [], []
        get_reply = staticmethod(lambda cell: "trained")

        def __init__(self):
            (self.pipe, self.worker_pipe), self.gpu = Pipe(), None
            self.started.append(self)

        def send_task(self, task, cell, env):
            self.cell = cell
            self.pending.append(self)
            self.gpu_process_counts.append(
                sum(other.gpu == env.gpu and not other.pipe.closed for other in self.started)
            )

        def prefetch_imports(self, cells):
            pass

        def receive_message(self):
            return self.get_reply(self.cell)

        def read_output(self):
            return ""

        def stop(self):
            self.pipe.close()

    monkeypatch.setattr(pool, "Worker", FakeWorker)
    monkeypatch.setattr(pool, "wait", lambda *_: [FakeWorker.pending.pop(0).pipe])
    return FakeWorker


def collect_events(cells, worker_count=0):
    with closing(WorkerPool()) as executor:
        executor.start_workers(worker_count)
        for cell in cells:
            executor.submit_cell(cell)
        return [event for event in executor.iter_events() if isinstance(event, Record | str)]


@pytest.mark.parametrize("gpus", [0, 8])
def test_ranks_are_kept_for_the_next_cell(tmp_path, set_gpu_count, fake_worker, gpus):
    set_gpu_count(gpus)
    sweep = "seed=range(16)", "model.dim=8", "trainer=ddp", "trainer.devices=8", "trainer.threads=8"
    assert len(collect_events(prepare_cells(tmp_path, *SHORT, *sweep))) == 16
    assert len(fake_worker.started) == 8
    assert all(instance.pipe.closed for instance in fake_worker.started)


def test_an_exclusive_gpu_never_has_two_processes(tmp_path, set_gpu_count, fake_worker):
    set_gpu_count(3, exclusive_gpus=frozenset(range(3)))
    single, double = (
        prepare_cells(tmp_path, *SHORT, "seed=range(4)", f"trainer={name}") for name in ("default", "ddp")
    )
    collect_events(itertools.chain(*zip(single, double, strict=True)), worker_count=2)
    assert fake_worker.gpu_process_counts == [1] * 12


def test_a_cell_that_is_out_of_memory_on_an_unshared_gpu_is_tried_twice_and_fails(tmp_path, set_gpu_count, fake_worker):
    def get_reply(cell):
        tried.append(cell.config.seed)
        with cell.directory.acquire_lock():
            cell.record_status("failed", message=OUT_OF_MEMORY if cell.config.seed == 1 else "a bug")
        return "failed"

    set_gpu_count(1)
    tried, fake_worker.get_reply = [], staticmethod(get_reply)
    message, *ended = collect_events(prepare_cells(tmp_path, *SHORT, "seed=1,2,3"))
    assert "seed=1 did not fit on a shared GPU" in message
    assert tried == [1, 2, 3, 1]
    assert fake_worker.gpu_process_counts[-1] == 1
    assert [record.status for record in ended] == ["failed"] * 3


def test_free_memory_is_measured_again_and_cells_can_be_added_while_others_run(tmp_path, fake_worker, monkeypatch):
    first, second = prepare_cells(tmp_path, *SHORT, "seed=1,2")
    machines = iter([Machine(1, 2**20)])
    monkeypatch.setattr(Machine, "detect_local", lambda: next(machines, Machine(1, 2**33)))
    with closing(WorkerPool()) as executor:
        executor.submit_cell(first)
        for record in executor.iter_events():
            if record.id == first.id:
                executor.submit_cell(second)
    assert [instance.cell for instance in fake_worker.started] == [second]
    assert len(fake_worker.gpu_process_counts) == 2


@pytest.fixture
def fake_gpu_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "__name__", "tests.launch.fake_worker")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("FAKE_GPU_LOCKS", str(tmp_path))


@pytest.mark.slow
@pytest.mark.usefixtures("fake_gpu_workers")
def test_a_sweep_survives_an_unusable_gpu_and_a_full_one(tmp_path, set_gpu_count, embscale):
    set_gpu_count(2)
    output = " ".join(embscale("train", *SHORT, "seed=1,2", f"study={tmp_path}/study").split())
    assert output.count("cannot use GPU 0: CUDA error: no kernel image") == 1
    assert output.count("will be retried") == 1
    assert [(r.status, r.device[-3:]) for r in Study.open(tmp_path / "study").read_records()] == [("done", "GPU")] * 2


@pytest.mark.slow
@pytest.mark.usefixtures("fake_gpu_workers")
def test_a_launch_with_no_usable_gpu_reports_it_once_and_fails_no_cell(tmp_path, set_gpu_count, embscale):
    set_gpu_count(1, exclusive_gpus=frozenset({0}))
    output = embscale("train", *SHORT, "seed=range(9)", f"study={tmp_path}/study", expect=2)
    assert output.count("cannot use GPU 0") == 1
    assert {record.status for record in Study.open(tmp_path / "study").read_records()} == {"incomplete"}


def test_a_ddp_cell_avoids_an_unusable_gpu_while_others_suffice(tmp_path, set_gpu_count, fake_worker, monkeypatch):
    monkeypatch.setattr(
        fake_worker, "receive_message", lambda self: UnusableGpu("Cause. Remediation") if self.gpu == 1 else "trained"
    )
    ddp_cells = prepare_cells(tmp_path, *SHORT, "trainer=ddp")
    set_gpu_count(3)
    assert collect_events(ddp_cells)[0] == "Cause. It is excluded."
    assert [instance.gpu for instance in fake_worker.started] == [0, 1, 0, 2]
    set_gpu_count(2)
    with pytest.raises(UnusableGpu, match="Remediation"):
        collect_events(ddp_cells)

"""Whole cells on the fake GPU, against the CPU's results.

As a program, given a rank, this is one of the processes of the cells in `cells.pickle`.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from embscale.training.run import run_cell
from embscale.training.weights import load_scorer
from embscale.training.worker_env import WorkerEnv
from tests.fake_gpu import NAME, FakeGpu
from tests.support import MODELS, ROOT, TINY, interrupt_cell, prepare_cells, train_in_process

pytestmark = pytest.mark.usefixtures("examples")

SETTINGS = *TINY, "model.dim=7", "trainer.max_epochs=2", "logger=none", "trainer.checkpoint_seconds=0"
USER_MODELS = "cosine", "cosine_bpr"
"""The manual's `embscale.Model` and its block model."""
AUTOMATIC = "loss=reweighted", "protocol.negatives=2", "protocol.l2=0.01", "trainer.gradient_clip_val=1"
GPU_INDICES = 5, 2
"""The GPU of each rank, which differs from the rank."""


def prepare_cell_pairs(*settings, trainer="default"):
    """Return pairs of a cell that has not run and the same cell after it has run on the CPU."""
    train_in_process("cpu", *SETTINGS, *settings, config_dir="mine")
    waiting = prepare_cells(f"gpu-{trainer}", *SETTINGS, *settings, f"trainer={trainer}", config_dir="mine")
    return list(zip(waiting, prepare_cells("cpu", *SETTINGS, *settings, config_dir="mine"), strict=True))


def assert_same_results(cell, cpu_cell, devices=1):
    record, expected = cell.directory.read_record(), cpu_cell.directory.read_record()
    assert record.status == "done", cell.directory.log.read_text()
    assert record.device == f"{devices} x {NAME}"
    assert record.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-5)
    assert record.metrics == pytest.approx(expected.metrics, abs=1e-6)
    assert record.popular == pytest.approx(expected.popular, abs=1e-12)
    assert record.fit == pytest.approx(expected.fit, abs=1e-3)
    assert record.spectrum.values == pytest.approx(expected.spectrum.values, rel=1e-3)
    all_pairs = torch.arange(record.data.users), torch.arange(record.data.items)
    stored = [load_scorer(c.study, c.directory.read_record()).score_grid(*all_pairs) for c in (cell, cpu_cell)]
    torch.testing.assert_close(*stored, rtol=0, atol=1e-3 * stored[1].abs().max().item())


def run_on_gpu(cell):
    with FakeGpu() as gpu:
        run_cell(cell, WorkerEnv(threads=1, gpu=3))
    assert gpu.used == {3}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sgl")) for name in (*MODELS, *USER_MODELS)]
)
def test_a_cell_gives_the_cpus_results(name):
    ((cell, cpu_cell),) = prepare_cell_pairs(f"model={name}")
    run_on_gpu(cell)
    assert_same_results(cell, cpu_cell)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        (f"model={','.join(MODELS)}", "loss=drop", "noise.ratio=0.1", "protocol=scaled", "protocol.l2=0.01"),
        ("model=bpr,lightgcn", "loss=softmax"),
        (f"model={','.join(MODELS)}", *AUTOMATIC),
    ],
    ids=["drop", "softmax", "automatic"],
)
def test_other_settings_and_several_blocks_give_the_cpus_results(settings, monkeypatch):
    monkeypatch.setattr("embscale.ops.tiling.choose_tile_width", lambda *_: 3)
    for cell, cpu_cell in prepare_cell_pairs(*settings):
        run_on_gpu(cell)
        assert_same_results(cell, cpu_cell)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["model=sgl", "model=neumf", "model=cosine", "scheduler=cosine"])
@pytest.mark.parametrize("begin", [run_on_gpu, lambda cell: run_cell(cell, WorkerEnv(threads=1))], ids=["gpu", "cpu"])
def test_a_checkpoint_from_either_device_resumes(setting, begin):
    ((cell, cpu_cell),) = prepare_cell_pairs(setting)
    interrupt_cell(cell, 12 if setting == "model=neumf" else 7, begin)  # in the second epoch
    assert interrupt_cell(cell, run=run_on_gpu) >= 5
    assert_same_results(cell, cpu_cell)


@pytest.mark.slow
def test_two_gpus_give_the_cpus_results():
    """Only the fused step: torch's DDP wrapper needs CUDA streams, which the fake GPU lacks."""
    models = f"model={','.join(MODELS)},cosine_bpr"
    pairs = [pair for trainer in ("ddp", "sharded") for pair in prepare_cell_pairs(models, trainer=trainer)]
    Path("cells.pickle").write_bytes(pickle.dumps([cell for cell, _ in pairs]))
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank)], env=env) for rank in range(2)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for cell, cpu_cell in pairs:
        assert_same_results(cell, cpu_cell, devices=2)
    first, second = (pickle.loads(Path(f"{rank}.pickle").read_bytes()) for rank in range(2))
    assert first == second != []  # NCCL hangs on ranks whose collectives differ


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*MODELS, "cosine"])
def test_automatic_optimization_resumes_on_a_real_gpu_with_the_cpus_results(name):
    settings = AUTOMATIC[1:] if name == "cosine" else AUTOMATIC  # its loss is a mean, which cannot be reweighted
    ((cell, cpu_cell),) = prepare_cell_pairs(f"model={name}", "scheduler=cosine", *settings)
    for batch_count in (7, None):
        first_step = interrupt_cell(cell, batch_count, lambda cell: run_cell(cell, WorkerEnv(threads=1, gpu=0)))
    record, expected = cell.directory.read_record(), cpu_cell.directory.read_record()
    assert (first_step, record.optimization, "cpu" in record.device) == (7, "automatic", False)
    assert record.history["loss"] == pytest.approx(expected.history["loss"], rel=1e-3)
    assert record.metrics["test_ndcg@20"] == pytest.approx(expected.metrics["test_ndcg@20"], abs=0.01)


def run_rank(rank):
    """Run every cell in one process, as a worker does."""
    with FakeGpu() as gpu:
        for index, cell in enumerate(pickle.loads(Path("cells.pickle").read_bytes())):
            rendezvous_url = Path(f"rendezvous-{index}").absolute().as_uri()
            env = WorkerEnv(1, GPU_INDICES[rank], rank, len(GPU_INDICES), rendezvous=rendezvous_url)
            assert run_cell(cell, env) == "trained", cell.directory.log.read_text()
    assert gpu.used == {GPU_INDICES[rank]}
    Path(f"{rank}.pickle").write_bytes(pickle.dumps(gpu.collectives))


if __name__ == "__main__":
    run_rank(int(sys.argv[1]))

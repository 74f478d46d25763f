"""`make gpu` runs these. The same definitions run on a CPU wherever a test takes the `kernels` fixture."""

import numpy as np
import pytest
import torch

from embscale.data.sampling import draw_triples
from embscale.models.objectives import Objective
from embscale.ops.cuda.check import verify_kernels
from embscale.study.store import Study
from tests import reference
from tests.support import MODELS, TINY, make_learner, make_random_dataset, run_training, train_in_process

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize("name", reference.MODELS)
def test_follows_recbole(name):
    assert reference.replay_steps(name, tile=3, device=CUDA) < 1e-9


def test_the_kernels_give_the_plain_ops_results(caplog):
    assert verify_kernels(CUDA), caplog.text


@pytest.mark.parametrize("dim", [1, 100, 1024])
@pytest.mark.parametrize(("name", "few_rows"), [*((name, False) for name in MODELS), ("bpr", True), ("neumf", True)])
def test_the_kernels_take_the_cpus_steps(name, few_rows, dim):
    assert verify_kernels(CUDA)
    data, losses = make_random_dataset(0, 900, 1500, density=0.02), []
    for device in (CUDA, torch.device("cpu")):
        settings = {"dim": dim, "tile": 512, "few_rows": few_rows, "lr": 1e-3, "l2": 0.01, "dtype": torch.float32}
        model = make_learner(name, data, device=device, **settings)
        model.begin_epoch(0)
        losses.append([model.step(ids).item() for ids in np.array_split(draw_triples(data, 1, 0), 150, 1)])
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_a_step_never_waits_for_the_device(name):
    model = make_learner(
        name, data := make_random_dataset(0), device=CUDA, dtype=torch.float32, objective=Objective(0.9), l2=0.1
    )
    model.begin_epoch(0)
    model.step(draw_triples(data, 1, 0))  # a graph model uploads its graph once, at the first use
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model.step(draw_triples(data, 1, 0))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize("trainer", ["default", "ddp", "sharded"])
def test_a_sweep_gives_the_cpus_results(trainer, tmp_path):
    if trainer != "default" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    sweep = *TINY, f"model={','.join(MODELS)}", "model.dim=7", "trainer.max_epochs=2", "logger=none"
    run_training(*sweep, f"trainer={trainer}", "trainer.accelerator=gpu", f"study={tmp_path}/gpu")
    for on_cpu in train_in_process(tmp_path / "cpu", *sweep):
        record = Study.open(tmp_path / "gpu").get_cell_directory(on_cpu.id).read_record()
        assert "cpu" not in record.device
        assert record.metrics == pytest.approx(on_cpu.metrics, abs=1e-3)

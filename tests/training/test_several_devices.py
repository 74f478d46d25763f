"""DDP and sharded cells, on CPU processes over gloo."""

import json
import os
import subprocess
import sys

import pytest

from embscale.study.store import Study
from tests.support import MODELS, ROOT, TINY, prepare_cells, run_training, start_training, train_in_process, wait_until

pytestmark = pytest.mark.slow

SWEEP = (
    *(*TINY[1:], "dataset.tastes.users=61", "noise.ratio=0.1", f"model={','.join(MODELS)}", "model.dim=1,7"),
    *("loss=drop", "trainer.max_epochs=2", "trainer.fused_step=auto,false", "logger=none"),
)


@pytest.mark.parametrize("size", [2, 3])
def test_steps_are_those_of_one_device(size, tmp_path):
    command, rendezvous_url = [sys.executable, "-m", "tests.training.ranks"], (tmp_path / "meeting").as_uri()
    options = {"cwd": ROOT, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "stdout": subprocess.PIPE}
    for rank in [subprocess.Popen([*command, str(rank), str(size), rendezvous_url], **options) for rank in range(size)]:
        distances, sizes = json.loads(rank.communicate(timeout=600)[0])
        assert len(distances) == 16 + 6 * len(MODELS)
        assert {case: distance for case, distance in distances.items() if not distance < 1e-9} == {}
        for (narrow_traffic, _), (wide_traffic, share) in sizes.values():
            assert narrow_traffic == wide_traffic > 0
            assert share == pytest.approx(1 / size, abs=0.005)


@pytest.fixture(scope="module")
def single_device_records(tmp_path_factory):
    return train_in_process(tmp_path_factory.mktemp("single"), *SWEEP)


@pytest.mark.parametrize(("trainer", "devices"), [("ddp", 2), ("sharded", 3)])
def test_a_multirun_gives_one_devices_results(trainer, devices, single_device_records, tmp_path):
    run_training("-m", *SWEEP, f"trainer={trainer}", f"trainer.devices={devices}", f"study={tmp_path}")
    several = Study.open(tmp_path)
    assert {record.optimization for record in several.read_records()} == {"fused", "automatic"}
    for single in single_device_records:
        record = several.get_cell_directory(single.id).read_record()
        assert record.device.startswith("1 x" if (trainer, record.dim) == ("sharded", 1) else f"{devices} x")
        assert record.history["loss"] == pytest.approx(single.history["loss"], rel=1e-3)
        assert record.popular == pytest.approx(single.popular, abs=1e-12)
        if record.dim > 1:  # at width 1, many scores tie to within rounding
            assert record.metrics == pytest.approx(single.metrics, abs=1e-4)
            assert record.fit == pytest.approx(single.fit, abs=0.02)
            assert record.spectrum.values == pytest.approx(single.spectrum.values, rel=1e-2)
        assert several.get_cell_directory(single.id).read_user_ndcg().mean() == pytest.approx(
            record.metrics["test_ndcg@20"]
        )


def test_a_checkpoint_resumes_on_another_number_of_devices(tmp_path):
    sweep = *TINY[:-1], "model=neumf", "model.dim=7", "trainer.max_epochs=30", "protocol.patience=30", "logger=none"
    (cell,), (whole,) = prepare_cells(tmp_path / "interrupted", *sweep), train_in_process(tmp_path / "whole", *sweep)
    for devices, epochs in ((3, 2), (2, 6)):
        launch = start_training(
            *sweep,
            "trainer=sharded",
            f"trainer.devices={devices}",
            "trainer.checkpoint_seconds=0",
            f"study={tmp_path}/interrupted",
        )
        wait_until(lambda: (record := cell.directory.read_record()) and record.epochs >= epochs)  # noqa: B023
        launch.kill()
        launch.communicate()
        wait_until(lambda: not cell.directory.is_running())
        assert len(list(max(cell.directory.checkpoint.glob("step-*")).iterdir())) == devices
    saved = cell.directory.read_record().history["seconds"]
    (resumed,) = train_in_process(tmp_path / "interrupted", *sweep)
    assert resumed.history["seconds"][: len(saved)] == saved
    assert resumed.history["loss"] == pytest.approx(whole.history["loss"], rel=1e-2)

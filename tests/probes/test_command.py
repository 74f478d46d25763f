import csv
from unittest import mock

import pytest

from embscale.cli.probe import PROBES
from embscale.launch.pool import WorkerPool
from embscale.report.probed import read_probes
from tests.support import TINY, InProcessExecutor

SHORT = *TINY, "trainer.max_epochs=4", "logger=none", "seed=1,2"


@pytest.fixture(autouse=True)
def executor_factory():
    """Run the cells in this process, since each worker takes seconds to import torch."""
    with mock.patch("embscale.probes.run.WorkerPool", side_effect=InProcessExecutor) as factory:
        yield factory


@pytest.mark.slow
def test_every_probe_reaches_the_report(tmp_path, embscale, executor_factory):
    for name in PROBES:
        executor_factory.side_effect = WorkerPool if name == "gradients" else InProcessExecutor
        widths = "embedding_dim=2" if name == "perturbation" else "embedding_dim=4,8"
        assert "Figure:" in embscale("probe", name, *SHORT, widths, f"study={tmp_path}")
    embscale("report", tmp_path)
    checks = list(csv.DictReader((tmp_path / "report/checks.csv").read_text().splitlines()))
    assert {check["probe"].partition("-")[0] for check in checks} == set(PROBES)
    assert "not tested" not in {check["verdict"] for check in checks}
    assert all((tmp_path / f"report/figures/{check['probe']}.svg").exists() for check in checks)

    (filtered,) = (probed for probed in read_probes(tmp_path / "probes") if probed.probe == "spectrum")
    assert [check.value for check in filtered.checks[:3]] == pytest.approx([1, 1 / 3, 1 / 3], abs=0.01)


@pytest.mark.slow
def test_each_swept_setting_gets_a_result_and_a_repeat_replaces_it(tmp_path, embscale):
    for _ in range(2):
        embscale("probe", "mixup", *TINY, "noise.ratio=0,0.2", f"study={tmp_path}")
    titles = {probed.figure.title.partition(" · ")[2] for probed in read_probes(tmp_path / "probes")}
    assert titles == {"synthetic model.dim=64", "synthetic noise.ratio=0.2 model.dim=64"}
    assert len(list(tmp_path.glob("probes/*.json"))) == 2
    embscale("report", tmp_path)
    assert "does not hold" in (tmp_path / "report/index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lemma", "choose from 'perturbation'"),
        ("gradients model=sgl", "is about bpr"),
        ("gradients noise.ratio=0 dataset.tastes.noise=0", "pass a noise.ratio above 0"),
        ("spectrum model.layers=1,2", "run it once for each"),
        ("contrast noise.kind=swapped", "noise in the graph"),
        ("spectrum hydra/launcher=slurm", "on this machine"),
        ("spectrum model.hidden=[3]", "model.hidden is not a setting"),
    ],
)
def test_mistakes_end_a_probe_before_anything_is_written(tmp_path, embscale, arguments, message):
    assert message in embscale("probe", *arguments.split(), f"study={tmp_path}/study", expect=2)
    assert not (tmp_path / "study").exists()

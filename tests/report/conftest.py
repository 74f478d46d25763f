import pytest

from embscale.cli import main
from embscale.launch.maintenance import refresh_study
from embscale.study.store import Study
from tests.report.support import HOSTILE
from tests.support import TINY, train_in_process


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """Plain BPR with two seeds and two save ratios with one, of whose cells one failed."""
    directory = tmp_path_factory.mktemp("report")
    sweep = *TINY, "logger=none", "trainer.max_epochs=4", f"dataset.name={HOSTILE}", "model.dim=2,4,...,16"
    train_in_process(directory, *sweep, "seed=1,2")
    records = train_in_process(directory, *sweep, "loss=drop", "loss.save_ratio=0.8,0.9")
    Study.open(directory).get_cell_directory(records[0].id).write_record(
        records[0].model_copy(update={"status": "failed", "metrics": {}})
    )
    refresh_study(Study.open(directory))
    return Study.open(directory)


@pytest.fixture(scope="session")
def report(study):
    """The directory of that study's report."""
    assert main(["report", str(study.path)]) == 0
    return study.path / "report"

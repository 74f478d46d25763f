"""Launches from the command line and from Python."""

import re
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from scipy import sparse

import embscale as package
from embscale.study.store import Study
from tests.support import TINY, read_results, run_training

pytestmark = pytest.mark.slow

SHORT = *TINY, "trainer.max_epochs=3"


@pytest.fixture(scope="module")
def first_launch(tmp_path_factory):
    study = tmp_path_factory.mktemp("study")
    return study, run_training("model=bpr,lightgcn", "-m", "model.dim=2,4,…,16", *SHORT, f"study={study}")


@pytest.fixture
def study(first_launch, tmp_path):
    return shutil.copytree(first_launch[0], tmp_path / "study", symlinks=True)


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("embscale.launch.summary.write_figures", lambda *_: None)


@pytest.fixture
def train(embscale, no_figures):
    """Return a function that runs `embscale train` in this process, cells included."""
    return lambda *arguments, expect=0: embscale("train", "hydra/launcher=basic", *arguments, expect=expect)


def get_modification_times(study):
    return {path: path.stat().st_mtime_ns for path in study.glob("cells/*/record.json")}


def test_a_sweep_ends_with_a_table_a_plot_and_no_library_output(first_launch):
    study, output = first_launch
    rows = read_results(study)
    assert [(row["model"], row["dim"], row["status"]) for row in rows] == [
        (model, dim, "done") for model in ("bpr", "lightgcn") for dim in ("2", "4", "8", "16")
    ]
    table = output.partition("Test NDCG@20")[2]
    assert all(f"{float(row['test_ndcg@20']):.4f}" in table for row in rows)
    assert (study / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert not re.search("GPU|Warning|HYDRA|wandb:", output)
    assert output.count("On synthetic, use ") == 1
    assert "8 cells with the fused step" in output
    assert {row["optimization"] for row in rows} == {"fused"}


def test_only_missing_cells_are_trained(study, train):
    before = get_modification_times(study)
    output = train("model=bpr,lightgcn", "embedding_dim=2,4,...,16", *SHORT, f"study={study}")
    assert "8 done already, 0 to train" in output
    (truncated := min(before)).write_bytes(truncated.read_bytes()[:100])
    del before[truncated]
    assert "3 done already, 2 to train" in train("model.dim=2,4,...,32", *SHORT, "logger=none", f"study={study}")
    assert before.items() < get_modification_times(study).items()
    assert [row["status"] for row in read_results(study)] == ["done"] * 9


def test_a_fast_dev_run_runs_at_every_launch_and_is_never_a_result(study, train, embscale):
    before = [(study / name).read_text() for name in ("results.csv", "advice.json")]
    for _ in range(2):
        output = train("model.dim=4", "trainer.fast_dev_run=true", *SHORT, f"study={study}")
        assert "1 cell with automatic optimization" in output
        assert "fast_dev_run passed" in output
    assert [(study / name).read_text() for name in ("results.csv", "advice.json")] == before
    assert "8 cells, 8 done" in embscale("status", study)


def test_a_fused_and_an_unfused_cell_are_recorded_as_such(tmp_path, train):
    output = train("trainer.fused_step=auto,false", "model.dim=4", *SHORT, "logger=none", f"study={tmp_path}")
    assert re.search("1 cell with automatic optimization: .*fused_step", output)
    rows = {row["optimization"]: row for row in read_results(tmp_path)}
    assert (rows["fused"]["trainer.fused_step"], rows["automatic"]["trainer.fused_step"]) == ("auto", "False")
    assert all(record.optimization_reason for record in Study.open(tmp_path).read_records())


def test_the_printed_command_restores_deleted_weights_and_later_launches_keep_them(study, train, embscale):
    record = Study.open(study).read_records()[0]
    shutil.rmtree((directory := Study.open(study).get_cell_directory(record.id)).weights)
    recommend = "recommend", study, "--user", "0", "--model", record.model, "--dim", record.dim
    train(*shlex.split(embscale(*recommend, expect=2).splitlines()[-1])[2:], "logger=none")
    train("model=bpr,lightgcn", "model.dim=2,4,...,16", *SHORT, f"study={study}")
    assert "rank" in embscale(*recommend)
    assert directory.read_record().metrics == record.metrics


def test_a_failing_cell_stops_no_other_and_shows_in_the_exit_code(tmp_path, embscale, train):
    sweep = *TINY[:-1], "trainer.max_epochs=2", "logger=none", f"study={tmp_path}"
    output = run_training(*sweep, "protocol.lr=1e30,0.01", "model.dim=4,2000000000", expect=1)
    assert sorted(row["status"] for row in read_results(tmp_path)) == ["done", "failed", "too_large", "too_large"]
    assert re.search(r"too large: needs [\d.,]+ TiB of memory, and .* is available", output)
    assert "not finite in epoch 1" in embscale("status", tmp_path)
    train(*sweep, "protocol.lr=0.01", "model.dim=4,2000000000")
    train(*sweep, "protocol.lr=0.01", "model.dim=2000000000", expect=1)


def test_a_too_large_cell_is_checked_again_by_the_next_launch(tmp_path, train):
    sweep = *TINY, "trainer.max_epochs=1", "logger=none", "model.dim=60000", f"study={tmp_path}"
    assert re.search(
        r"would suffice \(trainer=sharded trainer.devices=\d+\)",
        train(*sweep, "trainer.max_memory_gib=1.07", expect=1),
    )
    train(*sweep)
    assert [row["status"] for row in read_results(tmp_path)] == ["done"]


def test_invalid_input_ends_the_launch_before_anything_is_written(tmp_path, train):
    (small := tmp_path / "small.csv").write_text("user,item\n1,2\n")
    for overrides, message in (
        ([*TINY, "model=sgl", "model.temperature=1,0"], "model.temperature=0 is invalid"),
        (["sed=1"], "Did you mean seed?"),
        (["dataset=file", f"dataset.path={small}"], "to evaluate"),
    ):
        assert message in train(*overrides, f"study={tmp_path}/study", expect=2).splitlines()[-1]
        assert not (tmp_path / "study").exists()


def test_weights_that_do_not_fit_in_memory_fail_the_launch_and_keep_the_results(study, train):
    shutil.rmtree(Study.open(study).get_cell_directory((record := Study.open(study).read_records()[0]).id).weights)
    output = train(f"study={study}", f"cell={record.id}", "trainer.max_memory_gib=0.01", expect=1)
    assert ("✓" in output, "could not be run again: needs" in output) == (False, True)
    assert Study.open(study).get_cell_directory(record.id).read_record().metrics == record.metrics


def test_an_experiment_can_name_the_launcher(tmp_path, embscale, monkeypatch):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/far.yaml").write_text(
        "# @package _global_\ndefaults:\n  - override /hydra/launcher: slurm\n"
    )
    monkeypatch.setenv("PATH", "")
    arguments = "--config-dir", tmp_path, "experiment=far", *SHORT, f"study={tmp_path}/study"
    assert "needs Slurm's sbatch" in embscale("train", *arguments, expect=2)


def test_plan_rejects_what_train_rejects(embscale):
    assert "model.temperature=0 is invalid" in embscale("plan", "model=sgl", "model.temperature=0", expect=2)


def test_plan_trains_nothing(study, embscale):
    before = get_modification_times(study)
    output = embscale("plan", *SHORT, "model.dim=16,32,2000000000", f"study={study}")
    assert re.search(r"dim=32 seed=1 +to train +\d+ MiB +[\d.]+ s", output)
    assert "3 cells: 1 done, 1 too large, 1 to train, roughly" in output
    assert get_modification_times(study) == before


def test_only_training_loads_torch(study):
    commands = [["plan", *TINY], ["data"], ["status", str(study)], ["report", str(study)], ["train", "--help"]]
    script = (
        "import sys, atexit; from embscale.cli import main; atexit.register(lambda: print('torch' in sys.modules))\n"
    )
    run = subprocess.run(
        [sys.executable, "-c", f"{script}assert not any(map(main, {commands}))"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout.split()[-1]) == (0, "False"), run.stderr


def test_from_python(tmp_path, no_figures):
    matrix = sparse.random_array((30, 40), density=0.3, rng=0)
    settings = {"model": ["bpr"], "embedding_dim": [2, 4, ..., 8], "study": tmp_path, "logger": "none"}
    from_matrix = package.sweep(matrix, "trainer.max_epochs=2", **settings)
    assert from_matrix[["dim", "status"]].to_numpy().tolist() == [[2, "done"], [4, "done"], [8, "done"]]
    frame = pd.DataFrame({"movieId": matrix.col, "userId": matrix.row.astype(str)})
    from_frame = package.sweep(frame, "trainer.max_epochs=2", **settings)
    pd.testing.assert_frame_equal(from_frame.drop(columns="dataset"), from_matrix.drop(columns="dataset"))


def test_a_model_from_outside_the_package(tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/cooled.yaml").write_text(
        "_target_: cooled.Cooled\nname: cooled\ndim: ${embedding_dim}\nheat: 2"
    )
    (tmp_path / "cooled.py").write_text(
        "from embscale.models.bpr import BPR\n"
        "class Cooled(BPR):\n"
        "    def __init__(self, context, heat: float):\n"
        "        super().__init__(context)\n"
        "        self.heat = heat\n"
        "    def loss(self, sums, batch):\n"
        "        return super().loss({'scores': sums['scores'] / self.heat}, batch)\n"
    )
    run_training("--config-dir", "conf", "model=cooled", "model.heat=1,3", *SHORT, "logger=none", cwd=tmp_path)
    assert len({row["test_ndcg@20"] for row in read_results(tmp_path / "multirun/default")}) == 2


@pytest.mark.parametrize(
    ("model", "dim", "fused_step"),
    [
        *(("bpr", 49152, "auto"), ("neumf", 16384, "auto"), ("lightgcn", 32768, "auto"), ("sgl", 16384, "auto")),
        ("lightgcn", 24576, "false"),
    ],
)
def test_the_planned_memory_is_near_the_peak(tmp_path, embscale, no_figures, model, dim, fused_step):
    cell = f"model={model}", f"model.dim={dim}", f"trainer.fused_step={fused_step}", "trainer.keep_weights=none"
    embscale("train", *cell, "dataset.tastes.per_user=8", "trainer.max_epochs=2", "logger=none", f"study={tmp_path}")
    (record,) = Study.open(tmp_path).read_records()
    assert record.peak_bytes > 2**30
    assert record.planned_bytes == pytest.approx(record.peak_bytes, rel=0.25)


def test_choose_width_ends_with_the_report_and_a_recommendation(tmp_path):
    (tmp_path / "clicks.csv").write_text("user,item\n" + "".join(f"{n % 31},{n * n % 47}\n" for n in range(300)))
    output = run_training(
        "-m", "experiment=choose_width", "dataset.path=clicks.csv", "model.dim=8,16", "seed=1,2", cwd=tmp_path
    )
    report, advice = output[output.index("Report: ") :].splitlines()[:2]
    assert (tmp_path / report.removeprefix("Report: ")).is_file()
    assert re.match(r"On clicks, use (svd|ials|distilled) at width (8|16),", advice)
    records = Study.open(tmp_path / "multirun/choose_width").read_records()
    assert len({(record.model, record.dim, record.seed) for record in records if record.status == "done"}) == 12

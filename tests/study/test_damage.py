"""Corrupt, edited, foreign and older files: no data is lost, and no problem is ignored silently."""

import csv
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from embscale.launch.maintenance import refresh_study
from embscale.runtime.errors import UserError
from embscale.study.store import Study
from tests.support import launch_in_process, read_results, train_in_process

QUICK = "logger=none", "trainer.max_epochs=2", "dataset=file"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("damage")
    (directory / "clicks.csv").write_text("user,item\n" + "".join(f"{n % 31},{n * n % 47}\n" for n in range(300)))
    launch_in_process(directory / "study", *QUICK, f"dataset.path={directory}/clicks.csv", "model.dim=32,64")
    return directory


@pytest.fixture
def study(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "here"))
    return Study.open("study")


@pytest.fixture
def forbid_training(monkeypatch):
    """Return a function after whose call any training fails the test."""
    return lambda: monkeypatch.setattr("pytorch_lightning.Trainer.fit", lambda *_, **__: pytest.fail("it trained"))


def launch_again(study, *overrides):
    return launch_in_process(study.path, *QUICK, "dataset.path=clicks.csv", "model.dim=32,64", *overrides)


def get_advised_cell(study):
    return study.get_cell_directory(json.loads((study.path / "advice.json").read_text())[0]["cell"])


def write_zeros(path):
    content = bytearray(path.read_bytes())
    start, length = len(content) // 2, min(4096, len(content) // 4)
    content[start : start + length] = bytes(length)
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:100])


@pytest.mark.parametrize(
    "damage",
    [
        truncate_file,
        write_zeros,
        Path.unlink,
        lambda path: path.write_text(path.read_text().replace('"curve"', '"id"')),
    ],
)
def test_a_damaged_record_is_named_and_trained_again(study, embscale, damage):
    before, directory = read_results(study.path), get_advised_cell(study)
    damage(directory.path / "record.json")
    status = embscale("status", study.path)
    assert directory.path.name in status
    assert "2 cells, 1 done, 1 unreadable" in status
    assert f"{directory.path.name} is unreadable" in embscale("recommend", study.path, "--user", 1)
    refresh_study(study)
    assert [(row["dataset"], row["status"]) for row in read_results(study.path)] == [
        ("clicks", "done"),
        ("clicks", "incomplete"),
    ]
    assert launch_again(study).ok
    assert [row["test_ndcg@20"] for row in read_results(study.path)] == [row["test_ndcg@20"] for row in before]


@pytest.mark.parametrize("change", [{"status": "paused"}, {"invented": 1}, {"config": {"model": "bpr"}}])
def test_a_record_of_a_newer_release_is_not_overwritten(study, embscale, change):
    path = get_advised_cell(study).path / "record.json"
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | change))
    assert "upgrade embscale" in embscale("status", study.path)
    assert "upgrade embscale" in embscale("export", study.path, "--cell", path.parent.name, "--out", "model", expect=2)
    with pytest.raises(UserError, match="upgrade embscale"):
        launch_again(study)
    assert path.read_text() == newer


@pytest.mark.parametrize("damage", [truncate_file, write_zeros, Path.unlink])
def test_the_printed_command_restores_lost_weights_though_the_file_has_changed(study, embscale, damage):
    recommend_arguments = "recommend", study.path, "--user", 1
    before, record = embscale(*recommend_arguments), get_advised_cell(study).read_record()
    damage(get_advised_cell(study).weights / "0.pt")
    Path("clicks.csv").write_text("other")
    command = shlex.split(embscale(*recommend_arguments, expect=2).splitlines()[-1])
    assert launch_in_process(study.path, *command[3:]).ok
    assert embscale(*recommend_arguments) == before
    assert (get_advised_cell(study).read_record().trained_at, len(study.read_records())) == (record.trained_at, 2)
    assert not (study.path / "wandb").exists()


def test_a_launch_restores_the_advised_cells_weights(study):
    write_zeros((directory := get_advised_cell(study)).weights / "0.pt")
    assert launch_again(study).ok
    assert directory.has_weights(directory.read_record())


def test_a_stored_cell_takes_no_other_settings(study):
    with pytest.raises(UserError, match=r"remove protocol\.lr=0\.1"):
        launch_in_process(study.path, f"cell={get_advised_cell(study).path.name}", "protocol.lr=0.1")
    with pytest.raises(UserError, match="no usable cell nosuch"):
        launch_in_process(study.path, "cell=nosuch")


def test_a_damaged_copy_of_the_split_is_rejected_and_repaired(study, embscale):
    write_zeros(next(study.path.glob("data/*/train_items.npy")))
    assert "missing or damaged" in embscale("recommend", study.path, "--user", 1, expect=2)
    launch_again(study)
    assert "rank" in embscale("recommend", study.path, "--user", 1)


def test_a_file_that_changes_and_changes_back(study):
    first, content = get_advised_cell(study), Path("clicks.csv").read_text()
    Path("clicks.csv").write_text(content + "1,46\n2,46\n")
    launch_again(study)
    assert get_advised_cell(study) != first
    Path("clicks.csv").write_text(content)
    launch_again(study)
    assert get_advised_cell(study) == first


def test_another_cut_off_is_measured_from_the_stored_weights(study, forbid_training):
    fresh = train_in_process("fresh", *QUICK, "dataset.path=clicks.csv", "model.dim=32,64", "protocol.top_k=[3,5,10]")
    forbid_training()
    assert [(r.id, r.metrics, r.popular) for r in launch_again(study, "protocol.top_k=[3]").records] == [
        (r.id, r.metrics, r.popular) for r in fresh
    ]


def test_weights_kept_by_a_later_launch_survive_a_better_seed(study):
    launch_again(study, "trainer.keep_weights=all")
    launch_again(study, "seed=2,3,4")
    assert len(list(study.path.glob("cells/bpr-*-1-*/weights"))) == 2


def test_inactive_settings_make_no_cell_and_get_a_warning(study, forbid_training, capsys):
    forbid_training()
    launch_again(study, "trainer.precision=bfloat16", "noise.kind=swapped", "protocol.valid_users=99")
    warnings = capsys.readouterr().err
    assert "protocol.valid_users=99 trainer.precision=bfloat16 has no effect on bpr" in warnings
    assert "noise.kind=swapped has no effect without a noise.ratio" in warnings


def test_a_users_column_stays_in_the_table(study):
    rows = [row | {"my note": f"=B{n}*2", "rank": f"-{n}.5"} for n, row in enumerate(read_results(study.path))]
    with (study.path / "results.csv").open("w", encoding="utf-8-sig", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        writer.writerows(reversed(rows))
    launch_again(study, "seed=1,2")
    assert [(row["my note"], row["rank"]) for row in read_results(study.path)] == [
        ("=B0*2", "-0.5"),
        ("", ""),
        ("=B1*2", "-1.5"),
        ("", ""),
    ]
    assert not list(study.path.glob("results-*"))


@pytest.mark.parametrize("edit", [lambda text: text.replace(",", ";"), lambda text: text + "my mean,,,0.3\n"])
def test_a_table_whose_edits_cannot_be_carried_over_is_kept(study, edit, capsys):
    (path := study.path / "results.csv").write_text(edited := edit(path.read_text()))
    refresh_study(study)
    assert (study.path / "results-edited-1.csv").read_text() == edited
    assert "results-edited-1.csv" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["curves.png", "report/index.html", "study.json", "advice.json", "cells/mine.txt"])
def test_a_foreign_directory_is_not_used_as_a_study(tmp_path, embscale, name):
    (path := tmp_path / name).parent.mkdir(exist_ok=True)
    path.write_text("mine")
    with pytest.raises(UserError, match="that is not a study's"):
        launch_in_process(tmp_path)
    assert "that is not a study's" in embscale("plan", f"study={tmp_path}", expect=2)
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["mine"]


@pytest.mark.parametrize("content", ['{"name": "trial"}', "[1]", '{"format": "csv"}', "\xff"])
def test_a_foreign_study_json_gets_a_message(tmp_path, embscale, content):
    (tmp_path / "cells").mkdir()
    (tmp_path / "study.json").write_text(content, "latin-1")
    assert "study.json is not embscale's" in embscale("status", tmp_path, expect=2)


def test_out_follows_a_link_and_fills_a_pipe(study, embscale):
    Path("link.csv").symlink_to("real.csv")
    Path("real.csv").touch(0o600)
    embscale("recommend", study.path, "--all", "--out", "link.csv")
    assert (Path("link.csv").is_symlink(), Path("real.csv").stat().st_mode & 0o777) == (True, 0o600)
    os.mkfifo("pipe")
    piped = []
    (reader := threading.Thread(target=lambda: piped.append(Path("pipe").read_text()), daemon=True)).start()
    embscale("recommend", study.path, "--all", "--out", "pipe")
    reader.join(10)
    assert (Path("pipe").is_fifo(), piped) == (True, [Path("real.csv").read_text()])


@pytest.mark.slow
def test_out_can_be_standard_output(study):
    Path("log.txt").write_text("before\n")
    arguments = "recommend study --user 1 -k 1 --out /dev/stdout"
    with Path("log.txt").open("a") as log:
        subprocess.run([sys.executable, "-m", "embscale", *arguments.split()], stdout=log, check=True)
    assert [line[:6] for line in Path("log.txt").read_text().splitlines()][:2] == ["before", "user,r"]
    assert len(Path("log.txt").read_text().splitlines()) == 3


@pytest.mark.slow
def test_a_read_only_study_has_a_status(study, require):
    require(shutil.which("unshare") and not subprocess.run(["unshare", "-rm", "true"]).returncode, "mount namespaces")
    directory = get_advised_cell(study)
    directory.write_record(directory.read_record().model_copy(update={"status": "incomplete"}))
    script = f"mount --bind -o ro study study && {sys.executable} -m embscale status study"
    with directory.acquire_lock():
        assert "1 running" in subprocess.check_output(["unshare", "-rm", "sh", "-c", script], text=True)
    assert "1 incomplete" in subprocess.check_output(["unshare", "-rm", "sh", "-c", script], text=True)


def test_an_unfinished_study_of_format_1_resumes(tmp_path, forbid_training):
    """The stored study is as commit e146a6c wrote it. Never regenerate it."""
    study = Study.open(shutil.copytree(Path(__file__).parent / "format-1-unfinished", tmp_path / "study"))
    stored = study.read_records()
    data = "dataset.tastes.users=12", "dataset.tastes.items=30", "dataset.tastes.per_user=6"
    sweep = *data, "logger=none", "model.dim=2", "trainer.max_epochs=3", "protocol.batch_size=4"
    (resumed,) = launch_in_process(study.path, *sweep, "model=neumf", "model.hidden=[3,2]").records
    assert resumed.history["seconds"][0] == stored[-1].history["seconds"][0]  # the first epoch was not repeated
    assert resumed.history["loss"] == pytest.approx([0.71900918, 0.71307922, 0.70871489], rel=1e-6)
    forbid_training()
    assert launch_in_process(study.path, *sweep, "protocol.top_k=[3]", "trainer.precision=bfloat16").ok
    assert launch_in_process(study.path, *sweep).records[0].metrics.keys() > {"test_ndcg@3", "test_ndcg@5"}
    assert launch_in_process(study.path, *sweep, "model=lightgcn", "model.layers=0").ok
    assert [record.id for record in study.read_records()] == [record.id for record in stored]

"""The commands in the README and the manual, run as they are written but on tiny data."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from embscale.launch.maintenance import refresh_study
from embscale.study.store import Study
from tests.support import ROOT, TINY, check_models, train_in_process, write_examples

SHORT = "trainer.max_epochs=1", "logger=none", "seed=1", "model.dim=2,4"
COMMAND = re.compile(r"^    ((?:python train\.py|embscale|make) (?:.*\\\n)*.*)", re.MULTILINE)
PAGES = [
    page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))) if COMMAND.search(page.read_text())
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """With the files and the studies that the pages take for granted."""
    directory = tmp_path_factory.mktemp("manual")
    pairs = ((user, (user * n + n * n) % 31) for user in range(50) for n in range(12))
    (directory / "clicks.csv").write_text("user,item\n" + "".join(f"{user},{item}\n" for user, item in pairs))
    train_in_process(demo := directory / "multirun/demo", *TINY, *SHORT)
    refresh_study(Study.open(demo))
    (directory / "users.txt").write_text("1\n2\n")
    (directory / "in-stock.txt").write_text("7\n9\n11\n")
    write_examples(directory)
    shutil.copytree(demo, directory / "multirun/default")
    shutil.copy(demo / "results.csv", directory)
    return directory


def replace_with_tiny_data(words):
    """On one device, with clicks.csv for whichever dataset is named."""
    replaced = ("dataset", "model.dim", "embedding_dim", "seed", "trainer", "hydra", "logger", "-m")
    return [
        *(word for word in words if not word.startswith(replaced)),
        "dataset=file",
        "dataset.path=clicks.csv",
        *SHORT,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_commands_run(page, workspace, tmp_path, monkeypatch, embscale):
    monkeypatch.chdir(shutil.copytree(workspace, tmp_path / "here"))
    monkeypatch.syspath_prepend(tmp_path / "here")
    if page.name == "evaluating.md":  # its als.py needs implicit, so an export stands in for the outside model
        shutil.copytree("multirun/demo", "multirun/choose")
        embscale("export", "multirun/choose", "--out", "als")
        embscale("recommend", "als", "--all", "--out", "top.csv")
    for line in COMMAND.findall(page.read_text()):
        program, command, *words = shlex.split(line.replace("\\\n", " "), comments=True)
        if program == "make":
            subprocess.run([program, "--dry-run", command, *words], cwd=ROOT, check=True, capture_output=True)
            continue
        if "hydra/sweeper=optuna" in words:  # tests/launch/test_optuna.py runs this command
            continue
        config_dir = words[1] if words[:1] == ["--config-dir"] else None
        words = words[2:] if config_dir else words
        if command in ("train.py", "plan", "data"):
            jobs = check_models([word for word in words if word != "-m"], config_dir)
        if command == "train.py":
            overrides = [word for word in replace_with_tiny_data(words) if not word.startswith("study")]
            assert {
                record.status for record in train_in_process(jobs[0].config.study, *overrides, config_dir=config_dir)
            } == {"done"}
        elif command in ("plan", "probe"):
            embscale(command, *replace_with_tiny_data(words))
        elif command == "data":
            embscale(command, *(words if "dataset=file" in words else ()))
        else:
            embscale(command, *words)


@pytest.mark.slow
def test_the_python_of_choosing_and_faiss_lists_what_recommend_does(workspace, tmp_path):
    script = """
import choose, serve, embscale
table = embscale.load("model").recommend(k=10)
assert table["user"].nunique() == 50
for user, rows in table.groupby("user"):
    assert serve.recommend(user) == rows["item"].tolist(), user
"""
    subprocess.run([sys.executable, "-c", script], cwd=shutil.copytree(workspace, tmp_path / "here"), check=True)

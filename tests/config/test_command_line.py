"""Hydra's flags on `embscale train`, tab completion, and `compose_config`."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from hydra import compose, initialize_config_dir

from embscale.cli import COMMANDS, main
from embscale.config.completion import list_completions
from embscale.config.jobs import compose_config, compose_jobs, validate_config
from embscale.runtime.errors import UserError


@pytest.fixture
def config_dir(tmp_path):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer/rmsprop.yaml").write_text("_target_: torch.optim.RMSprop\nname: rmsprop\nalpha: 0.9")
    return tmp_path


def print_config(capsys, *arguments):
    assert main(["train", "--cfg", "job", *arguments]) == 0
    return capsys.readouterr().out


def test_cfg_prints_the_axes_and_the_first_cell_of_a_sweep(capsys):
    output = print_config(capsys, "model=lightgcn,sgl", "-m", "model.layers=1", "model.dim=2,4,...,8")
    assert output.startswith("# 6 cells: model=lightgcn,sgl model.dim=2,4,8\n")
    assert yaml.safe_load(output)["model"].items() >= {"name": "lightgcn", "layers": 1, "dim": 2}.items()


def test_cfg_prints_an_experiment_that_lacks_a_value(capsys):
    output = print_config(capsys, "experiment=choose_width", "--resolve", "--package", "model")
    assert output.startswith("# 54 cells: model=svd,ials,distilled ")
    assert yaml.safe_load(output).items() >= {"name": "svd", "dim": 8}.items()


def test_help_lists_the_options_of_a_config_dir(embscale, config_dir):
    assert "optimizer: adagrad, adam, adamw, rmsprop, sgd" in embscale("train", "-h", "seed=1,2", "-cd", config_dir)
    assert "--shell-completion" in embscale("train", "--hydra-help")


@pytest.mark.parametrize("command", [[], ["train"]])
def test_version(embscale, command):
    assert embscale(*command, "--version").startswith(f"embscale {version('embscale')} ")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("embscale pl", ["plan"]),
        ("embscale status ", []),
        ("python train.py mod", ["model.", "model="]),
        ("python train.py -m model=bpr,s", ["model=bpr,sgl", "model=bpr,simgcl", "model=bpr,svd"]),
        ("embscale plan model=sgl,simgcl model.dim=2,4,…,8 model.la", ["model.layers="]),
        ("embscale train hydra/launcher=sl", ["hydra/launcher=slurm"]),
        ("embscale train -cd . optimizer=r", ["optimizer=rmsprop"]),
        ("embscale train dataset.path=./opt", ["dataset.path=./optimizer/"]),
        ("embscale train dataset.path=opt", ["dataset.path=optimizer/"]),
    ],
)
def test_completions(config_dir, monkeypatch, line, expected):
    monkeypatch.chdir(config_dir)
    assert list_completions(line, COMMANDS) == expected


@pytest.mark.slow
@pytest.mark.parametrize("program", ["embscale train", "python train.py"])
def test_completion_in_bash(program):
    script = (
        f'eval "$({program} -sc install=bash)"; COMP_LINE="{program} dataset=ml-1"; COMP_CWORD=2; '
        'hydra_bash_completion; echo "${COMPREPLY[@]}"'
    )
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["bash", "-c", script], cwd=Path(__file__).parents[2], env=env, text=True)
    assert output.split() == ["dataset=ml-100k", "dataset=ml-1m"]


def test_compose_config_gives_the_config_of_the_same_command(config_dir):
    overrides = "model=sgl", "model.dim=16", "optimizer=rmsprop", "trainer.gradient_clip_val=1"
    config = compose_config(*overrides, config_dir=config_dir)
    assert (config.model.dim, config.optimizer.alpha, "hydra" in config) == (16, 0.9, False)
    assert validate_config(config) == compose_jobs(overrides, str(config_dir))[0].config
    with pytest.raises(UserError, match="sweep 2 cells"):
        compose_config("seed=1,2")


def test_compose_config_works_inside_another_hydra_application(tmp_path):
    (tmp_path / "outer.yaml").write_text("value: 1")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        assert compose_config("seed=3").seed == 3
        assert compose("outer").value == 1

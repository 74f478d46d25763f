"""Installs that differ from the usual one: other platforms, other builds of torch, and read-only directories."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile

import pytest

import embscale as package
from embscale.runtime.files import get_cache_directory
from tests.support import ROOT, TINY, read_results


def test_windows_is_refused_in_one_line(embscale, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        assert re.fullmatch("error: .*WSL 2\n", embscale("train", expect=2))
        with pytest.raises(package.UserError, match="WSL 2"):
            _ = package.sweep


def test_with_a_read_only_home_the_cache_is_private(tmp_path, monkeypatch):
    (home := tmp_path / "home").touch()  # nothing can be made under a file, not even by root
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.delenv("EMBSCALE_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert (get_cache_directory().parent, get_cache_directory().stat().st_mode & 0o777) == (tmp_path, 0o700)
    get_cache_directory().chmod(0o777)
    with pytest.raises(PermissionError, match="set EMBSCALE_CACHE"):
        get_cache_directory()


@pytest.mark.slow
def test_a_read_only_install_with_a_read_only_home_trains_and_serves(tmp_path):
    installed = shutil.copytree(ROOT / "src", tmp_path / "site", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "conf", installed / "embscale/conf")
    for directory in {path.parent for path in installed.rglob("*.py")}:
        (directory / "__pycache__").touch()
    (tmp_path / "home").touch()
    (tmp_path / "tmp").mkdir()
    env = {name: value for name, value in os.environ.items() if not re.match("NUMBA_|XDG_|EMBSCALE_", name)}
    env |= {"PYTHONPATH": str(installed), "HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "tmp")}

    def run_command(*arguments, **more):
        command = [sys.executable, "-m", "embscale", *arguments]
        done = subprocess.run(command, env=env | more, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    run_command("train", *TINY, "trainer.max_epochs=1", "model.dim=2", "study=study")
    assert [row["status"] for row in read_results(tmp_path / "study")] == ["done"]
    assert any(tmp_path.glob("tmp/embscale-cache-*/numba/*/*.nbi"))
    run_command("recommend", "study", "--all", "--out", "lists.csv", EMBSCALE_CACHE=str(tmp_path / "home/nowhere"))


def write_old_interpreter(path):
    """Write an executable that runs `-c CODE` as if it were Python 3.11."""
    path.write_text(f"#!{sys.executable}\nimport sys\nsys.version_info = (3, 11, 9)\nexec(sys.argv[2])\n")
    path.chmod(0o755)
    return path


def test_make_refuses_an_old_interpreter_before_it_installs_anything(tmp_path):
    for name in ("Makefile", "constraints.txt", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "install", f"PYTHON={write_old_interpreter(tmp_path / 'python')}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode
    assert "requires Python 3.15" in result.stderr
    assert not (tmp_path / ".venv").exists()


def write_wheel(directory, name, version, requires=""):
    directory.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path := directory / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", f"{info}/METADATA,,\n{info}/WHEEL,,\n{info}/RECORD,,\n")
    (directory / "index.html").write_text(f'<!DOCTYPE html><a href="{path.name}">{path.name}</a>')
    return path


@pytest.mark.slow
def test_make_install_takes_torch_from_the_index_named_and_keeps_it(tmp_path):
    """With our Makefile and pins, but empty packages from two local indexes."""
    for name in ("Makefile", "constraints.txt", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    (pinned,) = re.findall(r"^torch==(.*)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    write_wheel(tmp_path / "default/torch", "torch", pinned)
    write_wheel(tmp_path / "older/torch", "torch", "2.14.1+cu126")
    project_wheel = write_wheel(tmp_path / "built", "own", "1", "Requires-Dist: torch\nProvides-Extra: dev\n")
    (tmp_path / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="own"\nbackend-path=["."]')
    (tmp_path / "own.py").write_text(
        "import shutil\n"
        f"def build_editable(to, *_): shutil.copy({str(project_wheel)!r}, to); return {project_wheel.name!r}"
    )
    env = {name: value for name, value in os.environ.items() if not re.match("PIP_|MAKE|TORCH_INDEX", name)}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_INDEX_URL": (tmp_path / "default").as_uri()}
    env |= {"PIP_DISABLE_PIP_VERSION_CHECK": "1"}

    def install_and_get_torch_version(*variables):
        subprocess.run(["make", "install", f"PYTHON={sys.executable}", *variables], cwd=tmp_path, env=env, check=True)
        (distribution,) = tmp_path.glob(".venv/lib/*/site-packages/torch-*")
        return distribution.stem.removeprefix("torch-")

    # An interpreter that is too old left a .venv that claims to be installed.
    (tmp_path / ".venv/bin").mkdir(parents=True)
    write_old_interpreter(tmp_path / ".venv/bin/python")
    (tmp_path / ".venv/installed").touch()
    assert install_and_get_torch_version() == pinned
    assert install_and_get_torch_version(f"TORCH_INDEX={(tmp_path / 'older').as_uri()}") == "2.14.1+cu126"
    assert subprocess.run(["make", "--question", "install"], cwd=tmp_path, env=env).returncode == 0
    (tmp_path / "constraints.txt").touch()
    assert install_and_get_torch_version() == "2.14.1+cu126"
    assert install_and_get_torch_version("TORCH_INDEX=") == pinned

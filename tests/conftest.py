import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from embscale.cli import main
from embscale.training.worker_env import ENVIRONMENT

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

os.environ.update(ENVIRONMENT, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
for name in ("EMBSCALE_DATA", "SLURM_GPUS_ON_NODE"):
    os.environ.pop(name, None)
_VISIBLE_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES")
_LONGEST_TESTS = "tests/launch/", "tests/training/", "tests/ops/test_triton.py", "tests/test_manual.py"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Import the test modules without garbage collection, which would scan torch's objects many times."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(items):
    """Start the longest files first, so that no parallel worker runs one alone at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith(_LONGEST_TESTS))


def pytest_collection_finish(session):
    """CUDA reads which GPUs are visible once, so it has to before any other test hides them."""
    if any(item.get_closest_marker("gpu") for item in session.items):
        import torch

        torch.cuda.is_available()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Only a test that is marked `gpu` sees one. That holds for its fixtures and its processes too."""
    if (visible := _VISIBLE_GPUS if item.get_closest_marker("gpu") else "") is None:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


@pytest.fixture(scope="session", autouse=True)
def _isolate_directories(tmp_path_factory):
    """No test reads or writes the user's datasets or cache."""
    os.environ["EMBSCALE_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["EMBSCALE_DATA"] = str(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", autouse=True)
def _freeze_live_objects():
    """Exclude what earlier modules imported or compiled from the garbage collection that follows each cell."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def require():
    """Skip a test that lacks something. With EMBSCALE_NO_SKIPS set, fail it."""
    skip_or_fail = pytest.fail if os.environ.get("EMBSCALE_NO_SKIPS") else pytest.skip
    return lambda present, what: present or skip_or_fail(f"needs {what}")


@pytest.fixture(scope="session")
def fixtures(require):
    """Return the directory with real datasets (`data/`) and RecBole's values (`reference/`)."""
    return Path(require(os.environ.get("EMBSCALE_FIXTURES"), "real data and reference values: set EMBSCALE_FIXTURES"))


@pytest.fixture(autouse=True)
def _one_thread():
    """Tiny tensors gain nothing from more, and lose much on a busy machine."""
    from embscale.runtime.threads import set_thread_count

    set_thread_count(1)


@pytest.fixture(params=["tuned", "plain"])
def kernels(request, monkeypatch):
    """Run the test with the CPU's kernels, and again with the definitions that a GPU runs."""
    monkeypatch.setattr("embscale.ops.kernel.ENABLED", request.param == "tuned")


@pytest.fixture
def gpu():
    """Run the test with a fake CUDA device, `gpu.device`."""
    from tests.fake_gpu import FakeGpu

    with FakeGpu() as fake_gpu:
        yield fake_gpu


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Run the test in a directory that has the files of the manual's examples."""
    from tests.support import unload_examples, write_examples

    write_examples(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    unload_examples()


@pytest.fixture
def embscale(capsys):
    """Run a command in this process, check its exit code, and return what it printed."""

    def run_command(*arguments, expect=0):
        capsys.readouterr()
        try:
            code = main(list(map(str, arguments)))
        except SystemExit as end:
            code = end.code
        printed = capsys.readouterr()
        assert code == expect, printed
        return printed.out + printed.err

    return run_command

import importlib
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock

FILES = {
    "constants.py": "OFFSET = 100\n",
    "inner.py": "import numba\n@numba.njit\ndef scale_value(x):\n    return 2 * x\n",
    "outer.py": "import numba\nfrom kernels import inner\n@numba.njit\ndef call_inner(x):\n"
    "    return inner.scale_value(x)\n",
    "main.py": "from embscale.runtime.jit import jit\nfrom kernels.constants import OFFSET\n"
    "from kernels.outer import call_inner\n@jit()\ndef compute_total(x):\n    return call_inner(x) + OFFSET\n",
}


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Write a package whose kernel uses a helper and a constant from other files, and return its directory."""
    (directory := tmp_path / "kernels").mkdir()
    for name, text in FILES.items():
        (directory / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    return directory


def import_kernel():
    """Import the kernel afresh, as a new process would."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "kernels"]:
        del sys.modules[name]
    return importlib.import_module("kernels.main").compute_total


@pytest.mark.parametrize(
    ("name", "old", "new", "expected"), [("inner.py", "2 * x", "30 * x", 130), ("constants.py", "100", "7", 9)]
)
def test_an_edit_in_another_file_invalidates_the_cache(package, name, old, new, expected):
    assert import_kernel()(1) == 102
    unchanged = import_kernel()
    assert unchanged(1) == 102
    assert unchanged.stats.cache_hits.total() == 1
    (package / name).write_text(FILES[name].replace(old, new))
    assert import_kernel()(1) == expected


def test_a_kernel_waits_for_the_process_that_compiles_it(package, tmp_path):
    first = import_kernel()
    first(1)
    cache_directory = tmp_path / first.stats.cache_path
    (lock_path,) = cache_directory.glob("*.lock")
    for path in cache_directory.glob("*.nb?"):
        shutil.move(path, tmp_path)
    second = import_kernel()
    with ThreadPoolExecutor(1) as pool:
        with FileLock(lock_path):
            result = pool.submit(second, 1)
            with pytest.raises(TimeoutError):
                result.result(timeout=0.5)
            for path in tmp_path.glob("*.nb?"):
                shutil.move(path, cache_directory)
        assert result.result() == 102
    assert second.stats.cache_hits.total() == 1

"""The Triton kernels without a GPU: run in Triton's interpreter on the fake device, and compiled for real GPUs.

Triton chooses between the two when it is imported, so each test is a process that runs a function of this file.
"""

import itertools
import logging
import os
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import numpy as np
import pytest
import torch

from embscale.data.sampling import draw_triples
from embscale.models.objectives import Objective, Softmax
from embscale.ops.cuda import VERIFIED_KERNELS, check
from tests.fake_gpu import FakeGpu
from tests.support import MODELS, ROOT, make_learner, make_random_dataset

SMALL_GRAPH = {"shape": (5, 8), "density": 0.8}
"""The interpreter's time is proportional to the number of rows. Some rows still exceed a tile's four entries."""
CASES = [
    *({"name": name, "dim": 5, "tile": 3, "l2": 0.1, "objective": Objective(0.8), **SMALL_GRAPH} for name in MODELS),
    *({"name": name, "dim": 1, "few_rows": True, "l2": 0.1} for name in ("bpr", "neumf")),
    *({"name": name, "dim": 7, "tile": 7, "few_rows": True} for name in ("bpr", "neumf")),
    *({"name": name, "dim": 70, "tile": 70, "density": 1.0} for name in ("bpr", "lightgcn")),
    {"name": "bpr", "dim": 4, "few_rows": True, "objective": Softmax(negatives=3, temperature=0.5)},
]


def run_in_subprocess(function, tmp_path, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_CACHE_DIR": str(tmp_path)} | env
    run = subprocess.run([sys.executable, __file__, function.__name__], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def train_three_steps(device, name, shape=(14, 20), density=0.3, **settings):
    data = make_random_dataset(0, *shape, density)
    learner = make_learner(name, data, device=device, dtype=torch.float32, lr=1e-3, **settings)
    learner.begin_epoch(0)
    losses = [learner.step(ids) for ids in np.split(draw_triples(data, 1, 0)[:, :18], 3, 1)]
    return torch.stack(losses).cpu(), {key: value.cpu() for key, value in learner.state_dict().items()}


def check_interpreted_kernels():
    with FakeGpu() as gpu:
        assert check.verify_kernels(gpu.device)
        for case in CASES:
            torch.testing.assert_close(
                train_three_steps(gpu.device, **case),
                train_three_steps(torch.device("cpu"), **case),
                rtol=1e-5,
                atol=2e-6,
            )


def check_faulty_kernels():
    from embscale.ops.cuda import kernels

    launch = kernels.launch_kernel
    for faulty in (
        kernels._compute_product,
        kernels._apply_adam,
        kernels._score_pairs,
        kernels._apply_dropout,
        kernels._apply_momentum_steps,
    ):

        def launch_short(kernel, rows, *arguments, faulty=faulty, **tile):
            launch(kernel, rows // 2 if kernel is faulty else rows, *arguments, **tile)

        check.verify_kernels.cache_clear()
        with FakeGpu() as gpu, mock.patch.object(kernels, "launch_kernel", launch_short):
            with mock.patch.object(check, "WIDTHS", [3]), mock.patch.object(logging.Logger, "warning") as warning:
                assert not check.verify_kernels(gpu.device)
            assert "differs from PyTorch's" in warning.call_args[0][0]
            assert not VERIFIED_KERNELS


def compile_for_gpus():
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from embscale.ops.cuda import kernels

    def collect_variants(work):
        """What Triton would compile apart for the launches of `work`, but for the alignment of addresses."""
        variants = set()

        def record_launch(kernel, rows, width, *arguments, **tile):
            given = dict(zip(kernel.arg_names, arguments, strict=False)) | tile
            fixed = {key for key, value in given.items() if value is None or key in tile}
            fixed |= {"width"} if given["width"] == 1 else set()
            types = [(key, "constexpr" if key in fixed else mangle_type(value)) for key, value in given.items()]
            variants.add((kernel, tuple(types), tuple((key, given[key]) for key in sorted(fixed))))

        with FakeGpu() as gpu, mock.patch.object(kernels, "launch_kernel", record_launch):
            VERIFIED_KERNELS[gpu.device] = kernels
            work(gpu.device)
        return variants

    checked = collect_variants(lambda device: check.run_ops(device, is_deferred=True))
    used = collect_variants(lambda device: [train_three_steps(device, **case) for case in CASES])
    assert {variant for variant in used if ("width", 1) not in variant[2]} <= checked
    assert len({kernel for kernel, *_ in used}) == 5
    # Each variant is compiled once. The variants of a kernel are adjacent, so each kernel gets both architectures.
    variants = sorted(checked | used, key=lambda variant: (variant[0].__name__, str(variant[1:])))
    builds = list(zip(variants, itertools.cycle((80, 90))))
    assert len({(kernel, capability) for (kernel, *_), capability in builds}) == 10
    for (kernel, types, constants), capability in builds:
        source = triton.compiler.ASTSource(kernel, dict(types), dict(constants))
        built = triton.compile(source, target=GPUTarget("cuda", capability, 32))
        assert f".target sm_{capability}" in built.asm["ptx"]
        assert built.asm["cubin"]


@pytest.fixture
def _triton(require):
    require(find_spec("triton"), "Triton")


@pytest.mark.slow
@pytest.mark.usefixtures("_triton")
class TestKernels:
    def test_give_the_plain_ops_results_and_the_cpus_steps(self, tmp_path):
        run_in_subprocess(check_interpreted_kernels, tmp_path, TRITON_INTERPRET="1")

    def test_are_refused_if_any_is_faulty(self, tmp_path):
        run_in_subprocess(check_faulty_kernels, tmp_path, TRITON_INTERPRET="1")

    def test_compile_for_a100_and_h100_in_no_form_that_the_check_leaves_out(self, tmp_path):
        run_in_subprocess(compile_for_gpus, tmp_path, TRITON_INTERPRET="0")


def test_without_triton_the_plain_ops_are_used_and_the_log_says_why(gpu, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "embscale.ops.cuda.kernels", None)
    monkeypatch.setattr(check, "WIDTHS", [3])
    assert not check.verify_kernels.__wrapped__(gpu.device)
    assert not VERIFIED_KERNELS
    assert "ModuleNotFoundError" in caplog.text


if __name__ == "__main__":
    globals()[sys.argv[1]]()

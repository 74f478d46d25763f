"""Listing GPUs through a fake driver, and the errors for a GPU that torch cannot use."""

import os
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pynvml as nvml
import pytest
import torch

from embscale.launch import machine
from embscale.launch.machine import Machine
from embscale.runtime import gpus
from embscale.runtime.errors import UserError
from embscale.training.run import run_cell
from embscale.training.worker_env import UnusableGpu, WorkerEnv
from tests.fake_gpu import FakeGpu
from tests.support import ROOT, TINY, prepare_cells

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nSearch for the error's name"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040)."


@dataclass
class FakeDevice:
    """A GPU. A field that is None makes the driver raise a permission error."""

    uuid: str
    free: int | None
    slots: tuple | None = None
    mode: int = nvml.NVML_COMPUTEMODE_DEFAULT
    capability: tuple[int, int] = (8, 0)


@pytest.fixture
def driver(monkeypatch):
    def require_value(value):
        if value is None:
            raise nvml.NVMLError(nvml.NVML_ERROR_NO_PERMISSION)
        return value

    def install_driver(*devices, cuda=13000, visible=None):
        for name, function in {
            "Init": lambda: None,
            "Shutdown": lambda: None,
            "SystemGetCudaDriverVersion": lambda: cuda,
            "DeviceGetCount": lambda: len(devices),
            "DeviceGetHandleByIndex": lambda index: require_value(devices[index]),
            "DeviceGetUUID": lambda device: device.uuid,
            "DeviceGetName": lambda device: f"Card {device.uuid}",
            "DeviceGetMemoryInfo": lambda device: SimpleNamespace(free=require_value(device.free)),
            "DeviceGetComputeMode": lambda device: device.mode,
            "DeviceGetCudaComputeCapability": lambda device: device.capability,
            "DeviceGetMaxMigDeviceCount": lambda device: len(require_value(device.slots)),
            "DeviceGetMigDeviceHandleByIndex": lambda device, slot: require_value(device.slots[slot]),
        }.items():
            monkeypatch.setattr(nvml, f"nvml{name}", function)
        monkeypatch.setattr(machine, "_has_cuda_build", lambda: True)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
        if visible is None:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    return install_driver


@pytest.mark.parametrize(
    ("visible", "free"), [(None, [1, 2, 3]), ("2,0", [3, 1]), ("GPU-b", [2]), ("", []), ("-1", []), ("1,7,0", [2])]
)
def test_cuda_visible_devices(driver, visible, free):
    driver(FakeDevice("GPU-aa", 1), None, FakeDevice("GPU-bb", 2), FakeDevice("GPU-cc", 3), visible=visible)
    assert Machine.detect_local().gpus == tuple(free)


@pytest.mark.parametrize(
    ("visible", "free"),
    [("MIG-y", [10]), ("MIG-y,MIG-x", [10]), ("1", [5]), (None, [5]), ("0", [80]), ("MIG-z", [])],
)
def test_a_mig_instance_has_its_own_memory(driver, visible, free):
    driver(
        FakeDevice("GPU-aa", 80),
        FakeDevice("GPU-bb", None, (None, FakeDevice("MIG-x", 5), FakeDevice("MIG-y", 10))),
        visible=visible,
    )
    assert Machine.detect_local().gpus == tuple(free)


def test_exclusive_gpus_are_known_by_cudas_index(driver):
    driver(
        FakeDevice("GPU-aa", 1, mode=nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS), FakeDevice("GPU-bb", 1), visible="1,0"
    )
    assert Machine.detect_local().exclusive_gpus == {1}


def test_the_advised_wheels_have_kernels_for_their_compute_capabilities():
    for cuda, devices in gpus.WHEELS.items():
        built = torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
        for device in (37, 50, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120):
            assert (device in devices) == any(torch.cuda._code_compatible_with_device(device, code) for code in built)


def create_failing_gpu(message, after=0):
    """Return a fake GPU that raises `message` after `after` ops."""

    def raise_error(*_):
        if gpu.ops.total() > after:
            raise RuntimeError(message)

    gpu = FakeGpu(observer=raise_error)
    return gpu


@pytest.mark.parametrize(
    ("installed", "capability", "cuda", "error", "remediation"),
    [
        ("13.2", (7, 0), 13000, NO_KERNEL, "`make install TORCH_INDEX=https://download.pytorch.org/whl/cu126`"),
        ("13.2", (8, 0), 12040, OLD_DRIVER, "whl/cu126"),
        ("13.2", (12, 0), 12080, OLD_DRIVER, "update the driver"),
        ("12.6", (10, 0), 13010, NO_KERNEL, "whl/cu132"),
        ("13.2", (8, 0), 11080, OLD_DRIVER, "update the driver"),
        ("13.2", (7, 0), 13000, "CUDA error: CUDA-capable device(s) is/are busy or unavailable", "Other processes"),
        ("13.2", (9, 0), 13000, "CUDA error: uncorrectable ECC error encountered", "Check its driver"),
    ],
)
def test_a_gpu_that_runs_no_kernel_is_rejected_with_the_remediation(
    driver, monkeypatch, tmp_path, installed, capability, cuda, error, remediation
):
    (cell,) = prepare_cells(tmp_path, *TINY)
    driver(FakeDevice("GPU-aa", 1), FakeDevice("GPU-bb", 1, capability=capability), cuda=cuda)
    monkeypatch.setattr(torch.version, "cuda", installed)
    with create_failing_gpu(error), pytest.raises(UnusableGpu, match=r"cannot use GPU 1 \(Card GPU-bb\)") as rejection:
        run_cell(cell, WorkerEnv(1, gpu=1))
    assert error.splitlines()[0] in str(rejection.value)
    assert remediation in str(rejection.value)
    assert cell.directory.read_record() is None


def test_asking_a_cpu_wheel_for_a_gpu_names_the_wheel(driver, monkeypatch, tmp_path):
    (cell,) = prepare_cells(tmp_path, *TINY, "trainer.accelerator=gpu")
    driver(FakeDevice("GPU-aa", 1))
    monkeypatch.setattr(machine, "_has_cuda_build", lambda: False)
    with pytest.raises(UserError, match=r"torch can use none.*whl/cu132"):
        Machine.detect_local().plan_resources(cell)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("message", "reason"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be reported later", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`", "out_of_memory"),
        ("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`", "out_of_memory"),
        ("CUDA error: insufficient resources when calling `cusparseSpMM(...)`", "out_of_memory"),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "out_of_memory"),
        ("Triton Error [CUDA]: out of memory", "out_of_memory"),
        ("NCCL error: unhandled cuda error\nLast error:\nFailed to CUDA calloc 536870912 bytes", "out_of_memory"),
        ("CUDA error: CUBLAS_STATUS_INTERNAL_ERROR when calling `cublasSgemm(...)`", "error"),
        ("CUDA error: an illegal memory access was encountered", "error"),
    ],
)
def test_each_librarys_out_of_memory_error_is_recognized(tmp_path, message, reason):
    (cell,) = prepare_cells(tmp_path, *TINY, "logger=none")
    with create_failing_gpu(message, after=20):
        assert run_cell(cell, WorkerEnv(1, gpu=0)) == "failed"
    assert cell.directory.read_record().stop_reason == reason


def test_the_rank_timeout_covers_writing_a_wide_checkpoint(tmp_path, monkeypatch):
    def raise_timeout(backend, rendezvous, timeout, size, rank):
        raise TimeoutError(timeout.total_seconds())

    (cell,) = prepare_cells(tmp_path, "model.dim=10000000", "trainer=sharded")
    checkpoint = 4 * 4 * 10**7 * cell.workload.nodes
    monkeypatch.setattr(torch.distributed, "init_process_group", raise_timeout)
    with FakeGpu(), pytest.raises(TimeoutError) as raised:
        run_cell(cell, WorkerEnv(1, 0, 0, 2))
    assert raised.value.args[0] > 600 + checkpoint / 20e6


@pytest.mark.slow
def test_only_tests_marked_gpu_see_one(tmp_path):
    (tmp_path / "test_sight.py").write_text(
        "import os, pytest\n"
        "@pytest.fixture(scope='module')\n"
        "def early(): return os.environ['CUDA_VISIBLE_DEVICES']\n"
        "def test_before(early): assert early == ''\n"
        "@pytest.mark.gpu\n"
        "def test_marked(): assert os.environ['CUDA_VISIBLE_DEVICES'] == '3'\n"
        "def test_after(): assert os.environ['CUDA_VISIBLE_DEVICES'] == ''\n"
    )
    command = sys.executable, "-m", "pytest", "-p", "tests.conftest", "--rootdir", tmp_path, tmp_path
    run = subprocess.run(command, cwd=ROOT, env=os.environ | {"CUDA_VISIBLE_DEVICES": "3"}, capture_output=True)
    assert b"3 passed" in run.stdout, run.stdout

"""Setting up a training process, with its device and its process group, and measuring its memory."""

import ctypes
import gc
import logging
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch

from embscale.ops.group import ProcessGroup
from embscale.runtime.threads import set_thread_count
from embscale.training import cuda
from embscale.training.worker_env import WorkerEnv

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_LIGHTNING = "pytorch_lightning", "lightning_fabric"
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_MIN_DISK_SPEED = 10e6  # bytes per second


def get_device(env: WorkerEnv) -> torch.device:
    """Return the device of `env`."""
    return torch.device("cpu") if env.gpu is None else torch.device("cuda", env.gpu)


def join_process_group(env: WorkerEnv, state_bytes: int) -> ProcessGroup:
    """Join the cell's other processes as `env` describes, and return the group.

    A collective's timeout allows for reading or writing `state_bytes`. The launcher terminates all processes if one
    dies, so only a hang reaches it.
    """
    if env.world_size > 1:
        backend, timeout = "gloo" if env.gpu is None else "nccl", timedelta(seconds=state_bytes / _MIN_DISK_SPEED)
        torch.distributed.init_process_group(
            backend, env.rendezvous, _COLLECTIVE_TIMEOUT + timeout, env.world_size, env.rank
        )
    return ProcessGroup(env.rank, env.world_size)


def prepare_process(threads: int, device: torch.device) -> None:
    """Set up a worker process for a cell with `threads` on `device`, and reset its peak memory."""
    _suppress_lightning_logs()
    if _GLIBC:  # A step frees and allocates the same blocks again. Fresh pages from the system would cost more than it.
        _GLIBC.mallopt(_M_MMAP_MAX, 0)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, -1)
    set_thread_count(threads)
    if device.type == "cuda":
        cuda.select_gpu(device)
        torch.cuda.reset_peak_memory_stats(device)
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # restarts the count of peak memory


@contextmanager
def configure_process_temporarily(threads: int, device: torch.device) -> Iterator[None]:
    """Set up the caller's process for training with `threads` on `device`, and restore its settings afterwards."""
    if device.type == "cuda":
        cuda.select_gpu(device)
    loggers = [logging.getLogger(name) for name in _LIGHTNING]
    thread_count, levels = torch.get_num_threads(), [logger.level for logger in loggers]
    with warnings.catch_warnings(), torch.random.fork_rng([device] * (device.type == "cuda")):
        _suppress_lightning_logs()
        set_thread_count(threads)
        try:
            yield
        finally:
            set_thread_count(thread_count)
            torch.set_flush_denormal(False)
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


def _suppress_lightning_logs() -> None:
    for name in _LIGHTNING:
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="|".join(_LIGHTNING))


def get_peak_bytes(device: torch.device) -> int:
    """Return the peak memory of `device` since `prepare_process`. For a CPU outside Linux, return the current use."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024
    return int(psutil.Process().memory_info().rss)


def release_memory() -> None:
    """Return a finished cell's memory to the system, for the other workers."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def describe_device(device: torch.device) -> str:
    """Return the name of `device` for a record."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"cpu ({platform.machine()}, threads: {torch.get_num_threads()})"

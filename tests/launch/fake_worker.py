"""A worker on fake GPUs. GPU 0 runs no kernel, and each other one has memory for one process at a time."""

import fcntl
import os
import sys
import time
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from embscale.launch.worker import serve_tasks
from tests.fake_gpu import FakeGpu

LOCK_DIRECTORY = Path(os.environ["FAKE_GPU_LOCKS"])
locks = {}


def inject_faults(*_):
    if gpu.current == 0:
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    if gpu.ops.total() > 20 and gpu.current not in locks:
        locks[gpu.current] = (LOCK_DIRECTORY / str(gpu.current)).open("w")
        try:
            fcntl.flock(locks[gpu.current], fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            (LOCK_DIRECTORY / "was full").touch()
            raise torch.OutOfMemoryError("CUDA out of memory") from None
        while not (LOCK_DIRECTORY / "was full").exists():  # ensures that two processes overlap
            time.sleep(0.01)


if __name__ == "__main__":
    with FakeGpu(observer=inject_faults) as gpu:
        serve_tasks(Connection(int(sys.argv[1])))

"""Thread pools and thread limits. Only the functions that run torch ops import torch and Numba.

Each thread takes whole blocks of work. A block then stays in one core's cache, which is faster than splitting every op.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any

from threadpoolctl import OpenBLASController, ThreadpoolController

if TYPE_CHECKING:
    import torch

type ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
"""An eager `map` that runs on a thread pool."""

MAX_SHARDS = 4  # more would contend for the GIL, so further threads split the ops within a shard


def count_usable_cores() -> int:
    """Return the number of cores in this process's affinity mask."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def split_range(length: int, block_size: int) -> list[slice]:
    """Split `range(length)` into slices of `block_size`. Results computed by block are then thread-count invariant."""
    return [slice(start, min(start + block_size, length)) for start in range(0, length, block_size)]


@contextmanager
def open_thread_pool(thread_count: int) -> Iterator[ParallelMap]:
    """Yield a `ParallelMap` over `thread_count` threads. BLAS is single-threaded until the context exits."""
    limit_pool_thread = partial(_find_blas_libraries(len(sys.modules))[1].limit, limits=1)
    with limit_blas_to_one_thread(), ThreadPoolExecutor(thread_count, initializer=limit_pool_thread) as pool:
        map_function: Any = map if thread_count == 1 else pool.map
        yield lambda function, tasks: list(map_function(function, tasks))


@contextmanager
def limit_blas_to_one_thread() -> Iterator[None]:
    """Make the calling thread's BLAS calls single-threaded within the context.

    Where a library's limit is process-wide, overlapping contexts share it, and the last to exit restores the original.
    """
    limit, (process_wide, per_thread) = _blas_limit, _find_blas_libraries(len(sys.modules))
    with limit.lock:
        if not limit.reference_count:
            limit.restore.enter_context(process_wide.limit(limits=1))
        limit.reference_count += 1
    try:
        with per_thread.limit(limits=1):
            yield
    finally:
        with limit.lock:
            limit.reference_count -= 1
            if not limit.reference_count:
                OpenBLASController.clear_controlling_thread(force=True)  # or only the first thread could restore it
                limit.restore.close()


def count_shards(task_count: int, device: "torch.device") -> int:
    """Return the number of shards for `task_count` torch tasks on `device`.

    It depends only on torch's thread count, so floating-point sums are reproducible.
    """
    import numba
    import torch

    if device.type != "cpu" or task_count < 2:
        return 1
    thread_count = torch.get_num_threads()
    numba.get_num_threads()  # initializes the threading layer
    if numba.threading_layer() == "workqueue":  # this layer is not thread-safe
        return 1
    # If a shard would be idle for over a quarter of the time, splitting every op is faster.
    options = range(1, min(task_count, MAX_SHARDS) + 1)
    return max(count for count in options if thread_count % count == 0 and 4 * (-task_count % count) <= task_count)


def split_tasks[T](tasks: Sequence[T], shard_count: int) -> list[Sequence[T]]:
    """Split `tasks` into `shard_count` contiguous shards whose lengths differ by at most one."""
    length = len(tasks)
    return [tasks[length * index // shard_count : length * (index + 1) // shard_count] for index in range(shard_count)]


def run_shards[T, R](function: Callable[[T], R], shards: Sequence[T]) -> list[R]:
    """Return `function(shard)` for all `shards`, run concurrently under the caller's autograd mode.

    The shards divide torch's threads among them.
    """
    if len(shards) == 1:
        return [function(shards[0])]
    import torch

    is_grad_enabled = torch.is_grad_enabled()

    def run_shard(shard: T) -> R:
        with torch.set_grad_enabled(is_grad_enabled):
            return function(shard)

    workers = _get_shard_workers(len(shards), max(torch.get_num_threads() // len(shards), 1))
    futures = [worker.submit(run_shard, shard) for worker, shard in zip(workers, shards, strict=True)]
    return [future.result() for future in futures]


def set_thread_count(thread_count: int) -> None:
    """Run the calling thread's torch ops and Numba kernels on `thread_count` threads."""
    import numba
    import torch

    torch.get_num_threads()  # otherwise torch's lazy initialization would override the setting
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))  # type: ignore[attr-defined]
    torch.set_num_threads(thread_count)
    torch.set_flush_denormal(True)  # idle Adam moments decay into denormals, which are slow on some processors


@cache
def _get_shard_workers(shard_count: int, threads_per_shard: int) -> list[ThreadPoolExecutor]:
    """Return one persistent thread per shard, so that a shard runs on the same thread at every step."""
    workers = [ThreadPoolExecutor(1) for _ in range(shard_count)]
    for worker in workers:
        worker.submit(set_thread_count, threads_per_shard).result()
    return workers


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> tuple[ThreadpoolController, ThreadpoolController]:
    """Return the loaded BLAS libraries whose thread limit is process-wide, and those whose limit is per thread.

    The scan takes milliseconds. An import changes `module_count` and may load a library.
    """
    loaded = ThreadpoolController()
    return loaded.select(threading_layer="pthreads"), loaded.select(threading_layer="openmp", internal_api="mkl")


class _BlasLimit:
    """The state that overlapping `limit_blas_to_one_thread` contexts share."""

    def __init__(self) -> None:
        self.lock, self.reference_count, self.restore = threading.Lock(), 0, ExitStack()


def _reset_after_fork() -> None:
    """Discard the state of the parent's threads, which do not exist in a forked child."""
    global _blas_limit
    _blas_limit.restore.close()
    _blas_limit = _BlasLimit()
    _get_shard_workers.cache_clear()


_blas_limit = _BlasLimit()
os.register_at_fork(after_in_child=_reset_after_fork)

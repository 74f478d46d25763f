import multiprocessing
import warnings
from concurrent.futures import ThreadPoolExecutor

import faiss  # noqa: F401 (loads a BLAS whose thread count is per thread)
import numpy as np  # noqa: F401 (loads a BLAS whose thread count is per process)
import pytest
from threadpoolctl import OpenBLASController, threadpool_info, threadpool_limits

from embscale.runtime.threads import limit_blas_to_one_thread, open_thread_pool, split_range


def get_blas_thread_counts():
    return {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"}


@pytest.fixture(autouse=True)
def _three_blas_threads():
    with threadpool_limits(3, "blas"):
        yield


def test_the_pools_of_concurrent_callers_restore_the_blas_thread_count():
    first, second = open_thread_pool(2), open_thread_pool(2)
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        parallel_map = other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)  # not the reverse order of entry
        assert parallel_map(lambda _: get_blas_thread_counts(), range(2)) == [{1}, {1}]
        assert other_thread.submit(get_blas_thread_counts).result() == {1}
        other_thread.submit(second.__exit__, None, None, None).result()
        assert get_blas_thread_counts() == {3}


def test_a_failed_task_raises_and_restores_the_blas_thread_count():
    with pytest.raises(ZeroDivisionError), open_thread_pool(2) as parallel_map:
        parallel_map(lambda rows: 1 / rows.start, split_range(5, 2))
    assert get_blas_thread_counts() == {3}


def test_a_forked_child_does_not_inherit_the_blas_limit_of_another_thread():
    def check_child():
        with open_thread_pool(2) as parallel_map:
            assert parallel_map(abs, [-1, -2]) == [1, 2]
        assert get_blas_thread_counts() == {3}

    child = multiprocessing.get_context("fork").Process(target=check_child, daemon=True)
    OpenBLASController.clear_controlling_thread()  # the fixture's limit has reserved OpenBLAS for this thread
    with ThreadPoolExecutor(1) as other_thread, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        other_thread.submit((limit := limit_blas_to_one_thread()).__enter__).result()
        assert 1 in get_blas_thread_counts()
        child.start()
        other_thread.submit(limit.__exit__, None, None, None).result()
    child.join(30)
    assert child.exitcode == 0

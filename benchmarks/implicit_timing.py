"""Timings of the library implicit. This module runs in implicit's own environment, without embscale.

`python -m benchmarks.implicit_timing DIRECTORY fit DIM EPOCHS` or `... DIRECTORY recommend K THREADS` reads
`history.npz` from the directory, and for `recommend` also `users.npy` and `items.npy`. It prints seconds.
"""

import sys
import time
from pathlib import Path

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

from benchmarks.timing import measure_median_seconds


def time_fit(directory: Path, dim: int, epochs: int) -> float:
    """Return the CPU-seconds of `epochs` of iALS at width `dim`, on one thread."""
    history = sparse.csr_matrix(sparse.load_npz(directory / "history.npz"))
    with threadpool_limits(1):
        model = AlternatingLeastSquares(dim, iterations=epochs, num_threads=1)
        start = time.process_time()
        model.fit(history, show_progress=False)
        return time.process_time() - start


def time_recommend(directory: Path, k: int, threads: int) -> float:
    """Return the seconds to list `k` items for every user, with the faster of one and `threads` BLAS threads."""
    history = sparse.csr_matrix(sparse.load_npz(directory / "history.npz"))
    users, items = np.load(directory / "users.npy"), np.load(directory / "items.npy")
    with threadpool_limits(1, "blas"):
        model = AlternatingLeastSquares(users.shape[1], num_threads=threads)
    model.user_factors, model.item_factors = users, items
    timings = []
    for blas_threads in {1, threads}:
        with threadpool_limits(blas_threads, "blas"):
            timings.append(measure_median_seconds(2, lambda: model.recommend(np.arange(len(users)), history, N=k)))
    return min(timings)


if __name__ == "__main__":
    print({"fit": time_fit, "recommend": time_recommend}[sys.argv[2]](Path(sys.argv[1]), *map(int, sys.argv[3:])))

"""Timings of reading a large file, for embscale and pandas. Run each function in a new process."""

import os
import time
from pathlib import Path


def time_embscale(path: Path, cache: str) -> tuple[float, int]:
    """Return the seconds and peak bytes to load `path`, with the cache directory `cache`."""
    os.environ["EMBSCALE_CACHE"] = cache
    start = time.perf_counter()
    from embscale.config.jobs import compose_jobs
    from embscale.data.cache import load_dataset

    load_dataset(compose_jobs(["dataset=file", f"dataset.path={path}"])[0].config.dataset)
    return time.perf_counter() - start, _read_peak_bytes()


def time_pandas(path: Path) -> tuple[float, int]:
    """Return the seconds and peak bytes to read `path` and factorise its id columns."""
    start = time.perf_counter()
    import pandas as pd

    frame = pd.read_csv(path, engine="pyarrow", header=None)
    for column in (0, 1):
        pd.factorize(frame[column], sort=True)
    return time.perf_counter() - start, _read_peak_bytes()


def _read_peak_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024

"""Timing of work that is short enough to repeat."""

import statistics
import time
from collections.abc import Callable


def measure_median_seconds(budget: float, work: Callable[[], object]) -> float:
    """Repeat `work` for `budget` seconds, and return its median duration."""
    times: list[float] = []
    while sum(times) < budget:
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)

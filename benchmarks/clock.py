"""Timing of a loop that may be too long to complete. Both baselines' environments import this module."""

import time
from collections.abc import Iterable, Iterator


def iter_epochs(budget: float, device: str) -> Iterator[int]:
    """Yield up to five epoch numbers that start within `budget` seconds: at least one, or two on a GPU."""
    start = time.perf_counter()
    for epoch in range(5):
        if epoch < (1 if device == "cpu" else 2) or time.perf_counter() - start < budget:
            yield epoch


class Clock:
    """A running timer that stops a loop after `budget` seconds and extrapolates to `iteration_count`."""

    def __init__(self, iteration_count: int, budget: float) -> None:
        self.iteration_count, self.budget = iteration_count, budget
        self.start, self.timestamps = time.perf_counter(), list[float]()

    def time_iterations[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yield `items` until the budget is spent, recording a timestamp after each."""
        self.timestamps.append(time.perf_counter())
        for item in items:
            yield item
            self.timestamps.append(time.perf_counter())
            if len(self.timestamps) > 3 and self.timestamps[-1] - self.timestamps[1] > self.budget:
                return

    @property
    def scaled(self) -> bool:
        return len(self.timestamps) - 1 < self.iteration_count

    def estimate_seconds(self, skip_warm_up: bool) -> float:
        """Return the estimated time of the whole loop. `skip_warm_up` counts the first iteration as a typical one."""
        elapsed, ran = time.perf_counter() - self.start, len(self.timestamps) - 1
        if ran < 2:
            return elapsed
        first, typical = self.timestamps[1] - self.timestamps[0], (self.timestamps[-1] - self.timestamps[1]) / (ran - 1)
        return elapsed + (self.iteration_count - ran) * typical - skip_warm_up * (first - typical)

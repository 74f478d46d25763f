"""The time limit of a search, and the measured speed of this machine relative to the cost model."""

import math
import time

SAFETY_FACTOR = 1.3
"""Work is scheduled as if it took this multiple of its estimate."""
_PRIOR_SECONDS = 2.0  # the weight of a prior slowdown against measured trials, in seconds of estimated work


class Deadline:
    """A `time.monotonic` value `end`, or None for no limit, for work on `thread_count` threads."""

    def __init__(self, end: float | None, thread_count: int) -> None:
        self.start, self.is_set = time.monotonic(), end is not None
        self.duration = math.inf if end is None else max(end - self.start, 1e-9)
        self.prior_slowdown = thread_count**-0.5
        """The assumed ratio of actual to estimated time, before any trial is measured."""
        self.timings: dict[str, list[tuple[float, float]]] = {}

    def record_timing(self, family: str, estimate: float, seconds: float) -> None:
        """Record that work of `family` with the single-core `estimate` took `seconds`."""
        self.timings.setdefault(family, []).append((estimate, seconds))

    def estimate_seconds(self, estimate: float, family: str = "") -> float:
        """Convert the single-core `estimate` for work of `family` to a conservative time on this machine."""
        all_timings = [timing for timings in self.timings.values() for timing in timings]
        overall = _estimate_slowdown(all_timings, self.prior_slowdown)
        return SAFETY_FACTOR * estimate * _estimate_slowdown(self.timings.get(family, []), overall)

    def get_remaining_seconds(self, fraction: float = 1) -> float:
        """Return the seconds until `fraction` of the total duration has elapsed."""
        return self.start + fraction * self.duration - time.monotonic()


def _estimate_slowdown(timings: list[tuple[float, float]], prior: float) -> float:
    estimated, actual = (sum(timing[index] for timing in timings) for index in (0, 1))
    return (actual + prior * _PRIOR_SECONDS) / (estimated + _PRIOR_SECONDS)

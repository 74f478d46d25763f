"""Coordinate ascent on the settings of the baselines, iALS and the filter, each from a cheap starting point."""

import math
from collections.abc import Sequence

from embscale.search.runner import TrialRunner, Trials
from embscale.search.trial import Candidate, Trial
from embscale.solvers.blend import Blend

_HALF_DECADES = tuple(float(f"{digit}e{exponent}") for exponent in range(-5, 5) for digit in (1, 3))
_EIGHTHS = tuple(eighths / 8 for eighths in range(7))
_IALS_L2 = (0.0005, 0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.022, 0.033, 0.05, 0.1, 0.2)

GRIDS: dict[str, Sequence[float]] = {
    "neighbours": (20, 60, 200, 600),
    "walk_power": (0.0, 0.5, 1.0),
    "source_power": (0.0, 0.25, 0.5, 0.75, 1.0),
    "target_power": _EIGHTHS,
    "user_power": _EIGHTHS,
    "item_power": _EIGHTHS,
    "knee": tuple(2**exponent for exponent in range(12)),
    "sharpness": (1.0, 1.5, 2.0, 3.0),
    "popularity_power": tuple(tenths / 10 for tenths in range(-6, 7)),
    "graph_share": (0.15, 0.3, 0.45, 0.6, 0.75, 0.9),
    "ials_share": (0.25, 0.5, 0.75, 0.9),
    "prior": (0.001, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0),
    "half_life": tuple(0.025 * 2**exponent for exponent in range(12)),
    "ials.unobserved": tuple(value for value in _HALF_DECADES if value <= 3),
    "ials.l2": _IALS_L2,
    "ease.l2": tuple(value for value in _HALF_DECADES if value >= 1),
}
"""The ascending values tried for each setting."""

INITIAL_RANK, IALS_TUNING_WIDTH = 128, 64
MIN_STEP_GAIN = 1.001
"""A setting changes only if that multiplies the score by more than this."""
MIN_HEAD = 1024
MAX_LISTS_FRACTION = 0.12
"""The largest fraction of the total duration that the teacher's lists may take."""


def tune_parameter(runner: TrialRunner, trial: Trial, name: str, values: Sequence[float]) -> Trials[Trial]:
    """Step the setting `name` of `trial` up the ascending `values` while the score improves, or else down them.

    Return the best trial.
    """
    current, best = trial.settings[name], trial
    higher, lower = [value for value in values if value > current], [value for value in values if value < current]
    for steps in (higher, lower[::-1]):
        for value in steps:
            step = yield from runner.try_candidate(best.replace_settings(**{name: value}))
            if not step or step.score <= MIN_STEP_GAIN * best.score:
                break
            best = step
        if best is not trial:
            break
    return best


def tune_parameters(runner: TrialRunner, trial: Trial, *names: str) -> Trials[Trial]:
    """Tune each of the settings `names` in turn over its grid, starting from `trial`, and return the best trial."""
    for name in names:
        values = GRIDS.get(f"{trial.family}.{name}") or GRIDS[name]
        if name == "knee":
            values = [value for value in values if value <= trial.settings["rank"]]
        trial = yield from tune_parameter(runner, trial, name, values)
    return trial


def tune_candidate(runner: TrialRunner, candidate: Candidate, *names: str) -> Trials[Trial | None]:
    """Run `candidate` and tune its settings `names`. Return the best trial, or None if it exceeds the limits."""
    trial = yield from runner.try_candidate(candidate)
    return trial and (yield from tune_parameters(runner, trial, *names))


def tune_neighbours(runner: TrialRunner) -> Trials[Trial | None]:
    """Return the best trial of item neighbours, or None if they exceed the limits."""
    names = "target_power", "source_power", "walk_power", "target_power", "neighbours", "source_power"
    return (yield from tune_candidate(runner, Candidate.from_settings("neighbours"), *names))


def tune_filter(runner: TrialRunner) -> Trials[Trial]:
    """Return the best low-rank blend without a graph. Its first trial runs regardless of the limits."""
    for rank in (INITIAL_RANK, INITIAL_RANK // 2, INITIAL_RANK // 4, INITIAL_RANK // 8):
        first = limit_head(runner, Candidate.from_settings("blend", {"rank": rank, "knee": 16, "graph_share": 0.0}))
        if runner.fits_in_memory(first) and runner.has_time(3 * runner.estimate_seconds(first), runner.time_fraction):
            break
    names = "knee", "popularity_power", "item_power", "user_power", "sharpness", "knee"
    return (yield from tune_parameters(runner, (yield from runner.run_candidate(first)), *names))


def tune_ials(runner: TrialRunner) -> Trials[Trial | None]:
    """Return the best trial of iALS at `IALS_TUNING_WIDTH`, or None if it exceeds the limits.

    Tuning starts where the unobserved pairs have four times the total weight of the observed pairs.
    """
    users, items, pairs = runner.costs.shape
    unobserved = min(GRIDS["ials.unobserved"], key=lambda value: abs(math.log(value * users * items / (4 * pairs))))
    candidate = Candidate.from_settings("ials", {"unobserved": unobserved}, IALS_TUNING_WIDTH)
    return (yield from tune_candidate(runner, candidate, "l2", "unobserved", "l2"))


def find_max_head(runner: TrialRunner, blend: Candidate) -> int:
    """Return the largest `head` with which the lists of `blend` take time linear in the data and fit the deadline."""
    costs, deadline, head = runner.costs, runner.deadline, Blend.head
    while head > MIN_HEAD:
        estimate = costs.history_count * Blend(**blend.settings | {"head": head}).estimate_user_seconds(*costs.shape)
        is_linear = estimate <= max(60, 1e-4 * costs.shape[2])
        if is_linear and deadline.estimate_seconds(estimate, "blend") <= MAX_LISTS_FRACTION * deadline.duration:
            break
        head //= 2
    return head


def limit_head(runner: TrialRunner, blend: Candidate) -> Candidate:
    """Return `blend` with the `head` of `find_max_head`."""
    return blend.replace_settings(head=find_max_head(runner, blend))

"""The search's stage for EASE, whose time is cubic and whose memory is quadratic in the smaller side of the data."""

from embscale.search.runner import TrialRunner, Trials
from embscale.search.trial import Candidate
from embscale.search.tuning import tune_parameters
from embscale.solvers.baselines import EASE
from embscale.solvers.families import BASELINES

MAX_SECONDS = 40
"""With no deadline, the single-core limit on one fit. It is reached near 15,000 users and items."""
SLOW_SECONDS, MIN_RATIO = 3, 2 / 3
"""If a fit takes longer than this, EASE is dropped once it can expect less than this fraction of the best score."""
_CANDIDATE = Candidate.from_settings("ease")


def estimate_peak_bytes(runner: TrialRunner) -> int:
    """Return the peak bytes of tuning. The best fit stays in memory during the next."""
    return 2 * EASE().memory(*runner.costs.shape)


def is_feasible(runner: TrialRunner) -> bool:
    """Return whether a search with no deadline could fit EASE."""
    return EASE().seconds(*runner.costs.shape) <= MAX_SECONDS and estimate_peak_bytes(runner) <= runner.memory


def tune_ease(runner: TrialRunner, linear_score: float) -> Trials[str | None]:
    """Tune EASE as far as is worthwhile, and return a note on what was skipped, if anything was.

    `linear_score` is the best score of the other models that ignore time, and estimates the score of EASE.
    """
    seconds = EASE().seconds(*runner.costs.shape)
    threshold = MIN_RATIO * max(trial.score for trial in runner.trials.values() if trial.family in BASELINES)
    if not runner.deadline.is_set and seconds > MAX_SECONDS:
        return "EASE was skipped: with this many users and items each fit takes minutes"
    if seconds > SLOW_SECONDS and linear_score < threshold:
        return "EASE was skipped: its fits are slow, and the models like it were far below another baseline"
    if not runner.has_trial(_CANDIDATE) and not runner.has_time(
        runner.estimate_seconds(_CANDIDATE), runner.time_fraction
    ):
        return "EASE was skipped: it does not fit in the time limit"
    if not runner.has_memory(estimate_peak_bytes(runner)):  # checked last, since it advises a run with more memory
        return "EASE was skipped: it does not fit in memory"
    first = yield from runner.run_candidate(_CANDIDATE)
    if seconds > SLOW_SECONDS and first.score < threshold:
        return "EASE's l2 was not tuned: its fits are slow, and the first was far below another baseline"
    yield from tune_parameters(runner, first, "l2")
    return None

"""The stages that produce teachers: the blend with fixed weights, and the learned teacher on its candidates."""

import sys
from operator import attrgetter

from embscale.search.runner import TrialRunner, Trials
from embscale.search.trial import Candidate, Trial
from embscale.search.tuning import IALS_TUNING_WIDTH, INITIAL_RANK, find_max_head, limit_head, tune_parameters
from embscale.solvers.base import Settings
from embscale.solvers.student import StudentSettings

LARGE_DATA_PAIRS = 200_000
"""From this number of training pairs, the blend's rank is doubled."""
STRONG_PRIOR = 3.0
"""A second starting point for `prior`, whose score barely changes near the default."""
IMPORT_SECONDS = 5
"""The time to import torch."""
MAX_TEACHER_FRACTION = 0.4
"""The fraction of the total duration that the learned teacher's fits and lists should stay within."""


def choose_component_sizes(runner: TrialRunner) -> Settings:
    """Return the blend's SVD rank and iALS settings. With times they are halved, since recency then matters more."""
    factor = 1 if runner.problem.histories.has_times else 2
    rank = INITIAL_RANK * factor * (2 if runner.costs.shape[2] >= LARGE_DATA_PAIRS else 1)
    return {"rank": rank, "ials_dim": IALS_TUNING_WIDTH * factor, "ials_share": 0.25}


def tune_blend(
    runner: TrialRunner, narrow: Trial, neighbours: Trial | None, ials: Trial | None, trending: Trial | None
) -> Trials[Trial]:
    """Combine the filter `narrow` with the other tuned models, tune their weights, and return the best trial.

    It has every component that the limits allow, since the learned teacher can use one that fixed weights cannot.
    """
    trend = {"half_life": trending.settings["half_life"]} if trending else {}
    graph = neighbours.settings | {"graph_share": 0.3} if neighbours else {}
    sizes = choose_component_sizes(runner)
    options: list[Settings] = [graph | {"rank": min(sizes["rank"], 2 * INITIAL_RANK)}, graph, {}]
    if ials:
        l2 = ials.settings["l2"] * IALS_TUNING_WIDTH / sizes["ials_dim"]  # a wider component needs less
        options.insert(0, graph | sizes | {"ials_unobserved": ials.settings["unobserved"], "ials_l2": l2})
    trial = narrow
    for settings in options:
        candidate = limit_head(runner, narrow.replace_settings(**settings, **trend))
        seconds = estimate_teacher_seconds(runner, Candidate.from_settings("learned", candidate.settings))
        is_affordable = settings in (graph, {}) or seconds <= MAX_TEACHER_FRACTION * runner.deadline.duration
        runner.is_time_limited |= not is_affordable
        if is_affordable and (result := (yield from runner.try_candidate(candidate))):
            trial = result
            break
    popular = yield from runner.try_candidate(trial.replace_settings(prior=STRONG_PRIOR))
    trial = popular if popular and popular.score > trial.score else trial
    shares = [name for name in ("graph_share", "ials_share") if trial.settings[name]]
    return (yield from tune_parameters(runner, trial, "prior", *shares))


def estimate_teacher_seconds(runner: TrialRunner, teacher: Candidate) -> float:
    """Return a conservative time to fit `teacher` and list every user's items, and to repeat that for a refit."""
    model = teacher.build_baseline()
    estimate = runner.costs.estimate_lists(model, StudentSettings.length) + runner.costs.estimate_refit_lists(model)
    return runner.deadline.estimate_seconds(estimate, teacher.family)


def run_learned(runner: TrialRunner, blend: Trial, time_fraction: float) -> Trials[Trial | None]:
    """Return the trial of the learned teacher on `blend`, or None if it exceeds the memory limit.

    It is also None if its lists would not be complete by `time_fraction` of the total duration.
    """
    candidate = Candidate.from_settings("learned", blend.settings)
    seconds = estimate_teacher_seconds(runner, candidate) + IMPORT_SECONDS * ("torch" not in sys.modules)
    if not runner.is_within_limits(candidate, seconds, time_fraction):
        return None
    if not runner.has_trial(candidate):
        import torch  # noqa: F401  # before the trial, whose time calibrates the later estimates
    return (yield from runner.run_candidate(candidate))


def select_teacher(runner: TrialRunner, blend: Trial, *others: Trial | None) -> tuple[Trial, Candidate]:
    """Return the best teacher, and the student that learns from it, at a placeholder width.

    The teachers are `blend`, the other blends whose lists take no longer than `limit_head` allows, and `others`. A
    student of EASE is initialized from the filter of the best blend.
    """
    blends = [
        trial
        for trial in runner.trials.values()
        if trial.family == "blend" and (trial == blend or trial.settings["head"] <= find_max_head(runner, trial))
    ]
    blend = max(blends, key=attrgetter("score"))
    teacher = max(filter(None, (blend, *others)), key=attrgetter("score"))
    settings = blend.settings | {"ease_l2": teacher.settings["l2"]} if teacher.family == "ease" else teacher.settings
    return teacher, Candidate.from_settings("distilled", settings | {"teacher": teacher.family}, 1)

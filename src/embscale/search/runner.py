"""Runs each trial at most once, within the time and memory limits."""

import time
from collections.abc import Generator, Iterable

import scipy.sparse as sp

from embscale.ranking.top_k import ItemScores
from embscale.search.costs import CostModel
from embscale.search.deadline import Deadline
from embscale.search.trial import Candidate, Trial
from embscale.search.validation import ValidationSample
from embscale.solvers.base import Problem, fit_solver
from embscale.solvers.baselines import EASE, Baseline, FittedBaseline
from embscale.solvers.cache import CachedSolver

type Trials[T] = Generator[Trial, None, T]
"""A generator that yields each new trial and returns a result."""


class TrialRunner:
    """Fits candidates to `problem` and scores them on `valid`, within `memory` bytes and before `deadline`.

    A candidate that has a trial in `completed` is not run again. With `has_refit`, the estimates include a second fit
    of what the caller tests.
    """

    def __init__(
        self,
        problem: Problem,
        valid: sp.csr_array,
        memory: float,
        deadline: float | None,
        completed: Iterable[Trial],
        has_refit: bool = False,
    ) -> None:
        self.problem, self.memory, self.deadline = problem, memory, Deadline(deadline, problem.threads)
        self.validation = ValidationSample(problem, valid)
        self.costs = CostModel(problem, self.validation.population, len(self.validation.users), has_refit)
        self.completed = {trial.key: trial for trial in completed}
        self.trials: dict[tuple[object, ...], Trial] = {}
        """The trials requested so far, in order. Decisions use only these, so a resumed search repeats them."""
        self.time_fraction = 1.0
        """`try_candidate` starts no trial that would end after this fraction of the total duration."""
        self.is_time_limited = False
        """Whether the deadline has excluded any work."""
        self.required_memory: int | None = None
        """The bytes of the smallest step that the memory limit has excluded."""
        self.best_ease_fit: dict[tuple[object, ...], FittedBaseline] = {}
        """By trial key. It is too large for the cache directory and too expensive to repeat."""

    def has_memory(self, byte_count: int) -> bool:
        """Return whether `byte_count` is within the memory limit. If not, record it in `required_memory`."""
        if byte_count > self.memory:
            self.required_memory = int(min(byte_count, self.required_memory or byte_count))
        return byte_count <= self.memory

    def has_time(self, seconds: float, fraction: float) -> bool:
        """Return whether `seconds` remain before `fraction` of the total duration. If not, set `is_time_limited`."""
        is_exceeded = seconds > self.deadline.get_remaining_seconds(fraction)
        self.is_time_limited |= is_exceeded
        return not is_exceeded

    def has_trial(self, candidate: Candidate) -> bool:
        """Return whether `candidate` has been run, in this search or an earlier one."""
        return candidate.key in self.completed

    def is_within_limits(self, candidate: Candidate, seconds: float, fraction: float) -> bool:
        """Return whether `candidate` has a trial, or fits in memory and has `seconds` before the time `fraction`."""
        return self.has_trial(candidate) or (self.fits_in_memory(candidate) and self.has_time(seconds, fraction))

    def fits_in_memory(self, candidate: Candidate) -> bool:
        """Return `has_memory` for the estimated peak of `candidate`."""
        return self.has_memory(candidate.build_model().memory(*self.costs.shape))

    def estimate_seconds(self, candidate: Candidate) -> float:
        """Return a conservative time for the trial of `candidate`, or 0 if it is completed."""
        if self.has_trial(candidate):
            return 0
        return self.deadline.estimate_seconds(self.costs.estimate_trial(candidate.build_model()), candidate.family)

    def get_best_trial(self, *families: str, dim: int | None = None) -> Trial | None:
        """Return the earliest of the best trials of `families` at width `dim`, or None if there is none."""
        trials = (trial for trial in self.trials.values() if trial.family in families and trial.dim == dim)
        return max(trials, key=lambda trial: trial.score, default=None)

    def try_candidate(self, candidate: Candidate) -> Trials[Trial | None]:
        """Return the trial of `candidate`, or None if it would exceed the memory or time limit."""
        if self.is_within_limits(candidate, self.estimate_seconds(candidate), self.time_fraction):
            return (yield from self.run_candidate(candidate))
        return None

    def run_candidate(self, candidate: Candidate) -> Trials[Trial]:
        """Return the trial of `candidate`, regardless of the limits."""
        is_new = not self.has_trial(candidate)
        if is_new:
            self.completed[candidate.key] = self.evaluate_candidate(candidate)
        trial = self.trials[candidate.key] = self.completed[candidate.key]
        if is_new:
            yield trial
        return trial

    def evaluate_candidate(self, candidate: Candidate) -> Trial:
        """Fit and score `candidate`, and return its trial. The best fit of each family and width is kept for reuse."""
        model, start = candidate.build_model(), time.monotonic()
        estimate, best = self.costs.estimate_trial(model), self.get_best_trial(candidate.family, dim=candidate.dim)
        if isinstance(model, Baseline):
            fitted = model.fit(self.problem)
            score = self.validation.compute_score(fitted.bind_histories(self.problem.histories))
            if isinstance(model, EASE) and (not best or score > best.score):
                self.best_ease_fit = {candidate.key: fitted}
        else:
            assert isinstance(model, CachedSolver)
            vectors, entry = fit_solver(model, self.problem), model.get_cache_entry(self.problem)
            score = self.validation.compute_score(ItemScores.from_vectors(*vectors))
            if (not best or score > best.score) and not entry.is_stored():
                entry.write_arrays(vectors)
        seconds = time.monotonic() - start
        self.deadline.record_timing(candidate.family, estimate, seconds)
        return Trial.from_candidate(candidate, score, seconds)

"""The stages of the search: the baselines, the teacher, and the best model at each width."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import scipy.sparse as sp

from embscale.runtime.terminal import format_size
from embscale.search import teachers, tuning
from embscale.search.deadline import SAFETY_FACTOR
from embscale.search.ease import tune_ease
from embscale.search.forecast import forecast_resources
from embscale.search.outcome import SearchOutcome, TunedBaseline
from embscale.search.runner import TrialRunner, Trials
from embscale.search.trial import Candidate, Trial
from embscale.search.widths import MIN_EPOCHS, WidthSearch, list_widths
from embscale.solvers.base import Problem
from embscale.solvers.families import BASELINES
from embscale.solvers.lists import compute_teacher_lists
from embscale.solvers.student import StudentSettings

EASE_LIST_LENGTH = 128
"""The length of EASE's cached lists: enough for a test to find 20 non-validation items without a second fit."""
MIN_TUNING_FRACTION = 0.45
"""The fraction of its time allocation that each tuning stage keeps, however long the students need."""
LISTS_END_FRACTION = 0.75
"""The fraction of the total duration by which lists must be computed."""


class Search:
    """Iterating over it runs the search and yields each new trial as it ends. `outcome` is then set.

    Args:
        problem: The training matrix, seed, thread count and cache directory. Cells that are fitted to the same problem
            afterwards read their vectors from that directory.
        valid: The validation pairs, as a matrix with the shape of the training matrix.
        max_dim: The largest embedding width.
        memory: The limit on a trial's estimated peak, in bytes.
        deadline: The `time.monotonic` value by which the search, and the caller's work on its outcome, must end.
        completed: The trials of an earlier search with the same data and seed. They are not run or yielded again.
        cell_seconds: Maps a width to the time that the caller needs to evaluate and store a cell whose vectors are
            cached. By default it is estimated from the size of the data and `cell_counts`.
        cell_counts: The number of cells that the caller makes of a width, by default 1. These widths are searched too.
        has_refit: Whether the caller fits the cells and baselines again with the validation part.
    """

    outcome: SearchOutcome

    def __init__(
        self,
        problem: Problem,
        valid: sp.csr_array,
        *,
        max_dim: int = 256,
        memory: float = math.inf,
        deadline: float | None = None,
        completed: Iterable[Trial] = (),
        cell_seconds: Callable[[int], float] | None = None,
        has_refit: bool = False,
        cell_counts: Mapping[int, int] | None = None,
    ) -> None:
        if problem.cache_directory is None:
            raise ValueError("a search requires problem.cache_directory")
        self._runner = runner = TrialRunner(problem, valid, memory, deadline, completed, has_refit)
        counts = dict.fromkeys(list_widths(max_dim), 1) | dict(cell_counts or {})

        def estimate_cells(dim: int) -> float:
            return counts[dim] * runner.deadline.estimate_seconds(runner.costs.estimate_cell(dim))

        self._widths = WidthSearch(runner, sorted(counts), cell_seconds or estimate_cells)
        self._notes: list[str] = []

    def __iter__(self) -> Iterator[Trial]:
        runner, widths, histories = self._runner, self._widths, self._runner.problem.histories
        yield from runner.run_candidate(Candidate.from_settings("popularity"))
        self._allocate_time(0.05)
        trending = (yield from self._tune_half_life("trending")) if histories.has_times else None
        if histories.allows_history_items:
            yield from self._tune_half_life("buy_again")
        self._allocate_time(0.12)
        neighbours = yield from tuning.tune_neighbours(runner)
        self._allocate_time(0.27)
        narrow = yield from tuning.tune_filter(runner)
        # This trial reuses the filter's decomposition, and guarantees one cell under any limits.
        max_svd_dim = min(narrow.settings["rank"], tuning.INITIAL_RANK // 4)
        svd_dim = max((dim for dim in widths.dims if dim <= max_svd_dim), default=widths.dims[0])
        svd = yield from runner.run_candidate(Candidate.from_settings("svd", narrow.settings, svd_dim))
        self._allocate_time(0.37)
        ials = yield from tuning.tune_ials(runner)
        self._allocate_time(0.52)
        blend = yield from teachers.tune_blend(runner, narrow, neighbours, ials, trending)
        self._allocate_time(0.6)
        if note := (yield from tune_ease(runner, max(trial.score for trial in (neighbours, narrow, ials) if trial))):
            self._notes.append(note)
        if ease := runner.get_best_trial("ease"):
            self._cache_lists(ease, EASE_LIST_LENGTH)
        if not (learned := (yield from teachers.run_learned(runner, blend, LISTS_END_FRACTION))):
            self._notes.append("The learned teacher was skipped: it exceeds the time or memory limit")

        teacher, student = teachers.select_teacher(runner, blend, learned, ease)
        baselines = [trial for trial in self._get_baselines().values() if trial != teacher]
        widths.other_seconds = sum(map(self._estimate_test_seconds, baselines))
        if self._cache_lists(teacher, StudentSettings.length):
            runner.best_ease_fit = {}
            widths.other_seconds += self._estimate_test_seconds(teacher)
            yield from widths.distill_teacher(student, teacher)
        yield from widths.evaluate_family(svd, "knee")
        if ials:
            yield from widths.evaluate_family(ials, "l2")
        self.outcome = self._build_outcome(teacher)

    def estimate_resources(self) -> tuple[float, int]:
        """Return rough estimates of the seconds and the peak bytes of the remaining search and its cells."""
        return forecast_resources(self._runner, self._widths)

    def _allocate_time(self, fraction: float) -> None:
        """Let the next stage run until `fraction` of the total duration, or less if later stages need the time."""
        runner, learned = self._runner, Candidate.from_settings("learned", {"rank": tuning.INITIAL_RANK})
        required = self._widths.estimate_student_seconds(MIN_EPOCHS) + teachers.estimate_teacher_seconds(
            runner, learned
        )
        available = 1 - required / runner.deadline.duration
        runner.time_fraction = fraction * min(max(available / LISTS_END_FRACTION, MIN_TUNING_FRACTION), 1)

    def _tune_half_life(self, family: str) -> Trials[Trial]:
        trial = yield from self._runner.run_candidate(Candidate.from_settings(family))
        names = ["half_life"] * self._runner.problem.histories.has_times
        return (yield from tuning.tune_parameters(self._runner, trial, *names))

    def _get_baselines(self) -> dict[str, Trial]:
        return {family: trial for family in BASELINES if (trial := self._runner.get_best_trial(family))}

    def _estimate_test_seconds(self, trial: Trial) -> float:
        """Return the time that the caller needs to refit and evaluate the model of `trial`."""
        runner = self._runner
        return runner.deadline.estimate_seconds(runner.costs.estimate_baseline(trial.build_baseline()), trial.family)

    def _cache_lists(self, trial: Trial, length: int) -> bool:
        """Cache every user's top `length` items by the model of `trial`. Return False if there is no time."""
        runner, model = self._runner, trial.build_baseline()
        fitted = runner.best_ease_fit.get(trial.key)
        estimate = runner.costs.estimate_lists(model, length) - (runner.costs.estimate_fit(model) if fitted else 0)
        seconds = runner.deadline.estimate_seconds(estimate, trial.family)
        if estimate > 0 and not runner.has_time(seconds, LISTS_END_FRACTION):
            return False
        compute_teacher_lists(runner.problem, model, length, fitted)
        return True

    def _build_outcome(self, teacher: Trial) -> SearchOutcome:
        runner, cells, notes = self._runner, self._widths.get_best_trials(), self._notes

        def build_baseline(trial: Trial) -> TunedBaseline:
            length = EASE_LIST_LENGTH if trial.family == "ease" else StudentSettings.length
            return TunedBaseline(trial, runner.problem, length, self._estimate_test_seconds(trial) / SAFETY_FACTOR)

        baselines = {family: build_baseline(trial) for family, trial in self._get_baselines().items()}
        if "neighbours" not in baselines:
            notes.append("Item neighbours were skipped: they exceed the time or memory limit")
        if missing := [str(dim) for dim in self._widths.dims if dim not in {cell.dim for cell in cells}]:
            notes.append(f"The time or memory limit excluded width {', '.join(missing)}")
        if runner.is_time_limited:
            notes.append("The time limit cut the search short")
        if runner.required_memory:
            limit = format_size(runner.memory)
            notes.append(f"The memory limit of {limit} cut the search short: run it again with more to complete it")
        return SearchOutcome(cells, baselines, build_baseline(teacher), notes, runner.required_memory)

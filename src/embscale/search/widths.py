"""The best model at each width: students of the teacher, and the other families while they stay competitive."""

from collections.abc import Callable, Sequence

from embscale.search.runner import TrialRunner, Trials
from embscale.search.trial import Candidate, Trial
from embscale.search.tuning import tune_parameters
from embscale.solvers.distilled import Distilled
from embscale.solvers.families import SOLVERS
from embscale.solvers.student import StudentSettings

MIN_WIDTH = 8
PRIORITY_WIDTH = 64
"""This width and the largest are trained for longer if they score below their teacher."""
EPOCH_OPTIONS = StudentSettings.epochs, 24, 18, 14, 10, 7, 5
"""The epoch counts to which a deadline can reduce a student's training."""
MIN_EPOCHS = 14
"""Widths are dropped before a student gets fewer epochs than this."""
CONVERGED_RATIO = 0.99
"""A student with at least this fraction of its teacher's score is not trained for longer."""
COMPETITIVE_RATIO = 0.97
"""A family with less than this fraction of the best score at one width is not tried at smaller widths."""


def list_widths(max_dim: int) -> list[int]:
    """Return the powers of two from `MIN_WIDTH` that are below `max_dim`, followed by `max_dim`."""
    return [*(dim for exponent in range(max_dim.bit_length()) if MIN_WIDTH <= (dim := 2**exponent) < max_dim), max_dim]


class WidthSearch:
    """Runs trials on `runner` at the widths `dims`.

    It reserves time for the caller: `cell_seconds(dim)` and any refit for each width that has a trial, and
    `other_seconds`.
    """

    def __init__(self, runner: TrialRunner, dims: Sequence[int], cell_seconds: Callable[[int], float]) -> None:
        self.runner, self.dims, self.cell_seconds = runner, dims, cell_seconds
        self.other_seconds = 0.0

    def estimate_student_seconds(self, epochs: int) -> float:
        """Return the time for a student of `epochs` at every width, plus the time reserved for the caller."""
        students = [Candidate.from_settings("distilled", {"epochs": epochs}, dim) for dim in self.dims]
        estimate = sum(self.runner.costs.estimate_student(Distilled(dim, epochs=epochs)) for dim in self.dims)
        return self.runner.deadline.estimate_seconds(estimate) + self._compute_reserved_seconds(*students)

    def get_best_trials(self) -> list[Trial]:
        """Return the best trial at each width that has one, in ascending order of width."""
        return [trial for dim in self.dims if (trial := self.runner.get_best_trial(*SOLVERS, dim=dim))]

    def distill_teacher(self, student: Candidate, teacher: Trial) -> Trials[None]:
        """Train `student` at every width within the limits, and for longer where it scores below `teacher`."""
        # The first width is cheap and calibrates the time estimates. A deadline drops widths from the end.
        first = min(PRIORITY_WIDTH // 2, self.dims[-1])
        dims = sorted(self.dims, key=lambda dim: (dim != first, dim != PRIORITY_WIDTH, -dim))
        students = [Candidate.from_settings(student.family, student.settings, dim) for dim in dims]
        students = [candidate for candidate in students if self.runner.fits_in_memory(candidate)]
        trained: list[Trial] = []
        for index in range(len(students)):
            if candidate := self._choose_epochs(students[index:], MIN_EPOCHS if trained else 0):
                trained.append((yield from self.runner.run_candidate(candidate)))
        for trial in sorted(trained, key=lambda trial: -(trial.dim or 0)):
            longer = trial.replace_settings(epochs=3 * StudentSettings.epochs, negatives=2 * StudentSettings.negatives)
            is_priority = trial.dim in (PRIORITY_WIDTH, self.dims[-1])
            if is_priority and trial.score < CONVERGED_RATIO * teacher.score and self._has_time([longer]):
                yield from self.runner.run_candidate(longer)

    def evaluate_family(self, start: Trial, *settings: str) -> Trials[None]:
        """Try the family of `start` from the largest width down, tuning `settings` where it is competitive.

        Stop when it is no longer competitive, unless some width has no student.
        """
        runner = self.runner
        has_all_students = all(runner.get_best_trial("distilled", dim=dim) for dim in self.dims)
        for dim in reversed(self.dims):
            candidate = Candidate.from_settings(start.family, start.settings, dim)
            if not runner.fits_in_memory(candidate) or not self._has_time([candidate]):
                continue
            trial = yield from runner.run_candidate(candidate)
            threshold = COMPETITIVE_RATIO * (runner.get_best_trial(*SOLVERS, dim=dim) or trial).score
            if trial.score >= threshold:
                runner.time_fraction = 1 - self._compute_reserved_seconds() / runner.deadline.duration
                start = yield from tune_parameters(runner, trial, *settings)
            elif has_all_students:
                return

    def _choose_epochs(self, pending: Sequence[Candidate], min_epochs: int) -> Candidate | None:
        """Return `pending[0]` with the most epochs that leave time for as many of the others as possible.

        If there is time for no other, it gets at least `min_epochs`, or the result is None.
        """
        options = {epochs: [student.replace_settings(epochs=epochs) for student in pending] for epochs in EPOCH_OPTIONS}
        if self.runner.deadline.is_set:  # a shortened student of an earlier search is reused
            for students in options.values():
                if self.runner.has_trial(students[0]):
                    return students[0]
        for count, lower_bound in [*((count, MIN_EPOCHS) for count in range(len(pending), 0, -1)), (1, min_epochs)]:
            for epochs, students in options.items():
                if epochs >= lower_bound and self._has_time(students[:count]):
                    return students[0]
        return None

    def _has_time(self, candidates: Sequence[Candidate]) -> bool:
        runner = self.runner
        if not (new := [candidate for candidate in candidates if not runner.has_trial(candidate)]):
            return True
        reserved = self._compute_reserved_seconds(*new)
        return runner.has_time(sum(map(runner.estimate_seconds, new)) + reserved, 1)

    def _compute_reserved_seconds(self, *pending: Candidate) -> float:
        runner, seconds = self.runner, dict[int, float]()
        for cell in (*self.get_best_trials(), *pending):
            if cell.dim and cell.dim in self.dims:
                refit = runner.deadline.estimate_seconds(runner.costs.estimate_refit(cell.build_model()), cell.family)
                seconds[cell.dim] = max(seconds.get(cell.dim, 0), refit + self.cell_seconds(cell.dim))
        return self.other_seconds + sum(seconds.values())

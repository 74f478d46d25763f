"""Single-core time estimates, in seconds, for the search's work. Cached intermediate results are not counted."""

from functools import cached_property

from embscale.solvers.base import Problem, Solver
from embscale.solvers.baselines import Baseline, Neighbours
from embscale.solvers.blend import Blend
from embscale.solvers.decomposition import estimate_decomposition_seconds, get_decomposition_entry
from embscale.solvers.distilled import Distilled
from embscale.solvers.learned import Learned
from embscale.solvers.lists import get_lists_entry
from embscale.solvers.student import StudentSettings
from embscale.solvers.svd import FilteredSVD

REFIT_FACTOR = 1.15
"""The cost of a fit that includes the validation part, relative to one without it."""
CELL_RANKING_FACTOR = 0.3
"""The cost per user of a cell's evaluation, which prunes users, relative to the search's full ranking."""


class CostModel:
    """Estimates for `problem`, where `valid_users` have a validation item and `sampled_users` score each trial.

    With `has_refit`, the caller fits each tested model again on the training and validation parts.
    """

    def __init__(self, problem: Problem, valid_users: int, sampled_users: int, has_refit: bool) -> None:
        self.problem, self.sampled_users = problem, sampled_users
        self._refit_factor = REFIT_FACTOR * has_refit
        self.users, self.items = map(int, problem.train.shape)
        self.shape = self.users, self.items, int(problem.train.nnz)
        # Validation plus test users. A random split gives some users a test item and no validation item.
        self._evaluated_users = valid_users + min((1 if problem.histories.has_times else 3) * valid_users, self.users)

    @cached_property
    def history_count(self) -> int:
        """The number of distinct training histories."""
        return len(self.problem.histories.distinct_rows[0])

    def estimate_trial(self, model: Solver | Baseline) -> float:
        """Return the time to fit `model` and score it on the validation sample."""
        fit = self.estimate_fit(model)
        if isinstance(model, Baseline):
            return fit + self.sampled_users * model.estimate_user_seconds(*self.shape)
        return fit + self._estimate_ranking(self.sampled_users, model.dim) + self._estimate_storage(model.dim)

    def estimate_fit(self, model: Solver | Baseline) -> float:
        """Return the time to fit `model`."""
        if isinstance(model, Distilled):
            return self.estimate_lists(model.teacher_model, model.length) + self.estimate_student(model)
        seconds, problem = model.seconds(*self.shape), self.problem
        if isinstance(model, Learned):
            is_trained = model.get_network_entry(problem).is_stored()
            seconds -= model.blend.seconds(*self.shape) + is_trained * model.estimate_learning_seconds(*self.shape)
            return seconds + self.estimate_fit(model.blend)
        if isinstance(model, Blend | FilteredSVD):
            rank = model.rank if isinstance(model, Blend) else model.required_rank
            is_cached = get_decomposition_entry(problem, rank, model.user_power, model.item_power).is_stored()
            seconds -= is_cached * estimate_decomposition_seconds(rank, *self.shape)
        if isinstance(model, Neighbours) or (isinstance(model, Blend) and model.graph_share):
            seconds -= model.get_graph_entry(problem).is_stored() * model.estimate_graph_seconds(*self.shape)
        if isinstance(model, Blend) and model.ials_share:
            seconds -= model.ials.get_cache_entry(problem).is_stored() * model.ials.seconds(*self.shape)
        return seconds

    def estimate_student(self, model: Distilled) -> float:
        """Return the time to train `model` once its teacher's lists exist."""
        return model.estimate_student_seconds(self.history_count, self.items)

    def estimate_lists(self, teacher: Baseline, length: int) -> float:
        """Return the time to compute every user's list of `length` items by `teacher`."""
        if get_lists_entry(self.problem, teacher, length).is_stored():
            return 0
        return self.estimate_fit(teacher) + self.history_count * teacher.estimate_user_seconds(*self.shape)

    def estimate_refit(self, model: Solver | Baseline) -> float:
        """Return the time of the caller's second fit of `model`, if there is one. A student's lists are not counted."""
        if isinstance(model, Distilled):
            return self._refit_factor * self.estimate_student(model)
        return self._refit_factor * model.seconds(*self.shape)

    def estimate_refit_lists(self, teacher: Baseline) -> float:
        """Return the time of the caller's second fit of `teacher`, if there is one, and of its lists."""
        ranking = self.history_count * teacher.estimate_user_seconds(*self.shape)
        return self.estimate_refit(teacher) + self._refit_factor * ranking

    def estimate_cell(self, dim: int) -> float:
        """Return the time that the caller needs to read, evaluate and store a cell of width `dim`."""
        ranking = CELL_RANKING_FACTOR * self._estimate_ranking(self._evaluated_users, dim)
        return 0.2 + 2 * self._estimate_storage(dim) + ranking

    def estimate_baseline(self, model: Baseline) -> float:
        """Return the time that the caller needs to refit and evaluate `model`.

        A teacher is evaluated on its students' lists, which a refit computes again.
        """
        if get_lists_entry(self.problem, model, StudentSettings.length).is_stored():
            return 0.05 + self.estimate_refit_lists(model)
        return 0.05 + self.estimate_refit(model) + self._evaluated_users * model.estimate_user_seconds(*self.shape)

    def _estimate_ranking(self, user_count: int, dim: int) -> float:
        return user_count * self.items * (5e-10 + 2e-11 * dim)

    def _estimate_storage(self, dim: int) -> float:
        return 8e-9 * dim * (self.users + self.items)

"""The result of a search, and the final evaluation of its baselines."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

from embscale.config.schema import MAIN_K
from embscale.data.dataset import Dataset
from embscale.ranking.exposure import compute_exposure, sample_exposure_users
from embscale.ranking.metrics import compute_list_metrics, compute_ndcg
from embscale.runtime.csr import Pairs
from embscale.search.trial import Trial
from embscale.solvers.base import Problem
from embscale.solvers.lists import compute_teacher_lists, rank_users
from embscale.solvers.student import StudentSettings


@dataclass(frozen=True)
class TunedBaseline:
    """A tuned model with no width, which the cells are compared with."""

    trial: Trial
    problem: Problem
    cached_length: int
    """The length of the lists that the cache directory may hold for it."""
    seconds: float
    """The estimated time to refit and evaluate it."""

    def cache_student_lists(self, problem: Problem) -> Self:
        """Compute the lists that its students on `problem` will read, and return a copy that is evaluated on those."""
        compute_teacher_lists(problem, self.trial.build_baseline(), StudentSettings.length)
        return replace(self, cached_length=StudentSettings.length)

    def rank_items(self, problem: Problem, users: np.ndarray, k: int, excluded: Pairs) -> np.ndarray:
        """Return the `k` best items of each of `users` by the model fitted to `problem`, outside `excluded`."""
        return rank_users(problem, self.trial.build_baseline(), users, k, excluded, self.cached_length)

    def evaluate_part(
        self, problem: Problem, data: Dataset, part: Literal["valid", "test"], top_k: Sequence[int]
    ) -> tuple[dict[str, float], NDArray[np.float32]]:
        """Fit the model to `problem`, the training part of `data`, and rank all users who have a target in `part`.

        Returns the metrics that a cell has for `part` at each of `top_k`, and each user's NDCG@20.
        """
        targets = data.valid if part == "valid" else data.test
        users = np.flatnonzero(targets.counts)
        lists = self.rank_items(problem, users, max(top_k), reduce(or_, data.get_masks(part)))
        targets = targets.select_rows(users)
        metrics = {f"{part}_{key}": value for key, value in compute_list_metrics(lists, targets, top_k).items()}
        if part == "test":
            metrics |= compute_exposure(lists[np.isin(users, sample_exposure_users(data))], data.popularity, top_k)
        return metrics, compute_ndcg(lists[:, :MAIN_K], targets).astype(np.float32)


@dataclass(frozen=True)
class SearchOutcome:
    """Every trial's score is NDCG@20 on the same sample of validation users."""

    cells: list[Trial]
    """The best trial at each width, in ascending order of width. Their vectors are in the cache directory."""
    baselines: dict[str, TunedBaseline]
    """The best trial of each family that applies to the data, unless `notes` says why it was skipped."""
    teacher: TunedBaseline
    """The model that the students learn from."""
    notes: list[str]
    """What was skipped, as sentences for the user."""
    required_memory: int | None
    """The bytes of the smallest step that the memory limit excluded, if it excluded any."""

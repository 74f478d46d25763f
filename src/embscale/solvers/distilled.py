"""The distilled model: a student of any width that is trained on a teacher's top-K lists."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from embscale.config.section import Positive
from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import open_thread_pool
from embscale.solvers.base import Problem, get_settings
from embscale.solvers.baselines import EASE
from embscale.solvers.blend import Blend, BlendSettings
from embscale.solvers.cache import CachedSolver
from embscale.solvers.decomposition import estimate_decomposition_memory, estimate_decomposition_seconds
from embscale.solvers.folding import Imitation
from embscale.solvers.learned import Learned
from embscale.solvers.lists import compute_teacher_lists
from embscale.solvers.matrices import count_item_degrees
from embscale.solvers.products import multiply_sparse
from embscale.solvers.student import StudentSettings

INITIAL_NORM = 0.7
"""The norm of every vector before training is this value times `dim ** 0.25`."""


@dataclass(frozen=True)
class Distilled(CachedSolver, StudentSettings, BlendSettings):
    """User and item tables, initialized from the filtered SVD and trained by sampled softmax on the teacher's lists.

    Users with the same history share one vector. The scores of a user's seen items are undefined.
    """

    dim: int
    teacher: Literal["blend", "learned", "ease"] = "blend"
    ease_l2: Positive = EASE.l2

    @property
    def teacher_model(self) -> Blend | Learned | EASE:
        """The teacher that these settings describe."""
        if self.teacher == "ease":
            return EASE(self.ease_l2)
        return (Blend if self.teacher == "blend" else Learned)(**get_settings(self, Blend))

    def compute_vectors(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        lists = compute_teacher_lists(problem, self.teacher_model, self.length)
        representatives, history_indices = self.teacher_model.find_distinct_users(problem.histories)
        histories, is_trained = problem.train[representatives], count_item_degrees(problem.train) > 0
        lists = np.where(is_trained[lists], lists, -1)
        inputs, items = self.compute_factors(problem, self.rank, self.dim)
        with open_thread_pool(problem.threads) as parallel_map:
            users = multiply_sparse(histories, inputs, parallel_map)
            users = self._initialize_table(users, create_rng(problem.seed, "student users"))
            items = self._initialize_table(items, create_rng(problem.seed, "student items"))
            items[~is_trained] = 0
            self.train_tables(
                users, items, lists, problem.seen.select_rows(representatives), problem.seed, parallel_map
            )
        return users[history_indices], items

    def fold_in(self, problem: Problem, items: np.ndarray) -> Imitation:
        return Imitation(self.teacher_model.fit(problem), self.targets)

    def estimate_fold_in_bytes(self, users: int, items: int, pairs: int) -> int:
        return self.teacher_model.estimate_fitted_bytes(users, items, pairs)

    def memory(self, users: int, items: int, pairs: int) -> int:
        teacher = max(
            self.teacher_model.memory(users, items, pairs),
            estimate_decomposition_memory(self.rank, users, items, pairs),
        )
        student = 4 * self.dim * (2 * users + 3 * items + 8 * self.negatives) + 4 * self.rank * items + 32 * pairs
        return max(teacher, student) + 8 * self.length * users

    def seconds(self, users: int, items: int, pairs: int) -> float:
        teacher = self.teacher_model
        initialization = estimate_decomposition_seconds(self.rank, users, items, pairs) if self.teacher == "ease" else 0
        lists = teacher.seconds(users, items, pairs) + users * teacher.estimate_user_seconds(users, items, pairs)
        return initialization + lists + self.estimate_student_seconds(users, items)

    def estimate_student_seconds(self, histories: int, items: int) -> float:
        """Estimate the single-core time of the student alone, given the numbers of distinct `histories` and `items`."""
        sampled, cache_penalty = min(self.negatives, items), 1 + min(items / 100_000, 2)
        user = sampled * (1.5e-9 + 6e-11 * self.dim) + self.length * (1.5e-8 + 5e-10 * self.dim) * cache_penalty
        return self.epochs * histories * user + 2e-8 * self.dim * (histories + items)

    def _initialize_table(self, factors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the normalized rows of `factors` plus small noise, which also fills any columns that they lack."""
        table = rng.random((len(factors), self.dim), np.float32)
        table -= 0.5
        table *= 0.1 / np.sqrt(self.dim)
        factors /= np.linalg.norm(factors, axis=1, keepdims=True) + np.float32(1e-30)
        table[:, : factors.shape[1]] += factors
        table *= INITIAL_NORM * self.dim**0.25
        return table

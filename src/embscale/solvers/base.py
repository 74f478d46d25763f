"""The interface of a model that is fitted in one call, without a Trainer."""

import hashlib
import inspect
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import scipy.sparse as sp

from embscale.runtime.csr import Pairs, get_csr_arrays
from embscale.runtime.errors import Diverged
from embscale.runtime.events import Events
from embscale.solvers.folding import FoldIn
from embscale.solvers.histories import Histories
from embscale.solvers.matrices import build_matrix

if TYPE_CHECKING:
    from embscale.data.dataset import Dataset

Settings = dict[str, Any]
"""Keyword arguments of a solver or baseline: numbers, strings, booleans or None."""


@dataclass(frozen=True)
class Problem:
    """The input of a solver. Only `train`, `events` and `seed` may affect its result."""

    train: sp.csr_array
    """The training pairs as a binary users x items matrix."""
    seed: int = 0
    threads: int = 1
    cache_directory: Path | None = None
    """A directory of expensive intermediate results, shared between processes. It may be deleted between fits."""
    events: Events | None = None
    """The rows behind `train`, if they have times, event types or repeats."""

    @classmethod
    def from_dataset(
        cls, data: "Dataset", seed: int = 0, threads: int = 1, cache_directory: Path | None = None
    ) -> Self:
        """Return the problem of fitting the training part of `data`."""
        return cls(build_matrix(data.train, data.n_items), seed, threads, cache_directory, data.events)

    @cached_property
    def digest(self) -> str:
        """A digest of `train` and `events`."""
        arrays, events = [*get_csr_arrays(self.train)[:2]], self.events
        if events is not None:
            arrays += [
                array for array in (events.offsets, events.items, events.times, events.types) if array is not None
            ]
        sizes = [array.nbytes for array in arrays]
        digest = hashlib.sha256(f"{int(self.train.shape[1])} {sizes} {events is not None and events.repeats}".encode())
        for array in arrays:
            digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()

    @cached_property
    def histories(self) -> Histories:
        """The training users, as the input of a fitted model."""
        return Histories(self.train, self.events, is_training=True)

    @property
    def seen(self) -> Pairs:
        """The pairs that lists omit."""
        return self.histories.seen


class Solver(ABC):
    """A model of width `dim`. A subclass takes its settings as further keyword arguments, each with a default."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    @abstractmethod
    def fit(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """Return the users x dim and items x dim float32 vectors for `problem`. A score is their dot product."""

    def fold_in(self, problem: Problem, items: np.ndarray) -> FoldIn | None:
        """Return the function from new users' histories to their vectors, or None if the model has none.

        `items` are the item vectors that `fit` returned for `problem`.
        """
        return None

    def estimate_fold_in_bytes(self, users: int, items: int, pairs: int) -> int:
        """Estimate the size of the result of `fold_in`, given the numbers of `users`, `items` and training `pairs`."""
        return 4 * self.dim**2

    def memory(self, users: int, items: int, pairs: int) -> int:
        """Estimate the peak bytes of a fit, given the numbers of `users`, `items` and training `pairs`."""
        return 4 * self.dim * (users + items) + 32 * pairs

    def seconds(self, users: int, items: int, pairs: int) -> float:
        """Estimate the single-core time of an uncached fit, given the numbers of `users`, `items` and `pairs`."""
        return 1e-9 * self.dim * (users + items + pairs)


def fit_solver(solver: Solver, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """Fit `solver` to `problem` and return the float32 user and item vectors. Raise `Diverged` unless finite."""
    users, items = solver.fit(problem)
    if not np.isfinite(users.sum() + items.sum()):
        raise Diverged(f"the vectors of {type(solver).__name__} are not finite")
    return users.astype(np.float32, copy=False), items.astype(np.float32, copy=False)


def get_default_settings(model_class: type) -> Settings:
    """Return the settings of the solver or baseline `model_class`, with their default values."""
    parameters = inspect.signature(model_class).parameters.values()
    return {parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty}


def get_settings(model: Any, model_class: type | None = None) -> Settings:
    """Return the values in `model` of the settings of `model_class`, which defaults to the class of `model`."""
    return {name: getattr(model, name) for name in get_default_settings(model_class or type(model))}

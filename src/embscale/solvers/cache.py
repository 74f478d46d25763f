"""A file cache of expensive intermediate arrays, shared by all fits that have the same cache directory."""

import dataclasses
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from embscale.runtime.files import open_atomically
from embscale.solvers.base import Problem, Settings, Solver, get_settings

VERSION = 1
"""Increment it when the same matrix and settings would produce different arrays."""


@dataclasses.dataclass(frozen=True)
class CacheEntry:
    """Arrays in `problem.cache_directory`, keyed by the training data, `name` and `settings`."""

    problem: Problem
    name: str
    settings: Settings
    """They include the seed if the arrays depend on it."""

    def get_path(self) -> Path | None:
        """Return the entry's path, or None if the problem has no cache directory."""
        if (directory := self.problem.cache_directory) is None:
            return None
        values = [
            (key, value if isinstance(value, str | None) else float(value)) for key, value in self.settings.items()
        ]
        digest = hashlib.sha256(f"{VERSION} {self.problem.digest} {sorted(values)}".encode())
        return directory / f"{self.name}-{digest.hexdigest()[:24]}.npz"

    def is_stored(self) -> bool:
        """Return whether the entry's file exists."""
        return bool((path := self.get_path()) and path.exists())

    def read_arrays(self) -> Sequence[np.ndarray] | None:
        """Return the arrays, or None if the file is missing or corrupt, as it can be after a power failure."""
        if path := self.get_path():
            with suppress(FileNotFoundError, EOFError, ValueError, BadZipFile), np.load(path) as stored:
                return list(stored.values())
        return None

    def write_arrays(self, arrays: Sequence[np.ndarray]) -> None:
        """Store `arrays` atomically, without an fsync."""
        if path := self.get_path():
            path.parent.mkdir(parents=True, exist_ok=True)
            with open_atomically(path, durable=False) as file:
                np.savez(file, *arrays)

    def get_or_compute(self, compute: Callable[[], Sequence[np.ndarray]]) -> Sequence[np.ndarray]:
        """Return the cached arrays, or call `compute` and cache its result. A file lock prevents duplicate work."""
        if not (path := self.get_path()):
            return compute()
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if (arrays := self.read_arrays()) is None:
                self.write_arrays(arrays := compute())
        return arrays


class CachedSolver(Solver):
    """A solver whose `fit` returns the vectors that a search has cached, if there are any."""

    def fit(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        users, items = self.get_cache_entry(problem).read_arrays() or self.compute_vectors(problem)
        return users, items

    def get_cache_entry(self, problem: Problem) -> CacheEntry:
        """Return the cache entry of the vectors for `problem`."""
        settings = get_settings(self) | {"dim": self.dim, "seed": problem.seed}
        return CacheEntry(problem, type(self).__name__.lower(), settings)

    @abstractmethod
    def compute_vectors(self, problem: Problem) -> tuple[np.ndarray, np.ndarray]:
        """Compute and return the user and item vectors for `problem`."""

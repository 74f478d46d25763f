"""The state that `embscale choose` stores for each dataset of a study."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from embscale.runtime.files import open_atomically, write_text
from embscale.runtime.quantization import count_vector_bytes
from embscale.study.record import TEST, Record


@dataclass(frozen=True)
class Budget:
    """The limits on one stored vector, and the types that it may have."""

    max_dim: int | None = None
    max_bytes: int | None = None
    dtypes: tuple[str, ...] = ("float32",)

    @property
    def is_set(self) -> bool:
        return bool(self.max_dim or self.max_bytes)

    def allows_vector(self, dim: int, dtype: str) -> bool:
        """Return whether a vector of width `dim` in `dtype` is within both limits."""
        return dim <= (self.max_dim or dim) and count_vector_bytes(dim, dtype) <= (self.max_bytes or np.inf)

    def list_dtypes(self, dim: int) -> list[str]:
        """Return those of `dtypes` in which a vector of width `dim` is within both limits."""
        return [dtype for dtype in self.dtypes if self.allows_vector(dim, dtype)]

    def list_max_dims(self) -> list[int]:
        """Return the largest width of each of `dtypes` that allows any, in ascending order. A limit must be set."""
        if not self.max_bytes:
            assert self.max_dim
            return [self.max_dim]
        dims = (self.max_bytes // count_vector_bytes(1, dtype) for dtype in self.dtypes)
        return sorted({min(dim, self.max_dim or dim) for dim in dims} - {0})


class BaselineResult(BaseModel):
    """The settings and metrics of a tuned model that has no embedding width."""

    settings: dict[str, Any]
    test: float
    """Test NDCG@20."""
    metrics: dict[str, float] = {}
    """Validation and test metrics, under the keys of `Record.metrics`. Files from 0.2 have only test NDCG@20."""

    @model_validator(mode="after")
    def _add_test_metric(self) -> Self:
        self.metrics.setdefault(TEST, self.test)
        return self


class SearchState(BaseModel):
    """The trials of a search on one split and, once the search has ended, its outcome."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    fingerprint: str
    seed: int
    times_digest: str | None = None
    trials: list[dict[str, Any]] = []
    max_dim: int | None = None
    """With `max_bytes` and `dtypes`, the budget that applies to the advice until `choose` is given another."""
    max_bytes: int | None = None
    dtypes: tuple[str, ...] = ("float32",)
    has_refit: bool = False
    """Whether the cells have `protocol.refit`, and the baselines and the teacher were tested in the same way."""
    cells: list[dict[str, Any]] = []
    """The best trial at each width. Each becomes a cell in every type that the budget allows."""
    baselines: dict[str, BaselineResult] = {}
    teacher: BaselineResult | None = None
    """The best model found with no limit on the width."""
    notes: list[str] = []
    """What the search skipped or ignored, as sentences for the user without the final period."""
    has_time_limit: bool = Field(default=False, alias="was_hurried")
    required_memory: int | None = None
    """The estimated bytes of the smallest step that the memory limit excluded, if it excluded any."""
    is_in_progress: bool = False
    """True from the start of a search until its outcome is stored. It stays true if the search is interrupted."""

    @classmethod
    def read(cls, path: Path) -> Self | None:
        """Return the state stored at `path`. If the file is missing or corrupt, return None: `choose` then restarts."""
        try:
            return cls.model_validate_json(path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, path: Path) -> None:
        """Write the state to `path` atomically."""
        path.parent.mkdir(exist_ok=True)
        write_text(path, self.model_dump_json())

    @property
    def budget(self) -> Budget:
        return Budget(self.max_dim, self.max_bytes, self.dtypes)

    @property
    def results(self) -> dict[str, BaselineResult]:
        """The baselines, and the teacher under the name `teacher`."""
        return self.baselines | ({"teacher": self.teacher} if self.teacher else {})

    def read_user_ndcg(self, path: Path) -> dict[str, NDArray[np.float32]]:
        """Return the test NDCG@20 per user of each of `results`, from the file beside the state's `path`.

        An array that is missing, or whose mean shows that it belongs to another outcome, is omitted.
        """
        arrays = {}
        with suppress(OSError, EOFError, ValueError, BadZipFile), path.with_suffix(".npz").open("rb") as file:
            arrays = dict(np.load(file))
        return {
            name: arrays[name]
            for name, result in self.results.items()
            if name in arrays and np.isclose(arrays[name].mean(dtype=np.float64), result.test, rtol=1e-6)
        }

    @staticmethod
    def write_user_ndcg(path: Path, scores: dict[str, Any]) -> None:
        """Store `scores`, an array for each name in `results`, beside the state's `path`."""
        with open_atomically(path.with_suffix(".npz")) as file:
            np.savez(file, **scores)

    def is_final(self, budget: Budget, has_refit: bool, memory: float, top_k: Iterable[int]) -> bool:
        """Return whether a search with `budget` and `has_refit`, in `memory` bytes, at `top_k`, would add nothing."""
        has_metrics = self.teacher is not None and all(f"valid_ndcg@{k}" in self.teacher.metrics for k in top_k)
        has_more_memory = self.required_memory is not None and memory >= self.required_memory
        is_same = (self.budget, self.has_refit) == (budget, has_refit)
        return is_same and has_metrics and not (self.has_time_limit or has_more_memory)

    def has_same_test(self, record: Record) -> bool:
        """Return whether the test score of `record` compares with those of the baselines."""
        return (record.data.fingerprint, record.config.protocol.refit) == (self.fingerprint, self.has_refit)

    def find_cell_records(self, records: Iterable[Record]) -> list[Record | None]:
        """Return the one of `records` for each cell of the outcome, or None for a cell that has none."""
        candidates = [
            (record.config.model.model_dump() | {"dtype": record.dtype}, record)
            for record in records
            if self.has_same_test(record) and record.seed == self.seed
        ]
        candidates.sort(key=lambda candidate: candidate[1].status != "done")
        expected = (
            {"name": cell["family"], "dim": cell["dim"], "dtype": dtype, **cell["settings"]}
            for cell in self.cells
            for dtype in self.budget.list_dtypes(cell["dim"])
        )
        return [
            next((record for actual, record in candidates if settings.items() <= actual.items()), None)
            for settings in expected
        ]

    def get_unfinished_message(self, records: Iterable[Record]) -> str | None:
        """Return a sentence for the user if `choose` has not finished, given the study's `records`, or else None."""
        has_cells = all(record and record.status != "incomplete" for record in self.find_cell_records(records))
        lacks_outcome = bool(self.trials) and not self.budget.is_set  # how 0.2 recorded an interrupted search
        if has_cells and not (self.is_in_progress or lacks_outcome):
            return None
        return (
            "The search is unfinished, so a better model or width may be missing: "
            "`embscale choose` was interrupted or is still running. Run the same command again to finish it."
        )

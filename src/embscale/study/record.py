"""The contents of a cell's `record.json`."""

import uuid
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from embscale.config.schema import Config
from embscale.config.section import flatten_settings
from embscale.data.dataset import Dataset
from embscale.runtime.quantization import DType, count_vector_bytes

Status = Literal["done", "failed", "too_large", "incomplete"]

VALID = "valid_ndcg@20"
TEST = "test_ndcg@20"
FIT = ("clean_fit", "noisy_fit", "clean_loss", "noisy_loss", "drop_precision", "drop_recall")

PLATEAU = 1.25
"""The multiple of the popularity baseline below which a cell has learnt little beyond popularity."""


class DatasetSummary(BaseModel):
    """The size and the digests of a cell's split."""

    model_config = ConfigDict(frozen=True)

    name: str
    fingerprint: str
    """A digest of the training, validation and test pairs."""
    source: str
    """A digest of the interactions and the kind of split, which `dataset.split_seed` does not change."""
    times_digest: str | None = None
    """A digest of times that are in use and that `source` does not cover."""
    users: int
    items: int
    train: int
    valid: int
    test: int

    @classmethod
    def from_dataset(cls, data: Dataset) -> Self:
        """Return the summary of `data`."""
        return cls.model_validate({"name": data.name, **dict(data.stats), **data.stats.split})

    @property
    def interactions(self) -> int:
        return self.train + self.valid + self.test


class EmbeddingSpectrum(BaseModel):
    """The singular values of the final embeddings of all users and items."""

    ranks: list[int]
    values: list[float]
    """The values at those ranks, counted from the largest."""
    effective_rank: float
    """exp of the entropy of the singular values, normalized to sum to 1 (Roy and Vetterli, 2007)."""
    exact: bool


class Record(BaseModel):
    """A cell's settings, state and results. An unknown field marks a record from a later release."""

    model_config = ConfigDict(extra="forbid")

    id: str
    curve: str
    """A digest shared by the cells that differ only in width, `seed` and `dataset.split_seed`."""
    config: Config
    overrides: list[str] = []
    """The command-line overrides that requested the cell."""
    data: DatasetSummary
    status: Status = "incomplete"
    stop_reason: str | None = None
    """`patience`, `max_epochs`, `max_steps`, `callback` or `solved` when done; otherwise `diverged`, `out_of_memory`,
    `killed`, `error` or `memory`."""
    message: str | None = None
    """Why the cell failed, what a `too_large` one would need, or why a done one lacks its weights."""
    epochs: int = 0
    best_epoch: int | None = None
    """The tested epoch, counted from 1."""
    metrics: dict[str, float] = {}
    """The best epoch's metrics, under keys such as `valid_ndcg@20` and `test_recall@5`.

    Under `protocol.refit` the test metrics are those of the second fit.
    """
    popular: dict[str, float] = {}
    """The same metrics for ranking by popularity alone."""
    unreachable_fraction: float | None = None
    """The fraction of the test pairs whose item has no pair in the data that the tested weights were fitted to."""
    fit: dict[str, float] = {}
    """Diagnostics of the tested weights on clean and noisy training pairs, under the keys in `FIT` that apply."""
    spectrum: EmbeddingSpectrum | None = None
    history: dict[str, list[float]] = {}
    """For each validated epoch, `loss`, `seconds`, `valid_ndcg@20`, `valid_recall@20` and `protocol.monitor`.

    It also has `lr` under a scheduler, and the 1-based `epoch` if some epochs are not validated.
    """
    optimization: Literal["fused", "automatic"] | None = None
    """Whether the fused step or Lightning's automatic optimization ran. None for a solver and in older records."""
    optimization_reason: str | None = None
    """Why that one ran."""
    seconds: float | None = None
    peak_bytes: int | None = None
    planned_bytes: int | None = None
    device: str | None = None
    versions: dict[str, str] = {}
    trained_at: datetime | None = None
    """When the cell first finished."""
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    """The id of the cell's W&B run, which stays the same across interruptions."""

    @property
    def is_result(self) -> bool:
        """Whether the cell is done and its metrics count. Those of a `fast_dev_run` do not."""
        return self.status == "done" and not self.config.trainer.fast_dev_run

    @property
    def diagnostics(self) -> dict[str, float]:
        return self.fit | ({"effective_rank": self.spectrum.effective_rank} if self.spectrum else {})

    @property
    def model(self) -> str:
        return self.config.model.name

    @property
    def loss(self) -> str:
        return self.config.loss.name

    @property
    def dim(self) -> int:
        return self.config.model.dim

    @property
    def dtype(self) -> DType:
        """The type in which the vectors were evaluated."""
        return self.config.protocol.dtype or "float32"

    @property
    def vector_bytes(self) -> int:
        """The size of one stored vector."""
        return count_vector_bytes(self.dim, self.dtype)

    @property
    def seed(self) -> int:
        return self.config.seed

    @property
    def label(self) -> str:
        loss = "" if self.loss == "default" else f"+{self.loss}"
        return f"{self.model}{loss} {self.data.name} dim={self.dim} seed={self.seed}"

    @property
    def settings(self) -> dict[str, Any]:
        """The settings that can change the result, under dotted keys."""
        return dict(flatten_settings(self.config.dump_identity_settings()))

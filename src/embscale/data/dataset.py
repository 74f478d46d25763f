"""A split dataset and its statistics: the interface between the data pipeline and the rest of the package."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from embscale.data.schema import InputSchema
from embscale.runtime.csr import Pairs
from embscale.runtime.events import Events


class DatasetStats(BaseModel):
    """A dataset's digests and counts, and a record of how it was read. It is stored as JSON."""

    fingerprint: str = ""
    """A digest of the ids and the three parts."""
    source: str = ""
    """A digest of the interactions and the split type, which `dataset.split_seed` does not change."""
    users: int = 0
    items: int = 0
    rows: int = 0
    interactions: int = 0
    """The number of distinct pairs that passed the filters, over all parts."""
    split: dict[str, int] = {}
    evaluated_users: dict[str, int] = {}
    untrained_users: int = 0
    learning_users: int = 0
    """The number of users with a training pair and at least one other item to sample as a negative."""
    has_time: bool = False
    """Whether every file has a time column that parses, whichever split was requested."""
    time_column: str | None = None
    time_error: str | None = None
    """Why a column that looks like a time cannot be used, with the remediation and no final period."""
    latest_time: float | None = None
    """The largest time in Unix seconds, before filters. A random split estimates it from a sample of the rows."""
    has_split: bool = False
    """Whether the files are a predefined split, which another split type replaces only under `dataset.resplit`."""
    repeats: bool = False
    """The value of `dataset.repeats`."""
    repeat_fraction: float | None = None
    """The fraction of the target rows that are later than their pair's first, whatever `repeats` is. Rows of one pair
    and time count once, and without a time column every row counts. None if a random split did not read the times."""
    event_columns: dict[str, list[str]] = {}
    """The arrays of `Events` that each part has, for the parts in `Dataset.events` and `Dataset.held_out`."""
    dropped: dict[str, int] = {}
    """The number of rows removed, by reason."""
    times_digest: str | None = None
    """A digest of the times of a predefined split in time order, which the fingerprint does not cover."""
    excluded_digest: str | None = None
    """A digest of `Dataset.excluded`, if there is one. The fingerprint does not cover it."""
    input_schema: InputSchema | None = None
    notes: list[str] = []


@dataclass(frozen=True)
class Dataset:
    """A split dataset with zero-based indices. A user with no training pair has none in `valid` or `test`."""

    n_users: int
    n_items: int
    train: Pairs
    valid: Pairs
    test: Pairs
    noisy: NDArray[np.bool_] | None = None
    """A mask of the training pairs that are noise, where that is known."""
    name: str = ""
    stats: DatasetStats = field(default_factory=DatasetStats)
    directory: Path | None = None
    """The directory that the arrays are mapped from, if any."""
    observed: Pairs | None = None
    """`train` without its false positives, if any were injected."""
    swapped: NDArray[np.bool_] | None = None
    """A mask of the training pairs whose positive and negative are swapped, if any are."""
    cold_start: Pairs | None = None
    """The pairs of users who have no training pair, if any. They are not evaluated, and only a refit uses them."""
    excluded: Pairs | None = None
    """The target pairs and the dislikes that filters removed, which served lists must not contain. Rows from `n_users`
    on belong to users who have only such pairs."""
    original_ids: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """The offsets and UTF-8 bytes of the ids of `user`, `item` and, with `excluded`, `excluded_user`."""
    events: Events | None = None
    """The training rows, whose distinct pairs are `train`. None without times in use, `target` and `repeats`."""
    held_out: dict[str, Events] = field(default_factory=dict)
    """All rows of `valid` and `test`, if there are `events` or users with no training pair. See `get_rows`."""

    @property
    def clean_train(self) -> Pairs:
        """The training pairs without injected false positives."""
        return self.train if self.observed is None else self.observed

    @cached_property
    def seen(self) -> Pairs:
        """The training pairs that evaluation masks. Masking injected ones would remove competing candidates."""
        if self.events is not None and (self.events.repeats or self.events.types is not None):
            return self.events.find_seen_pairs()
        return self.clean_train

    def get_masks(self, part: Literal["valid", "test"]) -> list[Pairs]:
        """Return all the pairs that the lists for `part` must omit. Under `dataset.repeats` they are empty."""
        repeats = self.events is not None and self.events.repeats
        return [self.seen] if part == "valid" or repeats else [self.seen, self.valid]

    def get_rows(self, part: str) -> Events:
        """Return every row of `part`: `train`, `valid` or `test`.

        Unlike the pairs `valid` and `test`, these include non-target rows and users with no training pair.
        """
        rows, pairs = self.events if part == "train" else self.held_out.get(part), getattr(self, part)
        return Events(pairs.offsets, pairs.items) if rows is None else rows

    @property
    def popularity(self) -> NDArray[np.int64]:
        """The number of training pairs of each item."""
        return np.bincount(self.train.items, minlength=self.n_items)

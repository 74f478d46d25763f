"""Test metrics per user, for all test pairs or for a group of users or items."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from embscale.analysis.curves import CellResult
from embscale.analysis.variance_model import Floats
from embscale.data.dataset import Dataset
from embscale.ranking.metrics import METRIC_NAMES, compute_metrics_from_ranks
from embscale.runtime.errors import UserError
from embscale.study.record import TEST, Record
from embscale.study.store import Study

Counts = NDArray[np.int64]

GROUPINGS: dict[str, Callable[[Dataset], Counts]] = {
    "user_activity": lambda data: data.train.counts[data.test.users],
    "item_popularity": lambda data: data.popularity[data.test.items],
}
"""For each test pair, the number of training interactions of its user or of its item."""


@dataclass(frozen=True)
class Group:
    """The test pairs whose count under `grouping` is from `low` to `high`, or all of them if `grouping` is None."""

    name: str = "all"
    grouping: str | None = None
    low: int = 0
    high: int | None = None

    @property
    def description(self) -> str:
        if not self.grouping:
            return "all users and items"
        bounds = f"{self.low:,} or more" if self.high is None else f"{self.low:,} to {self.high:,}"
        bounds = f"{self.low:,}" if self.low == self.high else bounds
        return f"{self.name}: {self.grouping.partition('_')[0]}s with {bounds} training interactions"

    def build_mask(self, data: Dataset) -> NDArray[np.bool_]:
        """Return a mask of the group's pairs in `data.test`."""
        if not self.grouping:
            return np.ones(len(data.test), bool)
        counts = GROUPINGS[self.grouping](data)
        return (self.low <= counts) & (counts <= (np.inf if self.high is None else self.high))


def build_groups(data: Dataset, grouping: str | None) -> list[Group]:
    """Return the groups `low`, `medium` and `high` of `data` under `grouping`, or the one group `all` for None.

    Each holds as near a third of the evaluated users, or of the training interactions of items, as is possible
    without separating equal counts. If that leaves two groups, there is no `medium`.
    """
    if grouping is None:
        return [Group()]
    if grouping not in GROUPINGS:
        raise UserError(f"--by must be one of {', '.join(GROUPINGS)}, not {grouping!r}")
    by_user = grouping == "user_activity"
    counts = data.train.counts[data.test.counts > 0] if by_user else data.popularity[data.train.items]
    values, frequencies = np.unique(counts, return_counts=True)
    if len(values) < 2:
        raise UserError(f"--by {grouping} has no groups: all have {values[0]:,} training interactions")
    fractions = frequencies.cumsum()[:-1] / len(counts)
    cuts = sorted({int(values[np.abs(fractions - third).argmin()]) for third in (1 / 3, 2 / 3)})
    names = ("low", "medium", "high") if len(cuts) == 2 else ("low", "high")
    bounds = [*pairwise([int(values[0]) - 1 if by_user else -1, *cuts]), (cuts[-1], None)]
    return [Group(name, grouping, below + 1, high) for name, (below, high) in zip(names, bounds, strict=True)]


def is_user_metric(metric: str) -> bool:
    """Return whether `metric` is a mean over users, which coverage and popularity are not."""
    return metric.removeprefix("test_").partition("@")[0] in METRIC_NAMES


class UserScores:
    """Reads the per-user test metrics of a study's cells."""

    def __init__(self, study: Study) -> None:
        self.study, self.load_dataset = study, cache(study.load_dataset)
        self._recomputed: dict[str, NDArray[np.int32] | None] = {}

    def read_scores(self, run: CellResult, metric: str, group: Group, may_rank: bool = True) -> Floats | None:
        """Return `metric` of the cell `run` for each user with a test pair in `group`, in order of user index.

        Only the targets in `group` count, against the user's unchanged list. Cells of release 0.2 store NDCG@20 per
        user but no ranks, so anything else needs their weights, which are ranked again if `may_rank` is set.
        Returns None if the cell has neither.
        """
        if not run.record or not run.directory or metric not in run.values or not is_user_metric(metric):
            return None
        data = self.load_dataset(run.record.data.fingerprint)
        mask, ranks = group.build_mask(data), run.directory.read_target_ranks()
        is_stored = metric == TEST and group.grouping != "item_popularity"
        if ranks is None and is_stored and (scores := run.read_user_ndcg()) is not None:
            return scores[mask[data.test.offsets[:-1][data.test.counts > 0]]]
        if ranks is None and may_rank:
            ranks = self._recompute_ranks(run.record, data)
        if ranks is None:
            return None
        key = metric.removeprefix("test_")
        return np.asarray(compute_metrics_from_ranks(data.test, ranks, [int(key.partition("@")[2])], mask)[1][key])

    def _recompute_ranks(self, record: Record, data: Dataset) -> NDArray[np.int32] | None:
        if record.id not in self._recomputed and self.study.get_cell_directory(record.id).has_weights(record):
            from embscale.ranking.evaluation import rank_test_targets  # these load torch
            from embscale.training.weights import load_scorer

            scorer = load_scorer(self.study, record)
            self._recomputed[record.id] = rank_test_targets(scorer, data, max(record.config.protocol.top_k))
        return self._recomputed.setdefault(record.id, None)

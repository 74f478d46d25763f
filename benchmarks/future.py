"""A log's hidden last tenth, NDCG@20 on it, and plain baselines. It shares no code with embscale, which it checks.

A log is a DataFrame with the columns `user`, `item`, `time` and `is_target`.
"""

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

K = 20
HIDDEN_FRACTION = 0.1
HALF_LIVES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100)
"""The candidates for a baseline's half-life, in multiples of the time that the last tenth of the rows spans."""
MAX_USERS = 20_000
"""The size of the sample of users that is scored."""

type Lists = dict[Hashable, list[Hashable]]


@dataclass(frozen=True)
class Future:
    """The rows of a log before a date, and what its users select afterwards."""

    visible: pd.DataFrame
    targets: dict[Hashable, set[Hashable]]
    """By user with a visible row, the items of their hidden target rows, including items with no visible row."""
    seen: dict[Hashable, set[Hashable]]
    """By user, the items that are not targets and that a baseline omits."""
    repeats: bool

    @classmethod
    def from_log(cls, log: pd.DataFrame, repeats: bool = False) -> Self:
        """Hide the last tenth of `log`. With `repeats`, an item that a user already has can be a target."""
        is_hidden = log["time"] >= log["time"].quantile(1 - HIDDEN_FRACTION)
        visible, hidden = log[~is_hidden], log[is_hidden & log["is_target"]]
        users = hidden["user"][hidden["user"].isin(visible["user"].unique())].drop_duplicates()
        users = users.sample(min(len(users), MAX_USERS), random_state=0)
        seen = {} if repeats else _group_items(visible[visible["is_target"] & visible["user"].isin(users)])
        selected = _group_items(hidden[hidden["user"].isin(users)])
        targets = {user: items - seen.get(user, set()) for user, items in selected.items()}
        return cls(visible, {user: items for user, items in targets.items() if items}, seen, repeats)

    def score_lists(self, lists: Lists) -> np.ndarray:
        """Return the NDCG@20 of `lists` for each user of `targets`. A user with no list scores 0."""
        discounts = 1 / np.log2(np.arange(2, K + 2))
        return np.array(
            [
                sum(discounts[rank] for rank, item in enumerate(lists.get(user, [])[:K]) if item in items)
                / discounts[: len(items)].sum()
                for user, items in self.targets.items()
            ]
        )

    def score_baseline(self, build_lists: Callable[["Future", float], Lists]) -> np.ndarray:
        """Return the users' scores for `build_lists(self, half_life)`, tuned on the last tenth of `visible`."""
        earlier = Future.from_log(self.visible, self.repeats)
        period = self.visible["time"].max() - earlier.visible["time"].max()
        half_lives = [period * factor for factor in HALF_LIVES]
        best = max(half_lives, key=lambda half_life: earlier.score_lists(build_lists(earlier, half_life)).mean())
        return self.score_lists(build_lists(self, best))


def list_trending_items(future: Future, half_life: float) -> Lists:
    """Return, for each user of `future`, the unseen items with the largest counts, decayed with `half_life`."""
    order = _sum_decayed_rows(future.visible, ["item"], half_life)["item"].tolist()
    return {
        user: list(itertools.islice((item for item in order if item not in future.seen.get(user, ())), K))
        for user in future.targets
    }


def list_previous_purchases(future: Future, half_life: float) -> Lists:
    """Return each user's items by their counts, decayed with `half_life`, followed by the trending items."""
    previous = group_lists(_sum_decayed_rows(future.visible, ["user", "item"], half_life))
    trending = list_trending_items(future, half_life)
    return {user: list(dict.fromkeys([*previous.get(user, []), *items])) for user, items in trending.items()}


def group_lists(rows: pd.DataFrame) -> Lists:
    """Return the `item` values of each `user` in `rows`, in their order."""
    lists: Lists = {}
    for user, item in zip(rows["user"].tolist(), rows["item"].tolist(), strict=True):
        lists.setdefault(user, []).append(item)
    return lists


def _group_items(rows: pd.DataFrame) -> dict[Hashable, set[Hashable]]:
    return {user: set(items) for user, items in group_lists(rows).items()}


def _sum_decayed_rows(log: pd.DataFrame, keys: list[str], half_life: float) -> pd.DataFrame:
    rows = log[log["is_target"]]
    weights = rows[keys].assign(weight=np.exp2((rows["time"] - rows["time"].max()) / half_life))
    return weights.groupby(keys, as_index=False).sum().sort_values("weight", ascending=False, kind="stable")

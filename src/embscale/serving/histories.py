"""The histories of new users, from a list of items or a DataFrame, as the rows that a model was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.events import Events
from embscale.serving.artifact import ModelArtifact
from embscale.serving.ids import IdIndex, convert_to_ids

NEW_USER = "new"
"""The value of the column `user` for a history that was passed without a user id."""


@dataclass(frozen=True)
class NewHistories:
    """The known items of each of `user_ids`."""

    user_ids: list[str]
    events: Events
    """The positive rows, which shape a user's vector."""
    filtered: Pairs
    """The pairs with a row that the study's filters remove, such as a dislike, and no positive target row."""
    warnings: list[str]


def read_new_histories(source: Any, times: Any, artifact: ModelArtifact, items: IdIndex) -> NewHistories:
    """Read histories as the log of `artifact`, whose items are `items`, was read.

    Args:
        source: One user's items, oldest first, or a DataFrame of interactions.
        times: The time of each item, if `source` is not a DataFrame, or None.
    """
    if times is not None:
        source = _create_frame(source, times)
    elif hasattr(source, "to_frame") and getattr(source, "index", None) is not None and any(source.index.names):
        source = source.to_frame("item")
    if hasattr(source, "columns"):
        from embscale.data.later_input import read_histories  # imports Arrow

        table = read_histories(source, artifact.schema)
        user_ids, item_ids, times, types = table.users, table.items, table.times, table.types
        is_positive, is_excluded = table.is_positive, table.is_excluded
    else:
        item_ids = convert_to_ids(source)
        user_ids = types = None
        is_positive, is_excluded = np.ones(len(item_ids), bool), np.zeros(len(item_ids), bool)
    if not item_ids:
        raise UserError("a new user needs at least one item")
    columns = items.find_rows(items.normalize_ids(item_ids))
    if user_ids is None and columns.max() < 0:
        raise items.create_unknown_id_error(item_ids[0])
    user_ids = user_ids or [NEW_USER] * len(columns)
    users = IdIndex(list(dict.fromkeys(user_ids)), "user")
    rows, is_known = users.find_rows(user_ids), columns >= 0
    if types is None and artifact.has_event_types:
        types = np.zeros(len(rows), np.int8)
    is_used, is_filtered = is_known & is_positive, is_known & is_excluded
    times, types = (None if column is None else column[is_used] for column in (times, types))
    events = Events.from_rows(rows[is_used], columns[is_used], len(users), times, types, artifact.repeats)
    rated = Pairs.from_ids(rows[is_filtered], columns[is_filtered], len(users))
    filtered = Pairs.from_keys(np.setdiff1d(rated.keys, events.select_targets().to_pairs().keys), len(users))
    messages = [] if is_known.all() else [f"unknown items ignored in the history: {(~is_known).sum():,}"]
    return NewHistories(users.ids, _drop_duplicates(events), filtered, messages)


def _create_frame(items: Any, times: Any) -> Any:
    import pandas as pd  # slow to import

    if hasattr(items, "columns"):
        raise UserError("times= applies to a list of items. A DataFrame has its times in the log's time column")
    item_ids, times = convert_to_ids(items), list(times) if pd.api.types.is_list_like(times) else [times]
    if len(times) != len(item_ids):
        raise UserError(f"times must have one value for each of the {len(item_ids):,} items, and has {len(times):,}")
    return pd.DataFrame({"item": item_ids, "time": times})


def _drop_duplicates(events: Events) -> Events:
    """Keep the rows that a training log would: one per pair, time and type, and without repeats one target row a pair.

    With repeats and no times every row is kept, since a duplicate cannot be distinguished from a repeat.
    """
    if events.repeats and events.times is None:
        return events
    times, types = (np.zeros(len(events)) if column is None else column for column in (events.times, events.types))
    rows = np.column_stack([events.users, events.items, np.where(events.repeats | (types != 0), times, 0), types])
    is_first = np.zeros(len(events), bool)
    is_first[np.unique(rows, axis=0, return_index=True)[1]] = True
    return events.filter_rows(is_first)

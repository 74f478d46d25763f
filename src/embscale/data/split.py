"""The assignment of rows to the training, validation and test parts."""

from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

from embscale.data.interactions import InteractionTable, find_group_starts
from embscale.data.settings import ReadSettings
from embscale.data.times import convert_to_seconds
from embscale.runtime.errors import UserError
from embscale.runtime.events import argsort_by_user
from embscale.runtime.randomness import create_rng
from embscale.runtime.terminal import format_count

TRAIN, VALID, TEST = range(3)
UNASSIGNED = -1
MIN_USERS = 5
"""The minimum number of evaluated users that a cutoff must leave in each of validation and test."""


def assign_parts(table: InteractionTable, config: ReadSettings) -> NDArray[np.int8]:
    """Return the part (TRAIN, VALID or TEST) of each row of the sorted `table` under `config.split`."""
    if config.split == "cutoff":
        return _split_by_cutoff(table, config)
    file_parts, times = table.extras.get("part"), table.extras.get("time") if config.uses_times else None
    if file_parts is not None and (file_parts == VALID).any():
        return file_parts
    parts = np.full(len(table.users), TRAIN, np.int8) if file_parts is None else file_parts.copy()
    is_open = parts == TRAIN
    is_split = is_open & table.is_target
    parts[is_open] = UNASSIGNED
    parts[is_split] = _split_per_user(
        table.users[is_split], None if times is None else times[is_split], config, with_test=file_parts is None
    )
    if config.target:
        rows = table.users[is_open], table.items[is_open], None if times is None else times[is_open]
        parts[is_open] = _assign_non_targets(parts[is_open], *rows)
    return parts


def is_chronological(table: InteractionTable) -> bool:
    """Return whether every row of `table` has a time, and none is earlier than its user's rows in earlier parts."""
    times, parts = table.extras["time"], table.extras["part"]
    if np.isnan(times).any():
        return False
    order = _argsort_rows(table.users, times, parts)
    return not ((np.diff(parts[order]) < 0) & (np.diff(table.users[order]) == 0)).any()


def _argsort_rows(users: NDArray[np.int32], times: np.ndarray | None, tiebreakers: np.ndarray) -> NDArray[np.intp]:
    """Return the indices that sort rows by `users`, by `times` if there are any, and by the 32-bit `tiebreakers`."""
    keys = users.astype(np.int64)
    keys <<= 32
    keys += tiebreakers
    order = np.argsort(keys, kind="stable")
    del keys
    return order if times is None else order[argsort_by_user(users[order], times[order])]


def _assign_non_targets(
    parts: NDArray[np.int8], users: NDArray[np.int32], items: NDArray[np.int32], times: np.ndarray | None
) -> NDArray[np.int8]:
    """Return `parts` in which each UNASSIGNED row has the part of the target that it leads to.

    That is the user's next target or, without `times`, a target of the same pair. A view that immediately precedes a
    held-out purchase would otherwise reveal it.
    """
    if times is None:
        parts = _fill_groups(parts, find_group_starts(users, items))
    else:
        parts = _fill_groups(parts, find_group_starts(users, items, times))
        order = _argsort_rows(users, times, parts)
        parts[order] = _fill_groups(parts[order], find_group_starts(users))
    return np.maximum(parts, TRAIN)


def _fill_groups(parts: NDArray[np.int8], starts: NDArray[np.bool_]) -> NDArray[np.int8]:
    """Return `parts` with each UNASSIGNED row set from the next assigned row of its group, or else from the last.

    `starts` marks the first row of each group. A group with no assigned row stays unassigned.
    """
    groups, assigned = np.cumsum(starts, dtype=np.int32), np.flatnonzero(parts != UNASSIGNED)
    if not len(assigned):
        return parts
    following, filled = np.cumsum(parts != UNASSIGNED, dtype=np.int32), parts
    for sources in (assigned.take(following, mode="clip"), assigned.take(following - 1, mode="clip")):
        filled = np.where((filled == UNASSIGNED) & (groups[sources] == groups), parts[sources], filled)
    return filled


def _split_by_cutoff(table: InteractionTable, config: ReadSettings) -> NDArray[np.int8]:
    """Return the parts for the dates nearest to the targets' 80% and 90% quantiles, and note the dates in `table`."""
    times, is_target = table.extras["time"], table.is_target
    remediation = "Check dataset.time, or pass dataset.split=time to hold out each user's latest"
    dates, counts = np.unique(times[is_target], return_counts=True)
    if len(dates) < 3:
        raise UserError(
            f"dataset.split=cutoff needs three different times, and the pairs have {len(dates)}. {remediation}"
        )
    before = (np.cumsum(counts) - counts) / counts.sum()
    first = 1 + np.abs(before[1:-1] - 0.8).argmin()
    second = first + 1 + np.abs(before[first + 1 :] - 0.9).argmin()
    parts = (times >= dates[first]).astype(np.int8) + (times >= dates[second])
    description = f"validation starts at {_format_time(dates[first])} and test at {_format_time(dates[second])}"
    masks = parts == TRAIN, is_target & (parts == VALID), is_target & (parts == TEST)
    trained, *held_out = (np.bincount(table.users[mask], minlength=len(table.user_ids)) > 0 for mask in masks)
    if (min_count := min(int(np.count_nonzero(trained & users)) for users in held_out)) < MIN_USERS:
        raise UserError(
            f"dataset.split=cutoff leaves too few users to evaluate: {description}, and one of them has "
            f"{format_count(min_count, 'user')} with a training pair, where {MIN_USERS} are needed. {remediation}"
        )
    noun = "targets" if config.target or config.repeats else "pairs"
    percentages = "/".join(f"{100 * fraction:.0f}" for fraction in np.diff([0, before[first], before[second], 1]))
    table.notes.append(f"cutoff: {description}, which divides the {noun} {percentages}")
    return parts


def _format_time(time: float) -> str:
    if (seconds := convert_to_seconds(time)) is None:
        return f"{time:.15g}"
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S}".removesuffix(" 00:00:00")


def _split_per_user(
    users: NDArray[np.int32], times: np.ndarray | None, config: ReadSettings, with_test: bool
) -> NDArray[np.int8]:
    """Return parts with a tenth of each user's rows, at least one, in test and then validation. Training keeps one."""
    counts = np.bincount(users).astype(np.int32)
    tenth = 1 if config.split == "leave_one_out" else np.maximum(counts // 10, 1)
    tests = np.where(counts > 1, tenth, 0) * with_test
    valids = np.where(counts - tests > 1, tenth, 0)

    rng = create_rng(config.split_seed, "split")
    order = _argsort_rows(users, times, rng.integers(2**32, size=len(users), dtype=np.uint32))
    sizes = np.stack([counts - tests - valids, valids, tests], axis=1)
    parts = np.empty(len(users), np.int8)
    parts[order] = np.repeat(np.tile(np.array([TRAIN, VALID, TEST], np.int8), len(counts)), sizes.ravel())
    return parts

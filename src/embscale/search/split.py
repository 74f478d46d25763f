"""Selects the split that a search is evaluated on. A random split lets a model train on the future."""

from contextlib import suppress

from embscale.config.dataset import DatasetConfig
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.describe import describe_split
from embscale.runtime.errors import UserError

MIN_CUTOFF_USERS, MIN_CUTOFF_FRACTION = 50, 0.25
"""A cutoff is used if it evaluates this many users, or this fraction of those that the per-user time split does.

The 95% interval over 50 users is about a third of the score, and the per-user split can overstate it by 90%.
"""
_PER_USER_REASON = "one date for all users would leave too few to evaluate, and this split overstates the scores"


def select_split(config: DatasetConfig, is_explicit: bool) -> tuple[str, Dataset, str]:
    """Return the value of `dataset.split` for `config`, the split dataset, and a line that explains the choice.

    Data with a time column is split by time, unless `is_explicit` or its files are a predefined split. Raise
    `UserError` if a column looks like a time but cannot be used.
    """

    def explain_split(split: str, data: Dataset, reason: str = "") -> tuple[str, Dataset, str]:
        description = describe_split(config.model_copy(update={"split": split}), data.stats)
        return split, data, f"{description}; {reason}" if reason else description

    if is_explicit:
        return explain_split(config.split, load_dataset(config), "this split was requested")
    cutoff = None  # each split reads the files again, so the most likely one is tried first
    with suppress(UserError):  # no usable times or too few dates; an error in the file is raised again below
        cutoff = load_dataset(config.model_copy(update={"split": "cutoff", "split_seed": 0}))
    if not (cutoff and cutoff.stats.has_time):
        data = load_dataset(config)
        is_predefined = data.stats.has_split and not config.resplit
        if data.stats.time_error and not is_predefined:
            raise UserError(f"{data.stats.time_error}, or pass dataset.split=random to ignore the times")
        if is_predefined or not data.stats.has_time:
            return explain_split(config.split, data)
    user_count = _count_evaluated_users(cutoff) if cutoff else 0
    if not cutoff or user_count < MIN_CUTOFF_USERS:
        latest = load_dataset(config.model_copy(update={"split": "time"}))
        if not cutoff or user_count < MIN_CUTOFF_FRACTION * _count_evaluated_users(latest):
            return explain_split("time", latest, _PER_USER_REASON)
    if config.split_seed:
        raise UserError(
            f"the data is split by one date for all users, so dataset.split_seed={config.split_seed} cannot apply: "
            "leave it out, or pass dataset.split=random"
        )
    return explain_split("cutoff", cutoff, "a random split would let models train on the future")


def _count_evaluated_users(data: Dataset) -> int:
    return min(data.stats.evaluated_users.values())

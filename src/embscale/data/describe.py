"""The description of a dataset: its counts in the paper's terms, its split, and notes on how it was read."""

from bisect import bisect_right
from typing import Any

from embscale.config.dataset import DatasetConfig
from embscale.data.dataset import Dataset, DatasetStats
from embscale.runtime.terminal import format_count


def summarize_counts(users: int, items: int, interactions: int, sparsity: float | None = None) -> dict[str, Any]:
    """Return the counts and the sparsity, with the classes of the paper's Table 3."""
    sparsity = 1 - interactions / max(users * items, 1) if sparsity is None else sparsity
    return {
        "users": users,
        "items": items,
        "interactions": interactions,
        "sparsity": sparsity,
        "scale": ("Small", "Medium", "Large", "X-Large")[bisect_right((1e6, 5e6, 1e7), interactions)],
        "sparsity_level": ("Dense", "Semi-sparse", "Sparse", "Ultra-sparse")[bisect_right((0.6, 0.95, 0.99), sparsity)],
    }


def describe_dataset(data: Dataset, config: DatasetConfig) -> dict[str, Any]:
    """Return the JSON object that `embscale data` prints for `data`, which was read with `config`."""
    stats = data.stats
    summary = {"name": data.name} | summarize_counts(stats.users, stats.items, stats.interactions) | stats.model_dump()
    summary["split_description"] = describe_split(config, stats)
    summary["target_description"] = describe_targets(config, stats)
    if origin := config.origin:
        summary |= {
            "terms": origin.terms,
            "citation": origin.citation,
            "paper": origin.paper and summarize_counts(*origin.paper),
        }
    return summary


def describe_split(config: DatasetConfig, stats: DatasetStats) -> str:
    """Return one line on the split that `config` gave the data of `stats`, and on the use of its time column."""
    if stats.has_split and not config.resplit:
        times = f", with the times in column {stats.time_column}" * ("times" in stats.event_columns.get("train", ()))
        return f"the files are a predefined split, used as it is{times}; dataset.resplit=true splits them again"
    if stats.time_error:
        basis = "the time column is unusable"
    elif not stats.has_time:
        basis = "the data has no time column"
    else:
        basis = f"the times in column {stats.time_column} are {'ignored' if config.split == 'random' else 'used'}"
    noun = "target" if config.target or config.repeats else "pair"
    held_out = {
        "random": f"a random tenth of each user's {noun}s",
        "time": f"the latest tenth of each user's {noun}s",
        "cutoff": f"the {noun}s after one date",
        "leave_one_out": f"one {noun} of each user",
    }
    return f"dataset.split={config.split}: the test part is {held_out[config.split]}; {basis}"


def describe_targets(config: DatasetConfig, stats: DatasetStats) -> list[str]:
    """Return a line on `config.target`, if it is set, and one on the repeats in the data of `stats`, if any."""
    lines = []
    if config.target:
        names = [name for name in (stats.input_schema and stats.input_schema.event_types) or () if name]
        types = f", and tell {' and '.join(names)} from other events" if names else ""
        lines.append(f"dataset.target={config.target}: only these rows are evaluated; models train on all rows{types}")
    repeats = f"{stats.repeat_fraction or 0:.1%} of the {'target ' * bool(config.target)}rows repeat an earlier pair"
    if config.repeats:
        lines.append(f"dataset.repeats=true: a user's own items can be targets and can be listed; {repeats}")
    elif stats.repeat_fraction:
        lines.append(f"{repeats}, and are neither evaluated nor listed; dataset.repeats=true includes them")
    return lines


def get_dataset_notes(stats: DatasetStats) -> list[str]:
    """Return the lines that every command prints on how the files were read and which rows were dropped."""
    dropped = [f"dropped {format_count(rows, 'row')}: {reason}" for reason, rows in stats.dropped.items()]
    untrained = [f"not evaluated: {format_count(stats.untrained_users, 'user')} with no training pair"]
    time_errors = [f"times not read: {stats.time_error}"] if stats.time_error else []
    return stats.notes + time_errors + dropped + untrained * bool(stats.untrained_users)


def get_validation_error(data: Dataset) -> str | None:
    """Return the reason why no model can be trained and evaluated on `data`, or None."""
    stats = data.stats
    if stats.untrained_users and not stats.evaluated_users["test"]:
        return f"no test user of {data.name} appears in training. Check that all its files spell ids alike"
    if not all(stats.evaluated_users.values()) and data.events is not None and data.events.types is not None:
        return (
            f"{data.name} has too few targets to evaluate: some users need three, one each for training, validation "
            "and test. Check dataset.target and the filters, or pass dataset.split=cutoff"
        )
    if not all(stats.evaluated_users.values()):
        return (
            f"{data.name} is too thin to evaluate, with {format_count(stats.interactions, 'interaction')} of "
            f"{format_count(stats.users, 'user')}. Some users need three different items, one each for training, "
            "validation and test. Check dataset.user, dataset.item and the filters, and if a line lists a "
            "user's items, pass dataset.format=adjacency"
        )
    if not stats.learning_users or (stats.interactions == stats.users * stats.items and not stats.repeats):
        return (
            f"in {data.name} every user has every item: there is nothing to rank. If the rows include a matrix's "
            "empty cells, leave those out with dataset.min_rating"
        )
    return None

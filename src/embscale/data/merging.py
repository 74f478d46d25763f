"""The merging of held-out rows into the training rows, for a refit."""

from dataclasses import replace

import numpy as np

from embscale.data.dataset import Dataset
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.events import Events


def merge_parts(data: Dataset, include_test: bool) -> Dataset:
    """Return `data` with its validation rows, and with `include_test` its test rows, among the training rows.

    The rows of users with no training pair and the non-target rows are merged too. `valid` becomes empty, and `test`
    is unchanged unless `include_test`. Inject noise after merging: `data` must have none.
    """
    if data.observed is not None or data.swapped is not None:
        raise ValueError("merge_parts expects data without injected noise")
    parts = ("train", "valid", "test") if include_test else ("train", "valid")
    rows, empty = Events.concatenate([data.get_rows(part) for part in parts]), Pairs.create_empty(data.n_users)
    train, test = rows.to_pairs(), empty if include_test else data.test
    if include_test and data.stats.untrained_users and not data.held_out:  # a study of format 1 has only their pairs
        if data.cold_start is None:
            raise UserError(
                "this study does not store the pairs of users with no training pair: pass dataset.path=FILE"
            )
        train |= data.cold_start
    counts = {
        "split": {"train": len(train), "valid": 0, "test": len(test)},
        "evaluated_users": {"valid": 0, "test": int(np.count_nonzero(test.counts))},
        "untrained_users": int(np.count_nonzero(train.counts == 0)),
    }
    return replace(
        data,
        train=train,
        valid=empty,
        test=test,
        events=None if data.events is None else rows,
        held_out={part: old.filter_rows(np.full(len(old), part not in parts)) for part, old in data.held_out.items()},
        noisy=None,
        cold_start=None,
        directory=None,
        stats=data.stats.model_copy(update=counts),
    )

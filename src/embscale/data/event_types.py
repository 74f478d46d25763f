"""The event types of rows: the values of the column that `dataset.target` names."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.config.conditions import EQUALITY_OPERATORS, Condition
from embscale.data.conditions import match_condition, normalize_values
from embscale.data.values import Codes, encode_column
from embscale.runtime.events import MAX_TYPES


def encode_event_types(column: pa.ChunkedArray, target: Condition) -> tuple[Codes, pa.Array]:
    """Return a code for each row of `column`, which is 0 if it matches `target`, and the names of the codes from 1.

    The names are sorted, so that the codes do not depend on the row order. Under a numeric comparison, all other rows
    have one type.
    """
    is_target = match_condition(column, target)
    if target.operator not in EQUALITY_OPERATORS:
        return (~is_target).astype(np.int32), pa.array([""])
    codes, values = encode_column(column)
    names = pa.concat_arrays([normalize_values(values), pa.array([""], values.type)])  # code -1 is a blank
    distinct = names.unique().sort()
    return np.where(is_target, 0, pc.index_in(names, distinct).to_numpy()[codes] + 1).astype(np.int32), distinct


def select_type_names(codes: Codes, names: pa.Array) -> tuple[str, ...]:
    """Return the most frequent `names` among the non-target `codes`, as many as get an index of their own."""
    counts = np.bincount(codes, minlength=len(names) + 1)[1:]
    most_frequent = np.argsort(-counts, kind="stable")[: MAX_TYPES - 2]
    return tuple(names.take(most_frequent[counts[most_frequent] > 0]).to_pylist())


def convert_to_type_indices(codes: Codes, names: pa.Array, selected_names: Sequence[str]) -> NDArray[np.int8]:
    """Return `Events.types` for `codes` into `names`: `selected_names` count from 1, and others get the last index."""
    indices = pc.index_in(names, pa.array(selected_names, names.type)).fill_null(MAX_TYPES - 2).to_numpy() + 1
    return np.append(0, indices).astype(np.int8)[codes]

"""Validation of the vectors that a model or a solver returns. Imports no torch."""

from collections.abc import Sequence

from embscale.data.dataset import Dataset
from embscale.runtime.errors import UserError


def check_vector_shapes(user_shape: Sequence[int], item_shape: Sequence[int], data: Dataset, source: str) -> None:
    """Raise `UserError` unless the shapes are those of one vector per user and item of `data`, all of one width.

    `source` names the method that returned the vectors.
    """
    width = [*user_shape[1:2]]
    if not width or ([*user_shape], [*item_shape]) != ([data.n_users, *width], [data.n_items, *width]):
        raise UserError(
            f"{source} must give a row for each of {data.n_users} users and {data.n_items} items; "
            f"got the shapes {[*user_shape]} and {[*item_shape]}"
        )

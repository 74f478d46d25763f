"""The mapping between original user or item ids and row indices."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np

from embscale.runtime.errors import UserError

_ESCAPED_FORMULA = re.compile(r"'([=+\-@].*)")
_WHOLE_NUMBER = re.compile(r"(-?\d+)(\.0+)?")


class IdIndex:
    """The `ids` of one `role`, `user` or `item`, in the order of their rows."""

    def __init__(self, ids: list[str], role: str) -> None:
        self.ids, self.role = ids, role

    def __len__(self) -> int:
        return len(self.ids)

    def __contains__(self, text: object) -> bool:
        return text in self._rows

    def normalize_ids(self, ids: Iterable[str]) -> list[str]:
        """Return `ids` in the form that the model stores. An unknown one is returned unchanged.

        `42.0` matches `42` and the reverse, and `'=x`, as our CSV files escape a formula, matches `=x`.
        """
        return [text if text in self._rows else self._normalize_id(text) for text in ids]

    def find_rows(self, ids: Iterable[str]) -> np.ndarray:
        """Return the row of each of `ids`, or -1 if the model does not have exactly that id."""
        return np.fromiter((self._rows.get(text, -1) for text in ids), np.int64)

    def create_unknown_id_error(self, text: str) -> UserError:
        """Return the error for the id `text`, which the model does not have."""
        remediation = ". For a new user, pass their items to --item or recommend_for" if self.role == "user" else ""
        examples = ", ".join(self.ids[:3])
        return UserError(
            f"the model was not trained on {self.role} {text!r}. Ids are text, and look like {examples}{remediation}"
        )

    def _normalize_id(self, text: str) -> str:
        candidates = []
        if match := _ESCAPED_FORMULA.fullmatch(text):
            candidates = [match[1]]
        elif match := _WHOLE_NUMBER.fullmatch(text):
            candidates = [match[1], f"{match[1]}.0"]
        return next((candidate for candidate in candidates if candidate in self._rows), text)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {text: row for row, text in enumerate(self.ids)}


def convert_to_ids(values: Any) -> list[str]:
    """Return `values`, one id or a collection of them, as a list of strings."""
    values = values.tolist() if hasattr(values, "tolist") else values
    return [
        (value.decode() if isinstance(value, bytes) else str(value)).strip()
        for value in ([values] if is_single_id(values) else values)
    ]


def is_single_id(value: Any) -> bool:
    """Return whether `value` is one id, and not a collection of them."""
    return isinstance(value, str | bytes) or not isinstance(value, Iterable)


def find_shared_rows(first_ids: list[str], second_ids: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows in `first_ids` and in `second_ids` of the ids that are in both, in the order of the second."""
    first_rows = IdIndex(first_ids, "").find_rows(second_ids)
    return first_rows[first_rows >= 0], np.flatnonzero(first_rows >= 0)

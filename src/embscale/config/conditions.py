"""The syntax of `dataset.where` and `dataset.target`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

EQUALITY_OPERATORS = ("=", "!=")

_COMPARISON = re.compile(r"([^<>=]+?)\s*([<>]=?)\s*['\"]?([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)['\"]?")
_EQUALITY = re.compile(r"([^=]*[^=<>!\s])\s*(!=|==?)(.*)", re.DOTALL)
# An `&` separates two conditions only between operators and outside quotes, so `genre=R&B` and `R&D=yes` are one each.
_FIRST_CONDITION = re.compile(r"""([^=<>]*[=<>](?>(?<=[=|])\s*(?:'[^']*'|"[^"]*")|.)*?)&+(?=[^&|]+?[=<>])""")


class Condition(NamedTuple):
    """A test of one column's value."""

    column: int | str
    """A zero-based position, or a name."""
    operator: str
    """`=`, `!=`, `<`, `<=`, `>` or `>=`."""
    values: tuple[str, ...]
    """The alternatives of `=` and `!=`, or the one number of another operator."""
    text: str


def parse_conditions(text: str) -> list[Condition]:
    """Return the conditions that `text` joins with `&`. Raise a `ValueError` if one is malformed."""
    if match := _FIRST_CONDITION.match(text):
        return [_parse_condition(match[1].strip()), *parse_conditions(text[match.end() :])]
    return [_parse_condition(text.strip())]


def format_conditions(value: Any) -> Any:
    """Return `value` as text if it is a list of conditions or a mapping of columns to values, and else unchanged."""
    if isinstance(value, Mapping):
        value = [f"{column}={'|'.join(map(str, v)) if isinstance(v, list) else v}" for column, v in value.items()]
    return " & ".join(map(str, value)) if isinstance(value, list | tuple) else value


def _parse_condition(text: str) -> Condition:
    if match := _COMPARISON.fullmatch(text):
        operator, values = match[2], [match[3]]
    elif match := _EQUALITY.fullmatch(text):
        operator, values = match[2].replace("==", "="), [value.strip().strip("'\"") for value in match[3].split("|")]
    elif re.search("[<>]", text):
        raise ValueError("should compare a column with one number, such as 'Quantity>0' or 'Quantity>0 & price<=9.5'")
    else:  # an unquoted `>` is a redirection, so the shell passes only the column's name
        raise ValueError(
            "should be COLUMN=VALUE, such as event=purchase or 'event=cart|purchase', or a comparison, which the "
            "shell needs in quotes, such as 'Quantity>0'"
        )
    return Condition(int(match[1]) if match[1].isdecimal() else match[1], operator, tuple(values), text)

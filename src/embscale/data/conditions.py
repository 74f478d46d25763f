"""The evaluation of the conditions in `dataset.where` and `dataset.target` on text columns."""

import operator
import re
import unicodedata
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.config.conditions import Condition
from embscale.data.settings import ReadSettings
from embscale.data.values import Mask, broadcast_to_rows, cast_numbers, encode_column, is_missing, strip_zero_fractions
from embscale.runtime.errors import UserError

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_NUMBER_REPLACEMENTS = (
    (r"[\p{Sc}\pZ\s'\x{2019}]", ""),  # currency symbols, and spaces or apostrophes between thousands
    (r"\x{2212}", "-"),
    (r"^\((.+)\)$|^(.+)-$", r"-\1\2"),  # accounting formats of negative numbers
)


def match_condition(
    column: pa.ChunkedArray, condition: Condition, allows_blank: Mask | bool = False, is_filter: bool = False
) -> Mask:
    """Return a mask of the rows of `column` that satisfy `condition`.

    Args:
        allows_blank: The rows in which a blank satisfies a numeric comparison. It always satisfies `!=`.
        is_filter: Whether `=` matches other spellings of a value only if `column` lacks the exact one. The ids of
            stored cells depend on the rows that `dataset.where` selects.
    """
    codes, values = encode_column(column)
    is_match = _select_values(values, condition) if is_filter else _match_values(values, condition)
    matches = broadcast_to_rows(is_match, codes, condition.operator == "!=")
    if condition.operator in _COMPARISONS:
        matches |= allows_blank & broadcast_to_rows(np.asarray(is_missing(values)), codes, True)
    return matches


def check_conditions(columns: Mapping[str, pa.ChunkedArray], config: ReadSettings) -> list[str]:
    """Return a note for each filter of `config` that drops other spellings of its values from `columns`.

    Raises:
        UserError: A condition selects no row, or names a value that no row has. `!=` may name an absent integer and,
            in a later input, any absent value.
    """
    notes = []
    for role, condition in config.conditions.items():
        values = encode_column(columns[role])[1]
        is_match = _match_values(values, condition)
        if condition.operator in _COMPARISONS:
            absent = [] if is_match.any() else [condition.text]
        else:
            absent = [
                f"{condition.column}={value}"
                for value in condition.values
                if condition.operator == "=" or not (config.input_schema or re.fullmatch(r"-?\d+", value))
                if not _find_values(values, [value]).any()
            ]
        if absent:
            examples = ", ".join(sorted(values[:12].to_pylist())) + (", ..." if len(values) > 12 else "")
            raise UserError(f"no row has {absent[0]}; that column contains {examples}. Check dataset.{role.split()[0]}")
        if role != "target" and (others := values.filter(is_match & ~_select_values(values, condition)).to_pylist()):
            spellings = "|".join(sorted(others))
            notes.append(
                f"{condition.text} drops the other spellings {spellings}; {condition.text}|{spellings} keeps them"
            )
    return notes


def normalize_values(values: pa.Array) -> pa.Array:
    """Return `values` in lower case and in one Unicode form, with whole decimals such as `7.0` as integers."""
    folded = [unicodedata.normalize("NFKC", value).lower() for value in strip_zero_fractions(values).to_pylist()]
    return pa.array(folded, values.type)


def _find_values(values: pa.Array, expected: Sequence[str]) -> Mask:
    return np.asarray(pc.is_in(normalize_values(values), normalize_values(pa.array(expected, values.type))))


def _select_values(values: pa.Array, condition: Condition) -> Mask:
    """Return `_match_values`, except that `=` selects only the exact spelling of a value if `values` have it."""
    if condition.operator != "=":
        return _match_values(values, condition)
    absent = [value for value in condition.values if values.index(value).as_py() < 0]
    return np.asarray(pc.is_in(values, pa.array(condition.values, values.type))) | _find_values(values, absent)


def _match_values(values: pa.Array, condition: Condition) -> Mask:
    """Return a mask of the distinct `values` that satisfy `condition`."""
    if condition.operator not in _COMPARISONS:
        return _find_values(values, condition.values) ^ (condition.operator == "!=")
    compare, threshold = _COMPARISONS[condition.operator], float(condition.values[0])
    with_point, with_comma = (compare(numbers, threshold) for numbers in _parse_numbers(values, condition))
    if (is_ambiguous := with_point != with_comma).any():
        raise UserError(
            f"the separator in {values[is_ambiguous.argmax()]} could mark decimals or thousands, which decides "
            f"{condition.text}: save column {condition.column} without thousands separators"
        )
    return np.asarray(with_point)


def _parse_numbers(values: pa.Array, condition: Condition) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return `values` as numbers with a decimal point, and with a decimal comma. A missing value is NaN.

    If only one convention fits the whole column, or a value, both results use that convention for it.
    """
    text, is_present = values, ~np.asarray(is_missing(values))
    for pattern, replacement in _NUMBER_REPLACEMENTS:
        text = pc.replace_substring_regex(text, pattern, replacement)

    def parse_with(thousands: str, decimal: str) -> NDArray[np.float64]:
        pattern = rf"^[^{thousands}]*$|^[-+]?[1-9]\d{{0,2}}(\{thousands}\d\d\d?)*\{thousands}\d{{3}}(\{decimal}\d*)?$"
        is_valid = pc.match_substring_regex(text, pattern)
        return cast_numbers(pc.if_else(is_valid, pc.replace_substring(text, thousands, ""), None))

    with_point, with_comma = parse_with(",", "."), parse_with(".", ",")
    point_fails, comma_fails = (np.isnan(numbers) & is_present for numbers in (with_point, with_comma))
    if (is_invalid := point_fails & comma_fails).any():
        raise UserError(
            f"{condition.text} compares numbers, and column {condition.column} contains "
            f"{values[is_invalid.argmax()].as_py()[:60]!r}. Fix the file, or select values with COLUMN=VALUE"
        )
    if not pc.match_substring(text, ",").true_count or (comma_fails.any() and not point_fails.any()):
        return with_point, with_point
    if point_fails.any() and not comma_fails.any():
        return with_comma, with_comma
    return np.where(point_fails, with_comma, with_point), np.where(comma_fails, with_point, with_comma)

"""The row filters: `dataset.where`, label columns and `dataset.min_rating`."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from embscale.data.conditions import match_condition
from embscale.data.reading.names import is_label, is_rating
from embscale.data.schema import LabelRule
from embscale.data.settings import ReadSettings
from embscale.data.values import Mask, broadcast_to_rows, cast_numbers, encode_column, is_missing, parse_numbers
from embscale.runtime.errors import UserError

LABEL_PREFIX = "label:"
"""The start of a label column's key among a reader's columns. The column's name follows."""
MIN_BINARY_FRACTION = 0.9
"""The fraction of 0, 1 and -1 from which a column is a binary label with invalid values, rather than a scale."""
_DISLIKE_REASONS = ("labelled negative", "rated below")


def build_filter_masks(
    columns: Mapping[str, pa.ChunkedArray], config: ReadSettings, has_ids: Mask, is_target: Mask
) -> tuple[dict[str, Mask], dict[str, LabelRule]]:
    """Return a mask of the rows that pass each filter, keyed by the reason for dropping the rest, and the label rules.

    Args:
        columns: The text of the `where`, `rating` and label columns. A filter whose column is absent is skipped.
        has_ids: A mask of the rows with a user and an item. The labels of other rows are not checked.
        is_target: A mask of the target rows. The others, such as views, need no rating and no compared number.
    """
    masks, rules = {}, {}
    for role, condition in config.conditions.items():
        if role != "target" and role in columns:
            masks[f"not {condition.text}"] = match_condition(columns[role], condition, ~is_target, is_filter=True)
    stored_rules = (config.input_schema and config.input_schema.labels) or {}
    for name in (key.removeprefix(LABEL_PREFIX) for key in columns if key.startswith(LABEL_PREFIX)):
        rules[name], mask = _apply_label(name, columns[LABEL_PREFIX + name], has_ids, stored_rules.get(name))
        if mask is not None:
            masks[f"labelled negative in column {name}"] = mask
    active = [name for name in rules if f"labelled negative in column {name}" in masks]
    if len(active) > 1 or (config.rating is None and not all(map(is_label, active))):
        raise UserError(
            f"the rows seem to be labelled 0 or 1, or with negative values, in column {' and '.join(active)}, and a "
            f"negative is not an interaction. Pass dataset.rating={active[0]} with dataset.min_rating=1 to keep its "
            "positives, or with dataset.min_rating=-1e9 to keep every row"
        )
    if config.min_rating is not None and "rating" in columns:
        codes, values = encode_column(columns["rating"])
        ratings = broadcast_to_rows(parse_numbers(values, "rating"), codes, np.nan)
        masks["no rating"] = ~(np.isnan(ratings) & is_target)
        masks[f"rated below {config.min_rating:g}"] = ~(ratings < config.min_rating)
    return masks, rules


def find_excluded_rows(masks: Mapping[str, Mask], is_target: Mask) -> Mask:
    """Return a mask of the rows whose items lists must omit: the dislikes, and the targets that any filter removes.

    `masks` are those of `build_filter_masks`. The item of another removed row, such as a view, can be listed.
    """
    excluded = np.zeros_like(is_target)
    for reason, passes in masks.items():
        excluded |= ~passes & (is_target | reason.startswith(_DISLIKE_REASONS))
    return excluded


def _apply_label(
    name: str, column: pa.ChunkedArray, has_ids: Mask, rule: LabelRule | None
) -> tuple[LabelRule, Mask | None]:
    """Return `rule` or the inferred one, and a mask of the rows that are not negative, or None if all are not."""
    codes, values = encode_column(column)
    numbers, missing = cast_numbers(values), is_missing(values).to_numpy(zero_copy_only=False)
    counts = np.bincount(codes[has_ids] + 1, minlength=len(values) + 1)
    blank_count, counts = counts[0] + counts[1:][missing].sum(), np.where(missing, 0, counts[1:])
    is_other = ~np.isin(numbers, (-1, 0, 1)) & (counts > 0)
    if rule is None:
        fraction = 1 - int(counts[is_other].sum()) / max(int(counts.sum()), 1)
        has_one_stray = is_other.sum() == 1 and not is_rating(name)
        is_two_class = np.isin(numbers, (-1, 0)).any() and (fraction >= MIN_BINARY_FRACTION or has_one_stray)
        has_only_text_strays = fraction >= 0.5 and np.isnan(numbers[is_other]).all()
        is_binary = bool((numbers == 1).any() and (is_two_class or has_only_text_strays))
        # A column with no positive, such as log-probabilities, does not separate anything.
        is_required = bool((numbers <= 0 if is_binary else numbers < 0).any() and (numbers > 0).any())
        rule = LabelRule(is_binary=is_binary, is_required=is_required, allows_blanks=bool(blank_count))
    if rule.is_binary and is_other.any():
        raise UserError(
            f"the label column {name} contains {values[is_other.argmax()].as_py()[:40]!r}, which is neither positive "
            f"nor negative. Fix the file, which may be truncated; if the column is a numeric scale, pass "
            f"dataset.rating={name} with dataset.min_rating=1"
        )
    if rule.is_required and blank_count and not rule.allows_blanks:
        raise UserError(
            f"the label column {name} is blank in {blank_count:,} of the rows, and in none of the study's. Fix the "
            f"file, which may be truncated, or drop those rows with dataset.rating={name} dataset.min_rating=1"
        )
    is_negative = numbers <= 0 if rule.is_binary else (numbers < 0) & (rule.is_required or (numbers > 0).any())
    if not is_negative.any():
        return rule, None
    return rule.model_copy(update={"is_required": True}), broadcast_to_rows(~is_negative, codes, True)

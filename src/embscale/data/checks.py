"""Plausibility checks that the columns that were read are users and items."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.config.dataset import DatasetConfig
from embscale.data.reading.columns import LISTS_REMEDIATION, MATRIX_REMEDIATION, MAX_NARROW_COLUMNS, FileLayout
from embscale.data.schema import IdForm
from embscale.data.values import RATING, Codes, matches_all
from embscale.runtime.errors import UserError

MIN_ROWS = 20
"""The minimum row count at which a pattern indicates a misread file rather than chance."""
MIN_NAMED_ROWS = 200
"""The same minimum if a header or the settings named the columns."""
MIN_USERS = 10
"""The minimum user count at which some item is expected to have two users."""
MAX_CATEGORIES = 20
"""The maximum number of distinct words in a column that is taken for event types rather than ids."""

_SAMPLE_ROWS = 100_000
_LIST = re.compile(r"\[.*\]|[({].*,.*[)}]|[A-Za-z]*\d[\w.:-]*([ ,;|]+[A-Za-z]*\d[\w.:-]*)+|([^,;|]+[,;|]){2,}[^,;|]*")
_COLUMNS = "dataset.user and dataset.item, each a name or a position from 0"


def check_ids(
    name: str,
    layout: FileLayout,
    users: Codes,
    items: Codes,
    user_ids: pa.Array,
    item_ids: pa.Array,
    training_rows: int,
) -> None:
    """Raise a `UserError` if `users` and `items`, whose first `training_rows` are for training, cannot be ids."""
    for role, codes, partners, ids in (("item", items, users, item_ids), ("user", users, items, user_ids)):
        if cell := _find_list_cell(codes, partners, ids):
            raise UserError(
                f"the {role} column of {name} contains lists, such as {cell[:60]!r}. {LISTS_REMEDIATION}. "
                f"If another column is the {role}, pass dataset.{role}"
            )
    has_min_rows = len(users) >= MIN_ROWS or (len(users) > 3 and len(layout.names) > MAX_NARROW_COLUMNS)
    first_users, first_items = users[:_SAMPLE_ROWS], items[:_SAMPLE_ROWS]
    if layout.is_guessed and has_min_rows and _are_items_ratings(layout, first_users, first_items, item_ids):
        examples = ", ".join(item_ids.take(np.unique(first_items[first_items >= 0])[:6]).to_pylist())
        table = f"pass {_COLUMNS}" if layout.names else "save one row per interaction under the header user,item"
        raise UserError(
            f"the items of {name} ({examples}) look like ratings, not ids. {MATRIX_REMEDIATION}. Otherwise {table}"
        )
    if len(users) < (MIN_ROWS if layout.is_guessed else MIN_NAMED_ROWS):
        return
    if layout.spare and len(user_ids) == 2 and {*user_ids.to_pylist()} in ({"0", "1"}, {"-1", "1"}):
        raise UserError(f"the users of {name} look like labels. Pass {_COLUMNS}, and the label as dataset.rating")
    for role, ids, other in (("item", item_ids, "user"), ("user", user_ids, "item")) if layout.spare else ():
        are_codes = role == "item" and len(ids) <= MAX_CATEGORIES / 2
        if len(ids) <= min(MAX_CATEGORIES, len(users) / 4) and (are_codes or matches_all(ids, r"\pL{3}|^\D+$")):
            user, item = layout.positions[other], layout.spare[0]
            raise UserError(
                f"the {role}s of {name} ({', '.join(ids[:6].to_pylist())}) look like event types, not ids. "
                f"Pass {_COLUMNS}, such as dataset.user={user} dataset.item={item}"
            )
    if layout.spare and not _has_repeated_key(users[:training_rows], items[:training_rows]):
        raise UserError(
            f"no user of {name} has two items, so column {layout.positions['user']} probably just counts the rows. "
            f"Pass {_COLUMNS}, such as dataset.user=1 dataset.item={layout.spare[0]}"
        )
    if len(user_ids) >= MIN_USERS and _has_repeated_key(users, items) and not _has_repeated_key(items, users):
        raise UserError(
            f"no item of {name} is shared by two users, so there is nothing to learn: its item column probably "
            f"numbers the rows, baskets or sessions. Pass {_COLUMNS}"
        )


def check_id_form(name: str, role: str, ids: pa.Array, form: IdForm) -> None:
    """Raise a `UserError` if the study's `role` ids, of `form`, are integers and most of a later input's are not."""
    if form.is_integer and len(others := ids.filter(pc.match_substring_regex(ids, r"[^-.\d]"))) > len(ids) / 2:
        raise UserError(
            f"the study's {role} ids are integers, and most of those in {name} are not, such as "
            f"{others[0].as_py()[:60]!r}. Check the export, or pass dataset.{role}=COLUMN to accept them"
        )


def check_adjacency_lists(name: str, lines: list[list[str]]) -> None:
    """Raise a `UserError` if `lines` of varying length contain more than a user and their items."""
    if len(lines) < 5 or len({*map(len, lines)}) < 3:
        return
    for index, remediation in enumerate(("$1 = NR", '$2 = ""')):
        if any(all(line[index : index + 1] == [str(len(line) - index - more)] for line in lines) for more in (0, 1)):
            raise UserError(
                f"field {index} of each line of {name} is the line's length, not an id. Make the lines a user and "
                f"then their items: awk -F'[ ,;\\t]+' '{{{remediation}}} 1' FILE > lists.txt"
            )
    if all(re.fullmatch(r".*\]|\d+:[\d.]+", line[-1]) or re.fullmatch(r"\d+ +\d+", line[0]) for line in lines):
        raise UserError(
            f"the lines of {name} contain lists in brackets, with two separators or of ITEM:RATING. Keep only the "
            "ids: sed -E 's/[][,]|:[0-9.]+/ /g' FILE > lists.txt"
        )


def check_item_overlap(name: str, items: Codes, parts: NDArray[np.int8], config: DatasetConfig) -> None:
    """Raise a `UserError` if no item of the validation part, or of the test part, is in the training part."""
    trained = np.zeros(items.max(initial=0) + 1, bool)
    trained[items[parts == 0]] = True
    for index, part in ((2, "test"), (1, "validation")):
        if len(part_items := items[parts == index]) >= MIN_ROWS / 2 and not trained[part_items].any():
            remediation = "Check that its files have the same id format and column order, or pass dataset.resplit=true"
            remediation = "Pass dataset.split=time" if config.split == "cutoff" else remediation
            raise UserError(
                f"the {part} part of {name} shares no items with training, so none can be ranked. {remediation}"
            )


def _find_list_cell(codes: Codes, partners: Codes, ids: pa.Array) -> str | None:
    """Return a cell that contains a list, if many do. Unlike ids with commas in them, lists rarely repeat."""
    cells: list[str] = ids[:: len(ids) // 300 + 1].to_pylist()
    lists = [cell for cell in cells if _LIST.fullmatch(cell if len(cell) < 100 else cell[:50] + cell[-50:])]
    varied = len({len(re.findall(r"[ ,;|]+", cell)) for cell in cells}) > 1 or any(cell[0] == "[" for cell in lists)
    return lists[0] if varied and len(lists) > len(cells) / 3 and len(ids) > _count_pairs(codes, partners) / 2 else None


def _count_pairs(keys: Codes, partners: Codes) -> int:
    """Return the number of distinct pairs."""
    return 1 + int(np.count_nonzero(np.diff(np.sort(keys.astype(np.int64) << 32 | partners + 1))))


def _are_items_ratings(layout: FileLayout, users: Codes, items: Codes, item_ids: pa.Array) -> bool:
    """Return whether `items` are matrix cells or ratings: mostly one fill value, or a few that each user repeats."""
    codes, rows = np.unique(items, return_counts=True)
    if (not layout.names or len(layout.names) > MAX_NARROW_COLUMNS) and rows.max() > len(items) / 2:
        return True
    texts = item_ids.take(pa.array(codes, mask=codes < 0)).fill_null("0").to_pylist()
    is_rating = np.array([bool(RATING.fullmatch(text)) for text in texts])
    are_ratings = is_rating[rows > 1].all() and rows[is_rating].sum() > len(items) / 2  # the rest may be a header
    is_wide = len(layout.names) > MAX_NARROW_COLUMNS
    return bool(are_ratings and (_count_pairs(users, items) < 0.8 * len(items) or is_wide or layout.spare))


def _has_repeated_key(keys: Codes, partners: Codes) -> bool:
    """Return whether any key occurs with two different partners. The first rows nearly always decide it."""
    for end in (_SAMPLE_ROWS, len(keys)):
        filled = (keys[:end] >= 0) & (partners[:end] >= 0)
        filled_keys, filled_partners = keys[:end][filled], partners[:end][filled]
        last = np.zeros(filled_keys.max(initial=0) + 1, np.int32)
        last[filled_keys] = filled_partners
        if (last[filled_keys] != filled_partners).any():
            return True
    return False

"""The conventional names of the user, item, rating, label and time columns."""

import re
import unicodedata
from collections.abc import Sequence

from embscale.config.dataset import Column, DatasetConfig
from embscale.data.schema import InputSchema

_USERS = "user customer reviewer member visitor client account buyer shopper reader listener viewer person cust usr"
_ITEMS = "item product movie film book business venue location poi article song track artist video game app anime"
_ITEMS += " news content listing recipe pin prod"
_RARE_ITEMS = "place restaurant hotel course job post album show episode goods merchant offer joke beer wine paper"
_IDS = "id ids idx index no nr number key code uuid"
_EVENTS = "invoice order purchase transaction trans sale sales event review rating click interaction checkin action log"
_VERBS = "clicked liked purchased bought ordered watched viewed played listened rated reviewed visited converted"
_LABELS = "y like purchase buy interaction interacted feedback response positive relevant relevance preference reward"
_LABELS += f" outcome conversion {_VERBS}"
_VAGUE = {"sessionid", "session", "title", "parentasin"}


def _combine_words(starts: str, ends: str, others: str = "") -> set[str]:
    return {start + end for start in starts.split() for end in ends.split(" ")} | {*others.split()}


def _build_tiers(nouns: str, ids: str, weak: str) -> list[set[str]]:
    """Return sets of names by descending priority: `movie_id` is preferred to `movie`, and that to `title`."""
    return [
        _combine_words(nouns, _IDS, ids) | _combine_words("id", nouns),
        _combine_words(nouns, " s"),
        _combine_words(nouns, "name title", weak),
    ]


NAMES = {
    "user": _build_tiers(_USERS, "uid", "sessionid session"),
    "item": [
        *_build_tiers(_ITEMS, "iid asin isbn sku stockcode", "title parentasin"),
        *_build_tiers(_RARE_ITEMS, "", ""),
        _combine_words(_ITEMS, "description desc list"),
    ],
    "rating": [
        {"rating", "ratings", "stars", "star", "overall", "bookrating", "userrating"},
        {"score", "weight"},
        {"confidence"},
    ],
    "time": [
        {"timestamp"},
        {"unixreviewtime", "datetime", "eventtime", "ts"},
        {"time", "date"},
        {"createdat"},
        _combine_words(_EVENTS, "timestamp datetime time ts") | _combine_words("unix utc epoch", "time timestamp"),
        _combine_words("timestamp time ts", "ms utc unix") | _combine_words(f"{_VERBS} occurred", "at on"),
        _combine_words(
            f"{_EVENTS} {_VERBS} view visit watch created", "date dt", "tdat createtime createdtime createdon"
        ),
        {"updatedat", "modifiedat"},
    ],
}
_LABEL = re.compile(rf"(is|has|did)?({_LABELS.replace(' ', '|')})(flag|true)?|.*(label|target|click)s?|.*clicked.*")
MAYBE_LABELS = {"value", "flag", "class", "status", "event", "action", "result", "truth", "vote"}


def normalize_name(name: str) -> str:
    """Return `name` without case or punctuation: `User-ID`, `userId` and RecBole's `user_id:token` are `userid`."""
    name = re.sub(r":(token|float)(_seq)?$", "", unicodedata.normalize("NFKC", name).strip().casefold())
    return re.sub(r"[\W_]", "", name)


def is_rating(name: str) -> bool:
    """Return whether `name` is a conventional name for a rating or a weight."""
    return any(normalize_name(name) in tier for tier in NAMES["rating"])


def is_label(name: str) -> bool:
    """Return whether a column called `name` marks the rows that are interactions, if it is binary or signed."""
    return is_rating(name) or bool(_LABEL.fullmatch(normalize_name(name)))


def find_matching_columns(header: Sequence[str], role: str, setting: Column | None) -> list[int]:
    """Return the positions in `header` that `setting` names or, if it is not a name, that best match `role`."""
    keys = [normalize_name(name) for name in header]
    if isinstance(setting, str):
        exact = [i for i, name in enumerate(header) if name.strip() == setting]
        return exact or [i for i, key in enumerate(keys) if key == normalize_name(setting)]
    if role == "item" and "itemidlist" in keys:  # RecBole's sequences, whose item_id is only the last item
        return [keys.index("itemidlist")]
    tiers = [[i for i, key in enumerate(keys) if key in tier] for tier in NAMES[role]]
    best = next(filter(None, tiers), [i for i, key in enumerate(keys) if role == "rating" and is_label(key)])
    if len(best) != 1 or role not in ("user", "item") or keys[best[0]].startswith(role):
        return best
    # A synonym is ambiguous with the role's literal name and, unless it is an id, with a column for another entity.
    lesser = [i for tier in tiers[:3] for i in tier if keys[best[0]].removesuffix("s") not in keys[i]]
    return best + [i for i in lesser if keys[i].startswith(role) or (best != tiers[0] and keys[i] not in _VAGUE)]


def find_schema_columns(
    names: Sequence[str], has_header: bool, role: str, column: Column, schema: InputSchema
) -> list[int]:
    """Return the positions among a later input's `names` of `column`, which had `role` in the data of `schema`.

    A synonym such as `location_id` never replaces a named column. The role's literal name does, unless the study's
    data had such a column too.
    """
    if isinstance(column, str):
        literal = {role, f"{role}id"} - {*map(normalize_name, schema.header)} if role != "label" else ()
        named = find_matching_columns(names, role, column) if has_header else []
        return named or [i for i, name in enumerate(names) if normalize_name(name) in literal]
    if has_header and not schema.header and role in NAMES and (named := find_matching_columns(names, role, None)):
        return named
    has_moved = has_header and schema.headerless_width not in (None, len(names))
    return [column] if column < len(names) and not has_moved else []


def has_user_and_item(row: Sequence[str], config: DatasetConfig) -> bool:
    """Return whether `row` is a header that names a user column and a different item column."""
    users, items = find_matching_columns(row, "user", config.user), find_matching_columns(row, "item", config.item)
    return bool(users and items and users != items)

"""Matching a cell against settings that a user names."""

import json
from contextlib import suppress
from typing import Any

from embscale.config.section import flatten_settings
from embscale.study.record import Record


def get_selectable_settings(record: Record) -> dict[str, Any]:
    """Return the settings of `record` by dotted key, and the option of each config group under the group's name."""
    values = dict(flatten_settings(record.config.model_dump(mode="json", by_alias=True)))
    return values | {key.removesuffix(".name"): value for key, value in values.items() if key.endswith(".name")}


def matches_value(actual: Any, requested: Any) -> bool:
    """Return whether the setting `actual` equals `requested`, which may be the text of an override."""
    if isinstance(requested, str) and not isinstance(actual, str):
        with suppress(ValueError):
            requested = json.loads(requested.lower())
    return bool(actual == requested)

"""The settings that distinguish a study's cells, and labels built from them."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from embscale.config.defaults import format_overrides
from embscale.study.record import Record

_KEYS_IN_LABEL = ("dataset.name", "model.name", "model._target_", "model.dim", "loss.name", "loss._target_", "seed")
_NAMED_GROUPS = ("protocol", "optimizer", "scheduler")

Settings = Mapping[str, Any]


def find_differing_keys(cells: Iterable[Settings]) -> list[str]:
    """Return the sorted keys whose values differ among `cells`, other than dataset, model, loss, width and seed.

    A key that only some options have, such as `model.layers`, is compared among the cells of those options. One that
    only some cells of an option have, such as `+optimizer.amsgrad=true`, always differs, as does one that only
    some losses have.
    """
    first_values: dict[str, Any] = {}
    first_keys: dict[tuple[str, Any], set[str]] = {}
    keys = set()
    for settings in cells:
        keys |= {key for key, value in settings.items() if first_values.setdefault(key, value) != value}
        for group in ("optimizer", "scheduler", "loss"):
            option = None if group == "loss" else settings.get(f"{group}.name")
            group_keys = {key for key in settings if key.startswith(f"{group}.")}
            keys |= group_keys ^ first_keys.setdefault((group, option), group_keys)
    for group in ("optimizer", "scheduler"):
        if f"{group}.name" in keys:  # which implies the class
            keys.discard(f"{group}._target_")
    return sorted(keys - {*_KEYS_IN_LABEL})


def find_distinguishing_settings(cells: Sequence[Settings]) -> list[dict[str, Any]]:
    """Return the settings in which each of `cells` differs from the others. They share a dataset, model and loss."""
    keys = [key for key in find_differing_keys(cells) if not _is_implied(key, cells)]
    keys += sorted({key for cell in cells for key in cell if key.startswith("callbacks.")} - {*keys})
    shared = {key for key in keys if len({json.dumps(cell.get(key)) for cell in cells}) == 1}
    return [
        {key.removesuffix(".name"): cell[key] for key in keys if key not in shared and cell.get(key) is not None}
        for cell in cells
    ]


def build_labels(records: Sequence[Record]) -> dict[str, str]:
    """Return, by cell id, a label that distinguishes each of `records` from the others."""
    families: dict[tuple[str, ...], list[Record]] = {}
    for record in records:
        families.setdefault((record.data.name, record.model, record.loss), []).append(record)
    labels = {}
    for family in families.values():
        variants = find_distinguishing_settings([record.settings for record in family])
        for record, variant in zip(family, variants, strict=True):
            labels[record.id] = f"{record.label} {format_overrides(variant)}".rstrip()
    return labels


def _is_implied(key: str, cells: Sequence[Settings]) -> bool:
    """Return whether, among `cells`, the value of `key` follows from its group's option or from `noise.ratio`."""
    if key == "noise.kind":
        return len({cell[key] for cell in cells} - {None}) == 1
    group = key.partition(".")[0]
    if group not in _NAMED_GROUPS or key == (name := f"{group}.name"):
        return False
    return len({(cell[name], json.dumps(cell.get(key))) for cell in cells}) == len({cell[name] for cell in cells})

"""How a cell's settings differ from the shipped defaults, and their form as command-line overrides."""

import json
from collections.abc import Mapping
from typing import Any

from embscale.config.options import CONFIG_DIRECTORY, load_option
from embscale.config.schema import Config
from embscale.config.section import flatten_settings
from embscale.config.trainer import DEFAULT_TRAINER

__all__ = ["CONFIG_DIRECTORY", "format_overrides", "get_non_default_settings", "load_option", "to_overrides"]

_DEFAULT_OPTIONS = {"loss": "default", "optimizer": "adam", "scheduler": "none", "protocol": "paper"}
_OMITTED_KEYS = ("model.dim", "model._target_", "loss._target_", "seed", "dataset.name")


def get_non_default_settings(config: Config) -> dict[str, Any]:
    """Return the fewest overrides that reproduce the result of `config`, except for its width and seed.

    A config group appears as its option (`optimizer=sgd`), followed by the keys that differ from that option's file.
    """
    dataset = config.dataset
    origin = None if dataset.path else dataset.origin
    options = {
        "dataset": "synthetic" if dataset.tastes else origin.folder if origin else "file",
        **{group: getattr(config, group).name for group in ("model", *_DEFAULT_OPTIONS)},
    }
    settings = dict(flatten_settings(config.dump_identity_settings()))
    defaults = dict(flatten_settings({group: load_option(group, name) for group, name in options.items()}))
    defaults |= flatten_settings(DEFAULT_TRAINER.dump_identity_settings(), "trainer.")
    defaults |= {"noise.ratio": 0, "noise.kind": config.noise.kind and "uniform"}
    for group in ("model", *_DEFAULT_OPTIONS):  # the name of a user's option stands for its class
        defaults[f"{group}.name"] = options[group]
        defaults.setdefault(f"{group}._target_", settings.get(f"{group}._target_"))
    for key, value in defaults.items():
        if isinstance(value, str) and value.startswith("${"):  # an interpolation, as in scheduler.T_max
            defaults[key] = settings.get(value[2:-1])
    changed = {
        key: value
        for key, value in settings.items()
        if value != defaults.get(key) and key not in _OMITTED_KEYS and not key.endswith("._code_")
    }
    return {group: name for group, name in options.items() if name != _DEFAULT_OPTIONS.get(group)} | changed


def to_overrides(settings: Mapping[str, Any]) -> list[str]:
    """Return `settings` as `KEY=VALUE` strings."""
    return [
        f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        for key, value in settings.items()
    ]


def format_overrides(settings: Mapping[str, Any]) -> str:
    """Return `settings` as space-separated `KEY=VALUE` strings."""
    return " ".join(to_overrides(settings))

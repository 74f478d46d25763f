"""Expanding a sweep's overrides into one validated config per job."""

import copy
import difflib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from os import PathLike, fspath
from typing import Any

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, OverrideType, Transformer
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from embscale.config.arguments import defer_override, normalize_override
from embscale.config.composition import CONFIG_NAME, start_hydra
from embscale.config.ellipsis import ELLIPSIS, WIDTH_KEYS, expand_ellipsis
from embscale.config.schema import Config
from embscale.config.section import validate_settings
from embscale.config.trainer import RESERVED_ARGUMENTS
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import err

MAX_JOBS = 50_000

_COMPONENT_PREFIXES = ("model.", "loss.", "optimizer.", "scheduler.")
_RESERVED_KEYS = {"optimizer.lr", *(f"trainer.{name}" for name in RESERVED_ARGUMENTS)}
"""Keys that are in no option file, and that the schema rejects with the reason."""


@dataclass(frozen=True)
class Job:
    """One combination of a sweep's values."""

    overrides: tuple[str, ...]
    config: Config


def compose_config(*overrides: str, config_dir: str | PathLike[str] | None = None) -> DictConfig:
    """Return the validated Hydra config of one cell, for `hydra.utils.instantiate` and `embscale.build_model`.

    Args:
        overrides: As on the command line, such as `"model=sgl"`, with one value for each key.
        config_dir: A directory of further options, laid out like `conf/`.
    """
    with start_hydra(fspath(config_dir) if config_dir else None) as application:
        loader = application.config_loader
        master = load_master_config(loader, list(map(normalize_override, overrides)))
        jobs = expand_sweep(loader, master, list(master.hydra.overrides.task))
        if len(jobs) > 1:
            raise UserError(f"compose_config expects one value per key; these overrides sweep {len(jobs):,} cells")
        config: DictConfig = loader.load_sweep_config(master, list(jobs[0].overrides))
    with open_dict(config):
        del config["hydra"]
    return config


def compose_jobs(arguments: Sequence[str], config_dir: str | None = None) -> list[Job]:
    """Return the jobs that `embscale train --config-dir CONFIG_DIR ARGUMENTS` would run."""
    overrides = list(map(normalize_override, arguments))
    with start_hydra(config_dir) as application:
        loader = application.config_loader
        if config_dir or any(text.lstrip("+~").startswith("hydra") for text in overrides):
            master = load_master_config(loader, overrides)
            return expand_sweep(loader, master, list(master.hydra.overrides.task))
        experiment = tuple(text for text in overrides if text.lstrip("+~").startswith("experiment"))
        master = _compose_shipped(experiment, RunMode.MULTIRUN)
        return expand_sweep(loader, master, list(map(defer_override, overrides)), _compose_shipped)


@lru_cache
def _compose_shipped(overrides: tuple[str, ...], mode: RunMode = RunMode.RUN) -> DictConfig:
    """Return the unresolved config for `overrides` from the shipped files. Unlike a user's, those do not change."""
    with start_hydra() as application:
        config: DictConfig = application.config_loader.load_configuration(CONFIG_NAME, list(overrides), mode)
    return config


def load_master_config(loader: ConfigLoader, overrides: Sequence[str]) -> DictConfig:
    """Return the config of the sweep as a whole. The settings in `overrides` are left to be applied per job."""
    return loader.load_configuration(CONFIG_NAME, list(map(defer_override, overrides)), RunMode.MULTIRUN)


def expand_sweep(
    loader: ConfigLoader,
    master: DictConfig,
    arguments: list[str],
    compose: Callable[[tuple[str, ...]], DictConfig] | None = None,
) -> list[Job]:
    """Return a job for every combination of the values in `arguments` and in the sweeper settings of `master`.

    Composing a config takes 0.25 s, so one is composed per choice of groups, by `compose` or else by `loader`, and
    plain values are set in that.
    """
    parser = OverridesParser.create(loader)
    grids = build_grids(parser, master, arguments)
    distinct = {str(override.input_line): override for grid in grids for override in grid}
    axes = {line: expand_axis(override) for line, override in distinct.items()}
    products = [[axes[str(override.input_line)] for override in grid] for grid in grids]
    if (total := sum(math.prod(map(len, product)) for product in products)) > MAX_JOBS:
        raise UserError(f"this sweep has {total:,} cells, and the limit is {MAX_JOBS:,}: launch it in parts")
    parsed = {text: parser.parse_override(text) for axis in axes.values() for text in axis}
    groups = set(loader.list_groups(""))
    plain_values = {
        text: (override.key_or_group, override.value())
        for text, override in parsed.items()
        if override.type is OverrideType.CHANGE
        and override.key_or_group not in groups
        and not isinstance(override.value(), dict)
    }
    bases: dict[tuple[str, ...], dict[str, Any]] = {}
    templates: dict[tuple[str, ...], _Template] = {}
    jobs = []
    for overrides in dict.fromkeys(combination for product in products for combination in itertools.product(*product)):
        choices = tuple(text for text in overrides if text not in plain_values)
        if choices not in bases:
            base = compose(choices) if compose else loader.load_sweep_config(master, list(choices))
            bases[choices] = _to_container(base, resolve=False)
        settings = dict(plain_values[text] for text in overrides if text in plain_values)
        if (template_key := (*choices, *settings)) not in templates:
            templates[template_key] = _Template(bases[choices], settings)
        jobs.append(Job(overrides, templates[template_key].build_config(settings)))
    return jobs


class _Template:
    """A config shared by jobs that differ only in some values. Updating a DictConfig is far cheaper than making one."""

    def __init__(self, base: dict[str, Any], settings: dict[str, Any]) -> None:
        values = copy.deepcopy(base)
        for key, value in settings.items():
            _assign_value(values, key, value)
        self._config, self._settings = OmegaConf.create(values), settings

    def build_config(self, settings: dict[str, Any]) -> Config:
        """Return the validated config with `settings`, which has the same keys as in the constructor."""
        for key, value in settings.items():
            if value is not self._settings[key]:
                OmegaConf.update(self._config, key, value, merge=False)
        self._settings = settings
        return validate_config(self._config)


def validate_config(config: DictConfig) -> Config:
    """Resolve Hydra's `config` and return it typed, or raise a `UserError` that names the invalid setting."""
    return validate_settings(Config, _to_container(config, resolve=True))


def build_grids(parser: OverridesParser, master: DictConfig, arguments: list[str]) -> list[list[Override]]:
    """Return the axes of each grid of the experiment in `master`, with `arguments` replacing or adding axes."""
    command_line: dict[str, Override] = {}
    for override in parser.parse_overrides(arguments):
        key = override.get_key_element()
        if earlier := command_line.get(get_axis_name(key)):
            first = earlier.get_key_element()
            conflict = f"{key} is given twice" if first == key else f"{first} and {key} are one setting"
            raise UserError(f"{conflict}: list all its values once, separated by commas")
        command_line[get_axis_name(key)] = override
    params = master.hydra.sweeper.get("params") or {}
    grids = [
        {get_axis_name(key): parser.parse_override(f"{key}={value}") for key, value in {**params, **changes}.items()}
        for changes in (params, *master.hydra.sweeper.get("also", ()))
    ]
    # A key such as loss.save_ratio exists only in the grids that name it.
    grid_specific = {name for grid in grids for name in grid if name.startswith(_COMPONENT_PREFIXES)} - {*WIDTH_KEYS}
    return [
        list((grid | {k: v for k, v in command_line.items() if k in grid or k not in grid_specific}).values())
        for grid in grids
    ]


def get_axis_name(key: str) -> str:
    """Return `key`, with `embedding_dim` mapped to `model.dim`."""
    return WIDTH_KEYS[0] if key in WIDTH_KEYS else key


def expand_axis(override: Override) -> list[str]:
    """Return a `KEY=VALUE` string for each distinct value of `override`, and print the expansion of any `...`."""
    key = override.get_key_element()
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} is a continuous range: list the values, or add hydra/sweeper=optuna")
    values = list(itertools.islice(override.sweep_string_iterator(), MAX_JOBS + 1))
    if ELLIPSIS in values:
        values = expand_ellipsis(override.key_or_group, list(override.sweep_iterator(Transformer.encode)))
        err.print(f"{key} = {', '.join(map(str, values))}", style="dim")
    return list(dict.fromkeys(f"{key}={value}" for value in values))


def _to_container(config: DictConfig, resolve: bool) -> dict[str, Any]:
    """Return `config` as plain containers, without its `hydra` node."""
    keys = [str(key) for key in config if key != "hydra"]
    job_config = OmegaConf.masked_copy(config, keys) if "hydra" in config else config
    values = OmegaConf.to_container(job_config, resolve=resolve, throw_on_missing=resolve)
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def _assign_value(values: dict[str, Any], key: str, value: Any) -> None:
    """Set the dotted `key` in the nested `values`, or raise a `UserError` if it is not there."""
    *path, last = key.split(".")
    node: Any = values
    for part in path:
        node = node.get(part) if isinstance(node, dict) else None
    if not isinstance(node, dict) or (last not in node and key not in _RESERVED_KEYS):
        raise UserError(_describe_unknown_key(values, key))
    node[last] = value


def _describe_unknown_key(values: dict[str, Any], key: str) -> str:
    """Return the message for a `key` that `values` lacks, with the closest key or else the valid ones."""
    group, dot, _ = key.partition(".")
    option = suffix = ""
    if dot and isinstance(section := values.get(group), dict):
        known = {f"{group}.{name}" for name in section} - {f"{group}._target_", "model.footprint"}
        option = f" of {group}={section['name']}" if section.get("name") else ""
        if (target := section.get("_target_")) and not target.startswith("embscale."):
            suffix = f". For another argument of {target}, write +{key}=VALUE"
    else:
        known = {*values, *(f"{top}.{name}" for top, sub in values.items() if isinstance(sub, dict) for name in sub)}
    closest = difflib.get_close_matches(key, known, n=1, cutoff=0.8)
    closest = closest or [name for name in sorted(known) if name.endswith(f".{key}")]
    hint = f"Did you mean {closest[0]}?" if closest else f"There are {', '.join(sorted(known))}{suffix}"
    return f"{key} is not a setting{option}. {hint}"

"""Tab completion. Hydra's plugins install it in the shell, and this module answers the queries.

Hydra 1.3's answer to a query builds an argument parser that Python 3.14 and later reject, and knows neither sweeps
nor sub-commands.
"""

import glob
import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hydra.core.config_loader import ConfigLoader
from hydra.core.object_type import ObjectType
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf

from embscale.config.arguments import normalize_override
from embscale.config.composition import CONFIG_NAME, start_hydra
from embscale.config.section import flatten_settings
from embscale.runtime.errors import UserError

_SHELLS = ("bash", "zsh", "fish")
_OVERRIDE_COMMANDS = ("train", "plan", "data", "probe", "choose")
_PATH_KEYS = ("dataset.path", "study")


def run_completion(arguments: list[str], commands: Collection[str]) -> int:
    """Serve `-sc ACTION=SHELL`, where `arguments` is that one assignment, and return the exit code."""
    action, _, shell = " ".join(arguments).partition("=")
    if action not in ("install", "uninstall", "query") or shell not in _SHELLS:
        raise UserError(f"--shell-completion expects install=SHELL or uninstall=SHELL, for {', '.join(_SHELLS)}")
    if action == "query":
        with suppress(UserError):  # a half-typed line has no completions
            print(*list_completions(os.environ.get("COMP_LINE", ""), commands), sep="\n")
    else:
        with start_hydra() as application:
            application.shell_completion(CONFIG_NAME, arguments)
    return 0


def list_completions(line: str, commands: Collection[str]) -> list[str]:
    """Return the completions of the last word of `line`, which runs `train.py`, or `embscale` with its `commands`."""
    *words, partial = f"{line}.".split()
    partial = partial.removesuffix(".")
    if not any(word.endswith(".py") for word in words[:2]):
        words = words[2:] if words[1:3] == ["-m", "embscale"] else words
        if len(words) < 2:
            return [command for command in commands if command.startswith(partial)]
        if words[1] not in _OVERRIDE_COMMANDS:
            return []
    flag_values = dict(zip(words, words[1:], strict=False))  # noqa: RUF007
    config_dir = flag_values.get("--config-dir") or flag_values.get("-cd")
    with start_hydra(config_dir and os.path.expanduser(config_dir)) as application:  # noqa: PTH111
        overrides = [word for word in words if "=" in word and not word.startswith("-")]
        candidates = _list_candidates(application.config_loader, overrides, partial)
    return sorted({candidate for candidate in candidates if candidate.startswith(partial)})


def _list_candidates(loader: ConfigLoader, overrides: list[str], partial: str) -> list[str]:
    """Return options, paths or keys that may complete `partial`, given the `overrides` before it."""
    key, equals, value = partial.partition("=")
    prefix = partial[: len(partial) - len(value.rpartition(",")[2])]  # up to the last value of a sweep
    if equals and key in _PATH_KEYS:
        paths = glob.glob(f"{glob.escape(partial.removeprefix(prefix))}*")  # noqa: PTH207 (keeps a leading ./)
        return [f"{prefix}{path}{'/' * Path(path).is_dir()}" for path in paths]
    if equals:
        return [prefix + option for option in loader.get_group_options(key.lstrip("+"), ObjectType.CONFIG)]
    groups = [*loader.list_groups(""), "hydra/launcher", "hydra/sweeper"]
    # Only the choice of options changes which keys exist. Of a sweep, the first is taken.
    choices = [text.partition(",")[0] for text in overrides if text.lstrip("+").partition("=")[0] in groups]
    keys: list[str] = []
    with suppress(HydraException):
        config = loader.load_configuration(CONFIG_NAME, list(map(normalize_override, choices)), RunMode.RUN)
        values = OmegaConf.to_container(config)
        assert isinstance(values, dict)
        keys = [name for name, _ in flatten_settings(values)]  # type: ignore[arg-type]
    depth = partial.count(".") + 1
    names = [name.split(".") for name in keys]
    return [
        *(f"{group}=" for group in groups if group != "hydra"),
        *(".".join(parts[:depth]) + ("." if len(parts) > depth else "=") for parts in names),
    ]

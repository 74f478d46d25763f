"""The Lightning loggers, callbacks, optimizer and scheduler that a config names."""

import inspect
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from hydra.errors import HydraException
from hydra.utils import get_object, instantiate
from pytorch_lightning import Callback
from pytorch_lightning.loggers import Logger

from embscale.config.schema import Config
from embscale.models.optimization import build_optimizer, build_scheduler
from embscale.runtime.errors import UserError


def instantiate_extensions(config: Config, directory: Path) -> tuple[list[Logger], list[Callback]]:
    """Return the loggers and callbacks that `config` names. By default a logger writes under `directory`."""
    logger_settings = config.logger.model_dump(exclude_none=True)
    loggers = [_instantiate_extension("logger", logger_settings, Logger, directory)] if config.logger.target else []
    callbacks = [
        _instantiate_extension(f"callbacks.{name}", settings, Callback, directory)
        for name, settings in config.callbacks.items()
    ]
    return loggers, callbacks


def check_extensions(config: Config) -> None:
    """Raise `UserError` unless the logger, callbacks, optimizer and scheduler of `config` can be created."""
    if config.logger.target or config.callbacks:
        with tempfile.TemporaryDirectory() as directory:
            instantiate_extensions(config, Path(directory))
    if config.optimizer.is_default and not config.scheduler.target:
        return
    setting = f"optimizer={config.optimizer.name}"
    try:
        optimizer = build_optimizer(config, [{"params": [torch.zeros(2, 2, requires_grad=True)], "lr": 1e-3}])
        setting = f"scheduler={config.scheduler.name}"
        if config.scheduler.target:
            build_scheduler(config, optimizer)
    except (ImportError, TypeError, ValueError, RuntimeError) as error:
        raise UserError(f"{setting} cannot be created: {_format_error(error)}") from None


def _instantiate_extension(key: str, settings: Mapping[str, Any], base_class: type, directory: Path) -> Any:
    if "_target_" not in settings:
        raise UserError(f"{key} needs a _target_, the class of a Lightning {base_class.__name__.lower()}")
    try:
        takes_directory = "save_dir" in inspect.signature(get_object(settings["_target_"])).parameters
        defaults = {"save_dir": str(directory)} if takes_directory else {}
        extension = instantiate(defaults | dict(settings), _convert_="all")
    except (HydraException, ImportError, ValueError) as error:
        raise UserError(f"{key} cannot be created: {_format_error(error)}") from None
    if not isinstance(extension, base_class):
        raise UserError(f"{key}._target_={settings['_target_']} is not a {base_class.__name__} of pytorch_lightning")
    return extension


def _format_error(error: Exception) -> str:
    return " ".join(str(error.__cause__ or error).split())

"""Sweeps and searches from Python, through the same code as the command line."""

import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from omegaconf import MISSING, OmegaConf

from embscale.api import choosing
from embscale.api.choice import Choice
from embscale.config.arguments import quote_value
from embscale.config.jobs import compose_jobs
from embscale.data.frames import stage_input
from embscale.launch.pool import WorkerPool
from embscale.launch.sweep import launch_sweep
from embscale.runtime.errors import UserError
from embscale.study.results import build_result_rows


def sweep(data: Any, *overrides: str, **settings: Any) -> pd.DataFrame:
    """Train a sweep on this machine, and return its rows of `results.csv`.

        sweep(clicks, "model.dim=8,16,...,256", model=["bpr", Cosine], study="multirun/clicks")

    Args:
        data: A DataFrame of interactions, a SciPy sparse matrix of users by items, a path, or None for a dataset
            that the overrides name.
        overrides: As on the command line.
        settings: Further overrides: `seed=[1, 2]` is `seed=1,2`. `model` and `loss` also accept classes.
    """
    with tempfile.TemporaryDirectory() as config_dir:
        for group in settings.keys() & {"model", "loss"}:
            options = settings[group] if isinstance(settings[group], list | tuple) else [settings[group]]
            settings[group] = [
                _write_option(group, option, Path(config_dir)) if isinstance(option, type) else option
                for option in options
            ]
        with _stage_overrides(data, overrides, settings) as arguments:
            result = launch_sweep(compose_jobs(arguments, config_dir), WorkerPool())
    records = [record for record in result.records if not record.config.trainer.fast_dev_run]
    return pd.DataFrame(build_result_rows(result.snapshot.study, records, result.snapshot.versions))


def choose(
    data: Any,
    *overrides: str,
    max_dim: int | None = None,
    max_bytes: int | None = None,
    minutes: float | None = None,
    **settings: Any,
) -> Choice:
    """Search for the best model within a budget, as `embscale choose` does, and return the advice.

    Args:
        data: As for `sweep`.
        overrides: Such as `"dataset.user=customer"`.
        max_dim: The maximum number of values in a user's or an item's vector: 256 unless `max_bytes` is given.
        max_bytes: The maximum size of a stored vector. With it, the data type is searched too.
        minutes: A time limit. Without one, the same data gives the same result.
        settings: Further overrides, such as `study="multirun/shop"`.
    """
    start = time.monotonic()
    with _stage_overrides(data, overrides, settings) as arguments:
        return Choice(*choosing.choose(arguments, max_dim, max_bytes, minutes, start), data)


@contextmanager
def _stage_overrides(data: Any, overrides: Iterable[str], settings: dict[str, Any]) -> Iterator[list[str]]:
    """Yield `overrides` and `settings` as command-line arguments, with those that name a file holding `data`."""
    arguments = [*overrides, *(f"{key}={_format_value(value)}" for key, value in settings.items())]
    if any(argument.startswith("hydra/launcher") for argument in arguments):
        raise UserError("from Python, cells are trained on this machine; use the command line for another launcher")
    if data is None:
        yield arguments
        return
    with stage_input(data, arguments) as path:
        yield [*arguments, "dataset=file", f"dataset.path={quote_value(str(path))}"]


def _write_option(group: str, component: type, config_dir: Path) -> str:
    """Write an option of `group` for the class `component` into `config_dir`, and return the option's name."""
    from embscale.inspection.arguments import get_parameters
    from embscale.inspection.user_code import is_json_value, store_class

    code, name = store_class(component), re.sub(r"\W", "_", component.__name__.lower())
    values = {"_target_": f"{component.__module__}.{component.__qualname__}", "_code_": code, "name": name}
    for parameter in get_parameters(component).values():
        if parameter.default is parameter.empty:
            values[parameter.name] = MISSING
        elif is_json_value(parameter.default):
            values[parameter.name] = parameter.default
    if group == "model":
        values["dim"] = "${embedding_dim}"
    (config_dir / group).mkdir(exist_ok=True)
    OmegaConf.save(values, config_dir / group / f"{name}_{code}.yaml")
    return f"{name}_{code}"


def _format_value(value: Any) -> str:
    """Return `value` in Hydra's override syntax, where an iterable is a sweep."""
    if isinstance(value, Iterable) and not isinstance(value, str):
        return ",".join(map(_format_value, value))
    return {None: "null", ...: "..."}.get(value, str(value))

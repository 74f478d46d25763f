"""The shipped option files in `conf/`, read without starting Hydra."""

from functools import cache
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

_PACKAGE = Path(__file__).parents[1]
CONFIG_DIRECTORY = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"
"""A wheel has the configs inside the package, and a checkout has them at its root."""


@cache
def load_option(group: str, name: str) -> dict[str, Any]:
    """Return the unresolved values of `group=name`, inherited ones included, or {} if no such option is shipped."""
    if not (path := CONFIG_DIRECTORY / group / f"{name}.yaml").is_file():
        return {}
    values: Any = OmegaConf.to_container(OmegaConf.load(path))
    for parent in values.pop("defaults", ()):
        values = load_option(group, parent) | values
    return dict(values)

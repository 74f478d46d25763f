"""Starting Hydra on the shipped configs and a user's config directory, and translating its errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

from hydra import initialize_config_dir
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from embscale.config.options import CONFIG_DIRECTORY
from embscale.runtime.errors import UserError

CONFIG_NAME = "config"


class _ConfigDirPlugin(SearchPathPlugin):
    """Adds `--config-dir` to the search path. Unlike `hydra.searchpath`, this also reaches `glob()` and the help."""

    directory: ClassVar[str | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.directory:
            search_path.append("command-line", f"file://{Path(self.directory).resolve()}")


@contextmanager
def start_hydra(config_dir: str | None = None) -> Iterator[Any]:
    """Yield Hydra's application object, which finds options in `conf/` and in `config_dir`.

    Hydra's errors become `UserError`s. If the caller is a Hydra application itself, its instance is restored on exit.
    `hydra.main` is not used, because its argument parser cannot be built on Python 3.14 and later.
    """
    if config_dir:
        _check_config_dir(config_dir)
    Plugins.instance().register(_ConfigDirPlugin)
    outer_application = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    _ConfigDirPlugin.directory = config_dir
    try:
        with _translate_errors(), initialize_config_dir(str(CONFIG_DIRECTORY), "train", version_base="1.3"):
            yield GlobalHydra.instance().hydra
    finally:
        _ConfigDirPlugin.directory = None
        GlobalHydra.instance().hydra = outer_application


def _check_config_dir(directory: str) -> None:
    """Reject a `--config-dir` with a file named like a shipped one, which Hydra would silently ignore."""
    if not Path(directory).is_dir():
        raise UserError(f"--config-dir {directory} is not a directory")
    for file in Path(directory).rglob("*.yaml"):
        if (shipped := CONFIG_DIRECTORY / file.relative_to(directory)).exists() and not shipped.samefile(file):
            raise UserError(f"{file} cannot replace the shipped config of that name: give it another name")


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Raise Hydra's and OmegaConf's errors as one-line `UserError`s."""
    try:
        yield
    except MissingConfigException as error:
        group, _, name = (error.missing_cfg_file or "").rpartition("/")
        options = f"; choose from {', '.join(error.options)}" if error.options else ""
        hint = ". For a file of your own, pass dataset=file dataset.path=FILE" if group.startswith("dataset") else ""
        if (group, name) == ("hydra/sweeper", "optuna"):
            hint = ". Install it with `pip install hydra-optuna-sweeper`"
        raise UserError(f"{group}={name} does not exist{options}{hint}") from None
    except MissingMandatoryValue as error:
        raise UserError(f"{error.full_key} needs a value: add {error.full_key}=...") from None
    except (HydraException, OmegaConfBaseException) as error:
        if isinstance(error.__cause__, UserError):
            raise error.__cause__ from None
        causes = [str(cause).strip().splitlines()[0] for cause in (error, error.__cause__) if cause]
        raise UserError(": ".join(causes)) from None

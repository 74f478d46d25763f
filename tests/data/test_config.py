"""The dataset settings: their defaults and a user's `_target_`."""

import pytest

from embscale.config.dataset import DEFAULT_DATAMODULE, DatasetConfig, RemoteFile
from embscale.config.defaults import CONFIG_DIRECTORY, load_option
from embscale.config.section import validate_settings
from embscale.runtime.errors import UserError


def test_field_defaults_equal_the_shipped_config():
    assert DatasetConfig(path="/x").model_dump(exclude={"origin", "tastes", "code"}) == load_option(
        "dataset", "file"
    ) | {"path": "/x"}


def test_every_shipped_config_names_the_datamodule():
    options = [load_option("dataset", path.stem) for path in (CONFIG_DIRECTORY / "dataset").glob("*.yaml")]
    assert {option["_target_"] for option in options} == {DEFAULT_DATAMODULE}


def test_only_a_custom_target_takes_further_keys():
    config = validate_settings(DatasetConfig, {"_target_": "shop.Orders", "table": "orders", "k_core": 5})
    assert (config.is_custom, config.arguments, config.k_core) == (True, {"table": "orders"}, 5)
    assert DatasetConfig.model_validate_json(config.model_dump_json()) == config
    with pytest.raises(UserError, match=r"dataset\.table is not a setting"):
        validate_settings(DatasetConfig, {"path": "x", "table": "orders"})


def test_mirrors_require_a_checksum():
    with pytest.raises(UserError, match="require a url and a checksum"):
        validate_settings(RemoteFile, {"name": "a", "url": "http://127.0.0.1/a", "mirrors": ["http://127.0.0.1/b"]})

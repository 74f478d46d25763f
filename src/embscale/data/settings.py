"""The settings that the readers receive, and the rejection of those that cannot apply to the data."""

from collections.abc import Mapping
from typing import Any, Self

from embscale.config.dataset import DatasetConfig
from embscale.config.section import validate_settings
from embscale.data.schema import InputSchema
from embscale.runtime.errors import UserError

_ROW_SETTINGS = ("where", "target", "min_rating")
COLUMN_SETTINGS = ("user", "item", "rating", "time", "day_first", "time_format", *_ROW_SETTINGS, "split")
TEXT_SETTINGS = ("separator", "quotes", "encoding")

_NEUTRAL_VALUES: dict[str, list[Any]] = {"quotes": [True], "encoding": ["utf-8"], "split": ["random", "leave_one_out"]}


class ReadSettings(DatasetConfig):
    """The dataset settings and, for a later input, the schema that it must fit."""

    input_schema: InputSchema | None = None
    inherited: frozenset[str] = frozenset()
    """The keys whose values come from `input_schema` rather than from the user."""

    @classmethod
    def from_config(cls, config: DatasetConfig) -> Self:
        """Return the settings for reading `config`'s data with no schema."""
        return cls.model_construct(**dict(config))

    @classmethod
    def from_schema(cls, schema: InputSchema, overrides: Mapping[str, Any]) -> Self:
        """Return the settings for reading by `schema`. `overrides` name the source, and take precedence."""
        roles = schema.columns.keys() & {"user", "item", "time", "rating"}
        inherited = schema.settings | {role: schema.columns[role] for role in roles}
        if overrides.keys() & {"time", "day_first"}:
            inherited.pop("time_format", None)
        if overrides.keys() & {"rating", *_ROW_SETTINGS}:
            schema = schema.model_copy(update={"labels": None})
        context = {"input_schema": schema, "inherited": inherited.keys() - overrides.keys()}
        return validate_settings(cls, {**inherited, **overrides, **context}, "dataset")

    @property
    def uses_times(self) -> bool:
        """Whether the rows are ordered by their time column, if they have one."""
        return self.input_schema.requires_time if self.input_schema else self.split != "random"

    def is_explicit(self, key: str) -> bool:
        """Return whether the user set `key` for this input."""
        return getattr(self, key) is not None and key not in self.inherited


def reject_settings(config: ReadSettings, reason: str, *keys: str, **allowed: Any) -> None:
    """Raise a `UserError` that gives `reason` if one of `keys` is set, or a key of `allowed` has another value.

    Inherited parser settings are exempt, since a later input may have another file format than the study's.
    """
    for key in (*keys, *allowed):
        if key in config.inherited and key not in _ROW_SETTINGS:
            continue
        if (value := getattr(config, key)) not in (None, allowed.get(key), *_NEUTRAL_VALUES.get(key, ())):
            formatted = str(value).lower() if isinstance(value, bool) else value
            raise UserError(f"{reason}, so dataset.{key}={formatted} cannot apply: leave it out")

"""The base class of typed settings, their common value types, and validation errors in terms of config keys."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path

NOT_IN_IDENTITY = "incidental"
"""The marker, in a field's `Annotated`, of a setting that cannot change a cell's result."""


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


NonNegativeInt = Annotated[int, Field(ge=0), BeforeValidator(_reject_boolean)]
PositiveInt = Annotated[int, Field(gt=0), BeforeValidator(_reject_boolean)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_reject_boolean)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_reject_boolean)]
Rate = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_reject_boolean)]
PositiveFraction = Annotated[float, Field(gt=0, le=1), BeforeValidator(_reject_boolean)]
AbsolutePath = Annotated[str, Field(min_length=1), AfterValidator(lambda path: str(to_absolute_path(path)))]


class Section(BaseModel):
    """An immutable group of typed settings. Their defaults are in `conf/`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def dump_identity_settings(self, exclude_defaults: bool = False) -> dict[str, Any]:
        """Return the nested settings that can change a result; with `exclude_defaults`, only the non-default ones."""
        return self.model_dump(mode="json", exclude=_get_excluded_fields(type(self)), exclude_defaults=exclude_defaults)


@cache
def _get_excluded_fields(schema: type[Section]) -> dict[str, Any]:
    """Return the `exclude` argument of `model_dump` for the fields of `schema` marked `NOT_IN_IDENTITY`."""
    excluded: dict[str, Any] = {}
    for name, field in schema.model_fields.items():
        if NOT_IN_IDENTITY in field.metadata:
            excluded[name] = True
        elif isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            excluded[name] = _get_excluded_fields(field.annotation)
    return excluded


def flatten_settings(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the leaves of the nested `values` as (dotted key, value), with `prefix` before each key."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flatten_settings(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def validate_settings[S: BaseModel](schema: type[S], values: Any, prefix: str = "") -> S:
    """Return `values` as a `schema`, or raise a `UserError` that names the first invalid key, under `prefix`."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
    key = ".".join(part for part in (prefix, *detail["loc"]) if part and isinstance(part, str))
    key = re.sub(r"\.(bool|literal\[.*|constrained-\w+|function-.*)$", "", key)  # a union adds the member's type
    if detail["type"] == "extra_forbidden":
        raise UserError(f"{key} is not a setting")
    if detail["type"] == "missing":
        raise UserError(f"{key} needs a value: add {key}=...")
    reason = detail["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if isinstance(detail["input"], dict):  # from a model validator, whose message names the keys
        raise UserError(reason)
    raise UserError(f"{key}={detail['input']} is invalid: it {reason}")

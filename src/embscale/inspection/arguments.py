"""The settings of a model or a loss, as its constructor declares them. Imports no torch."""

import inspect
from functools import cache
from typing import Any, get_type_hints

from pydantic import create_model

from embscale.config.components import ComponentConfig
from embscale.config.section import Section, validate_settings
from embscale.inspection.kinds import get_model_kind


def validate_arguments(component_class: type, config: ComponentConfig, group: str = "model") -> dict[str, Any]:
    """Return the arguments in `config` for `component_class`, with the defaults of a user's class filled in.

    Errors name the setting under the config `group`.
    """
    schema = _build_schema(component_class, not config.is_built_in)
    return dict(validate_settings(schema, config.arguments, prefix=group))


def get_parameters(component_class: type) -> dict[str, inspect.Parameter]:
    """Return the constructor's parameters that are settings, which excludes a model's `dim`, context or data."""
    parameters, kind = [*inspect.signature(component_class).parameters.values()], get_model_kind(component_class)
    return {
        parameter.name: parameter
        for parameter in parameters[1 if kind in ("blocks", "autograd") else 0 :]
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        and not (kind and parameter.name == "dim")
    }


@cache
def _build_schema(component_class: Any, with_defaults: bool) -> type[Section]:
    try:
        hints = get_type_hints(component_class.__init__, include_extras=True)
    except NameError:  # an annotation names something that is imported only for type checkers
        hints = {}
    fields: dict[str, Any] = {}
    for name, parameter in get_parameters(component_class).items():
        # A record of an earlier release lacks the settings added since, whose neutral value is false or 0.
        has_default = parameter.default is not parameter.empty and (with_defaults or not parameter.default)
        fields[name] = hints.get(name, Any), parameter.default if has_default else ...
    return create_model(component_class.__name__, __base__=Section, **fields)

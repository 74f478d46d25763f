"""Converting command-line arguments into overrides that Hydra's grammar accepts."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path

TEXT_KEYS = (
    "study",
    "cell",
    "dataset.path",
    "dataset.name",
    "dataset.where",
    "dataset.target",
    "logger.project",
    "logger.entity",
)
"""Keys whose values are always strings: `study=007` is not `study=7`."""
_SLURM_TEXT = re.compile(r"\+*hydra\.launcher\.(partition|account|qos|constraint|exclude|nodelist|gres|comment)")
"""Keys whose values are in Slurm's syntax, where a comma makes a list and not a sweep."""

_parser = OverridesParser.create()


def normalize_override(argument: str) -> str:
    """Return `argument` with `…` replaced by `...`, and with any value that Hydra would reject in quotes."""
    key, equals, value = argument.partition("=")
    if not equals:
        if key.startswith("~"):
            return argument
        raise UserError(f"{argument!r} is not a setting: write KEY=VALUE, with no spaces around = or commas")
    value = re.sub(r"(?<![^,])\s*(…|\.{2,})\s*(?=,)", "...", value)
    is_bare = value != "null" and not value.startswith(("'", '"', "[", "{"))
    if is_bare and _SLURM_TEXT.fullmatch(key) and not value.startswith("${"):
        return f"{key}={quote_value(value)}"
    is_text = is_bare and key in TEXT_KEYS
    if not is_text and _is_valid_override(f"{key}={value}"):
        return f"{key}={value}"
    if value.endswith(",") or ",," in value:
        raise UserError(f"{argument} has an empty value; remove any spaces after its commas")
    # A comma separates the values of a sweep, unless it is part of a file's name.
    parts = [value] if key == "dataset.path" and "," in value and to_absolute_path(value).exists() else value.split(",")
    override = f"{key}={','.join(map(quote_value, parts))}"
    if not _is_valid_override(override):
        raise UserError(f"{key!r} is not the name of a setting")
    return override


def quote_value(text: str) -> str:
    """Return `text` as a quoted string in Hydra's override grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def defer_override(override: str) -> str:
    """Return a single-valued `override` as a sweep that repeats the value, which Hydra applies only per job.

    Otherwise `model=lightgcn,sgl model.layers=2` would first be applied to the default model, which has no layers.
    """
    key, _, value = override.partition("=")
    if not value or key.lstrip("+").startswith(("hydra", "~", "study", "experiment")):
        return override
    return override if _parser.parse_override(override).is_sweep_override() else f"{key}={value},{value}"


def _is_valid_override(override: str) -> bool:
    try:
        _parser.parse_override(override)
    except HydraException:
        return False
    return True

"""The input schema: every decision made while reading a study's data, stored so that later inputs are read alike."""

import re
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from embscale.config.dataset import Column, DatasetConfig

if TYPE_CHECKING:
    from embscale.data.dataset import Dataset

_PARSER_SETTINGS = {"format", "header", "separator", "quotes", "encoding", "member"}
_VALUE_SETTINGS = {"day_first", "time_format", "verbatim_ids", "where", "min_rating", "k_core", "target", "repeats"}


class LabelRule(BaseModel):
    """How a label or weight column separates interactions from negatives."""

    model_config = ConfigDict(frozen=True)

    is_binary: bool
    """If true, 1 is positive, 0 and -1 are negative, and any other value is an error. Otherwise the column is a scale
    on which only values below 0 are negative."""
    is_required: bool
    """Whether the column had negatives, so that an input without it would turn those into positives."""
    allows_blanks: bool


class IdForm(BaseModel):
    """The spelling of the user ids or the item ids."""

    model_config = ConfigDict(frozen=True)

    is_integer: bool
    suffix: str = ""
    """The text after each integer id: `.0` in some datasets stored by version 0.2."""
    missing_markers: tuple[str, ...] = ()


class InputSchema(BaseModel):
    """The resolved columns, label rules, id forms, time format and filters of a dataset."""

    model_config = ConfigDict(frozen=True)

    settings: dict[str, Any] = {}
    """The parser settings, the time format and the filters, as keys of `DatasetConfig`."""
    format: Literal["table", "adjacency"] | None = None
    columns: dict[str, Column] = {}
    """The name or position of the columns in use, by the roles of `FileLayout.positions` other than labels."""
    header: tuple[str, ...] = ()
    headerless_width: int | None = None
    """The column count, if the file is a table without a header."""
    labels: dict[str, LabelRule] | None = None
    """The rule of each label column, by name or position. None if unknown, in which case labels are detected."""
    id_forms: dict[str, IdForm] = {}
    requires_time: bool = False
    """Whether the dataset's events have times."""
    event_types: tuple[str, ...] | None = None
    """With `dataset.target`, the names of the event types from index 1. Any other name has the last index."""

    @classmethod
    def from_config(cls, config: DatasetConfig) -> Self:
        """Return the schema that `config` states explicitly. Whatever it leaves open is detected in later inputs."""
        # A named dataset's parser settings describe the publisher's file, not a user's later one.
        keys = _VALUE_SETTINGS if config.origin else _VALUE_SETTINGS | _PARSER_SETTINGS
        columns = config.model_dump(include={"user", "item", "time", "rating"}, exclude_none=True)
        return cls(settings=config.model_dump(include=keys, exclude_defaults=True), columns=columns)


def get_input_schema(data: "Dataset", config: DatasetConfig) -> InputSchema:
    """Return the schema stored with `data`, which was read with `config`.

    Version 0.2 stored none, so there it is derived from the notes, the dropped row counts and the ids.
    """
    if data.stats.input_schema:
        return data.stats.input_schema
    schema = InputSchema.from_config(config)
    description = next((note for note in data.stats.notes if ", user = " in note), "")
    columns: dict[str, Column] = {}
    for role, name in re.findall(
        r", (user|item|time|rating) = (.*?)(?=, (?:item|time|rating|where) = |$)", description
    ):
        position = re.match(r"column (\d+)", name) if ", no header, " in description else None
        columns[role] = int(position[1]) if position else name
    rule = LabelRule(is_binary=True, is_required=True, allows_blanks=True)
    names = re.findall(r"^labelled negative in column (.*)", "\n".join(data.stats.dropped), re.MULTILINE)
    return schema.model_copy(
        update={
            "columns": schema.columns | columns,
            "labels": dict.fromkeys(names, rule) or None,
            "id_forms": {role: _derive_id_form(*ids) for role, ids in data.original_ids.items()},
            "requires_time": "time" in columns,
        }
    )


def _derive_id_form(offsets: np.ndarray, text: np.ndarray) -> IdForm:
    content = text.tobytes()
    suffix = ".0" if content.count(b".0") == len(offsets) - 1 == content.count(b".") else ""
    is_integer = content.replace(suffix.encode(), b"").replace(b"-", b"").isdigit()
    return IdForm(is_integer=is_integer, suffix=suffix if is_integer else "")

"""The settings under `dataset`."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from embscale.config.conditions import Condition, format_conditions, parse_conditions
from embscale.config.section import (
    NOT_IN_IDENTITY,
    AbsolutePath,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveFraction,
    PositiveInt,
    Rate,
    Section,
)

DEFAULT_DATAMODULE = "embscale.data.datamodule.InteractionDataModule"

Column = Annotated[int, Field(ge=0, strict=True)] | str
"""A zero-based position, or a name."""


class RemoteFile(Section):
    """A file of a named dataset, and its download sources."""

    name: str
    """The file name in the dataset's directory."""
    url: str | None = None
    mirrors: tuple[str, ...] = ()
    """URLs of identical copies, tried in order after `url`."""
    checksum: str | None = None
    """The download's checksum: `sha256:HEX`, or `git:HEX` for a Git blob id."""
    archive: str | None = None
    """The file name of the download, if that is an archive that contains the file."""

    @model_validator(mode="after")
    def _validate_mirrors(self) -> Self:
        if self.mirrors and not (self.url and self.checksum):
            raise ValueError(f"the mirrors of {self.name} require a url and a checksum")
        return self


class Origin(Section):
    """The source of a named dataset. None of these settings can change a result."""

    folder: str
    """The subdirectory of EMBSCALE_DATA."""
    files: list[RemoteFile]
    page: str
    terms: str
    citation: str
    paper: tuple[int, int, int, float] | None = None
    """The user count, item count, interaction count and sparsity in the paper's Table 3."""


class SyntheticConfig(Section):
    """The parameters of the synthetic dataset's generator."""

    users: Annotated[PositiveInt, Field(le=100_000)]
    items: Annotated[PositiveInt, Field(ge=20, le=100_000)]
    per_user: Annotated[PositiveInt, Field(ge=3)]
    rank: Annotated[PositiveInt, Field(le=1024)]
    sharpness: Positive
    skew: NonNegative
    noise: Rate
    seed: NonNegativeInt


class DatasetConfig(Section):
    """The source of the interactions, and how to read, filter and split them.

    The defaults equal those of `conf/dataset/file.yaml`, so a user's config or constructor call can omit any key.
    With a custom `_target_`, further keys are arguments of that class.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow", serialize_by_alias=True)

    class_path: str = Field(default=DEFAULT_DATAMODULE, alias="_target_")
    code: Annotated[str, Field(pattern=r"^\w+$")] | None = Field(default=None, alias="_code_")
    """A digest of the source code of a custom `_target_`."""
    name: str | None = None
    path: AbsolutePath | None = None
    origin: Annotated[Origin | None, NOT_IN_IDENTITY] = None
    tastes: SyntheticConfig | None = None

    user: Column | None = None
    item: Column | None = None
    rating: Column | None = None
    time: Column | None = None
    format: Literal["table", "adjacency"] | None = None
    header: bool | None = None
    separator: Literal["comma", "semicolon", "tab", "space", "pipe", "colons", "ctrl-a"] | None = None
    quotes: bool = True
    encoding: str = "utf-8"
    member: str | None = None
    day_first: bool | None = None
    time_format: str | None = None
    verbatim_ids: bool | None = None

    where: str | None = None
    min_rating: float | None = None
    sample_users: PositiveFraction | None = None
    k_core: NonNegativeInt | None = None

    target: str | None = None
    repeats: bool = False

    split: Literal["random", "time", "cutoff", "leave_one_out"] = "random"
    split_seed: NonNegativeInt = 0
    resplit: bool = False

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError("should be a text encoding, such as utf-8, utf-16 or cp1252") from None
        return codecs.lookup(name).name

    @field_validator("time_format")
    @classmethod
    def _validate_time_format(cls, time_format: str | None) -> str | None:
        if time_format not in (None, "ISO8601", "number") and "%" not in str(time_format):
            raise ValueError("should be a strptime format such as %d/%m/%Y, ISO8601 or number")
        return time_format

    @field_validator("where", "target", mode="before")
    @classmethod
    def _validate_conditions(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        text = str(format_conditions(value))
        if len(parse_conditions(text)) > 1 and info.field_name == "target":
            raise ValueError("should be one condition, such as event=purchase; dataset.where takes several")
        return text

    @model_validator(mode="after")
    def _validate_source(self) -> Self:
        if self.tastes and self.path:
            raise ValueError("dataset.path is not read by the synthetic dataset: add dataset=file")
        if self.is_custom:
            return self
        if self.arguments:
            raise ValueError(f"dataset.{next(iter(self.arguments))} is not a setting")
        if not (self.tastes or self.path or self.origin):
            raise ValueError("dataset=file needs dataset.path=FILE_OR_DIRECTORY")
        return self

    @property
    def is_custom(self) -> bool:
        """Whether `_target_` names a user's DataModule."""
        return self.class_path != DEFAULT_DATAMODULE

    @property
    def arguments(self) -> dict[str, Any]:
        """The keys that are not dataset settings, which are constructor arguments of a custom `_target_`."""
        return dict(self.model_extra or {})

    @property
    def conditions(self) -> dict[str, Condition]:
        """The conditions of `where` and `target`, by the role of their column: `where`, `where 2`, ..., `target`."""
        filters = [] if self.where is None else parse_conditions(self.where)
        conditions = {f"where {index + 1}" if index else "where": value for index, value in enumerate(filters)}
        return conditions if self.target is None else conditions | {"target": parse_conditions(self.target)[0]}

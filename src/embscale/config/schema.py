"""The typed settings of one cell."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from embscale.config.components import (
    DEFAULT_OPTIMIZER,
    DEFAULT_SCHEDULER,
    Footprint,
    LossConfig,
    ModelConfig,
    OptimizerConfig,
    SchedulerConfig,
)
from embscale.config.dataset import DatasetConfig
from embscale.config.section import (
    NOT_IN_IDENTITY,
    AbsolutePath,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveInt,
    Rate,
    Section,
)
from embscale.config.trainer import TrainerConfig
from embscale.runtime.quantization import DTYPES, DType

__all__ = [
    "MAIN_K",
    "Config",
    "Footprint",
    "LoggerConfig",
    "LossConfig",
    "ModelConfig",
    "NoiseConfig",
    "OptimizerConfig",
    "ProtocolConfig",
    "SchedulerConfig",
    "TrainerConfig",
]

MAIN_K = 20
"""The cut-off of the NDCG on which cells are compared. It is measured for every `top_k`."""

_MAX_K = 1000
_MONITOR = re.compile(r"(?:valid_)?(ndcg|recall|precision|hit|mrr|map)@([1-9]\d*)")


class ProtocolConfig(Section):
    """The settings under `protocol`."""

    name: Literal["paper", "scaled"]
    lr: Positive
    batch_size: PositiveInt | None
    negatives: PositiveInt = 1
    monitor: str = f"valid_ndcg@{MAIN_K}"
    patience: PositiveInt
    plateau_patience: PositiveInt | None = None
    base_dim: PositiveInt | None = None
    wide_only: bool = False
    init_scale: Positive = 1.0
    l2: NonNegative
    top_k: Annotated[tuple[Annotated[PositiveInt, Field(le=_MAX_K)], ...], NOT_IN_IDENTITY]
    valid_users: PositiveInt | None
    refit: bool = False
    """Whether the test metrics and the stored weights come from a second fit, on the training and validation parts."""
    dtype: DType | None = None
    """The type to which the vectors are rounded before they are evaluated. None is float32."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _normalize_dtype(cls, value: Any) -> Any:
        if value not in (None, *DTYPES):
            raise ValueError(f"should be one of {', '.join(DTYPES)}")
        return None if value == "float32" else value

    @field_validator("monitor", mode="before")
    @classmethod
    def _normalize_monitor(cls, value: Any) -> str:
        if not (match := _MONITOR.fullmatch(str(value).lower())) or int(match[2]) > _MAX_K:
            raise ValueError(
                "should be a validation metric such as valid_recall@10: "
                f"ndcg, recall, precision, hit, mrr or map, at a cut-off of up to {_MAX_K}"
            )
        return f"valid_{match[1]}@{match[2]}"

    @field_validator("top_k", mode="before")
    @classmethod
    def _wrap_single_cutoff(cls, value: Any) -> Any:
        return value if isinstance(value, list | tuple) else [value]

    @field_validator("top_k")
    @classmethod
    def _add_required_cutoffs(cls, value: tuple[int, ...], info: ValidationInfo) -> tuple[int, ...]:
        monitor_k = int(info.data.get("monitor", f"@{MAIN_K}").partition("@")[2])
        return tuple(sorted({*value, MAIN_K, monitor_k}))

    def get_base_width(self, dim: int) -> int | None:
        """Return the width from which a model of width `dim` is scaled, or None if it is not scaled."""
        return min(self.base_dim, dim) if self.base_dim and self.wide_only else self.base_dim

    def get_batch_size(self, pairs: int) -> int:
        """Return the batch size for `pairs` training pairs.

        The automatic size leaves an epoch 16 steps where it can, because `patience` counts epochs.
        """
        return self.batch_size or min(max(pairs // 16, 32), 2048)


class NoiseConfig(Section):
    """The settings under `noise`."""

    ratio: Rate = 0.0
    kind: Literal["uniform", "popularity", "swapped"] | None = None

    @field_validator("kind")
    @classmethod
    def _clear_unused_kind(cls, kind: str | None, info: ValidationInfo) -> str | None:
        return (kind or "uniform") if info.data.get("ratio") else None

    def count_added_pairs(self, pairs: int) -> int:
        """Return the number of false positives that are added to `pairs` training pairs."""
        return 0 if self.kind == "swapped" else round(pairs * self.ratio / (1 - self.ratio))


class LoggerConfig(Section):
    """The settings under `logger`: W&B, none, or the Lightning logger in `_target_` with its arguments."""

    model_config = ConfigDict(coerce_numbers_to_str=True, extra="allow", serialize_by_alias=True)

    target: str | None = Field(default=None, alias="_target_")
    name: str | None = None
    project: str | None = None
    entity: str | None = None

    @model_validator(mode="after")
    def _require_target(self) -> Self:
        if not self.target and self.model_extra:
            raise ValueError(f"logger.{next(iter(self.model_extra))} is not a setting")
        if not self.target and self.name not in ("wandb", "none"):
            raise ValueError("a logger other than logger=wandb and logger=none needs a _target_")
        return self

    @property
    def is_wandb(self) -> bool:
        return self.name == "wandb" and not self.target


class Config(Section):
    """Every setting of one cell. A field has a default if older records lack it."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    embedding_dim: PositiveInt | None = Field(default=None, exclude=True)
    model: ModelConfig
    loss: LossConfig
    optimizer: OptimizerConfig = DEFAULT_OPTIMIZER
    scheduler: SchedulerConfig = DEFAULT_SCHEDULER
    dataset: DatasetConfig
    protocol: ProtocolConfig
    noise: NoiseConfig = NoiseConfig()
    trainer: TrainerConfig
    callbacks: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Lightning callbacks by name. They are part of the identity, since one can stop or change the training."""
    seed: NonNegativeInt
    logger: Annotated[LoggerConfig, NOT_IN_IDENTITY]
    study: Annotated[AbsolutePath, NOT_IN_IDENTITY]
    report: bool = Field(False, exclude=True)
    cell: Annotated[str, Field(pattern=r"^[\w.+-]+$")] | None = Field(default=None, exclude=True)
    """The id of a stored cell, whose identity settings and data replace these."""

    @model_validator(mode="after")
    def _check_tested_model(self) -> Self:
        protocol, strategy = self.protocol, self.trainer.strategy
        if strategy != "single" and (protocol.refit or protocol.dtype):
            key = "protocol.refit" if protocol.refit else "protocol.dtype"
            raise ValueError(f"{key} needs a cell on one device: remove it or trainer={strategy}")
        if protocol.dtype and self.model.footprint.hidden:
            raise ValueError(f"protocol.dtype needs a dot product of vectors, which model={self.model.name} is not")
        return self

    @property
    def devices(self) -> int:
        """The number of devices that the cell runs on. Each shard needs at least one column."""
        return min(self.trainer.devices, self.model.dim) if self.trainer.strategy == "sharded" else self.trainer.devices

    @property
    def has_user_code(self) -> bool:
        """Whether the cell's id depends on code outside the package, so that inspection must precede it."""
        return not (self.model.is_built_in and self.loss.is_built_in) or self.dataset.is_custom

    @property
    def code_digests(self) -> dict[str, str]:
        """The digest of each group's code outside the package, by group."""
        return {group: code for group in ("model", "loss", "dataset") if (code := getattr(self, group).code)}

    @property
    def code_version(self) -> str:
        """The digests in `code_digests` joined by `+`. Empty if all of the cell's code is built in."""
        return "+".join(self.code_digests.values())

    def replace_values(self, group: str, **values: Any) -> Self:
        """Return a copy in which `values` replace those of `group`, without validation."""
        return self.model_copy(update={group: getattr(self, group).model_copy(update=values)})

    def add_cutoffs(self, top_k: tuple[int, ...]) -> Self:
        """Return a copy whose `protocol.top_k` also has the cut-offs `top_k`."""
        return self.replace_values("protocol", top_k=tuple(sorted({*self.protocol.top_k, *top_k})))

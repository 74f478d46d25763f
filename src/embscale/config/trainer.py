"""The settings under `trainer`: the launcher's, and the arguments of Lightning's Trainer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from embscale.config.options import load_option
from embscale.config.section import NOT_IN_IDENTITY, NonNegative, NonNegativeInt, Positive, PositiveInt, Section

RESERVED_ARGUMENTS = {
    "num_nodes": "the launcher derives it from trainer.devices and the cluster",
    "plugins": "the launcher supplies the cluster environment; for precision, use trainer.precision",
    "use_distributed_sampler": "batches and users are divided among the devices without padding",
    "sync_batchnorm": "the launcher sets up the processes of a cell",
    "logger": "use the config group, as in logger=csv",
    "callbacks": "use +callbacks.NAME._target_=CLASS",
    "default_root_dir": "it is the cell's directory in the study; use study=DIRECTORY",
    "enable_checkpointing": "the launcher resumes cells from its checkpoints; use trainer.checkpoint_seconds",
    "model_registry": "weights are stored in the study; use trainer.keep_weights",
    "enable_autolog_hparams": "the cell's record and its W&B run hold its settings",
    "barebones": "it would disable the logging and checkpoints that a study needs",
    "max_time": "a result must not depend on the machine's speed; use trainer.max_epochs or trainer.max_steps",
    "val_check_interval": "validation runs between epochs; use trainer.check_val_every_n_epoch",
    "limit_test_batches": "every cell is tested on all users, so that cells are comparable",
    "limit_predict_batches": "a cell does not call Trainer.predict",
    "overfit_batches": "it would limit the validation too; use trainer.limit_train_batches",
    "reload_dataloaders_every_n_epochs": "batches and negatives are drawn anew in every epoch",
}
"""The arguments of Lightning's Trainer that the launcher controls, each with the reason."""

_MATMUL_PRECISIONS = ("float32", "tf32", "bfloat16")
_PRECISION_ALIASES = {"32": "float32", "32-true": "float32", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_NEUTRAL_VALUES = {"gradient_clip_val": 0, "min_epochs": 0, "min_steps": 0, "max_steps": -1}


def _parse_batch_limit(value: Any) -> int | float | None:
    """Return a number or a fraction of batches, or None for 1.0: Lightning reads 1.0 as all batches and 1 as one."""
    if value is None or (type(value) is int and value > 0) or (type(value) is float and 0 < value < 1):
        return value
    if type(value) is float and value == 1:
        return None
    raise ValueError("should be a positive number of batches, or a fraction in (0, 1]")


BatchLimit = Annotated[int | float | None, BeforeValidator(_parse_batch_limit)]


class LightningArguments(Section):
    """The supported arguments of Lightning's Trainer. A field's default leaves a cell's id unchanged."""

    fast_dev_run: bool | NonNegativeInt = False
    gradient_clip_val: Positive | None = None
    gradient_clip_algorithm: Literal["norm", "value"] = "norm"
    accumulate_grad_batches: PositiveInt = 1
    check_val_every_n_epoch: PositiveInt = 1
    limit_train_batches: BatchLimit = None
    limit_val_batches: BatchLimit = None
    min_epochs: PositiveInt | None = None
    min_steps: PositiveInt | None = None
    max_steps: PositiveInt | None = None

    profiler: Annotated[Literal["simple", "advanced", "pytorch"] | None, NOT_IN_IDENTITY] = None
    detect_anomaly: Annotated[bool, NOT_IN_IDENTITY] = False
    deterministic: Annotated[bool | Literal["warn"] | None, NOT_IN_IDENTITY] = None
    benchmark: Annotated[bool | None, NOT_IN_IDENTITY] = None
    inference_mode: Annotated[bool | None, NOT_IN_IDENTITY] = None
    log_every_n_steps: Annotated[PositiveInt | None, NOT_IN_IDENTITY] = None
    num_sanity_val_steps: Annotated[Annotated[int, Field(ge=-1)] | None, NOT_IN_IDENTITY] = None
    enable_progress_bar: Annotated[bool | None, NOT_IN_IDENTITY] = None
    enable_model_summary: Annotated[bool | None, NOT_IN_IDENTITY] = None


class TrainerConfig(LightningArguments):
    """The settings under `trainer`."""

    max_epochs: PositiveInt
    precision: Literal["float32", "tf32", "bfloat16", "bf16-mixed", "16-mixed", "bf16-true", "16-true", "64-true"] = (
        "float32"
    )
    fused_step: Literal["auto", False] = "auto"
    strategy: Annotated[Literal["single", "ddp", "sharded"], NOT_IN_IDENTITY]
    accelerator: Annotated[Literal["auto", "cpu", "gpu"], NOT_IN_IDENTITY]
    devices: Annotated[PositiveInt, NOT_IN_IDENTITY]
    threads: Annotated[PositiveInt | None, NOT_IN_IDENTITY]
    max_memory_gib: Annotated[Positive | None, NOT_IN_IDENTITY]
    checkpoint_seconds: Annotated[NonNegative | None, NOT_IN_IDENTITY]
    keep_weights: Annotated[Literal["best", "all", "none"], NOT_IN_IDENTITY]

    @property
    def lightning_arguments(self) -> dict[str, Any]:
        """The keyword arguments for Lightning's Trainer that differ from their defaults."""
        arguments = self.model_dump(include=set(LightningArguments.model_fields), exclude_defaults=True)
        return arguments if self.precision in _MATMUL_PRECISIONS else arguments | {"precision": self.precision}

    @property
    def matmul_precision(self) -> Any:
        """The precision of the large matrix products: `float32`, `tf32` or `bfloat16`."""
        return self.precision if self.precision in _MATMUL_PRECISIONS else "float32"

    @model_validator(mode="before")
    @classmethod
    def _normalize_arguments(cls, values: Any) -> Any:
        """Reject the reserved Trainer arguments, and drop those that are null or equivalent to their default."""
        if not isinstance(values, dict):
            return values
        if reserved := [name for name in values if name in RESERVED_ARGUMENTS]:
            raise ValueError(f"trainer.{reserved[0]} cannot be set: {RESERVED_ARGUMENTS[reserved[0]]}")
        return {
            name: value
            for name, value in values.items()
            if name not in LightningArguments.model_fields or value not in (None, _NEUTRAL_VALUES.get(name))
        }

    @field_validator("precision", mode="before")
    @classmethod
    def _resolve_precision_alias(cls, value: Any) -> Any:
        return _PRECISION_ALIASES.get(str(value), value)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.strategy == "single" and self.devices > 1:
            raise ValueError(
                f"trainer.devices={self.devices} puts one cell on several devices: add trainer=ddp or "
                "trainer=sharded. To run a separate cell on every GPU, omit trainer.devices"
            )
        for name in ("check_val_every_n_epoch", "min_epochs"):
            if (getattr(self, name) or 0) > self.max_epochs:
                raise ValueError(f"trainer.{name}={getattr(self, name)} exceeds trainer.max_epochs={self.max_epochs}")
        return self


DEFAULT_TRAINER = TrainerConfig.model_validate(load_option("trainer", "default"))

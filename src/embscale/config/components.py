"""The config groups that name a class in `_target_`: `model`, `loss`, `optimizer` and `scheduler`."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from embscale.config.options import load_option
from embscale.config.section import (
    NOT_IN_IDENTITY,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveFraction,
    PositiveInt,
    Section,
    validate_settings,
)
from embscale.runtime.errors import UserError

CodeDigest = Annotated[str, Field(pattern=r"^\w+$")]


class ComponentConfig(Section):
    """A named option whose further keys are the constructor arguments of `_target_`.

    Inspection checks the arguments against the constructor's signature, since that needs torch.
    """

    model_config = ConfigDict(extra="allow", serialize_by_alias=True)

    target: str | None = Field(default=None, alias="_target_")
    name: Annotated[str, Field(pattern=r"^[\w.+-]+$")]

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def is_built_in(self) -> bool:
        return self.target is None or self.target.startswith("embscale.")


class Footprint(Section):
    """A model's cost, from which memory and time are planned without importing the model.

    A block model declares it in its YAML. Inspection fills it in for any other model.
    """

    kind: Literal["blocks", "autograd", "solver"] = "blocks"
    """The model's base class: `Recommender`, `embscale.Model` or `Solver`."""
    tables: PositiveInt = 1
    """The number of trained tables of (users + items) x dim."""
    views: NonNegativeInt = 0
    """The number of propagated copies of a table that a step computes."""
    contrastive: bool | Literal["batch"] = False
    """Whether a step contrasts its batch with every node (True), or only with itself ("batch")."""
    hidden: NonNegativeInt = 0
    """The output size of a dense layer over a user's and an item's rows."""
    memory: NonNegativeInt = 0
    """Peak bytes, if it is not a block model."""
    seconds: NonNegative = 0.0
    """The time of a step or of solving on one core, if it is not a block model."""
    unfused_reason: str | None = None
    """Why the cell runs under automatic optimization; None for the fused step or a solver. Set by inspection."""


class ModelConfig(ComponentConfig):
    """The settings under `model`."""

    target: str = Field(alias="_target_")
    dim: Annotated[PositiveInt, Field(le=2**31)]
    code: CodeDigest | None = Field(default=None, alias="_code_")
    """The digest of the model's code, if it is not built in."""
    footprint: Annotated[Footprint, NOT_IN_IDENTITY] = Footprint()


class _DropArguments(Section):
    save_ratio: PositiveFraction
    get_low: bool


class _SoftmaxArguments(Section):
    negatives: PositiveInt
    temperature: Positive


_LOSSES_WITHOUT_TARGET: dict[str, type[Section]] = {
    "default": Section,
    "drop": _DropArguments,
    "softmax": _SoftmaxArguments,
}


class LossConfig(ComponentConfig):
    """The settings under `loss`. `default`, `drop` and `softmax` have no `_target_`."""

    code: CodeDigest | None = Field(default=None, alias="_code_")
    """The digest of the loss's code, if it is not built in."""

    @model_validator(mode="before")
    @classmethod
    def _validate_arguments(cls, values: Any) -> Any:
        """Validate the arguments of a loss without a `_target_`. Older records list the other losses' as null."""
        if not isinstance(values, dict) or values.get("_target_") or "name" not in values:
            return values
        if not (schema := _LOSSES_WITHOUT_TARGET.get(str(values["name"]))):
            raise ValueError(f"loss={values['name']} needs a _target_ that names a subclass of embscale.Loss")
        arguments = {key: value for key, value in values.items() if key != "name" and value is not None}
        try:
            return {"name": values["name"], **dict(validate_settings(schema, arguments, "loss"))}
        except UserError as error:
            raise ValueError(str(error)) from None


class OptimizerConfig(ComponentConfig):
    """The settings under `optimizer`. The learning rate is `protocol.lr`."""

    target: str = Field(alias="_target_")

    @model_validator(mode="after")
    def _reject_learning_rate(self) -> Self:
        if "lr" in self.arguments:
            raise ValueError("optimizer.lr is not a setting: the learning rate of every optimizer is protocol.lr")
        return self

    @property
    def is_default(self) -> bool:
        return self == DEFAULT_OPTIMIZER


class SchedulerConfig(ComponentConfig):
    """The settings under `scheduler`. The key `interval` (`epoch` or `step`) is Lightning's, not the constructor's."""

    @model_validator(mode="after")
    def _check_target_and_interval(self) -> Self:
        if not self.target and (self.name != "none" or self.arguments):
            raise ValueError(f"scheduler={self.name} has no _target_: choose one, such as scheduler=cosine")
        if (interval := self.arguments.get("interval", "epoch")) not in ("epoch", "step"):
            raise ValueError(f"scheduler.interval={interval} is invalid: it should be 'epoch' or 'step'")
        return self


DEFAULT_OPTIMIZER = OptimizerConfig.model_validate(load_option("optimizer", "adam"))
DEFAULT_SCHEDULER = SchedulerConfig(name="none")

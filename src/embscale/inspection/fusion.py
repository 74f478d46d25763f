"""Whether a cell may use the fused step, which is only when no setting and no user's code can observe the difference.

The fused step keeps no gradients, leaves idle rows behind, and takes several steps per batch of Lightning's.
"""

import dis
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType

from pytorch_lightning import LightningModule

from embscale.config.schema import Config
from embscale.data.datamodule import InteractionDataModule
from embscale.inspection.source import get_code_names, iter_code_objects
from embscale.inspection.user_code import get_loaded_code, load_class
from embscale.models.base import Recommender

_TRAINING_STATE = frozenset(
    {"trainer", "global_step", "current_epoch", "log_dict", "logger", "loggers", "optimizers", "lr_schedulers"}
    | {"global_rank", "local_rank", "all_gather", "register_hook", "register_post_accumulate_grad_hook", "retain_grad"}
    | {"parameters", "named_parameters", "state_dict", "declared_weights", "tables", "concatenate_blocks"}
)
"""The attributes through which a model's code can see the Trainer, gradients or whole tables."""
_TRAINING_METHODS = frozenset(dir(LightningModule)) | {
    "compute_replica_loss",
    "compute_block_loss",
    "get_parameter_groups",
}
_DATA_SOURCE_METHODS = ("read_interactions", "prepare_data", "setup", "teardown")


def find_unfused_reason(config: Config, model_class: type) -> str | None:
    """Return why a cell with `config` and `model_class` needs automatic optimization, or None if it does not."""
    return next(_iter_unfused_reasons(config, model_class), None)


def find_lightning_usage(model_class: type) -> str | None:
    """Return how the code of a user's block model depends on a Trainer, or None if it does not."""
    if overridden := sorted(get_user_members(model_class) & _TRAINING_METHODS):
        return f"{model_class.__name__} defines {overridden[0]}"
    for code in get_loaded_code(model_class).functions:
        if names := sorted(get_code_names(code) & _TRAINING_STATE) or ["log"] * _has_log_call(code):
            return f"{model_class.__name__} uses .{names[0]}"
    return None


def get_user_members(user_class: type) -> set[str]:
    """Return the names, except special ones, that `user_class` and its bases define outside embscale and Lightning."""
    libraries = "embscale", "pytorch_lightning", "lightning_fabric", "torch", "abc", "builtins"
    bases = (base for base in user_class.__mro__ if base.__module__.partition(".")[0] not in libraries)
    return {name for base in bases for name in vars(base) if not name.startswith("__")}


def _iter_unfused_reasons(config: Config, model_class: type) -> Iterator[str]:
    if not issubclass(model_class, Recommender):
        yield f"{config.model.name} is an embscale.Model"
    if config.trainer.fused_step is False:
        yield "trainer.fused_step=false"
    for name, value in config.trainer.lightning_arguments.items():
        yield f"trainer.{name}={str(value).lower()}"
    if not config.optimizer.is_default:
        yield f"optimizer={config.optimizer.name} is not the protocol's Adam"
    if config.scheduler.target:
        yield f"scheduler={config.scheduler.name}"
    for name in config.callbacks:
        yield f"callbacks.{name} is set"
    if not config.model.is_built_in and (usage := find_lightning_usage(model_class)):
        yield usage
    if config.dataset.is_custom:
        datamodule_class = load_class(config.dataset.class_path, config.dataset.code, "dataset")
        for name in sorted(get_user_members(datamodule_class) & {*dir(InteractionDataModule)}):
            if name not in _DATA_SOURCE_METHODS:
                yield f"{datamodule_class.__name__} defines {name}"


def _has_log_call(code: CodeType) -> bool:
    """Return whether `code` may call `self.log(...)`, as opposed to `torch.log(x)` or `x.log()`."""
    for nested in iter_code_objects(code):
        for (before, step), (_, after) in pairwise(pairwise(dis.get_instructions(nested))):
            is_log = step.opname == "LOAD_ATTR" and step.argval == "log"
            if is_log and before.opname != "LOAD_GLOBAL" and after.opname != "CALL":
                return True
    return False

"""From a config to the checked classes and arguments of its model and its loss.

torch is imported where it is used, so that a built-in solver is resolved without it.
"""

import inspect
from typing import TYPE_CHECKING, Any

from embscale.config.schema import LossConfig, ModelConfig
from embscale.inspection.arguments import validate_arguments
from embscale.inspection.kinds import get_model_kind
from embscale.runtime.errors import UserError
from embscale.solvers.base import Solver
from embscale.solvers.families import SOLVERS

if TYPE_CHECKING:
    from embscale.models.objectives import Objective

_BUILTIN_SOLVERS: dict[str, Any] = {f"{solver.__module__}.{solver.__name__}": solver for solver in SOLVERS.values()}


def resolve_model(config: ModelConfig) -> tuple[Any, dict[str, Any]]:
    """Return the class that `config` names and its validated arguments, with its defaults filled in."""
    model_class = _BUILTIN_SOLVERS.get(config.target) or _load_concrete_class(config.target, config.code, "model")
    if not get_model_kind(model_class):
        raise UserError(f"model._target_={config.target} is not a subclass of embscale.Model or of Recommender")
    return model_class, validate_arguments(model_class, config)


def resolve_loss(config: LossConfig) -> tuple[Any, dict[str, Any]]:
    """Return the `embscale.Loss` that `config` names and its validated arguments, with its defaults filled in."""
    from embscale.models.losses import Loss

    assert config.target
    loss_class = _load_concrete_class(config.target, config.code, "loss")
    if not (isinstance(loss_class, type) and issubclass(loss_class, Loss)):
        raise UserError(f"loss._target_={config.target} is not a subclass of embscale.Loss")
    return loss_class, validate_arguments(loss_class, config, "loss")


def build_solver(config: ModelConfig) -> Solver:
    """Return the solver that `config` describes."""
    solver_class, arguments = resolve_model(config)
    solver: Solver = solver_class(dim=config.dim, **arguments)
    return solver


def build_builtin_solver(config: ModelConfig) -> Solver | None:
    """Return the solver that `config` describes, or None if it is not a built-in solver."""
    return build_solver(config) if config.target in _BUILTIN_SOLVERS else None


def build_objective(config: LossConfig, seed: int = 0) -> "Objective":
    """Return the objective that `config` describes. A loss's own parameters are initialised from `seed`."""
    import torch

    from embscale.models.objectives import Objective, Softmax

    if not config.target:
        return (Softmax if config.name == "softmax" else Objective)(**config.arguments)
    loss_class, arguments = resolve_loss(config)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        return Objective(loss=loss_class(**arguments))


def _load_concrete_class(target: str, digest: str | None, group: str) -> Any:
    from embscale.inspection.user_code import load_class

    loaded = load_class(target, digest, group)
    if inspect.isabstract(loaded):
        raise UserError(f"{target} must define {' and '.join(sorted(loaded.__abstractmethods__))}")
    return loaded

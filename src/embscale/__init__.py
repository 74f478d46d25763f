"""Learn how a recommender behaves as its embedding gets wider."""

import importlib
from typing import TYPE_CHECKING, Any

from embscale.runtime.errors import UserError
from embscale.runtime.platforms import check_platform

if TYPE_CHECKING:
    from embscale.api.building import build_model
    from embscale.api.comparison import compare, load_user_scores
    from embscale.api.evaluation import evaluate, split
    from embscale.api.functions import choose, sweep
    from embscale.api.loading import load
    from embscale.config.jobs import compose_config
    from embscale.data.datamodule import InteractionDataModule
    from embscale.models.losses import Loss
    from embscale.models.model import Model

__all__ = [
    "InteractionDataModule",
    "Loss",
    "Model",
    "UserError",
    "build_model",
    "choose",
    "compare",
    "compose_config",
    "evaluate",
    "load",
    "load_user_scores",
    "split",
    "sweep",
]

_MODULES = {
    "InteractionDataModule": "data.datamodule",
    "Loss": "models.losses",
    "Model": "models.model",
    "build_model": "api.building",
    "choose": "api.functions",
    "compare": "api.comparison",
    "compose_config": "config.jobs",
    "evaluate": "api.evaluation",
    "load": "api.loading",
    "load_user_scores": "api.comparison",
    "split": "api.evaluation",
    "sweep": "api.functions",
}


def __getattr__(name: str) -> Any:
    """Import the public attribute `name` on first use, so that commands start without pandas and torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'embscale' has no attribute {name!r}")
    check_platform()
    return getattr(importlib.import_module(f"embscale.{_MODULES[name]}"), name)

"""The optimizer and the learning-rate scheduler that a config names."""

from typing import Any

import torch
from hydra.utils import get_class
from torch.optim.lr_scheduler import ReduceLROnPlateau

from embscale.config.schema import Config


def build_optimizer(config: Config, groups: list[dict[str, Any]], can_fuse: bool = True) -> torch.optim.Optimizer:
    """Return `config.optimizer` over the parameter `groups`, each of which has its `lr`.

    Adam and AdamW use PyTorch's fused kernel if `can_fuse`, unless the config chooses an implementation.
    """
    assert config.optimizer.target
    optimizer_class, arguments = get_class(config.optimizer.target), dict(config.optimizer.arguments)
    if can_fuse and optimizer_class in (torch.optim.Adam, torch.optim.AdamW) and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    optimizer: torch.optim.Optimizer = optimizer_class(groups, lr=groups[0]["lr"], **arguments)
    return optimizer


def build_scheduler(config: Config, optimizer: torch.optim.Optimizer, validation_interval: int = 1) -> dict[str, Any]:
    """Return `config.scheduler` for `optimizer`, as the `lr_scheduler` entry of `configure_optimizers`.

    A plateau scheduler follows `protocol.monitor`, which has a new value every `validation_interval` epochs.
    """
    assert config.scheduler.target
    arguments = dict(config.scheduler.arguments)
    interval = arguments.pop("interval", "epoch")
    scheduler = get_class(config.scheduler.target)(optimizer, **arguments)
    if isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, "monitor": config.protocol.monitor, "frequency": validation_interval}
    return {"scheduler": scheduler, "interval": interval}

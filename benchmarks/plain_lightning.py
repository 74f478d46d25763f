"""The plain PyTorch models under Lightning's automatic optimization, with every optional feature of its Trainer off."""

import logging
import warnings
from collections.abc import Iterator
from statistics import median_low

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from benchmarks.plain import Plain, build_plain_model, finish_epoch, start_epoch
from embscale.data.dataset import Dataset


class PlainModule(LightningModule):
    """Trains `model`, and collects in `timings` what `benchmarks.plain.time_epoch` returns for `budget`."""

    def __init__(self, model: Plain, budget: float) -> None:
        super().__init__()
        self.model, self.budget, self.timings = model, budget, list[tuple[float, bool]]()

    def __iter__(self) -> Iterator[Tensor]:
        self.clock, batches = start_epoch(self.model, self.budget)
        yield from batches

    def train_dataloader(self) -> "PlainModule":
        return self

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.model.optimizer

    def training_step(self, ids: Tensor) -> Tensor:
        return self.model.loss(*ids)

    def on_train_epoch_end(self) -> None:
        self.timings.append(finish_epoch(self.model, self.clock, self.budget))
        self.trainer.should_stop = sum(seconds for seconds, _ in self.timings) > self.budget


def time_lightning_epoch(name: str, data: Dataset, dim: int, budget: float, device: str) -> tuple[float, bool]:
    """Return the result of `benchmarks.plain.time_epoch` under a Trainer, as the median of several epochs."""
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="pytorch_lightning")
    module = PlainModule(build_plain_model(name, data, dim, device), budget)
    Trainer(accelerator=device, devices=1, min_epochs=2, max_epochs=9, barebones=True).fit(module)
    return median_low(module.timings[1:])  # the first epoch is the warm-up

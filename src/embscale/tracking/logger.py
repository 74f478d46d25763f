"""The Lightning logger that forwards what a model logs to its cell's W&B run."""

from typing import Any

from pytorch_lightning.loggers.logger import DummyExperiment, Logger

from embscale.tracking.run import WandbRun


class WandbRunLogger(Logger):
    """A logger over `run`. Lightning's `WandbLogger` would raise W&B's errors in the training loop."""

    def __init__(self, run: WandbRun) -> None:
        super().__init__()
        self._run = run

    # With an empty name and version, ModelCheckpoint writes where it does without a logger.
    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def experiment(self) -> Any:
        """The `wandb.Run`, for tables and images, or a no-op object on other ranks and if the run did not start."""
        return self._run.experiment or DummyExperiment()

    def log_metrics(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Log `metrics` at the global `step`. Lightning's 0-based `epoch` becomes `trainer/epoch`."""
        values = {"trainer/epoch" if key == "epoch" else key: float(value) for key, value in metrics.items()}
        self._run.log_step(values, step or 0)

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Send nothing: the run has the cell's settings, without those that are private."""

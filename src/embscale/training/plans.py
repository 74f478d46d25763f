"""How long `fit_model` trains a model: for a fixed number of epochs, or until validation stops improving."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from embscale.study.record import Record
from embscale.training.worker_env import Heartbeat

if TYPE_CHECKING:
    from embscale.ops.group import ProcessGroup
    from embscale.ranking.evaluation import Evaluation
    from embscale.tracking import WandbRun


@dataclass(frozen=True)
class FixedEpochs:
    """Train for `epochs` on one device in the caller's process, with no validation and no files."""

    epochs: int
    history: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The `Record.history` of the validated run, from which a plateau scheduler's learning rates are replayed."""


@dataclass(frozen=True)
class StudyRun:
    """Train in a worker until validation stops improving, with checkpoints in the cell's directory."""

    record: Record
    """The record that receives the history, the stop reason and the metrics."""
    evaluation: "Evaluation"
    group: "ProcessGroup"
    wandb_run: "WandbRun"
    send_heartbeat: Callable[[Heartbeat], None]

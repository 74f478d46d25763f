"""The interface between a launch and the backend that runs its cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from embscale.config.schema import Config
from embscale.study.cell import Cell
from embscale.study.record import Record
from embscale.training.worker_env import Heartbeat


@dataclass(frozen=True)
class CellProgress:
    """A running cell's progress."""

    cell: Cell
    heartbeat: Heartbeat


@dataclass(frozen=True)
class CellLocked:
    """A cell that another launch is running, and that this one waits for."""

    cell: Cell


Event = Record | CellProgress | CellLocked | str
"""A `Record` is a cell's outcome, and a string is a message for the user."""


class Executor(Protocol):
    """A backend that runs cells. It neither prints nor prunes weights."""

    waits: bool
    """Whether `iter_events` runs until every cell has ended, or only until all are submitted."""

    def start_workers(self, cell_count: int) -> None:
        """Start preparing for about `cell_count` cells, while the data is being read."""

    def inspect_models(self, cells: Sequence[Cell]) -> list[Config]:
        """Return the result of `inspect_cells` for `cells`, from a process that may import torch."""

    def check_cell(self, cell: Cell) -> None:
        """Raise a `UserError` if `cell` requests devices that do not exist."""

    def submit_cell(self, cell: Cell) -> None:
        """Queue `cell`. This may be called while `iter_events` is running."""

    def iter_events(self) -> Iterator[Event]:
        """Run the queued cells, and yield their events until the queue is empty."""

    def close(self) -> None:
        """Stop any local processes that are still running."""

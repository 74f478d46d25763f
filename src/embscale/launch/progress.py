"""A launch's live output: a line for each finished cell, and a progress bar for each running one."""

from collections.abc import Sequence
from typing import Any, Self

from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from embscale.launch.executor import CellLocked, CellProgress, Event
from embscale.runtime.terminal import format_duration, out
from embscale.study.cell import Cell
from embscale.study.labels import build_labels
from embscale.study.record import TEST, Record
from embscale.training.worker_env import Heartbeat

_MARKS = {"done": ("✓", "green"), "failed": ("✗", "red"), "too_large": ("–", "yellow"), "incomplete": ("…", "yellow")}


def format_outcome(record: Record, label: str) -> Text:
    """Return one line with `label` and the status or score of `record`."""
    line = Text.assemble(_MARKS[record.status], f" {label}  ")
    if record.status != "done":
        return line.append(": ".join(filter(None, [record.status.replace("_", " "), record.message])))
    if not record.is_result:
        return line.append("fast_dev_run passed; it is not a result")
    line.append(f"NDCG@20 {record.metrics[TEST]:.4f}", "bold")
    epochs = record.best_epoch and f"best epoch {record.best_epoch} of {record.epochs}"
    notes = [epochs or None, format_duration(record.seconds or 0), record.message]
    return line.append(f"  {', '.join(filter(None, notes))}", "dim")


class ProgressDisplay:
    """A context manager that displays the events of `cells`."""

    def __init__(self, cells: Sequence[Cell]) -> None:
        self._labels = build_labels([cell.create_record() for cell in cells])
        self._label_width = max(map(len, self._labels.values()), default=0)
        text = [TextColumn(template, markup=False) for template in ("{task.description}", "{task.fields[note]}")]
        columns = text[0], BarColumn(20), text[1], TimeElapsedColumn()
        self._progress = Progress(
            *columns, console=out, transient=True, refresh_per_second=4, disable=not out.is_terminal
        )
        self._sweep_task = self._progress.add_task("cells", total=len(cells), note=f"0 of {len(cells)}")
        self._cell_tasks: dict[str, TaskID] = {}
        self._locked_ids: set[str] = set()
        self._finished_count = 0

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._progress.stop()

    def show_event(self, event: Event) -> None:
        """Update the display with `event`."""
        match event:
            case Record():
                self._show_outcome(event)
            case CellProgress(cell, heartbeat):
                self._update_progress(cell, heartbeat)
            case CellLocked(cell):
                self._show_locked_cell(cell)
            case _:
                out.print(event)

    def _update_progress(self, cell: Cell, heartbeat: Heartbeat) -> None:
        if cell.id not in self._cell_tasks:
            self._cell_tasks[cell.id] = self._progress.add_task(f"  {self._labels[cell.id]}", note="")
        best = "" if heartbeat.best is None else f", valid {heartbeat.best:.4f}"
        note = f"epoch {min(int(heartbeat.epochs) + 1, heartbeat.last_epoch)}{best}"
        self._progress.update(
            self._cell_tasks[cell.id], completed=heartbeat.epochs, total=heartbeat.last_epoch + 0.01, note=note
        )

    def _show_locked_cell(self, cell: Cell) -> None:
        if cell.id not in self._locked_ids:
            self._locked_ids.add(cell.id)
            out.print(f"  {self._labels[cell.id]} is running in another launch; waiting for it", style="dim")

    def _show_outcome(self, record: Record) -> None:
        if record.id in self._cell_tasks:
            self._progress.remove_task(self._cell_tasks.pop(record.id))
        self._finished_count += 1
        self._progress.update(self._sweep_task, advance=1, note=f"{self._finished_count} of {len(self._labels)}")
        out.print(format_outcome(record, self._labels[record.id].ljust(self._label_width)))

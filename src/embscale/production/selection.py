"""Selecting the cell of a study to serve, by any of its settings."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from embscale.analysis.advice import Advice
from embscale.analysis.matching import get_selectable_settings, matches_value
from embscale.analysis.snapshot import StudySnapshot
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import err
from embscale.study.record import VALID, Record
from embscale.study.searched import SearchState
from embscale.study.store import Study

_ALIASES = {"model.dim": "dim", "embedding_dim": "dim", "model.name": "model", "dataset.name": "dataset"}
_ADVICE_KEYS = {"dataset": str, "model": str, "dim": int, "max_dim": int, "seed": int, "cell": str}


@dataclass(frozen=True)
class SelectedCell:
    """The advised cell among those of `study` that match a request."""

    study: Study
    advice: Advice
    unfinished_message: str | None = None
    """Why the advice is provisional, if `choose` has not finished and the request did not name the cell."""

    @property
    def record(self) -> Record:
        """The record of the cell."""
        return self.advice.selection.record

    @property
    def warnings(self) -> list[str]:
        """The caveats that are stored with the model."""
        return [message for message in (self.unfinished_message, self.advice.warning) if message]

    def print_summary(self) -> None:
        """Print which cell was selected, and the advice's caveats."""
        record, curve = self.record, self.advice.selection.curve
        dtype = f" in {record.dtype}" if record.config.protocol.dtype else ""
        name = f"{self.advice.name} at width {record.dim:,}{dtype} on {curve.data}"
        err.print(f"Using {record.id}: {name}, with validation NDCG@20 {record.metrics[VALID]:.4f}", style="dim")
        for caveat in dict.fromkeys([*self.warnings, *self.advice.caveats]):
            err.print(f"  {caveat}", style="yellow" if caveat in self.warnings else "dim")

    def check_finished(self) -> None:
        """Raise UserError if the advice comes from an unfinished search."""
        if self.unfinished_message:
            raise UserError(f"{self.unfinished_message} To ship this cell anyway, pass --cell {self.record.id}")


def select_cell(path: str, settings: Mapping[str, Any]) -> SelectedCell:
    """Return the advised cell among those of the study at `path` that have `settings`, and print its summary.

    Args:
        settings: Values, or their text, under `dataset`, `model`, `dim`, `max_dim`, `seed`, `cell`, the name of a
            config group such as `loss`, or a dotted key. A `model` without a loss means that model's default loss, if
            any matching cell has it.
    """
    requested = {_ALIASES.get(key, key): value for key, value in settings.items()}
    keywords = {key: _convert_value(key, requested.pop(key)) for key in _ADVICE_KEYS if key in requested}
    snapshot = StudySnapshot(study := Study.open(path))
    _check_settings([record for record in snapshot.records if record.status == "done"], requested)

    def select_advice(filters: Mapping[str, Any]) -> Advice:
        def matches_filters(record: Record) -> bool:
            values = get_selectable_settings(record)
            return all(key in values and matches_value(values[key], value) for key, value in filters.items())

        return snapshot.select_advice(predicate=matches_filters if filters else None, **keywords)

    advice = select_advice(requested)
    has_loss = any(key.partition(".")[0] == "loss" for key in requested)
    if "model" in keywords and not has_loss and advice.selection.record.loss != "default":
        with suppress(UserError):  # no such cell has the default loss, and the summary names the one that it has
            advice = select_advice(requested | {"loss": "default"})
    search = SearchState.read(study.get_search_path(advice.selection.record.data.source))
    message = search.get_unfinished_message(snapshot.records) if search and "cell" not in keywords else None
    (selected := SelectedCell(study, advice, message)).print_summary()
    return selected


def _convert_value(key: str, value: Any) -> Any:
    if _ADVICE_KEYS[key] is str and isinstance(value, str):
        return value
    if _ADVICE_KEYS[key] is int and str(value).isdecimal():
        return int(value)
    raise UserError(f"{key} must be {'an integer' if _ADVICE_KEYS[key] is int else 'a string'}, not {value!r}")


def _check_settings(records: list[Record], requested: Mapping[str, Any]) -> None:
    """Raise UserError, naming the existing values, for a `requested` setting that none of `records` has."""
    for key, value in requested.items() if records else ():
        actual = [values[key] for values in map(get_selectable_settings, records) if key in values]
        if not actual:
            raise UserError(f"{key} is not a setting of any finished cell. Use a key such as loss or protocol.lr")
        if not any(matches_value(candidate, value) for candidate in actual):
            existing = ", ".join(sorted({*map(str, actual)})[:20])
            raise UserError(f"no finished cell has {key}={value}; there are {existing}")

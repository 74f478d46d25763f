"""`embscale.load`: a model from a model directory or a study."""

from collections.abc import Iterable
from os import PathLike
from typing import Any

from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path
from embscale.runtime.terminal import err
from embscale.serving.directory import is_model_directory, read_artifact
from embscale.serving.model import SavedModel


def load(path: str | PathLike[str], *settings: str, **keywords: Any) -> SavedModel:
    """Return the model in the directory `path`, or the advised cell of the study there, whose name is printed.

        load("multirun/default", "protocol.lr=0.01", model="bpr", loss="drop", dim=128)

    Args:
        settings: For a study, `KEY=VALUE` settings that the cell must have.
        keywords: The same for `dataset`, `model`, `loss`, `dim`, `seed` and other keys, and `max_dim` or `cell`.
            A `model` without a `loss` means that model's default loss.
    """
    requested = parse_settings(settings) | {key: value for key, value in keywords.items() if value is not None}
    if not (directory := to_absolute_path(str(path))).exists():
        studies = sorted(cells.parent.name for cells in directory.parent.glob("*/cells"))[:8]
        hint = f"; its parent directory has {', '.join(studies)}" if studies else ""
        raise UserError(f"there is no study or model directory at {path}{hint}")
    if not (directory / "cells").is_dir() and is_model_directory(directory):
        if requested:
            raise UserError(f"{path} is one model, so {next(iter(requested))} has no cells to select from")
        for warning in (artifact := read_artifact(directory)).warnings:
            err.print(warning, style="yellow")
        return SavedModel(artifact)
    from embscale.production.assembly import build_cell_artifact  # slow to import
    from embscale.production.selection import select_cell

    selected = select_cell(str(path), requested)
    return SavedModel(build_cell_artifact(selected.study, selected.record, selected.warnings))


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """Return the values of the `KEY=VALUE` strings `settings` by key."""
    parsed = {}
    for setting in settings:
        key, separator, value = str(setting).partition("=")
        if not separator:
            raise UserError(f"expected a setting of the form KEY=VALUE, such as loss=drop; got {setting!r}")
        parsed[key] = value
    return parsed

"""`embscale.split` and `embscale.evaluate`: a comparison with a model that is trained elsewhere."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from embscale.analysis.snapshot import StudySnapshot
from embscale.api.loading import parse_settings
from embscale.comparison.external import ExternalComparison, ExternalEvaluation
from embscale.comparison.external_input import LIST_SETTINGS, read_lists, read_vectors
from embscale.comparison.split_files import build_split_tables
from embscale.launch.maintenance import refresh_study
from embscale.production.selection import select_cell
from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path
from embscale.runtime.terminal import err, shorten_path
from embscale.study.external import write_external_result

if TYPE_CHECKING:
    import pandas as pd

MAX_NAME_LENGTH = 200


def split(study: str | PathLike[str], *settings: str, **keywords: Any) -> dict[str, "pd.DataFrame"]:
    """Return the `train`, `valid` and `test` rows of the advised cell of `study`, as `embscale split` writes them.

    `settings` and `keywords` narrow the choice of the cell, as for `embscale.load`.
    """
    selected = select_cell(str(study), parse_settings(settings) | _drop_unset(keywords))
    data = selected.study.load_dataset(selected.record.data.fingerprint)
    tables = build_split_tables(data, selected.record.config.dataset)
    return {part: table.to_pandas().astype({"user": str, "item": str}) for part, table in tables.items()}


def evaluate(
    study: str | PathLike[str],
    *settings: str,
    vectors: str | PathLike[str] | None = None,
    lists: Any = None,
    name: str | None = None,
    report: bool = True,
    **keywords: Any,
) -> dict[str, Any]:
    """Score an outside model on the test part of `study`, store the result there, and return it as `--json` does.

    Args:
        settings: With `keywords`, they narrow the choice of the advised cell, as for `embscale.load`.
        vectors: A directory with users.npy, items.npy, user_ids.json and item_ids.json.
        lists: Instead of `vectors`, a DataFrame or a file with the columns `user`, `rank` and `item`.
        name: The model's name in the report, by default that of its directory or file.
        report: Whether to rewrite the study's report, if it has one.
    """
    requested = parse_settings(settings) | _drop_unset(keywords)
    return compare_external_model(str(study), requested, vectors, lists, name, {}, report).as_json()


def compare_external_model(
    path: str,
    requested: Mapping[str, Any],
    vectors: str | PathLike[str] | None,
    lists: Any,
    name: str | None,
    list_settings: Mapping[str, Any],
    report: bool,
) -> ExternalComparison:
    """Run `evaluate` for the cell of the study at `path` that has the `requested` settings, and print any warning.

    `list_settings` are the dataset settings for reading `lists`, without their prefix.
    """
    if (vectors is None) == (lists is None):
        raise UserError("evaluate needs either vectors or lists")
    if name is not None and not (0 < len(name.strip()) <= MAX_NAME_LENGTH and name.isprintable()):
        raise UserError(f"name must be one line of 1 to {MAX_NAME_LENGTH} characters; got {name[:60]!r}")
    for key in list_settings.keys() - (() if lists is None else LIST_SETTINGS):
        available = ", ".join(f"dataset.{key}" for key in LIST_SETTINGS)
        raise UserError(f"evaluate has no setting dataset.{key}. Only a file of lists takes settings: {available}")
    selected = select_cell(path, requested)
    study, evaluation = selected.study, ExternalEvaluation(selected.study, selected.record)
    source = lists if vectors is None else vectors
    if isinstance(source, str | PathLike):
        source = to_absolute_path(str(source))
        name = name or source.resolve().name.encode(errors="replace").decode()
    elif vectors is not None:
        raise UserError(f"vectors must be the path of a directory, not {type(vectors).__name__}")
    if vectors is None:
        comparison = evaluation.compare_lists(read_lists(source, evaluation.data, list_settings), name or "lists")
    else:
        comparison = evaluation.compare_vectors(read_vectors(source, evaluation.data), name or "vectors")
    for warning in comparison.result.warnings:
        err.print(f"Warning: {warning}", style="yellow")
    try:
        write_external_result(study, comparison.result)
        _refresh_report(refresh_study(study), report)
    except OSError as error:  # a read-only study can still be evaluated
        err.print(f"The study was not updated with this result: {error}", style="yellow")
    return comparison


def _refresh_report(snapshot: StudySnapshot, is_enabled: bool) -> None:
    page = snapshot.study.path / "report" / "index.html"
    if is_enabled and page.exists():
        from embscale.report.write import write_study_report  # Altair is slow to import

        write_study_report(snapshot, page.parent)
        err.print(f"Added to the report: {shorten_path(page)}", style="dim")
    else:
        err.print(f"`embscale report {shorten_path(snapshot.study.path)}` adds it to the report.", style="dim")


def _drop_unset(keywords: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keywords.items() if value is not None}

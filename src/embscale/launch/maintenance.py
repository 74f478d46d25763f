"""Updating a study's shared files, and deleting the weights that can never be advised."""

import json
import shutil
from collections.abc import Iterable

from embscale.analysis.curves import build_cell_result
from embscale.analysis.selection import select_cell
from embscale.analysis.snapshot import StudySnapshot
from embscale.runtime.files import write_text
from embscale.runtime.terminal import err, shorten_path
from embscale.study.cell import Cell
from embscale.study.directory import CellDirectory
from embscale.study.record import Record
from embscale.study.results import write_results
from embscale.study.store import Study


def refresh_study(study: Study) -> StudySnapshot:
    """Rewrite `results.csv` and `advice.json` of `study`, prune its weights, and return its snapshot."""
    with study.create_lock():
        snapshot = StudySnapshot(study)
        backup_path = write_results(study.path / "results.csv", snapshot.contents, snapshot.versions)
        write_text(study.path / "advice.json", json.dumps(snapshot.as_json(), indent=1))
    prune_weights(study, snapshot.records)
    if not any(r.status == "incomplete" and r.config.model.footprint.kind == "solver" for r in snapshot.records):
        study.clear_cache_directory()
    if backup_path:
        err.print(
            f"results.csv had edits that belong to no cell, so that file is now {shorten_path(backup_path)}",
            style="yellow",
        )
    return snapshot


def prune_weights(study: Study, records: Iterable[Record]) -> list[Record]:
    """Delete the weights of each of `records` that another seed beats at its width, unless it has `keep_weights=all`.

    Returns the best record at each width. More cells can move the advice to any width, but never to a seed that has
    lost.
    """
    widths: dict[tuple[str, int, str], list[Record]] = {}
    for record in sorted(records, key=lambda record: (record.seed, record.id)):
        if record.is_result:
            widths.setdefault((record.curve, record.dim, record.data.fingerprint), []).append(record)
    winners = []
    for candidates in widths.values():
        best = select_cell(build_cell_result(study, record) for record in candidates).record
        assert best
        winners.append(best)
        if study.get_cell_directory(best.id).weights.exists():
            for record in candidates:
                if record.id != best.id and record.config.trainer.keep_weights != "all":
                    _drop_weights(study.get_cell_directory(record.id))
    return winners


def _drop_weights(directory: CellDirectory) -> None:
    if directory.weights.exists():
        with directory.acquire_lock(timeout=0) as is_locked:
            if is_locked and (current := directory.read_record()) and current.config.trainer.keep_weights != "all":
                shutil.rmtree(directory.weights, ignore_errors=True)


def mark_weights_kept(cell: Cell) -> None:
    """Set `keep_weights=all` in the record of the finished `cell`, so that its weights are never pruned."""
    with cell.directory.acquire_lock() as is_locked:
        if is_locked and (record := cell.directory.read_record()) and record.config.trainer.keep_weights != "all":
            cell.directory.write_record(
                record.model_copy(update={"config": record.config.replace_values("trainer", keep_weights="all")})
            )

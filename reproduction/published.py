"""`results/cells.csv`: a row per finished cell, with the overrides that train it again."""

import os
import shlex
import shutil
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from embscale.analysis.csv_import import read_results_table
from embscale.analysis.curves import COSTS, Curve
from embscale.config.defaults import get_non_default_settings, to_overrides
from embscale.data.download import get_data_directory
from embscale.runtime.errors import UserError
from embscale.runtime.files import write_csv
from embscale.study.record import FIT, TEST, VALID, Record
from embscale.study.results import compute_served_bytes
from embscale.study.store import Study

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"

METRICS = (VALID, TEST, "test_recall@20")
MEASURES = ("best_epoch", "epochs", *METRICS, *FIT, "effective_rank", *COSTS, *(f"popular_{key}" for key in METRICS))
_DATA = "$EMBSCALE_DATA"


def read_cells(directory: Path = RESULTS) -> pd.DataFrame:
    """Return `cells.csv` in `directory`."""
    return pd.read_csv(directory / "cells.csv", dtype={"data": str}).fillna({"settings": ""})


def publish_study(study: Study, directory: Path = RESULTS) -> int:
    """Add the finished cells and the probes of `study` to `directory`, and return the number of cells."""
    (directory / "probes").mkdir(parents=True, exist_ok=True)
    for path in study.probes.glob("*.json"):
        shutil.copy(path, directory / "probes")
    added = pd.DataFrame(_build_row(record) for record in study.read_records() if record.status == "done")
    table = pd.concat([read_cells(directory), added]) if (directory / "cells.csv").exists() else added
    table = table.drop_duplicates("cell", keep="last").sort_values(["dataset", "model", "settings", "dim", "seed"])
    table = table.astype({"best_epoch": "Int64"})  # which a solver lacks
    write_csv(directory / "cells.csv", table.astype(object).where(table.notna(), None).to_dict("records"))
    return len(added)


def build_overrides(row: Any) -> list[str]:
    """Return the arguments of `embscale train` for the cell of `row`."""
    words = [word.replace(_DATA, str(get_data_directory())) for word in shlex.split(f"{row.source} {row.settings}")]
    return [f"model={row.model}", *words, f"model.dim={row.dim}", f"seed={row.seed}"]


def select_curves(rows: pd.DataFrame) -> list[Curve]:
    """Return the curves of the published `rows`, as `embscale report` reads them."""
    cells = {*rows.cell}
    return [kept for curve in _read_all_curves() if (kept := curve.filter_runs(lambda run: run.id in cells)).runs]


@cache
def _read_all_curves() -> list[Curve]:
    return read_results_table(RESULTS / "cells.csv").curves


def _build_row(record: Record) -> dict[str, Any]:
    source, settings = _format_overrides(record)
    values = {**dict(record), **record.metrics, **record.diagnostics, "served_bytes": compute_served_bytes(record)}
    values |= {f"popular_{key}": value for key, value in record.popular.items()}
    measures = {key: values.get(key) for key in MEASURES}
    return {
        **{"dataset": record.data.name, "model": record.model, "settings": settings},
        **{"dim": record.dim, "seed": record.seed, "stop_reason": record.stop_reason},
        **{key: float(f"{value:.5g}") if isinstance(value, float) else value for key, value in measures.items()},
        **{"source": source, "data": record.data.fingerprint, "cell": record.id, "device": record.device},
        "versions": " ".join(f"{name}={version}" for name, version in record.versions.items()),
    }


def _format_overrides(record: Record) -> tuple[str, str]:
    """Return the minimal overrides for the dataset of `record`, and those for its other settings."""
    settings = {key: value for key, value in get_non_default_settings(record.config).items() if key != "model"}
    if path := record.config.dataset.path:
        if not Path(path).is_relative_to(get_data_directory()):
            raise UserError(f"{record.label} was trained on a file outside EMBSCALE_DATA, so it cannot be retrained")
        settings["dataset.path"] = f"{_DATA}/{os.path.relpath(path, get_data_directory())}"
    words = to_overrides(settings)
    source = [word for word in words if word.startswith("dataset")]
    return _join_overrides(source), _join_overrides(word for word in words if word not in source)


def _join_overrides(words: Iterable[str]) -> str:
    return " ".join(word if " " not in word else shlex.quote(word) for word in words)

"""`results.csv`: a row per cell, with every column that a report needs to rebuild the curves and the advice."""

import csv
import itertools
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from embscale.config.defaults import get_non_default_settings, to_overrides
from embscale.runtime.files import Verbatim, write_csv
from embscale.study.directory import CELL_ID, UnreadableCell
from embscale.study.identity import reset_inactive_settings
from embscale.study.labels import find_differing_keys
from embscale.study.record import TEST, VALID, Record
from embscale.study.searched import SearchState
from embscale.study.store import Study, StudyContents
from embscale.study.versions import DatasetVersion

LEADING = (
    *("dataset", "model", "loss", "dim", "seed", "status", "stop_reason", "best_epoch", "epochs"),
    *(VALID, TEST, "test_recall@20", "seconds", "peak_bytes"),
)
CODE = "model._code_"
_BASELINE_COLUMN = re.compile(r"(popular|baseline_.+)_(valid|test)_\w+@\d+")

_TRAILING = (
    *("dtype", "vector_bytes", "served_bytes", "unreachable_fraction", f"popular_{VALID}", f"popular_{TEST}"),
    *("optimization", "settings", "data", "curve", "cell", "message"),
)
_OPTIONAL_COLUMNS = ("data_version", "launched_at", "width_budget", "byte_budget", "budget_dtypes")
_NON_CURVE_KEYS = ("dataset", "dataset.path", "dataset.split_seed", "model")

Row = dict[str, Any]


def get_curve_settings(record: Record, version: DatasetVersion) -> dict[str, str]:
    """Return the formatted settings that distinguish the curve of `record` from the default curve on `version`."""
    config = reset_inactive_settings(record.config, record.data)
    settings = {key: value for key, value in get_non_default_settings(config).items() if key not in _NON_CURVE_KEYS}
    settings |= {f"{group}._code_": code for group, code in config.code_digests.items()}
    settings |= version.variant if version.is_current else {"data": version.digest}
    return parse_settings(to_overrides(settings))


def parse_settings(overrides: Iterable[str]) -> dict[str, str]:
    """Return the `KEY=VALUE` strings in `overrides` by key, with 1.0 as 1. Raise `ValueError` for any other string."""
    return {
        key: re.sub(r"^(-?\d+)\.0+$", r"\1", value) for key, value in (override.split("=", 1) for override in overrides)
    }


def get_launch_time(record: Record, launched: Mapping[str, Mapping[str, datetime]]) -> float:
    """Return the Unix time at which `record` was trained or its user code was last launched, whichever is later.

    `launched` is the result of `Study.read_launch_times`.
    """
    code_times = launched.get(record.config.code_version, {}).values()
    return max((time.timestamp() for time in (record.trained_at, *code_times) if time), default=0)


def compute_served_bytes(record: Record) -> int:
    """Return the bytes needed to serve `record`: a vector per node, or NeuMF's two and its first layer."""
    footprint, nodes = record.config.model.footprint, record.data.users + record.data.items
    return record.vector_bytes * (footprint.tables * nodes + 2 * footprint.hidden if footprint.hidden else nodes)


def build_result_rows(study: Study, records: Sequence[Record], versions: Mapping[str, DatasetVersion]) -> list[Row]:
    """Return a row for each of the `records` of `study`, all with the same columns. `versions` is by source digest."""
    settings, launched = [record.settings for record in records], study.read_launch_times()
    searches = {source: SearchState.read(study.get_search_path(source)) for source in versions}
    first_records = {record.curve: record for record in reversed(records)}
    curve_settings = {
        curve: _format_settings(get_curve_settings(first, versions[first.data.source]))
        for curve, first in first_records.items()
    }
    table, optional_columns = [], dict[str, object]()
    for record, record_settings in zip(records, settings, strict=True):
        version = versions[record.data.source]
        optional: Row = {"data_version": version.qualifier} if version.qualifier else {}
        if record.config.code_digests:
            optional["launched_at"] = get_launch_time(record, launched)
        if search := searches[version.source]:
            optional["width_budget"] = search.max_dim
            if search.max_bytes:
                optional["byte_budget"] = search.max_bytes
            if search.dtypes != ("float32",):
                optional["budget_dtypes"] = " ".join(search.dtypes)
            if search.has_same_test(record):
                optional |= _get_baseline_columns(search)
        values = record_settings | dict(record) | record.metrics | record.diagnostics | optional
        values |= {f"popular_{key}": score for key, score in record.popular.items()}
        values |= {
            "dataset": version.name,
            "model": record.model,
            "loss": record.loss,
            "settings": curve_settings[record.curve],
        }
        values |= {"dim": record.dim, "dtype": record.dtype, "vector_bytes": record.vector_bytes}
        values |= {"served_bytes": compute_served_bytes(record)}
        table.append(values | {"data": record.data.fingerprint, "cell": record.id})
        optional_columns |= optional
    metrics = dict.fromkeys(key for record in records for key in record.metrics)
    popular = dict.fromkeys(f"popular_{key}" for record in records for key in record.popular)
    diagnostics = dict.fromkeys(key for record in records for key in record.diagnostics)
    columns = dict.fromkeys(
        [*LEADING, *find_differing_keys(settings), *metrics, *diagnostics, *popular, *optional_columns, *_TRAILING]
    )
    return [{column: values.get(column) for column in columns} for values in table]


def write_results(path: Path, contents: StudyContents, versions: Mapping[str, DatasetVersion]) -> Path | None:
    """Write the table of `contents` to `path`, keeping any columns that the user added.

    Returns None, or the path to which the old file was moved because it had edits that cannot be kept.
    """
    table = build_result_rows(Study(path.parent), contents.records, versions)
    columns = list(table[0]) if table else [*LEADING, *_TRAILING]
    table += [_build_unreadable_row(cell, table, columns) for cell in contents.unreadable]
    generated_columns = {
        *columns,
        *_OPTIONAL_COLUMNS,
        "protocol.top_k",
        *(key for record in contents.records for key in record.settings),
    }
    user_columns, is_preserved = _read_user_columns(path, generated_columns, {row["cell"] for row in table})
    backup_path = None
    if not is_preserved:
        backup_paths = (path.with_stem(f"{path.stem}-edited-{n}") for n in itertools.count(1))
        path.rename(backup_path := next(candidate for candidate in backup_paths if not candidate.exists()))
    for name, values in user_columns.items():
        for row in table:
            row[name] = Verbatim(values.get(row["cell"], ""))
    write_csv(path, table, [*columns, *map(Verbatim, user_columns)])
    return backup_path


def _get_baseline_columns(search: SearchState) -> Row:
    """Return every metric of the baselines and the teacher of `search`."""
    return {
        f"baseline_{name}_{key}": score
        for name, baseline in search.results.items()
        for key, score in baseline.metrics.items()
    }


def _format_settings(settings: Mapping[str, str]) -> str:
    return " ".join(
        shlex.quote(override) if re.search(r"""[\s'"\\]""", override) else override
        for override in to_overrides(settings)
    )


def _build_unreadable_row(cell: UnreadableCell, table: Sequence[Row], columns: Sequence[str]) -> Row:
    """Return a row for `cell` from its id and from the rows of its curve in `table`."""
    id_fields = parts.groupdict() if (parts := CELL_ID.fullmatch(cell.id)) else {}
    sibling = next((row for row in table if row["cell"][-16:] == cell.id[-16:]), {"dataset": "unknown"})
    curve_columns = ("dataset", "loss", "settings", "data", "data_version", "curve")
    shared = {key: value for key, value in sibling.items() if "." in key or key in curve_columns}
    values = shared | id_fields | {"status": "incomplete", "cell": cell.id, "message": cell.reason}
    return {column: values.get(column) for column in columns}


def _read_user_columns(
    path: Path, generated_columns: set[str], cells: set[str]
) -> tuple[dict[str, dict[str, str]], bool]:
    """Return the values of the user's columns in `path`, by column and cell id, and whether they cover every edit."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            header, *lines = list(csv.reader(file)) or [["cell"]]
    except FileNotFoundError:
        return {}, True
    except (UnicodeError, csv.Error):
        return {}, False
    if "cell" not in header:
        return {}, False
    generated_columns = generated_columns | {*filter(_BASELINE_COLUMN.fullmatch, header)}
    user_columns: dict[str, dict[str, str]] = {name: {} for name in header if name and name not in generated_columns}
    is_preserved = len({*header}) == len(header)
    for line in filter(any, lines):
        cell = dict(zip(header, line, strict=False)).get("cell", "")
        for name, value in itertools.zip_longest(header, line, fillvalue=""):
            if value and name in user_columns and cell in cells:
                is_preserved &= user_columns[name].setdefault(cell, value) == value
            elif value and not (name in generated_columns and cell):
                is_preserved = False
    return user_columns, is_preserved

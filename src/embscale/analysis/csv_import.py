"""Curves from a CSV of results: a study's own, the published one, or any tool's."""

import io
import math
import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from embscale.analysis.curves import COSTS, UNREACHABLE, CellResult, Curve, assign_variants
from embscale.data.reading.names import normalize_name
from embscale.data.reading.sniff import sniff_dialect
from embscale.data.reading.text import open_text, read_head
from embscale.runtime.errors import UserError
from embscale.runtime.files import FORMULA_PATTERNS
from embscale.runtime.quantization import DTYPES
from embscale.study.record import FIT, TEST
from embscale.study.results import parse_settings
from embscale.study.searched import BaselineResult, SearchState

MAX_BYTES = 2**26
REQUIRED = ("dataset", "model", "dim", "seed", TEST)

_OPTIONAL_MEASURES = (*COSTS, "best_epoch", "effective_rank", UNREACHABLE, *FIT)
_KNOWN_COLUMNS = (
    *(*REQUIRED, *_OPTIONAL_MEASURES, "loss", "settings", "status", "stop_reason", "split_seed", "epochs", "curve"),
    *("cell", "data_version", "launched_at", "width_budget", "byte_budget", "budget_dtypes"),
)
_ALIASES = {normalize_name(name): name for name in _KNOWN_COLUMNS} | {"datasetsplitseed": "split_seed"}
_FALLBACK_COLUMNS = {
    "dim": ("embeddingdim", "embeddingsize", "modeldim", "dimension", "width"),
    TEST: ("ndcg20",),
    "status": ("state",),
}
_METRIC = re.compile(r"(test|valid|val|validation)(ndcg|recall|precision|hit|mrr|map|coverage|popularity)(?:at)?(\d+)")
_BASELINE = re.compile(r"baseline_(.+)_((?:test|valid)_[a-z]+@\d+)")
_NOT_SETTINGS = re.compile(
    r"|message|notes?|comments?|(host|node|machine|worker|[cg]pu|device).*|user|(run|job)?id|.*time|.*date|timestamp"
    r"|created(at)?|versions|(ndcg|recall|precision|hit|mrr|map)\d+"
)
_SUMMARY = re.compile(r"mean|avg|average|median|std(dev)?|stdev|sd|sem?|min|max|total|all")
_STATUSES = dict.fromkeys(("", "done", "finished", "ok", "success", "succeeded", "complete", "completed"), "done")
_STATUSES |= dict.fromkeys(("incomplete", "running", "pending", "queued"), "incomplete") | {"toolarge": "too_large"}
_BLANK = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-", "–")

Row = dict[str, str]


class ResultsTable(NamedTuple):
    """The content of a CSV of results."""

    curves: list[Curve]
    searches: dict[str, SearchState]
    """By `Curve.data`, the budget and the models with no width, if it has those columns."""
    notes: list[str]
    """Sentences on the rows and columns that were not used."""


def read_results_table(path: Path, encoding: str = "utf-8", by: Sequence[str] | None = None) -> ResultsTable:
    """Read the CSV at `path`, in `encoding`.

    `by` names further columns that are settings. If it is None, a column that may be a setting raises UserError.
    """
    all_rows = _read_rows(path, encoding)
    header = [column for column in all_rows[0] if column != "@"]
    rows = [row for row in all_rows if not _SUMMARY.fullmatch(normalize_name(row["seed"]))]
    keys = [_resolve_column(name, header, path) for name in by or ()]
    # BPR and bpr are one model, and 0.001 and 1E-03 one setting, under the most common spelling.
    normalizers = dict.fromkeys(("dataset", "model"), _fold_case) | dict.fromkeys(keys, _normalize_number)
    for column, normalize in normalizers.items():
        spellings = {normalize(name): name for name, _ in reversed(Counter(row[column] for row in rows).most_common())}
        for row in rows:
            row[column] = spellings[normalize(row[column])]
    others = [key for key in header if key not in (*_KNOWN_COLUMNS, *keys) and not _is_score(key)]
    if "curve" in header:  # it says which rows make a curve; earlier releases have the settings in dotted columns
        keys += [key for key in others if re.match(r"(?!dataset)\w+\.\w", key) and "settings" not in header]
        others = []

    groups: dict[tuple[object, ...], list[Row]] = {}
    for row in rows:
        name = row["dataset"], row.get("data_version"), row["model"], frozenset(_parse_settings(row, keys).items())
        groups.setdefault((name, row.get("curve")), []).append(row)
    if by is None:
        _reject_possible_settings(groups.values(), others, path)
    name_counts = Counter(name for name, _ in groups)
    curves = [
        _build_curve(group, keys + ["curve"] * (name_counts[name] > 1), others) for (name, _), group in groups.items()
    ]
    search_pairs = [
        (curve.data, search)
        for curve, group in zip(curves, groups.values(), strict=True)
        for search in _iter_searches(curve, group)
    ]
    searches = dict(sorted(search_pairs, key=lambda pair: bool(pair[1].baselines)))

    notes = [f"Columns that were not used: {', '.join(unused)}."] if (unused := [*filter(None, others)]) else []
    if len(rows) < len(all_rows):
        notes.append(f"Rows whose seed is a summary such as `mean` were left out: {len(all_rows) - len(rows)}.")
    if unknown_statuses := {
        row["status"] for row in rows if normalize_name(row.get("status", "")) not in (*_STATUSES, "failed")
    }:
        notes.append(f"Rows with the status {', '.join(sorted(unknown_statuses))} count as failed.")
    return ResultsTable(assign_variants(curves), searches, notes)


def _resolve_column(name: str, header: Sequence[str], path: Path) -> str:
    """Return the column of `header` that `--by name` refers to."""
    matches = [column for column in header if normalize_name(column) == normalize_name(name)]
    if name not in header and len(matches) != 1:
        raise UserError(f"--by {name} is not a column of {path.name}, which has {', '.join(header)}")
    if (column := name if name in header else matches[0]) in REQUIRED:
        raise UserError(f"--by takes further columns that are settings: leave {name} out")
    return column


def _is_score(column: str) -> bool:
    return bool(_METRIC.fullmatch(normalize_name(column).removeprefix("popular")) or _BASELINE.fullmatch(column))


def _parse_settings(row: Row, keys: Sequence[str]) -> dict[str, str]:
    """Return the settings of `row`: its loss unless numeric, the words of its `settings`, and its values of `keys`."""
    loss, text = row.get("loss", ""), row.get("settings", "")
    settings = {} if loss.lower() in (*_BLANK, "default") or re.fullmatch(r"[\d.,eE+-]+", loss) else {"loss": loss}
    try:
        settings |= parse_settings(shlex.split(text))
    except ValueError:  # not KEY=VALUE words
        settings |= {} if text.lower() in _BLANK else {"settings": text}
    return settings | parse_settings(f"{key}={row[key]}" for key in keys if row[key] and key != "settings")


def _reject_possible_settings(groups: Iterable[Sequence[Row]], columns: Sequence[str], path: Path) -> None:
    """Raise UserError for `columns` that vary within a curve with values that recur across widths, as settings do."""
    descriptions: dict[str, str] = {}
    for rows in groups:
        for key in (key for key in columns if not _NOT_SETTINGS.fullmatch(normalize_name(key))):
            widths = Counter(value for _, value in {(row["dim"], row[key]) for row in rows})
            if len(widths) > 1 and 2 * sum(widths[row[key]] > 1 for row in rows) > len(rows):
                values = ", ".join(value or "empty" for value in sorted(widths)[:3]) + ", ..." * (len(widths) > 3)
                descriptions.setdefault(key, f"{key} ({values}) for {rows[0]['model']} on {rows[0]['dataset']}")
    if descriptions:
        raise UserError(
            f"{path.name} may hold several curves in one: its rows differ in {'; '.join(descriptions.values())}. "
            f"Name the columns that are settings, as in --by {shlex.join(descriptions)}, or pass --by alone if none is"
        )


def _build_curve(rows: Sequence[Row], keys: Sequence[str], others: Sequence[str]) -> Curve:
    """Return the curve of `rows`, whose columns `keys` are settings. `others` may explain conflicting rows."""
    cells: dict[object, tuple[Row, CellResult]] = {}
    for row, run in zip(rows, map(_parse_result, rows), strict=True):
        first, earlier = cells.setdefault((run.dim, run.replicate), (row, run))
        if earlier.status != "done":  # a retry
            cells[run.dim, run.replicate] = row, run
        elif run.status == "done" and earlier.values != run.values:
            differing = [key for key in others if key and first[key] != row[key]]
            remediation = (
                f"pass --by with the setting among {', '.join(differing)}" if differing else "give each its own seed"
            )
            raise UserError(
                f"{first['@']} and {row['@']} give different results for one dataset, model, dim and seed. "
                f"Remove one, or {remediation}"
            )
    settings, runs = _parse_settings(first := rows[0], keys), [run for _, run in cells.values()]
    latest = max(_parse_optional_numbers(row, ["launched_at"]).get("launched_at", 0) for row in rows)
    names = first["dataset"], first["model"], settings.get("loss", "default")
    return Curve(*names, {}, runs, first.get("data_version", ""), settings, latest)


def _iter_searches(curve: Curve, rows: Sequence[Row]) -> Iterator[SearchState]:
    """Yield the state of `choose` in each of the `rows` of `curve`. Only rows with the searched test have baselines."""
    columns = {column: match.groups() for column in rows[0] if (match := _BASELINE.fullmatch(column))}
    for row in rows:
        scores: dict[str, dict[str, float]] = {}
        for column, score in _parse_optional_numbers(row, columns).items():
            scores.setdefault(columns[column][0], {})[columns[column][1]] = score
        baselines = {
            name: BaselineResult(settings={}, test=s[TEST], metrics=s) for name, s in scores.items() if TEST in s
        }
        limits = _parse_optional_numbers(row, ["width_budget", "byte_budget"])
        max_dim, max_bytes = (int(limits.get(key, 0)) or None for key in ("width_budget", "byte_budget"))
        dtypes = tuple(dtype for dtype in DTYPES if dtype in row.get("budget_dtypes", "").split())
        if max_dim or max_bytes or baselines:
            yield SearchState(
                fingerprint=_parse_seeds(row)[1],
                seed=0,
                max_dim=max_dim,
                max_bytes=max_bytes,
                dtypes=dtypes or (DTYPES if max_bytes else ("float32",)),
                has_refit=curve.is_refitted,
                teacher=baselines.pop("teacher", None),
                baselines=baselines,
            )


def _read_rows(path: Path, encoding: str) -> list[Row]:
    """Return the rows of the file at `path`, each with its location under the key `@`."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path.name} is over the limit of {MAX_BYTES >> 20} MiB for a table of results")
    sniffed = sniff_dialect(
        read_head(path, encoding, "--encoding"), None, True, lambda row: len({*_map_columns(row)} & {*REQUIRED}) > 2
    )
    if not sniffed or sniffed[1] is None:
        raise UserError(f"{path.name} needs a header with the columns {', '.join(REQUIRED)}")
    dialect, header_row = sniffed[0].dialect, sniffed[0].lines[sniffed[1]]
    header = _map_columns(header_row.fields)
    for name in (*REQUIRED, *filter(None, header)):
        if header.count(name) != 1:
            problem = "several columns for" if name in header else "no column"
            raise UserError(f"{path.name} has {problem} {name}; its columns are {', '.join(header_row.fields)}")
    with open_text(path, encoding) as file:
        reader, rows = dialect.create_reader(io.StringIO(dialect.normalize_text(file.read()))), []
    for raw in reader:
        fields = [_strip_formula_escape(field.strip()) for field in raw]
        location = f"line {reader.line_num} of {path.name}"
        if reader.line_num <= header_row.end or sum(map(bool, fields)) < 2 or fields == header_row.fields:
            continue
        if any(fields[len(header) :]):
            raise UserError(
                f"{location} has more values than the header: put quotes around those that hold a separator"
            )
        row = dict.fromkeys(header, "") | dict(zip(header, fields, strict=False)) | {"@": location}
        if blank := [name for name in REQUIRED[:4] if not row[name]]:
            raise UserError(f"{location} has no {blank[0]}: fill it in, or remove the line")
        rows.append(row)
    if not rows:
        raise UserError(f"{path.name} has a header but no rows")
    return rows


def _strip_formula_escape(field: str) -> str:
    """Return `field` without the apostrophe that keeps a spreadsheet from evaluating it."""
    return field[1:] if field[:1] == "'" and re.match(FORMULA_PATTERNS[0], field[1:]) else field


def _fold_case(value: str) -> str:
    return unicodedata.normalize("NFKC", value).casefold().rstrip(".")


def _normalize_number(value: str) -> str:
    with suppress(ArithmeticError):
        return str(Decimal(value).normalize())
    return value


def _map_columns(columns: Sequence[str]) -> list[str]:
    """Return the canonical names of `columns`. A fallback name applies only if the canonical one is absent."""
    names, keys = [_map_column(column) for column in columns], [normalize_name(column) for column in columns]
    for name, others in _FALLBACK_COLUMNS.items():
        by_part = name == TEST and {"split", "phase", "part", "stage", "set"} & {*keys}  # then not all rows are tests
        if name not in names and not by_part:
            names = [name if key in others else current for key, current in zip(keys, names, strict=True)]
    return names


def _map_column(column: str) -> str:
    key = normalize_name(column)
    if metric := _METRIC.fullmatch(key.removeprefix("popular")):
        part = "test" if metric[1] == "test" else "valid"
        return "popular_" * key.startswith("popular") + f"{part}_{metric[2]}@{metric[3]}"
    return _ALIASES.get(key, column)


def _parse_result(row: Row) -> CellResult:
    """Return the cell in `row`, which has failed if it lacks a test score."""
    values = {
        key: _parse_number(row, key)
        for key in row
        if _METRIC.fullmatch(normalize_name(key)) and row[key].lower() not in _BLANK
    }
    values |= _parse_optional_numbers(row, _OPTIONAL_MEASURES)
    scores = _parse_optional_numbers(row, (key for key in row if key.startswith("popular_") and _is_score(key)))
    popular = {column.removeprefix("popular_"): score for column, score in scores.items()}
    dim = re.sub(r"[.,]0{1,2}$", "", row["dim"])
    if not re.fullmatch(r"[1-9](\d*|\d{0,2}([,.'’\s]\d{3})+)", dim):
        raise UserError(f"{row['@']}: dim {row['dim']!r} is not a positive whole number")
    status = _STATUSES.get(normalize_name(row.get("status", "")), "failed")
    status = "failed" if status == "done" and TEST not in values else status
    width, seeds, reason = int(re.sub(r"\D", "", dim)), _parse_seeds(row), row.get("stop_reason") or None
    return CellResult(width, seeds, status, values, reason, popular, split=seeds[1], id=row.get("cell") or None)


def _parse_seeds(row: Row) -> tuple[str, ...]:
    return tuple(re.sub(r"[.,]0+$", "", row.get(key, "")) for key in ("seed", "split_seed"))


def _parse_optional_numbers(row: Row, keys: Iterable[str]) -> dict[str, float]:
    """Return the values of `row` under `keys` that are numbers, skipping the others."""
    numbers = {}
    for key in filter(row.get, keys):
        with suppress(UserError):
            numbers[key] = _parse_number(row, key)
    return numbers


def _parse_number(row: Row, key: str) -> float:
    """Return the column `key` of `row` as a number. It may have digit groups, a decimal comma or a percent sign."""
    text = re.sub(r"[\s'’]", "", row[key])
    if len(marks := re.findall(r"[.,]", text)) > 1:  # thousands, and perhaps then decimals
        text = text.replace(marks[0], "")
    try:
        value = float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UserError(f"{row['@']}: {key} {row[key]!r} is not a number of 0 or more. Leave it empty for a failed run")
    return value

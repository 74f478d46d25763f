"""The readers of an outside model's vectors and lists, which map its ids to the indices of a study's dataset."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from embscale.config.section import validate_settings
from embscale.data.dataset import Dataset
from embscale.data.later_input import read_ids
from embscale.data.reading.columns import RawTable
from embscale.data.reading.files import read_files
from embscale.data.reading.names import find_matching_columns
from embscale.data.settings import TEXT_SETTINGS, ReadSettings
from embscale.data.sources import locate_files
from embscale.data.stored import load_original_ids
from embscale.data.values import broadcast_to_rows, cast_numbers, encode_column, encode_ids
from embscale.runtime.errors import UserError
from embscale.serving.ids import IdIndex, convert_to_ids

LIST_SETTINGS = ("user", "item", "rating", "header", "member", *TEXT_SETTINGS)
"""The dataset settings that apply to a file of lists. `rating` names its rank column."""
_RANK_NAMES = ("rank", "position", "score")
_ID_SUFFIXES = (".json", ".npy", ".txt", ".csv", ".parquet")


@dataclass(frozen=True)
class ExternalVectors:
    """An outside model's float32 vectors, with a row per user and item of the dataset. A missing row is NaN."""

    users: np.ndarray
    items: np.ndarray
    dtype: np.dtype
    """The type that the item vectors were stored in."""
    unknown_item_count: int
    """The number of the model's items that the dataset lacks."""


@dataclass(frozen=True)
class ExternalLists:
    """The rows of an outside model's lists, sorted by user and then rank. An item that the dataset lacks is -1."""

    users: np.ndarray
    items: np.ndarray


def read_vectors(directory: Path, data: Dataset) -> ExternalVectors:
    """Read users.npy, items.npy and their id lists from `directory`, in the index order of `data`."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory with users.npy, items.npy, user_ids.json and item_ids.json")
    users, items = (_read_table(directory / f"{role}s.npy") for role in ("user", "item"))
    if users.shape[1] != items.shape[1]:
        raise UserError(f"users.npy has width {users.shape[1]:,} and items.npy {items.shape[1]:,}: they must be equal")
    (user_table, _), (item_table, unknown_count) = (
        _reorder_rows(table, directory, role, data) for role, table in (("user", users), ("item", items))
    )
    magnitudes = [float(np.nanmax(np.abs(table))) for table in (user_table, item_table)]
    if magnitudes[0] * magnitudes[1] * users.shape[1] > float(np.finfo(np.float32).max):
        raise UserError(f"the dot products of the vectors in {directory} can overflow float32: scale the vectors down")
    return ExternalVectors(user_table, item_table, items.dtype, unknown_count)


def read_lists(source: Any, data: Dataset, settings: Mapping[str, Any]) -> ExternalLists:
    """Read `source`, a path or a DataFrame of users, ranks and items, for `data`. See `LIST_SETTINGS` for `settings`.

    Ranks only order a user's rows, so they can start at 0 or have gaps. A `score` column can replace them.
    """
    name = source.name if isinstance(source, Path) else "the DataFrame"
    with tempfile.TemporaryDirectory() as directory:
        path = source if isinstance(source, Path) else _write_frame(source, Path(directory, name))
        raw = _read_list_table(path, settings, Path(directory))
    rank_name = raw.layout.names[raw.layout.positions["rating"]]
    (users, user_ids, _), (items, item_ids, _) = (encode_ids(raw.table[role], role) for role in ("user", "item"))
    codes, texts = encode_column(raw.table["rating"])
    ranks = broadcast_to_rows(cast_numbers(texts, booleans=False), codes, np.nan)
    is_filled = (users >= 0) | (items >= 0) | (codes >= 0)

    def describe_row(row: int) -> str:
        return ", ".join(f"{key}={raw.table[role][row].as_py() or ''!r}" for role, key in column_names.items())

    column_names = {"user": "user", "rating": rank_name, "item": "item"}
    is_score = "score" in rank_name.casefold()
    is_valid = np.isfinite(ranks) if is_score else (ranks >= 0) & (np.floor(ranks) == ranks) & np.isfinite(ranks)
    if len(invalid := np.flatnonzero(is_filled & ~(is_valid & (users >= 0) & (items >= 0)))):
        expected = "a finite number" if is_score else "an integer from 0"
        raise UserError(
            f"{name} has the row {describe_row(invalid[0])}; each needs a user, an item and a {rank_name} that "
            f"is {expected}"
        )
    user_indices, item_indices = (
        _match_ids(ids.to_pylist(), role, data, name) for role, ids in (("user", user_ids), ("item", item_ids))
    )
    rows = np.flatnonzero(is_filled)
    rows = rows[user_indices[users[rows]] >= 0]
    users, items, ranks = user_indices[users[rows]], item_indices[items[rows]], ranks[rows]
    order = np.lexsort([-ranks if is_score else ranks, users])
    rows, users, items, ranks = rows[order], users[order], items[order], ranks[order]
    if not is_score and len(tied := np.flatnonzero((np.diff(users) == 0) & (np.diff(ranks) == 0))):
        raise UserError(
            f"{name} has a duplicate {rank_name} in the rows {describe_row(rows[tied[0]])} and "
            f"{describe_row(rows[tied[0] + 1])}: give each item of a user its own rank"
        )
    keys = users << 32 | items
    if len(repeated := (ordered := np.sort(keys[items >= 0]))[1:][np.diff(ordered) == 0]):
        first, second = map(describe_row, rows[keys == repeated[0]][:2])
        raise UserError(f"{name} lists an item twice for one user, in the rows {first} and {second}")
    return ExternalLists(users, items)


def _write_frame(data: Any, path: Path) -> Path:
    from embscale.data.frames import convert_to_frame  # pandas is slow to import

    frame = convert_to_frame(data)
    frame.astype(dict.fromkeys(frame.columns[frame.dtypes == "object"], "string")).to_parquet(path)
    return path


def _read_list_table(path: Path, settings: Mapping[str, Any], temporary_directory: Path) -> RawTable:
    """Return the rows of `path` as text, with the ranks in the role `rating`."""
    if not path.exists():
        raise UserError(f"{path} does not exist: --lists takes a table with the columns user, rank and item")

    def read_table(**defaults: Any) -> RawTable:
        # With `min_rating` the reader requires the rating column and looks for no labels. It applies no filter itself.
        config = validate_settings(ReadSettings, {**defaults, **settings, "path": str(path)}, "dataset")
        parts = read_files(locate_files(config)[1], config, temporary_directory)[0]
        if "all" not in parts:
            raise UserError(f"{path} is a split: --lists takes one table with the columns user, rank and item")
        return parts["all"]

    with suppress(UserError):  # an error other than a missing `rank` column is raised again below
        return read_table(rating="rank", min_rating=0)
    layout = read_table().layout
    if not (name := next((name for name in _RANK_NAMES if find_matching_columns(layout.names, "", name)), None)):
        actual = f"its columns are {', '.join(layout.names[:30])}" if layout.has_header else "it has no header"
        raise UserError(f"{path.name} needs a header with user, rank and item; {actual}")
    return read_table(rating=name, min_rating=0)


def _load_array(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. For a model that is not a dot product, pass --lists") from None
    except (ValueError, EOFError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise UserError(
                f"{path} contains pickled objects, such as ragged rows or pandas strings, which are not loaded. Save "
                "vectors as a rectangular array of numbers, and ids as a JSON list"
            ) from None
        raise UserError(f"{path} is truncated or was not written by numpy.save ({error})") from None


def _read_table(path: Path) -> np.ndarray:
    table = _load_array(path)
    if table.ndim != 2 or not table.size or table.dtype.kind not in "fiu":
        raise UserError(
            f"{path} must be a non-empty 2-D array of real numbers; got shape {table.shape} and dtype {table.dtype}"
        )
    return table


def _reorder_rows(table: np.ndarray, directory: Path, role: str, data: Dataset) -> tuple[np.ndarray, int]:
    """Return `table` in float32 in the order of the `role` indices of `data`, and the number of its other rows."""
    paths = [directory / f"{role}_ids{suffix}" for suffix in _ID_SUFFIXES]
    if not (path := next(filter(Path.exists, paths), None)):
        raise UserError(f"{paths[0]} does not exist: save the id of each row of {role}s.npy there, as a JSON list")
    ids = _read_id_list(path, role, data)
    if len(ids) != len(table):
        raise UserError(f"{path.name} has {len(ids):,} ids and {role}s.npy {len(table):,} rows: each row needs one id")
    indices = _match_ids(ids, role, data, path.name)
    for labels in (np.array(ids, object), indices):  # two spellings, such as 7 and 7.0, can have one index
        first_rows: dict[object, int] = {}
        for row, label in enumerate(labels.tolist()):
            if label != -1 and first_rows.setdefault(label, row) != row:
                raise UserError(f"{path.name} has the duplicate id {ids[row]!r}: each row needs a distinct id")
    with np.errstate(over="ignore"):
        values = table.astype(np.float32)
    if len(invalid := np.flatnonzero(~np.isfinite(values).all(1))):
        raise UserError(
            f"{role}s.npy is not finite in float32 in {len(invalid):,} of its rows, such as that of {role} "
            f"{ids[invalid[0]]!r}: remove those rows and their ids, or train the model again"
        )
    reordered = np.full((data.n_users if role == "user" else data.n_items, table.shape[1]), np.nan, np.float32)
    reordered[indices[indices >= 0]] = values[indices >= 0]
    return reordered, int(np.count_nonzero(indices < 0))


def _read_id_list(path: Path, role: str, data: Dataset) -> list[str]:
    if path.suffix not in (".json", ".npy"):
        return read_ids(path, role, None, set(load_original_ids(data, role).to_pylist()))
    try:
        values = _load_array(path).tolist() if path.suffix == ".npy" else json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(values, list) or not {*map(type, values)} <= {str, int, float, bytes}:
        raise UserError(f"{path} must be a flat list of strings or integers, with the id of each row of {role}s.npy")
    return convert_to_ids(values)


def _match_ids(ids: Sequence[str], role: str, data: Dataset, source: str) -> np.ndarray:
    """Return the index in `data` of each of the `role` `ids` from the file `source`, or -1 for an unknown one.

    Raise a `UserError` if the ids seem to be in another format: if leading zeros were lost, or if fewer than half of
    the shorter of the two id lists match.
    """
    index = IdIndex(load_original_ids(data, role).to_pylist(), role)
    indices = index.find_rows(index.normalize_ids(ids))
    if not (unknown := [ids[row] for row in np.flatnonzero(indices < 0).tolist()]):
        return indices
    padded = {text.lstrip("0") or "0": text for text in index.ids if text.startswith("0")}
    if len(stripped := [text for text in unknown if text in padded]) > len(unknown) / 2:
        raise UserError(
            f"the {role} ids of {source} have lost their leading zeros: {stripped[0]!r} is {padded[stripped[0]]!r} in "
            "the study. Read the split's ids as text, in pandas with dtype=str"
        )
    if (count := len(ids) - len(unknown)) < min(len(ids), len(index)) / 2:
        raise UserError(
            f"only {count:,} of the {len(ids):,} {role} ids of {source} are in the study. It has ids such as "
            f"{_format_examples(unknown)}, and the study {_format_examples(index.ids)}. Use the original ids, as "
            "`embscale split` writes them, and check that users and items are not swapped"
        )
    return indices


def _format_examples(ids: Sequence[str]) -> str:
    return ", ".join(repr(text[:40]) for text in ids[:3])

"""The on-disk form of a split dataset: a directory of arrays that any number of processes can memory-map."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from embscale.data.dataset import Dataset, DatasetStats
from embscale.runtime.csr import Pairs
from embscale.runtime.events import Events
from embscale.runtime.files import open_atomically, write_text

if TYPE_CHECKING:
    import pyarrow as pa

STATS_FILE = "account.json"
"""The file of statistics. It is written last, so it marks the directory as complete."""


def save_dataset(data: Dataset, directory: Path, durable: bool = True) -> None:
    """Write `data` into `directory`, replacing any dataset there. With `durable`, the arrays are synced to disk."""
    parts = {"train": data.train, "valid": data.valid, "test": data.test}
    arrays: dict[str, np.ndarray] = {} if data.noisy is None else {"noisy": data.noisy}
    for name, pairs in (parts | {"unplaced": data.cold_start, "excluded": data.excluded}).items():
        if pairs is not None:
            arrays |= {f"{name}_offsets": pairs.offsets, f"{name}_items": pairs.items}
    for part, columns in data.stats.event_columns.items():
        arrays |= {f"{part}_event_{column}": getattr(data.get_rows(part), column) for column in columns}
    for role, (offsets, text) in data.original_ids.items():
        arrays |= {f"{role}_id_offsets": offsets, f"{role}_id_bytes": text}
    directory.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        with open_atomically(directory / f"{name}.npy", durable) as file:
            np.save(file, array)
    write_text(directory / STATS_FILE, data.stats.model_dump_json())
    for path in directory.glob("*.npy"):
        if path.stem not in arrays:
            path.unlink()


def open_dataset(directory: Path) -> Dataset | None:
    """Memory-map the dataset in `directory`. Return None if it is missing or truncated."""

    def load_array(name: str) -> np.ndarray:
        return np.asarray(np.load(directory / f"{name}.npy", mmap_mode="c"))

    def load_pairs(name: str) -> Pairs:
        return Pairs(load_array(f"{name}_offsets"), load_array(f"{name}_items"))

    with suppress(OSError, ValueError, EOFError):
        stats = DatasetStats.model_validate_json((directory / STATS_FILE).read_bytes())
        roles = ("user", "item", "excluded_user") if stats.excluded_digest else ("user", "item")
        train, valid, test = map(load_pairs, stats.split)
        rows = {
            part: Events(**{column: load_array(f"{part}_event_{column}") for column in columns}, repeats=stats.repeats)
            for part, columns in stats.event_columns.items()
        }
        return Dataset(
            stats.users,
            stats.items,
            train,
            valid,
            test,
            noisy=load_array("noisy") if (directory / "noisy.npy").exists() else None,
            stats=stats,
            directory=directory,
            cold_start=load_pairs("unplaced") if (directory / "unplaced_items.npy").exists() else None,
            excluded=load_pairs("excluded") if stats.excluded_digest else None,
            original_ids={role: (load_array(f"{role}_id_offsets"), load_array(f"{role}_id_bytes")) for role in roles},
            events=rows.pop("train", None),
            held_out=rows,
        )
    return None


def has_same_metadata(first: Dataset, second: Dataset) -> bool:
    """Return whether two datasets agree in what the fingerprint omits: schema, latest time, events and exclusions."""
    keys = {"input_schema", "latest_time", "times_digest", "excluded_digest", "event_columns", "repeat_fraction"}
    return first.stats.model_dump(include=keys) == second.stats.model_dump(include=keys)


def load_original_ids(data: Dataset, role: str) -> "pa.Array":
    """Return the ids of `role` (`user`, `item` or `excluded_user`) as an Arrow string array, in index order."""
    import pyarrow as pa  # slow to import

    offsets, text = data.original_ids[role]
    array_type = pa.StringArray if offsets.dtype == np.int32 else pa.LargeStringArray
    return array_type.from_buffers(len(offsets) - 1, pa.py_buffer(offsets), pa.py_buffer(text))

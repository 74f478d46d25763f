"""The construction of a split dataset, in memory, from files or from the synthetic generator."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from embscale.data.checks import check_item_overlap
from embscale.data.dataset import Dataset, DatasetStats
from embscale.data.event_types import convert_to_type_indices, select_type_names
from embscale.data.interactions import PARTS, InteractionTable, find_group_starts
from embscale.data.reading.files import read_files
from embscale.data.reading.parts import FileSelection
from embscale.data.settings import COLUMN_SETTINGS, TEXT_SETTINGS, ReadSettings, reject_settings
from embscale.data.split import TEST, TRAIN, VALID, assign_parts, is_chronological
from embscale.data.synthetic import generate_interactions
from embscale.data.times import convert_to_elapsed_times
from embscale.runtime.errors import UserError
from embscale.runtime.events import Events

_EVENT_COLUMNS = ("offsets", "items", "times", "types")


def prepare_dataset(name: str, files: FileSelection, config: ReadSettings, temporary_directory: Path) -> Dataset:
    """Read, filter and split `files` into the dataset `name`, unpacking them in `temporary_directory`.

    A later input, for which `config` has a schema, is not split: all its pairs are training pairs.
    """
    table, has_split = _read_interactions(name, files, config, temporary_directory)
    table.deduplicate_and_filter(config)
    n_users, n_items, pair_count = (
        len(table.user_ids),
        len(table.item_ids),
        int(find_group_starts(table.users, table.items).sum()),
    )
    ids = {"user": _get_buffers(table.user_ids), "item": _get_buffers(table.item_ids)}
    digest = hashlib.sha256(f"{config.split} {n_users} {n_items} {pair_count}{' repeats' * config.repeats}".encode())
    _update_digest(digest, *ids["user"], *ids["item"], table.users, table.items)
    # Stored cell ids of a predefined split do not cover its times.
    columns = ("part", "time", "type") if config.uses_times or config.repeats or config.target else ("part",)
    _update_digest(digest, *(table.extras[key] for key in columns if key in table.extras))
    source = digest.hexdigest()[:16]

    excluded, excluded_digest = None, hashlib.sha256()
    if result := table.build_excluded():
        excluded, ids["excluded_user"] = result[0], _get_buffers(result[1])
        _update_digest(excluded_digest, excluded.offsets, excluded.items, *ids["excluded_user"])

    parts = np.full(len(table.users), TRAIN, np.int8) if config.input_schema else assign_parts(table, config)
    table.extras["part"] = parts
    is_predefined = has_split and not config.resplit
    if config.split == "cutoff" or is_predefined:
        is_ranked = table.is_target | (parts == TRAIN)
        check_item_overlap(name, table.items[is_ranked], parts[is_ranked], config)
    _update_digest(digest, parts)
    is_trained = np.zeros(n_users, bool)
    is_trained[table.users[parts == TRAIN]] = True
    cold_start = None if is_trained.all() else table.build_pairs(~is_trained[table.users])
    uses_times = "time" in table.extras and (config.uses_times or (is_predefined and is_chronological(table)))
    times_digest = hashlib.sha256(table.extras["time"].tobytes()) if uses_times and "time" not in columns else None
    rows = _build_rows(table, config, uses_times, has_cold_start=cold_start is not None)
    table.filter_rows(is_trained[table.users], "user has no training pair")

    parts = table.extras["part"]
    train = table.build_pairs(parts == TRAIN)
    valid, test = (table.build_pairs(table.is_target & (parts == part)) for part in (VALID, TEST))
    stats = DatasetStats(
        fingerprint=digest.hexdigest()[:16],
        source=source,
        users=n_users,
        items=n_items,
        rows=table.rows,
        interactions=pair_count,
        split={"train": len(train), "valid": len(valid), "test": len(test)},
        evaluated_users={"valid": int(np.count_nonzero(valid.counts)), "test": int(np.count_nonzero(test.counts))},
        untrained_users=int((~is_trained).sum()),
        learning_users=int(np.count_nonzero(is_trained & (train.counts < n_items))),
        has_time=table.time.format is not None,
        time_column=table.time.column,
        time_error=table.time.error,
        latest_time=table.time.latest,
        has_split=has_split,
        repeats=config.repeats,
        repeat_fraction=table.repeat_fraction,
        event_columns={part: [key for key in _EVENT_COLUMNS if getattr(rows[part], key) is not None] for part in rows},
        dropped=table.dropped,
        times_digest=times_digest.hexdigest()[:16] if times_digest else None,
        excluded_digest=excluded_digest.hexdigest()[:16] if excluded else None,
        input_schema=table.schema,
        notes=table.notes,
    )
    noisy = table.extras["noisy"][parts == TRAIN] if "noisy" in table.extras else None
    return Dataset(
        n_users,
        n_items,
        train,
        valid,
        test,
        noisy,
        name,
        stats,
        cold_start=cold_start,
        excluded=excluded,
        original_ids=ids,
        events=rows.pop("train", None),
        held_out=rows,
    )


def _build_rows(
    table: InteractionTable, config: ReadSettings, uses_times: bool, has_cold_start: bool
) -> dict[str, Events]:
    """Return the rows of each part of `table` whose pairs omit information, and complete its schema for them."""
    parts, times, types = table.extras["part"], None, None
    if table.schema and uses_times:
        times = convert_to_elapsed_times(table.extras["time"], table.time.format)
        table.schema = table.schema.model_copy(update={"requires_time": True})
    if table.schema and table.type_names is not None:
        names = config.input_schema.event_types if config.input_schema else None
        if names is None:
            names = select_type_names(table.extras["type"][parts == TRAIN], table.type_names)
        types = convert_to_type_indices(table.extras["type"], table.type_names, names)
        table.schema = table.schema.model_copy(update={"event_types": names})
    has_events, rows = times is not None or types is not None or config.repeats, {}
    for part in PARTS if has_events else PARTS[1:] if has_cold_start else ():
        mask = parts == PARTS.index(part)
        part_times, part_types = (None if column is None else column[mask] for column in (times, types))
        rows[part] = Events.from_rows(
            table.users[mask], table.items[mask], len(table.user_ids), part_times, part_types, config.repeats
        )
    return rows


def _read_interactions(
    name: str, files: FileSelection, config: ReadSettings, temporary_directory: Path
) -> tuple[InteractionTable, bool]:
    """Return the interactions, and whether `files` are a predefined split."""
    if config.tastes:
        keys = (*COLUMN_SETTINGS, *TEXT_SETTINGS, "format", "header", "member")
        reason = "the synthetic dataset has no file, times or ratings"
        reject_settings(config, reason, *keys, verbatim_ids=False, resplit=False)
        return generate_interactions(config.tastes), False
    if config.split == "cutoff":
        reject_settings(config, "dataset.split=cutoff is deterministic", split_seed=0)
    resplit_error = UserError(f"{name} is split already, so dataset.split={config.split} needs dataset.resplit=true")
    if config.split == "cutoff" and "all" not in files.parts and not config.resplit:  # known without reading
        raise resplit_error
    parts, notes = read_files(files, config, temporary_directory)
    has_split = "all" not in parts and not config.input_schema
    as_split = has_split and not config.resplit
    if as_split and (config.split == "cutoff" or (config.split != "random" and "valid" in parts)):
        raise resplit_error
    if as_split and "valid" in parts:
        reject_settings(config, f"{name} is split already and dataset.resplit is not true", split_seed=0)
    elif as_split:
        notes.append("no valid.* file: the validation pairs are taken from the training pairs")
    table = InteractionTable.from_parts(name, parts, config, as_split)
    if config.split == "leave_one_out" and "time" not in table.extras:
        notes.append("no time column: leave_one_out holds out a random pair, not the latest")
    table.notes[:0] = notes
    return table, has_split


def _get_buffers(ids: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets and the bytes of the string array `ids`."""
    dtype = np.int64 if pa.types.is_large_string(ids.type) else np.int32
    offsets = np.frombuffer(ids.buffers()[1], dtype, len(ids) + 1) if len(ids) else np.zeros(1, dtype)
    return offsets, np.frombuffer(ids.buffers()[2] or b"", np.uint8, offsets[-1])


def _update_digest(digest: "hashlib._Hash", *arrays: np.ndarray) -> None:
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)

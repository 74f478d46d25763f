"""A dataset's rows: those that pass the filters, deduplicated, with counts of the removed rows."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from embscale.data import values
from embscale.data.checks import check_id_form, check_ids
from embscale.data.conditions import check_conditions
from embscale.data.event_types import encode_event_types
from embscale.data.filters import build_filter_masks, find_excluded_rows
from embscale.data.reading.columns import FileLayout, RawTable
from embscale.data.row_times import TimeSummary, read_times
from embscale.data.schema import IdForm, InputSchema, LabelRule
from embscale.data.settings import ReadSettings
from embscale.runtime.csr import Pairs
from embscale.runtime.randomness import create_rng

PARTS = ("train", "valid", "test")


@dataclass
class InteractionTable:
    """Rows of indices into `user_ids` and `item_ids`. A pair has several only under `repeats` or `target`."""

    users: NDArray[np.int32]
    items: NDArray[np.int32]
    user_ids: pa.Array
    item_ids: pa.Array
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    """A value per row, where known: `part` (an index into PARTS), `time`, `type` (0 for a target), `noisy`."""
    type_names: pa.Array | None = None
    """The names of the `type` codes from 1."""
    repeat_fraction: float | None = None
    rows: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    """The number of removed rows, by reason."""
    notes: list[str] = field(default_factory=list)
    time: TimeSummary = field(default_factory=TimeSummary)
    schema: InputSchema | None = None
    filtered: list[pa.Table] = field(default_factory=list)
    """The `user` and `item` of the target rows and the dislikes that filters removed, as dictionary arrays."""

    @classmethod
    def from_parts(cls, name: str, parts: dict[str, RawTable], config: ReadSettings, as_split: bool) -> Self:
        """Return the rows of `parts` that pass the row filters, with each row's part if `as_split`.

        `parts` is emptied, so that each text column is freed once it is encoded.
        """
        sizes = {part: len(rows.table) for part, rows in parts.items()}
        layout, has_time = next(iter(parts.values())).layout, all("time" in p.layout.positions for p in parts.values())
        joined = pa.concat_tables([parts.pop(part).table for part in sizes], promote_options="default")
        unused = () if has_time or config.uses_times else ("time", "clock")
        text = {role: joined[role] for role in joined.column_names if role not in unused}
        del joined
        notes: dict[str, list[str]] = {"user": [], "item": [], "time": []}
        parse_all = config.uses_times or config.repeats or (as_split and "valid" in sizes)
        times, summary = read_times(text, layout, config, notes["time"], parse_all)
        pa.default_memory_pool().release_unused()

        def encode_role(role: str) -> tuple[values.Codes, pa.Array, IdForm]:
            form = config.input_schema.id_forms.get(role) if config.input_schema else None
            encoded = values.encode_ids(text.pop(role), role, None if config.verbatim_ids else notes[role], form)
            if form and not config.is_explicit(role):
                check_id_form(name, role, encoded[1], form)
            return encoded

        with ThreadPoolExecutor() as pool:
            (users, user_ids, user_form), (items, item_ids, item_form) = pool.map(encode_role, ("user", "item"))
        pa.default_memory_pool().release_unused()
        if not config.input_schema or layout.is_guessed:
            check_ids(name, layout, users, items, user_ids, item_ids, next(iter(sizes.values())))
        self = cls(users, items, user_ids, item_ids, notes=[n for group in notes.values() for n in group], time=summary)
        if as_split:
            self.extras["part"] = np.repeat(np.array([*map(PARTS.index, sizes)], np.int8), list(sizes.values()))
        self.notes += check_conditions(text, config)
        if target := config.conditions.get("target"):
            self.extras["type"], self.type_names = encode_event_types(text.pop("target"), target)
        has_ids = (users >= 0) & (items >= 0)
        masks, labels = build_filter_masks(text, config, has_ids, self.is_target)
        if times is not None:
            self.extras["time"] = times
            masks |= {"no time": ~np.isnan(times)} if config.uses_times else {}
        self.schema = _build_schema(config, layout, labels, {"user": user_form, "item": item_form}, summary)

        kept = (users >= 0) | (items >= 0)  # an empty row is not counted
        self.rows = int(kept.sum())
        for reason, passes in ({"no user or no item": has_ids} | masks).items():
            if dropped_count := int((kept & ~passes).sum()):
                self.dropped[reason] = dropped_count
            kept &= passes
        if not kept.all():
            self._record_filtered(has_ids & find_excluded_rows(masks, self.is_target))
            self._select_rows(kept)
        return self

    @property
    def keys(self) -> NDArray[np.int64]:
        """`user << 32 | item` for each row."""
        keys = self.users.astype(np.int64)
        keys <<= 32
        keys |= self.items
        return keys

    @property
    def is_target(self) -> NDArray[np.bool_]:
        """A mask of the rows that `dataset.target` selects, which by default are all."""
        return self.extras["type"] == 0 if "type" in self.extras else np.ones(len(self.users), bool)

    def build_pairs(self, mask: NDArray[np.bool_]) -> Pairs:
        """Return the distinct pairs among the rows of `mask`. The rows must be sorted."""
        users, items = self.users[mask], self.items[mask]
        is_first = find_group_starts(users, items)
        counts = np.bincount(users[is_first], minlength=len(self.user_ids))
        return Pairs(np.append(0, np.cumsum(counts)), items[is_first])

    def filter_rows(self, kept: NDArray[np.bool_], reason: str) -> None:
        """Keep the rows of the mask `kept`, and count the others under `reason`."""
        if dropped_count := len(kept) - int(np.count_nonzero(kept)):
            self._select_rows(kept)
            self.dropped[reason] = self.dropped.get(reason, 0) + dropped_count

    def deduplicate_and_filter(self, config: ReadSettings) -> None:
        """Sort and deduplicate the rows, apply `config.sample_users` and `config.k_core`, and drop unused ids."""
        self._sort_rows()
        self._drop_duplicates(config.repeats)
        self._renumber_ids()
        if config.sample_users is not None:
            n_users = len(self.user_ids)
            is_sampled = create_rng(0, "sample_users").permutation(n_users) < config.sample_users * n_users
            self.filter_rows(is_sampled[self.users], "user not in the sample")
            sampled = self.user_ids.filter(is_sampled)
            self.filtered = [table.filter(_find_indices(table["user"], sampled) >= 0) for table in self.filtered]
        if config.k_core:
            is_first = find_group_starts(self.users, self.items)
            in_core = _find_core(self.users[is_first], self.items[is_first], config.k_core)[np.cumsum(is_first) - 1]
            self._record_filtered(~in_core & self.is_target)
            self.filter_rows(in_core, f"outside the {config.k_core}-core")
        if config.sample_users or config.k_core:
            self._renumber_ids()

    def build_excluded(self) -> tuple[Pairs, pa.Array] | None:
        """Return `Dataset.excluded` and the ids of its rows after the dataset's users, or None if it is empty."""
        if not self.filtered:
            return None
        table = pa.concat_tables(self.filtered)
        items = _find_indices(table["item"], self.item_ids)
        table, items = table.filter(items >= 0), items[items >= 0]
        users = _find_indices(table["user"], self.user_ids)
        codes, further_ids, _ = values.encode_ids(table["user"].filter(users < 0).cast(pa.large_string()), "user")
        users[users < 0] = len(self.user_ids) + codes
        keys = Pairs.from_ids(users, items, n_rows := len(self.user_ids) + len(further_ids)).keys
        kept_keys = np.append(self.keys[self.is_target], np.iinfo(np.int64).max)
        keys = keys[kept_keys[np.searchsorted(kept_keys, keys)] != keys]
        return (Pairs.from_keys(keys, n_rows), further_ids) if len(keys) else None

    def _record_filtered(self, mask: NDArray[np.bool_]) -> None:
        if mask.any():
            columns = {"user": (self.users[mask], self.user_ids), "item": (self.items[mask], self.item_ids)}
            self.filtered.append(pa.table({role: pa.DictionaryArray.from_arrays(*c) for role, c in columns.items()}))

    def _sort_rows(self) -> None:
        """Sort the rows by pair, time, type and part. Among the rows of one pair and time, a target is the last."""
        keys = self.keys
        if self.extras:
            columns = {name: self.extras[name] for name in ("part", "type", "time") if name in self.extras}
            self._select_rows(np.lexsort([*(-c if name == "type" else c for name, c in columns.items()), keys]))
        else:
            keys.sort()
            self.users, self.items = (keys >> 32).astype(np.int32), keys.astype(np.int32)

    def _drop_duplicates(self, repeats: bool) -> None:
        """Keep one of the sorted rows per pair, time and type, and set `repeat_fraction`.

        Without `repeats`, a pair keeps only the earliest target row of its earliest part. With `repeats` and no times,
        every row is kept, since a duplicate cannot be distinguished from a repeat.
        """
        has_times, is_target = "time" in self.extras, self.is_target
        columns = [self.extras[name] for name in ("time", "type") if name in self.extras]
        is_kept = find_group_starts(self.users, self.items, *columns)
        starts = find_group_starts(self.users[is_target], self.items[is_target])
        if has_times or not (self.time.column or self.time.error):
            occurrence_count = int(np.count_nonzero(is_kept & is_target)) if has_times else len(starts)
            self.repeat_fraction = (occurrence_count - int(np.count_nonzero(starts))) / max(occurrence_count, 1)
        if repeats:
            self.filter_rows(is_kept | (not has_times), "duplicate of a row with the same time")
            return
        if "part" in self.extras:
            parts, in_first_part = self.extras["part"][is_target], np.ones(len(is_target), bool)
            first_parts = np.minimum.reduceat(parts, np.flatnonzero(starts))
            in_first_part[is_target] = parts == first_parts[np.cumsum(starts) - 1]
            self.filter_rows(in_first_part, "also in an earlier part")
            is_kept, is_target = is_kept[in_first_part], is_target[in_first_part]
            starts = find_group_starts(self.users[is_target], self.items[is_target])
        is_kept[is_target] = starts
        self.filter_rows(is_kept, "repeated pair")

    def _renumber_ids(self) -> None:
        if self.type_names is not None:  # otherwise the names in filtered rows would change the digests
            is_used = np.bincount(self.extras["type"], minlength=len(self.type_names) + 1)[1:] > 0
            self.extras["type"] = np.cumsum(np.append(False, is_used), dtype=np.int32)[self.extras["type"]]
            self.type_names = self.type_names.filter(is_used)
        self.users, self.user_ids = _drop_unused_ids(self.users, self.user_ids)
        self.items, self.item_ids = _drop_unused_ids(self.items, self.item_ids)

    def _select_rows(self, index: np.ndarray) -> None:
        self.users, self.items = self.users[index], self.items[index]
        self.extras = {name: column[index] for name, column in self.extras.items()}


def find_group_starts(*columns: np.ndarray) -> NDArray[np.bool_]:
    """Return a mask of the rows that differ from the previous row in any of `columns`. The first row does."""
    starts = np.ones(len(columns[0]), bool)
    starts[1:] = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return starts


def _build_schema(
    config: ReadSettings, layout: FileLayout, labels: dict[str, LabelRule], forms: dict[str, IdForm], time: TimeSummary
) -> InputSchema:
    """Return the schema that reads a later input as this one was read."""
    names, stated = layout.names, InputSchema.from_config(config)
    roles = {"user", "item", "rating", *config.conditions, *(["time", "clock"] if time.format else [])}
    columns = {
        role: names[i] if layout.has_header and names[i].strip() and names.count(names[i]) == 1 else i
        for role, i in layout.positions.items()
        if role in roles
    }
    return InputSchema(
        settings=stated.settings | ({"time_format": time.format} if time.format else {}),
        format=layout.format,
        columns=columns,
        header=tuple(names) if layout.has_header else (),
        headerless_width=None if layout.has_header else len(names) or None,
        labels=labels if layout.format == "table" else None,
        id_forms=forms,
    )


def _find_core(users: NDArray[np.int32], items: NDArray[np.int32], k: int) -> NDArray[np.bool_]:
    """Return a mask of the largest subset of the pairs in which every user and item occurs at least `k` times."""
    in_core = np.ones(len(users), bool)
    while not (is_dense := (np.bincount(users) >= k)[users] & (np.bincount(items) >= k)[items]).all():
        in_core[in_core] = is_dense
        users, items = users[is_dense], items[is_dense]
    return in_core


def _find_indices(column: pa.ChunkedArray, ids: pa.Array) -> NDArray[np.int32]:
    """Return the index in `ids` of each value of the dictionary-encoded `column`, or -1."""
    chunks = [pc.index_in(chunk.dictionary, ids).fill_null(-1).take(chunk.indices) for chunk in column.chunks]
    return np.array(pa.chunked_array(chunks, pa.int32()).to_numpy())


def _drop_unused_ids(codes: NDArray[np.int32], ids: pa.Array) -> tuple[NDArray[np.int32], pa.Array]:
    used = np.zeros(len(ids), bool)
    used[codes] = True
    return (codes, ids) if used.all() else ((np.cumsum(used, dtype=np.int32) - 1)[codes], ids.filter(used))

"""A study's split as CSV files under the original ids, for training a model elsewhere."""

import filecmp
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from embscale.config.dataset import DatasetConfig
from embscale.data.dataset import Dataset
from embscale.data.interactions import PARTS
from embscale.data.schema import get_input_schema
from embscale.data.stored import load_original_ids
from embscale.data.times import NUMBER
from embscale.runtime.errors import UserError
from embscale.runtime.events import MAX_TYPES
from embscale.serving.output import escape_formulas


def build_split_tables(data: Dataset, config: DatasetConfig) -> dict[str, pa.Table]:
    """Return a table for each part of `data`, which was read with `config`. Its ids are dictionary-encoded.

    The columns are `user` and `item` and, if `data` has them, `time` and `event`. `train` and `valid` have every row
    that a refit for the test trains on, and `test` has only the rows that are evaluated.
    """
    schema, tables = get_input_schema(data, config), {}
    for part in PARTS:
        rows = data.get_rows(part)
        if part == "test":
            rows = rows.select_targets()
            rows = rows.filter_rows(data.test.counts[rows.users] > 0)
        columns = {
            role: pa.DictionaryArray.from_arrays(indices, load_original_ids(data, role))
            for role, indices in (("user", rows.users), ("item", rows.items))
        }
        if rows.times is not None:
            columns["time"] = _convert_times(rows.times, is_date=schema.settings.get("time_format") != NUMBER)
        if rows.types is not None:
            names = [get_target_name(config), *(schema.event_types or ()), *["other"] * MAX_TYPES]
            columns["event"] = pa.array(names).take(rows.types)
        tables[part] = pa.table(columns)
    return tables


def get_target_name(config: DatasetConfig) -> str:
    """Return the `event` of the target rows: the value in `config.target` if that names one, or else `target`."""
    condition = config.conditions["target"]
    return condition.values[0] if condition.operator == "=" and len(condition.values) == 1 else "target"


def write_split_tables(tables: dict[str, pa.Table], directory: Path, force: bool = False) -> None:
    """Write each of `tables` to PART.csv in `directory`. Unless `force`, refuse to replace a different file."""
    if directory.is_file():
        raise UserError(f"{directory} is a file, and a split needs a directory")
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".split-", dir=directory) as staging:
        paths = {Path(staging, f"{part}.csv"): directory / f"{part}.csv" for part in tables}
        for table, (staged, path) in zip(tables.values(), paths.items(), strict=True):
            _write_table(table, staged)
            if path.exists() and not force and not filecmp.cmp(staged, path, shallow=False):
                raise UserError(f"{path} exists with other rows: pass another --out, or --force to replace it")
        for staged, path in paths.items():
            staged.replace(path)


def _write_table(table: pa.Table, path: Path) -> None:
    texts = []
    for index, name in enumerate(table.column_names):
        if name != "time":
            column = table[name].combine_chunks().dictionary_encode()
            texts.append(escape_formulas(column.dictionary))
            table = table.set_column(index, name, pa.DictionaryArray.from_arrays(column.indices, texts[-1]))
    needs_quotes = any(pc.match_substring_regex(text, '[,"\r\n]').true_count for text in texts)
    options = pyarrow.csv.WriteOptions(
        batch_size=2**16, quoting_style="needed" if needs_quotes else "none", quoting_header="none"
    )
    pyarrow.csv.write_csv(table, path, options)


def _convert_times(times: np.ndarray, is_date: bool) -> pa.Array:
    """Return `times` as numbers or, if `is_date`, convert them from Unix seconds to timestamps in UTC."""
    is_integer = not (times % 1).any() and np.abs(times).max(initial=0) < 2.0**63
    if is_date:
        microseconds = np.round(times * 1e6).astype(np.int64).astype("datetime64[us]")
        return pa.array(microseconds.astype("datetime64[s]") if is_integer else microseconds)
    return pa.array(times.astype(np.int64) if is_integer else times)

"""Writing ranked lists in the format that a file's name specifies."""

import bz2
import gzip
import lzma
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from embscale.runtime.errors import UserError
from embscale.runtime.files import FORMULA_PATTERNS, open_atomically
from embscale.serving.lists import RankedLists

_LISTS_PER_BATCH = 2**14


def _write_arrow(lists: RankedLists, create_writer: Callable[[pa.Schema], Any]) -> None:
    first = next(tables := lists.iter_tables(_LISTS_PER_BATCH))
    with create_writer(first.schema) as writer:
        for table in chain([first], tables):
            writer.write_table(table)


def _write_parquet(lists: RankedLists, file: Any) -> None:
    _write_arrow(lists, partial(pyarrow.parquet.ParquetWriter, file))


def _write_feather(lists: RankedLists, file: Any) -> None:
    _write_arrow(lists, partial(pa.ipc.new_file, file))


def _write_delimited(lists: RankedLists, file: Any, delimiter: str) -> None:
    query_ids, item_ids = (
        escape_formulas(pa.array(ids, pa.large_string())) for ids in (lists.query_ids, lists.item_ids)
    )
    needs_quotes = any(pc.match_substring_regex(ids, f'[{delimiter}"\r\n]').true_count for ids in (query_ids, item_ids))
    options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=delimiter, quoting_style="needed" if needs_quotes else "none"
    )

    def create_writer(schema: pa.Schema) -> pyarrow.csv.CSVWriter:
        file.write(f"{delimiter.join(schema.names)}\n".encode())
        return pyarrow.csv.CSVWriter(file, schema, write_options=options)

    _write_arrow(replace(lists, query_ids=query_ids.to_pylist(), item_ids=item_ids.to_pylist()), create_writer)


def escape_formulas(array: pa.Array) -> pa.Array:
    """Return the texts in `array`, with an apostrophe before each that a spreadsheet would evaluate."""
    is_formula = pc.and_not(*(pc.match_substring_regex(array, pattern) for pattern in FORMULA_PATTERNS))
    return pc.if_else(is_formula, pc.replace_substring_regex(array, "^(.)", r"'\1"), array)


def _iter_json_batches(lists: RankedLists, lines: bool) -> Iterator[bytes]:
    for table in filter(len, lists.iter_tables(_LISTS_PER_BATCH)):
        yield table.to_pandas().to_json(orient="records", lines=lines, double_precision=15).encode()


def _write_json(lists: RankedLists, file: Any) -> None:
    file.write(b"[")
    for index, array in enumerate(_iter_json_batches(lists, lines=False)):
        file.write(b"," * bool(index) + array[1:-1])
    file.write(b"]\n")


def _write_json_lines(lists: RankedLists, file: Any) -> None:
    file.writelines(_iter_json_batches(lists, lines=True))


_WRITERS: dict[str, Callable[[RankedLists, Any], None]] = {
    ".csv": partial(_write_delimited, delimiter=","),
    ".tsv": partial(_write_delimited, delimiter="\t"),
    ".json": _write_json,
    **dict.fromkeys((".jsonl", ".ndjson"), _write_json_lines),
    **dict.fromkeys((".parquet", ".pq"), _write_parquet),
    **dict.fromkeys((".feather", ".arrow"), _write_feather),
}
_COMPRESSORS: dict[str, Callable[[Any], Any]] = {
    ".gz": lambda file: gzip.GzipFile("", "wb", compresslevel=6, fileobj=file),
    ".bz2": partial(bz2.open, mode="wb"),
    ".xz": partial(lzma.open, mode="wb"),
}
_UNSUPPORTED_SUFFIXES = {
    *(".xlsx", ".xls", ".ods", ".npy", ".npz", ".pkl", ".pickle", ".h5", ".hdf5", ".orc", ".avro", ".db", ".sqlite"),
    *(".xml", ".html", ".yaml", ".yml", ".zip", ".tar", ".tgz", ".7z", ".zst", ".lz4"),
}


def get_output_format(path: Path) -> tuple[str, str | None]:
    """Return the suffixes of the format and of the compression that `path` specifies.

    A name that specifies no format, such as /dev/stdout, means CSV. One of another format raises UserError.
    """
    compression = path.suffix.lower() if path.suffix.lower() in _COMPRESSORS else None
    suffix = (Path(path.stem) if compression else path).suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise UserError(
            f"--out cannot write {suffix} files. Use {', '.join(_WRITERS)}, optionally with {', '.join(_COMPRESSORS)}"
        )
    return suffix if suffix in _WRITERS else ".csv", compression


def write_lists(lists: RankedLists, path: Path) -> None:
    """Write `lists` to `path` atomically, in the format of `get_output_format`."""
    suffix, compression = get_output_format(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file, _COMPRESSORS[compression](file) if compression else nullcontext(file) as stream:
        _WRITERS[suffix](lists, stream)

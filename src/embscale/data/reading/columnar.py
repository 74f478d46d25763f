"""The readers of binary tables and sparse matrices: Parquet, Feather, Matrix Market and SciPy's .npz."""

import re
import uuid
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from embscale.data.reading.columns import LISTS_REMEDIATION, RawTable, resolve_layout
from embscale.data.reading.limits import check_expansion, check_limit
from embscale.data.reading.sniff import SAMPLE_ROWS
from embscale.data.reading.text import NoRowsError
from embscale.data.settings import TEXT_SETTINGS, ReadSettings, reject_settings
from embscale.runtime.errors import UserError


def read_columnar(path: Path, file_format: str, config: ReadSettings) -> RawTable:
    """Read `path`, a binary table or a matrix in `file_format`."""
    reject_settings(config, f"{path.name} is {file_format}", *TEXT_SETTINGS, format="table", header=True)
    schema, n_rows, batches = _open_batches(path, file_format)

    def read_column(position: int, role: str, max_rows: float = np.inf) -> pa.ChunkedArray:
        field, chunks, rows, n_bytes = schema.field(position), [], 0, 0
        if pa.types.is_nested(field.type):
            raise UserError(
                f"the {role} column {field.name} of {path.name} contains lists or records. {LISTS_REMEDIATION}"
            )
        for batch in batches(position):
            chunks.append(batch[field.name].cast(getattr(field.type, "value_type", field.type)))
            rows, n_bytes = rows + len(batch), n_bytes + chunks[-1].nbytes
            check_expansion(path, n_bytes * max(n_rows / max(rows, 1), 1))
            if rows >= max_rows:
                break
        return cast_to_text(pa.chunked_array(chunks or [pa.array([], pa.string())]), role, path.name)

    @cache
    def sample_column(position: int) -> list[str]:
        with suppress(UserError, pa.ArrowException, KeyError):  # an unused column may have any type
            return list(read_column(position, "", SAMPLE_ROWS)[:SAMPLE_ROWS].fill_null("").to_pylist())
        return []

    numbered = schema.names == [str(i) for i in range(len(schema))]  # as pandas names the columns of an array
    layout = resolve_layout(path.name, file_format, len(schema) if numbered else schema.names, sample_column, config)
    if not len(table := pa.table({role: read_column(i, role) for role, i in layout.positions.items()})):
        raise NoRowsError(f"{path.name} has no rows")
    return RawTable(table, layout)


def convert_matrix_to_table(matrix: Any, first: int = 0) -> pa.Table:
    """Return the cells of the user-by-item `matrix` that are neither 0 nor NaN, with indices that start at `first`."""
    from scipy import sparse  # slow to import

    users, items, ratings = sparse.find(matrix)
    return pa.table({"user": users + first, "item": items + first, "rating": ratings}).filter(~np.isnan(ratings))


def _open_batches(path: Path, file_format: str) -> tuple[pa.Schema, int, Callable[[int], Iterable[pa.RecordBatch]]]:
    """Return the schema, the row count (0 if unknown) and a reader of a column's batches, short in a small file."""
    size = min(max(path.stat().st_size // 1024, 64), 2**16)

    def iter_feather_batches(position: int) -> Iterable[pa.RecordBatch]:
        file = pa.ipc.open_file(path, options=pa.ipc.IpcReadOptions(included_fields=[position]))
        blocks = map(file.get_batch, range(file.num_record_batches))
        return (block.slice(start, size) for block in blocks for start in range(0, len(block), size))

    if file_format == "Feather":
        return pa.ipc.open_file(path).schema, 0, iter_feather_batches
    if file_format == "Parquet":
        file = pyarrow.parquet.ParquetFile(path)
        schema, n_rows = file.schema_arrow, file.metadata.num_rows
        check_limit(path.name, n_rows, "rows")
        return schema, n_rows, lambda position: file.iter_batches(size, columns=[schema[position].name])
    from scipy import io, sparse  # slow to import

    try:
        table = (
            convert_matrix_to_table(io.mmread(path, spmatrix=False), 1)
            if file_format == "Matrix Market"
            else convert_matrix_to_table(sparse.load_npz(path))
        )
    except (ValueError, KeyError) as error:
        raise UserError(
            f"{path.name} contains no matrix that SciPy reads ({error}): use scipy.sparse.save_npz"
        ) from None
    return table.schema, len(table), lambda _: table.to_batches()


def cast_to_text(column: pa.ChunkedArray, role: str, source: str) -> pa.ChunkedArray:
    """Return the `role` column of the table called `source` as text."""
    if re.search("binary|uuid", str(column.type)):
        raw = column.cast(pa.large_binary())
        distinct = pc.unique(raw).drop_null()
        decoded = [_decode_binary_id(value, "uuid" in str(column.type)) for value in distinct.to_pylist()]
        texts = pa.array(decoded, pa.large_string())
        column = pa.chunked_array(map(texts.take, pc.index_in(raw, distinct).chunks), texts.type)
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        if role in ("user", "item") and pc.all(pc.equal(column, pc.floor(column))).as_py():
            if pc.max(pc.abs(column)).as_py() > 2 ** (53 if column.type == pa.float64() else 24):
                raise UserError(f"the {role} ids of {source} are floats too long to be exact: store them as text")
            column = column.cast(pa.int64())
    return column.cast(pa.string())


def _decode_binary_id(value: bytes, is_uuid: bool) -> str:
    """Return `value` as UTF-8 text if that is printable, and otherwise as a UUID or in hexadecimal."""
    if not is_uuid and (text := value.decode(errors="surrogateescape")).isprintable():
        return text
    return str(uuid.UUID(bytes=value)) if len(value) == 16 else value.hex()

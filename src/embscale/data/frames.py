"""DataFrames and sparse matrices, staged as private Parquet files so that they are read like any other file."""

import hashlib
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pandas.api.types import infer_dtype, is_integer_dtype
from scipy import sparse

from embscale.config.dataset import DatasetConfig
from embscale.config.jobs import compose_jobs
from embscale.data.cache_entries import commit_entry, get_entry_path, lock_entry, remove_entry, reset_entry
from embscale.data.reading.columnar import cast_to_text, convert_matrix_to_table
from embscale.data.reading.columns import resolve_layout
from embscale.data.reading.sniff import SAMPLE_ROWS
from embscale.data.settings import ReadSettings
from embscale.runtime.errors import UserError
from embscale.runtime.files import to_absolute_path
from embscale.runtime.terminal import err

_SOURCE_NAME = "the DataFrame"


@contextmanager
def stage_input(data: Any, overrides: Sequence[str] = ()) -> Iterator[Path]:
    """Yield a path for `data`, as `stage_data` does, under the `dataset.*` settings among the Hydra `overrides`."""
    configs = [DatasetConfig(path="data")]
    overrides = [text for text in overrides if text.startswith("dataset.") and not text.startswith("dataset.path=")]
    if overrides and not isinstance(data, str | PathLike):
        configs = [job.config.dataset for job in compose_jobs(["dataset=file", "dataset.path=data", *overrides])]
    with stage_data(data, [ReadSettings.from_config(config) for config in configs]) as path:
        yield path


@contextmanager
def stage_data(data: Any, configs: Sequence[ReadSettings]) -> Iterator[Path]:
    """Yield `data` if it is a path, or else a cached Parquet file of the columns that `configs` use.

    The file's name contains a digest of its content, so different data get different dataset names. A new file is
    removed if the block raises.
    """
    if isinstance(data, str | PathLike):
        yield to_absolute_path(Path(data))
        return
    content = serialize_used_columns(data, configs)
    digest = hashlib.sha256(content).hexdigest()
    path = get_entry_path("frames", digest[:24]) / f"data-{digest[:8]}.parquet"
    with lock_entry(path.parent):
        if is_new := not (path.exists() and path.stat().st_size == len(content)):
            reset_entry(path.parent)
            path.write_bytes(content)
            commit_entry(path.parent)
    del content
    try:
        yield path
    except BaseException:
        if is_new:
            remove_entry(path.parent)
        raise


def serialize_used_columns(data: Any, configs: Sequence[ReadSettings]) -> bytes:
    """Return a Parquet file of the columns of `data`, a DataFrame or a sparse matrix, that any of `configs` reads."""
    frame = convert_to_frame(data)

    @cache
    def sample_column(position: int) -> list[str]:
        with suppress(UserError, pa.ArrowException):  # an unused column may have any type
            return list(convert_to_text(frame.iloc[:SAMPLE_ROWS, position], "").fill_null("").to_pylist())
        return []

    names = list(frame.columns)
    header = len(names) if names == list(map(str, range(len(names)))) else names
    layouts = [resolve_layout(_SOURCE_NAME, "columns", header, sample_column, config) for config in configs]
    used = {i for layout in layouts for i in (*layout.positions.values(), *layout.time_candidates)}
    for note in dict.fromkeys(note for layout in layouts for note in layout.notes[1:]):
        err.print(note, style="dim")
    settings = [(c.user, c.item, c.time, c.rating, *(v.column for v in c.conditions.values())) for c in configs]
    is_positional = isinstance(header, int) or any(isinstance(value, int) for row in settings for value in row)
    spare = {i for layout in layouts for i in layout.spare}
    columns = {}
    for position, name in enumerate(names):
        if position in used:
            columns[name] = _normalize_objects(frame.iloc[:, position])
        elif is_positional:  # a placeholder keeps the later columns' positions, and shows that ids could be here
            columns[name] = pd.Series("unused" if position in spare else None, frame.index, "string")
    content = io.BytesIO()
    pd.DataFrame(columns).to_parquet(content, index=False)
    return content.getvalue()


def convert_to_frame(data: Any) -> pd.DataFrame:
    """Return a DataFrame or a sparse matrix as a DataFrame with text column names, a named index among them."""
    if sparse.issparse(data):
        data = convert_matrix_to_table(data).to_pandas()
    if not isinstance(data, pd.DataFrame):
        raise UserError(f"data must be a DataFrame, a SciPy sparse matrix or a path, not {type(data).__name__}")
    if levels := [name for name in data.index.names if name is not None and name not in data.columns]:
        data = data.reset_index(levels)
    if list(data.columns[:2]) == [0, 1]:  # columns that are all numbered are read as having no header
        is_numbered = is_integer_dtype(data.columns)
        data = (
            data.set_axis(range(data.shape[1]), axis=1) if is_numbered else data.rename(columns={0: "user", 1: "item"})
        )
    return data.rename(columns=str).reset_index(drop=True)


def convert_to_text(series: pd.Series, role: str) -> pa.ChunkedArray:
    """Return `series`, the column for `role`, as the text that reading its Parquet file would give."""
    return cast_to_text(pa.table({"": _normalize_objects(series)})[0], role, _SOURCE_NAME)


def _normalize_objects(series: pd.Series) -> pd.Series:
    """Convert a column of Python objects to text, since Arrow requires one type per column."""
    return series.astype("string") if series.dtype == object and infer_dtype(series) != "bytes" else series

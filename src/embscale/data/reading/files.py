"""The readers' entry point: it dispatches each file by its format, and concatenates part files."""

import lzma
import re
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
from python_calamine import CalamineError

from embscale.data.filters import LABEL_PREFIX
from embscale.data.reading.columnar import read_columnar
from embscale.data.reading.columns import RawTable
from embscale.data.reading.containers import COMPRESSED, detect_format, unpack_archive
from embscale.data.reading.delimited import read_delimited
from embscale.data.reading.limits import check_limit
from embscale.data.reading.parts import FileSelection
from embscale.data.reading.structured import read_json, write_sheets_as_text
from embscale.data.reading.text import NoRowsError, open_text
from embscale.data.settings import ReadSettings, reject_settings
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count

_CORRUPTION_ERRORS = (
    pa.ArrowException,
    zipfile.BadZipFile,
    tarfile.TarError,
    lzma.LZMAError,
    zlib.error,
    CalamineError,
)


def read_files(
    files: FileSelection, config: ReadSettings, temporary_directory: Path
) -> tuple[dict[str, RawTable], list[str]]:
    """Return the rows of each part of `files`, and notes on how they were read. An archive may contain a split."""
    tables: list[tuple[str, RawTable]] = []
    notes: list[str] = []
    schema_format = config.input_schema.format if config.input_schema else None

    def add_file(path: Path, part: str, member: str | None, directory: Path) -> None:
        check_limit(path.name, path.stat().st_size / 2**30, "GiB")
        if (file_format := detect_format(path)) in (*COMPRESSED, "zip", "tar"):
            inner = unpack_archive(path, file_format, member, directory)
            notes.extend(inner.notes)
            add_files(inner, part)
        else:
            hint = tables[0][1].layout.format if tables else schema_format
            settings = config.model_copy(update={"member": member})
            tables.append((part, _read_file(path, file_format, settings, directory, hint)))

    def add_files(files: FileSelection, within: str) -> None:
        for part, paths in files.parts.items():
            before = len(tables)
            for path in map(Path, paths):
                try:
                    with (
                        _translate_errors(path.name),
                        tempfile.TemporaryDirectory(dir=temporary_directory) as directory,
                    ):
                        add_file(path, part if within == "all" else within, files.member, Path(directory))
                except NoRowsError:
                    if path == Path(paths[-1]) and len(tables) == before:
                        raise

    add_files(files, "all")
    check_limit("the dataset", sum(len(rows.table) for _, rows in tables), "rows")
    # A column is a label only if every file that has it selected it, since a small file of ratings can look binary.
    unselected = set().union(*({LABEL_PREFIX + n for n in t.layout.names} - {*t.layout.positions} for _, t in tables))
    parts = {
        part: _concatenate_tables([rows for file_part, rows in tables if file_part == part], unselected)
        for part in dict(tables)
    }
    tables.clear()  # the two closures form a reference cycle, which would keep the tables alive
    return parts, notes + [note for rows in parts.values() for note in rows.layout.notes]


def _concatenate_tables(files: list[RawTable], unselected: set[str]) -> RawTable:
    layouts = [rows.layout for rows in files]
    descriptions = {}
    for layout in layouts:
        id_columns = [layout.names[i] for i in [*layout.positions.values()][:2]]
        descriptions[*id_columns, layout.has_header or len(layout.names)] = layout.notes[0]
    if len(descriptions) > 1:
        raise UserError(
            f"the part files differ in their columns ({'; '.join(descriptions.values())}): give each the same header, "
            "or select the interaction files with dataset.member"
        )
    if len(files) > 1:
        layouts[0].notes.append(f"joined to it: {format_count(len(files) - 1, 'more file')}")
    table = pa.concat_tables([rows.table for rows in files], promote_options="default")
    return RawTable(table.drop_columns([*unselected & {*table.column_names}]), layouts[0])


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    """Convert the libraries' exceptions to a `UserError` about the file `name`."""
    try:
        yield
    except MemoryError:
        raise UserError(f"{name} does not fit in memory: keep a sample of its users") from None
    except RecursionError:
        raise UserError(f"{name} is nested too deeply: save one flat row per interaction") from None
    except UnicodeError as error:
        raise UserError(f"{name} is in another encoding ({error}). Check dataset.encoding") from None
    except RuntimeError as error:  # a password, or a compression that is not built in
        raise UserError(f"{name} uses a feature that is not read ({error}): save its rows as plain CSV") from None
    except (*_CORRUPTION_ERRORS, EOFError, OSError) as error:
        if getattr(error, "errno", None):  # an operating system error, such as a full disk
            raise
        raise UserError(f"{name} is damaged, or not what its name says: {error}") from None


def _read_file(
    path: Path, file_format: str, config: ReadSettings, temporary_directory: Path, hint: str | None
) -> RawTable:
    if file_format == "workbook":
        notes = write_sheets_as_text(path, config, text_path := temporary_directory / path.name)
        rows = read_delimited(text_path, config.model_copy(update={"separator": "tab"}), temporary_directory, hint)
        rows.layout.notes += notes
        return rows
    reject_settings(config, f"{path.name} has no members or sheets", member=path.name)
    if file_format != "text":
        return read_columnar(path, file_format, config)
    with open_text(path, config.encoding) as file:
        start = file.read(1000).lstrip()
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'(\[\s*)?\{\s*"', start):
        return read_json(path, config, temporary_directory, is_array=start.startswith("["))
    return read_delimited(path, config, temporary_directory, hint)

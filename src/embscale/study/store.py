"""The layout of a study's directory."""

import fcntl
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from embscale.data.dataset import Dataset
from embscale.data.stored import has_same_metadata, open_dataset, save_dataset
from embscale.runtime.errors import UserError
from embscale.runtime.files import compute_checksum, to_absolute_path, write_text
from embscale.study.directory import CELL_ID, CellDirectory, UnreadableCell
from embscale.study.record import Record

FORMAT = 2
"""Format 2 adds the events of stored splits, whose targets and masks a reader of format 1 would get wrong. A study of
format 1 opens as it is, and a launch upgrades its marker and the splits that it uses."""

_MARKERS = {version: json.dumps({"format": version}).encode() for version in range(1, FORMAT + 1)}
_OVERWRITTEN = ("study.json", "results.csv", "advice.json", "launched.json", "curves.png", "report", "cells")
_CHECKSUMS = "checksums.json"
_LAUNCHED = TypeAdapter(dict[str, dict[str, datetime]])


class StudyContents(NamedTuple):
    """A study's readable records and its unreadable cells."""

    records: list[Record]
    unreadable: list[UnreadableCell]


@dataclass(frozen=True)
class Study:
    """The study directory at `path`."""

    path: Path

    @classmethod
    def from_path(cls, path: str | Path) -> Self:
        """Return the study at `path`, which need not exist. Raise a `UserError` if it would overwrite a file."""
        study = cls(to_absolute_path(path))
        if study.path.is_file():
            raise UserError(f"{path} is a file: pass another study=DIRECTORY")
        if (conflicts := [name for name in _OVERWRITTEN if (study.path / name).exists()]) and not study.exists():
            raise UserError(f"{path} holds a {conflicts[0]} that is not a study's: pass another study=DIRECTORY")
        return study

    @classmethod
    def create(cls, path: str | Path) -> Self:
        """Return the study at `path`, and create it if it does not exist. An older format is upgraded."""
        study = cls.from_path(path)
        (study.path / "cells").mkdir(parents=True, exist_ok=True)
        if study._read_marker() != _MARKERS[FORMAT]:
            write_text(study.path / "study.json", _MARKERS[FORMAT].decode())
        return study

    @classmethod
    def open(cls, path: str | Path) -> Self:
        """Return the study at `path`, or raise a `UserError` if there is none."""
        if not (study := cls(to_absolute_path(path))).exists():
            siblings = {str(cells.parent) for cells in Path(path).parent.glob("*/cells")} - {str(path)}
            hint = f", such as {', '.join(sorted(siblings)[:8])}" if siblings else ""
            cause = " (its study.json is not embscale's)" if study._read_marker() else ""
            raise UserError(f"{path} is not a study{cause}: pass the directory given as `study=` in training{hint}")
        return study

    def exists(self) -> bool:
        """Return whether the directory is a study. Raise a `UserError` if it has a later format."""
        if not (cells := self.path / "cells").is_dir():
            return False
        marker = self._read_marker()
        if any(complete[:-1].startswith(marker) for complete in _MARKERS.values()):  # truncated, or not written yet
            return all(CELL_ID.fullmatch(path.name) for path in cells.glob("[!.]*"))
        try:
            format_version = json.loads(marker)["format"]
            is_newer = format_version > FORMAT
        except (ValueError, TypeError, KeyError):
            return False
        if is_newer:
            raise UserError(
                f"{self.path} has format {format_version}, and this embscale reads {FORMAT}: upgrade embscale"
            )
        return format_version in _MARKERS

    @property
    def probes(self) -> Path:
        return self.path / "probes"

    def get_cell_directory(self, cell_id: str) -> CellDirectory:
        return CellDirectory(self.path / "cells" / cell_id)

    def read_contents(self) -> StudyContents:
        """Return the sorted records and the unreadable cells. A finished `fast_dev_run` is omitted."""
        entries = [CellDirectory(path).load_record() for path in sorted(self.path.glob("cells/*"))]
        records = [record for record in entries if isinstance(record, Record)]
        records = [record for record in records if record.is_result or record.status != "done"]
        records.sort(key=lambda r: (r.data.name, r.model, r.loss, r.curve, r.dim, r.seed, r.id))
        return StudyContents(records, [cell for cell in entries if isinstance(cell, UnreadableCell)])

    def read_records(self) -> list[Record]:
        """Return the records of `read_contents`."""
        return self.read_contents().records

    def store_dataset(self, data: Dataset) -> None:
        """Copy the split `data` into the study, so that cells stay usable without the source file and the cache.

        An existing copy is replaced if it is corrupt, lacks the events, or has another schema or other excluded rows.
        """
        directory = self.path / "data" / data.stats.fingerprint
        stored = _open_checked(directory) if (directory / _CHECKSUMS).exists() else None
        if not (stored and has_same_metadata(stored, data)):
            save_dataset(data, directory)
            write_text(directory / _CHECKSUMS, json.dumps(_compute_checksums(directory)))

    def load_dataset(self, fingerprint: str) -> Dataset:
        """Return the stored split with `fingerprint`, or raise a `UserError` if it is missing or corrupt."""
        if data := _open_checked(self.path / "data" / fingerprint):
            return data
        raise UserError(f"{self.path}/data/{fingerprint} is missing or damaged: run the study's train command again")

    def read_launch_times(self) -> dict[str, dict[str, datetime]]:
        """Return the time of the latest launch of each dataset or user code, by digest and then by name."""
        try:
            return _LAUNCHED.validate_json((self.path / "launched.json").read_bytes())
        except (FileNotFoundError, ValidationError):  # the records' `trained_at` is used instead
            return {}

    def record_launch(self, digest: str, name: str) -> None:
        """Make `digest` the current version of `name`, even if the launch finds every cell done."""
        with self.create_lock():
            launched = self.read_launch_times()
            launched.setdefault(digest, {})[name] = datetime.now(UTC)
            write_text(self.path / "launched.json", _LAUNCHED.dump_json(launched).decode())

    def get_search_path(self, source: str) -> Path:
        """Return the file in which `choose` stores its `SearchState` for the data with the digest `source`."""
        return self.path / "searches" / f"{source}.json"

    @contextmanager
    def open_cache_directory(self) -> Iterator[Path]:
        """Yield the directory in which solvers cache intermediate results, locked against `clear_cache_directory`."""
        with (self.path / ".scratch.lock").open("a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield self.path / ".scratch"

    def clear_cache_directory(self) -> None:
        """Delete the solvers' cache directory, unless a process has it open."""
        if (self.path / ".scratch").exists():
            with suppress(BlockingIOError), (self.path / ".scratch.lock").open("a+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(self.path / ".scratch", ignore_errors=True)

    def create_lock(self) -> FileLock:
        """Return the lock that guards the files that all cells share."""
        return FileLock(self.path / ".lock")

    def _read_marker(self) -> bytes:
        return path.read_bytes() if (path := self.path / "study.json").is_file() else b""


def _compute_checksums(directory: Path) -> dict[str, int]:
    return {path.name: compute_checksum(path) for path in directory.glob("*.npy")}


def _open_checked(directory: Path) -> Dataset | None:
    """Return the split in `directory`, or None if it is missing or corrupt. Older copies have no checksums."""
    path = directory / _CHECKSUMS
    with suppress(OSError, ValueError):
        if not path.exists() or json.loads(path.read_bytes()) == _compute_checksums(directory):
            return open_dataset(directory)
    return None

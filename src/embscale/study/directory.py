"""The files of one cell, and locked access to them from any number of processes and hosts."""

import fcntl
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import ValidationError

from embscale.runtime.files import is_intact, open_atomically, write_text
from embscale.study.identity import compute_curve_id, reset_inactive_settings
from embscale.study.record import Record

VECTORS = "vectors.npz"
"""The file in `weights/` with the final embeddings. A block model stores it only if they are small."""

CELL_ID = re.compile(r"(?P<model>.+)-(?P<dim>\d+)-(?P<seed>\d+)-(?P<digest>[0-9a-f]{16})")


@dataclass(frozen=True)
class UnreadableCell:
    """A cell whose `record.json` cannot be parsed."""

    id: str
    is_newer: bool
    """Whether a later release wrote the record. Otherwise it is corrupt."""

    @property
    def reason(self) -> str:
        if self.is_newer:
            return "its record is from a newer release: upgrade embscale"
        return "its record.json is truncated or missing: rerun the command that trained it"


@dataclass(frozen=True)
class CellDirectory:
    """The directory `STUDY/cells/ID`."""

    path: Path

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint"

    @property
    def weights(self) -> Path:
        return self.path / "weights"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def job(self) -> Path:
        """The file with the id and the log path of the cell's latest Slurm job."""
        return self.path / "slurm_job"

    def load_record(self) -> Record | UnreadableCell | None:
        """Return the record, an `UnreadableCell` if it cannot be parsed, or None if the cell never started."""
        path = self.path / "record.json"
        try:
            record = Record.model_validate_json(path.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            return UnreadableCell(self.path.name, False) if (self.path / "user_ndcg.npy").exists() else None
        except ValidationError as error:
            is_corrupt = any(  # invalid JSON, or a missing top-level field
                not detail["loc"] or (detail["type"], len(detail["loc"])) == ("missing", 1) for detail in error.errors()
            )
            return UnreadableCell(self.path.name, is_newer=not is_corrupt)
        if record.trained_at is None:  # an older record, whose curve id may still cover inactive settings
            record.curve = compute_curve_id(reset_inactive_settings(record.config, record.data), record.data)
            if record.status == "done":
                record.trained_at = datetime.fromtimestamp(path.stat().st_mtime, UTC)
        return record

    def read_record(self) -> Record | None:
        """Return the record, or None if it is missing or unreadable."""
        return record if isinstance(record := self.load_record(), Record) else None

    def write_record(self, record: Record) -> None:
        """Replace the stored record with `record` atomically."""
        write_text(self.path / "record.json", record.model_dump_json())

    def record_failure(self, reason: str, message: str) -> None:
        """Mark an incomplete cell as failed, with `reason` as its `stop_reason`, and store `message`.

        The first process to record a cause wins, and a done cell keeps its results.
        """
        record = self.read_record()
        if record and record.status == "incomplete":
            self.write_record(record.model_copy(update={"status": "failed", "stop_reason": reason, "message": message}))
        elif record and record.status == "done" and not record.message:
            self.write_record(record.model_copy(update={"message": message}))

    def has_weights(self, record: Record) -> bool:
        """Return whether every weights file that `record` implies exists and matches its checksums."""
        files = list(self.weights.glob("[!.]*"))
        shards = record.config.devices if record.config.trainer.strategy == "sharded" else 1
        is_block_model = record.config.model.footprint.kind == "blocks"
        required = {f"{rank}.pt" for rank in range(shards)} if is_block_model else {VECTORS}
        return required <= {file.name for file in files} and all(map(is_intact, files))

    def read_user_ndcg(self) -> NDArray[np.float32] | None:
        """Return each evaluated user's test NDCG@20, or None if the file is missing or corrupt.

        All cells with the same data fingerprint list the users in the same order.
        """
        return self._read_array("user_ndcg.npy", np.float32)

    def write_user_ndcg(self, values: NDArray[np.float32]) -> None:
        """Store `values`, the test NDCG@20 of each evaluated user."""
        self._write_array("user_ndcg.npy", values)

    def read_popularity_ndcg(self) -> NDArray[np.float32] | None:
        """Return the same as `read_user_ndcg` for the popularity baseline."""
        return self._read_array("popularity_ndcg.npy", np.float32)

    def write_popularity_ndcg(self, values: NDArray[np.float32]) -> None:
        """Store `values`, the popularity baseline's test NDCG@20 for each evaluated user."""
        self._write_array("popularity_ndcg.npy", values)

    def read_target_ranks(self) -> NDArray[np.int32] | None:
        """Return what `write_target_ranks` stored, or None if the file is missing or corrupt."""
        return self._read_array("target_ranks.npy", np.int32)

    def write_target_ranks(self, ranks: NDArray[np.int32]) -> None:
        """Store `ranks`, the 1-based rank of each test pair's item in its user's list (0 if it is not listed)."""
        self._write_array("target_ranks.npy", ranks)

    @contextmanager
    def acquire_lock(self, timeout: float = 0.2) -> Iterator[bool]:
        """Try for `timeout` seconds to lock the cell, and yield whether the lock is held.

        The operating system releases the lock if the process dies. The default `timeout` exceeds the time for which
        another process's `is_running` holds it.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / "lock")
        try:
            lock.acquire(timeout=timeout, poll_interval=0.02)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    def is_running(self) -> bool:
        """Return whether any process holds the cell's lock. This writes nothing, so it works on a read-only study."""
        try:
            with (self.path / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def remove_temporary_files(self) -> None:
        """Remove the checkpoints and any partially written files."""
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        shutil.rmtree(self.path / ".weights.draft", ignore_errors=True)
        for temporary_path in self.path.rglob(".*.tmp"):
            temporary_path.unlink(missing_ok=True)

    def remove_if_unfinished(self) -> None:
        """Delete the directory, unless the cell is done or another process holds its lock."""
        with self.acquire_lock() as is_locked:
            if is_locked and (record := self.read_record()) and record.status != "done":
                shutil.rmtree(self.path, ignore_errors=True)

    def _read_array[T: np.generic](self, name: str, dtype: type[T]) -> NDArray[T] | None:
        try:
            return np.asarray(np.load(self.path / name), dtype)
        except (FileNotFoundError, EOFError, ValueError):
            return None

    def _write_array(self, name: str, values: NDArray[np.generic]) -> None:
        with open_atomically(self.path / name) as file:
            np.save(file, values)

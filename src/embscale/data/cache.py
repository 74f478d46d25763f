"""The cache of parsed datasets. Each is parsed once, and every later load, in any process, maps its arrays."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Any

from embscale.config.dataset import DatasetConfig
from embscale.data.cache_entries import commit_entry, get_entry_path, lock_entry, reset_entry
from embscale.data.dataset import Dataset
from embscale.data.reading.parts import FileSelection
from embscale.data.settings import ReadSettings
from embscale.data.sources import locate_files
from embscale.data.stored import open_dataset, save_dataset

VERSION = 7
"""The version of the readers. Increase it when the same files and settings would give another dataset."""


def load_dataset(config: DatasetConfig, data: Any = None) -> Dataset:
    """Return the split dataset that `config` describes, from the cache if its files are unchanged.

    A custom `_target_` is instantiated, and supplies the dataset.

    Args:
        data: A DataFrame, a SciPy sparse matrix or a path that replaces the source in `config`.
    """
    if config.is_custom:
        from embscale.data.datamodule import load_user_dataset  # Lightning is slow to import

        return load_user_dataset(config)
    if data is not None:
        from embscale.data.frames import stage_data  # pandas is slow to import

        with stage_data(data, [ReadSettings.from_config(config)]) as path:
            return _load_files(config.model_copy(update={"path": str(path), "origin": None, "tastes": None}))
    return _load_files(config)


def _load_files(config: DatasetConfig) -> Dataset:
    name, files = locate_files(config)
    directory = get_entry_path("datasets", _compute_entry_name(config, files))
    if not (data := open_dataset(directory)):
        from embscale.data.prepare import prepare_dataset  # Arrow is slow to import

        with lock_entry(directory):
            if not (data := open_dataset(directory)):  # another process may have built it while this one waited
                reset_entry(directory)
                prepared = prepare_dataset(name, files, ReadSettings.from_config(config), directory)
                save_dataset(prepared, directory, durable=False)
                commit_entry(directory)
                data = open_dataset(directory)
    assert data
    stats = data.stats.model_copy(update={"notes": files.notes + data.stats.notes})
    return dataclasses.replace(data, name=name, stats=stats)


def _compute_entry_name(config: DatasetConfig, files: FileSelection) -> str:
    """Return a digest of the settings and a digest of the files' state, joined by a hyphen."""
    settings = config.model_dump_json(exclude={"name", "class_path", "code", *config.arguments})
    state = hashlib.sha256(f"{VERSION} {files.parts!a}".encode())
    paths = [Path(file) for part in files.parts.values() for file in part]
    for path in paths:
        stat = path.stat()
        state.update(f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}".encode())
        with path.open("rb") as file:  # some file systems have timestamps with a resolution of one second
            state.update(file.read(2**24 // max(len(paths) // 3, 1)))
    return f"{hashlib.sha256(settings.encode()).hexdigest()[:20]}-{state.hexdigest()[:20]}"

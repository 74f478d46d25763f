"""The location of a dataset's files: a user's path, or a named dataset's directory."""

import dataclasses
import os
from pathlib import Path

from embscale.config.dataset import DatasetConfig
from embscale.data.download import fetch_files
from embscale.data.reading.parts import FileSelection, select_files
from embscale.runtime.errors import UserError

MAX_FILES = 100_000


def locate_files(config: DatasetConfig) -> tuple[str, FileSelection]:
    """Return the name of `config`'s dataset and the absolute paths of its files, downloading any that are missing."""
    if config.path:
        path = Path(config.path)
        if not path.exists():
            raise UserError(f"{path} does not exist. Check dataset.path")
        if path.is_dir():
            files = select_files(path.resolve().name, _list_files(path), config.member)
            return config.name or path.resolve().name, _resolve_paths(path, files)
        if not path.is_file():
            raise UserError(f"{path} is not a regular file: save the data to one first")
        stem = Path(path.stem).stem if path.suffix in (".gz", ".bz2", ".xz", ".zip") else path.stem
        return config.name or stem, FileSelection({"all": [str(path)]}, [], config.member)
    name = config.name or "synthetic"
    if not config.origin:
        return name, FileSelection({}, [], None)
    paths = fetch_files(config.origin)
    return name, _resolve_paths(paths[0].parent, select_files(name, [path.name for path in paths], config.member))


def _list_files(directory: Path) -> list[str]:
    """Return the relative paths of the files under `directory`, skipping hidden subdirectories."""
    paths: list[str] = []
    for parent, subdirectories, files in os.walk(directory, followlinks=True):
        subdirectories[:] = [name for name in subdirectories if name == ".hoodie" or not name.startswith(".")]
        paths += [path.relative_to(directory).as_posix() for file in files if (path := Path(parent, file)).is_file()]
        if len(paths) > MAX_FILES:
            raise UserError(f"{directory} contains more than the limit of {MAX_FILES:,} files. Check dataset.path")
    return paths


def _resolve_paths(directory: Path, files: FileSelection) -> FileSelection:
    parts = {part: [str(directory / name) for name in names] for part, names in files.parts.items()}
    return dataclasses.replace(files, parts=parts)

"""Tensors on disk: a directory with a file per device, which exists whole or not at all."""

import pickle
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from embscale.models.context import Context
from embscale.models.weights import NamedTensor
from embscale.ops.group import ProcessGroup
from embscale.runtime.files import is_intact, open_atomically

FileWriters = dict[str, Callable[[BinaryIO], object]]
"""The function that writes each file, by file name."""
Copies = Mapping[str, Sequence[Tensor]]
"""By kind ("value", "best", "mean", "square"), a tensor for each of a model's leading tensors."""


@dataclass(frozen=True)
class StoredTensors:
    """The contents of every device's file. Each tensor names its columns, so any number of devices can read it."""

    shards: list[dict[str, Any]]

    @property
    def state(self) -> dict[str, Any]:
        """The values that were stored with the first device's tensors."""
        state: dict[str, Any] = self.shards[0]["state"]
        return state

    def copy_into(self, layout: Iterable[NamedTensor], copies: Copies) -> None:
        """Fill `copies`, whose tensors have the names and the columns of those in `layout`."""
        pieces: dict[str, list[dict[str, Any]]] = {}
        for shard in self.shards:
            for piece in shard["pieces"]:
                pieces.setdefault(piece["name"], []).append(piece)
        for index, (name, columns, _) in enumerate(layout):
            for kind, tensors in copies.items():
                target = tensors[index].detach()
                for piece in pieces[name] if columns else pieces.get(name, [])[:1]:
                    _copy_overlap(piece[kind], piece["start"], target, columns)


def get_shard_writers(
    layout: Iterable[NamedTensor], copies: Copies, state: dict[str, Any], context: Context
) -> FileWriters:
    """Return the writer of this device's file: `state`, and `copies` under the names and columns in `layout`."""
    pieces = [
        {"name": name, "start": columns.start if columns else None}
        | {kind: tensors[index].detach() for kind, tensors in copies.items() if index < len(tensors)}
        for index, (name, columns, _) in enumerate(layout)
    ]
    content = {"shards": context.columns.size, "state": state, "pieces": pieces}
    return {} if context.replicas.rank else {f"{context.columns.rank}.pt": partial(torch.save, content)}


def write_shards(directory: Path, files: FileWriters, group: ProcessGroup, device: torch.device) -> bool:
    """Have each device in `group` write its `files` into `directory`. Return False if any fails, as on a full disk."""
    temporary_directory, failures = directory.with_name(f".{directory.name}.draft"), torch.zeros((), device=device)
    if group.rank == 0:
        shutil.rmtree(temporary_directory, ignore_errors=True)  # left by a crash, perhaps on more devices
    group.sum_(failures).item()
    try:
        for name, write_file in files.items():
            temporary_directory.mkdir(parents=True, exist_ok=True)
            with open_atomically(temporary_directory / name) as file:
                write_file(file)
    except (OSError, RuntimeError):  # torch reports a failed write as either
        failures += 1
    is_saved = not group.sum_(failures).item()
    if group.rank == 0:
        shutil.rmtree(directory if is_saved else temporary_directory, ignore_errors=True)
        if is_saved:
            temporary_directory.rename(directory)
    return is_saved


def read_shards(directory: Path) -> StoredTensors | None:
    """Return the files in `directory`, or None if one is missing, truncated or does not match its checksums."""
    shards: list[dict[str, Any]] = []
    with suppress(OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError):
        while is_intact(path := directory / f"{len(shards)}.pt"):
            shards.append(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
            if len(shards) == shards[0]["shards"]:
                return StoredTensors(shards)
    return None


def _copy_overlap(source: Tensor, start: int | None, target: Tensor, columns: slice | None) -> None:
    """Copy the columns that `source`, which begins at column `start`, shares with the `columns` of `target`."""
    if columns is None or start is None:
        target.copy_(source)
    elif (low := max(start, columns.start)) < (high := min(start + source.shape[-1], columns.stop)):
        target[..., low - columns.start : high - columns.start].copy_(source[..., low - start : high - start])

"""The format of a model directory: plain arrays and JSON, with a manifest of checksums."""

import io
import json
import time
import uuid
import zlib
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.files import compute_checksum, open_atomically, write_text
from embscale.serving.artifact import ModelArtifact
from embscale.serving.transaction import replace_files

FORMAT = 2
MANIFEST = "model.json"
FILES = (
    *("users.npy", "items.npy", "weights.npz", "user_ids.json", "item_ids.json", "popularity.npy"),
    *("trend.npy", "tie_priorities.npy", "histories.npz", "new_users.npz", "cell.json", MANIFEST),
)
_METADATA_FIELDS = "trained_on", "input_schema", "latest_time", "warnings", "item_scale", "repeats", "has_event_types"
_FORMAT_1_BLOCK_ROWS = 4096
_READ_ATTEMPTS, _RETRY_SECONDS = 5, 0.05


class DamagedModelError(UserError):
    """A model directory has a file that is missing or does not match its checksum."""


def is_model_directory(path: Path) -> bool:
    """Return whether `path` contains a manifest or a cell record that embscale wrote."""
    for name, key in ((MANIFEST, "checksums"), ("cell.json", "curve")):
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
            if key in json.loads((path / name).read_bytes()):
                return True
    return False


def check_output_directory(path: Path) -> None:
    """Raise UserError if writing a model to `path` would overwrite anything but a model."""
    for file in filter(Path.is_file, (path, *path.parents)):
        raise UserError(f"{file} is a file, and a model needs a directory")
    if (conflicts := [name for name in FILES if (path / name).exists()]) and not is_model_directory(path):
        raise UserError(f"{path} contains a {conflicts[0]} that is not part of a model: specify another directory")


def write_artifact(artifact: ModelArtifact, directory: Path) -> list[str]:
    """Replace the model in the locked `directory` with `artifact`, and return the names of the files written."""
    contents = {name: content for name, content in _get_contents(artifact).items() if content is not None}
    with replace_files(directory, FILES) as staged:
        for name, content in contents.items():
            with open_atomically(staged / name) as file:
                if name.endswith(".json"):
                    file.write(json.dumps(content, indent=1 if name == "cell.json" else None).encode())
                elif name.endswith(".npz"):
                    np.savez(file, **content)
                else:
                    np.save(file, np.ascontiguousarray(content))
        manifest = {"format": FORMAT, "id": uuid.uuid4().hex, "dtype": artifact.dtype}
        manifest |= {name: getattr(artifact, name) for name in _METADATA_FIELDS}
        manifest["checksums"] = {name: compute_checksum(staged / name) for name in contents}
        write_text(staged / MANIFEST, json.dumps(manifest | {"checksum": _compute_manifest_checksum(manifest)}))
    return [name for name in FILES if name in contents or name == MANIFEST]


def read_artifact(directory: Path) -> ModelArtifact:
    """Read the model in `directory` into memory and verify it, retrying if it is being replaced."""
    if not directory.is_dir():
        raise UserError(f"there is no model directory at {directory}")
    failure_count, previous_manifest = 0, b""
    while True:
        manifest = b""
        try:
            manifest = (directory / MANIFEST).read_bytes()
            return _read_files(directory, _parse_manifest(directory, manifest))
        except (FileNotFoundError, IsADirectoryError) as error:
            cause = f"{Path(error.filename).name} is missing"
        except ValueError as error:
            cause = str(error)
        failure_count = failure_count + 1 if manifest == previous_manifest else 1
        if failure_count == _READ_ATTEMPTS:
            raise DamagedModelError(f"{directory} is not a complete model ({cause}): export or refit it again")
        previous_manifest = manifest
        time.sleep(_RETRY_SECONDS)


def _get_contents(artifact: ModelArtifact) -> dict[str, Any]:
    """Return the value to store in each file, or None for a file that the model does not have."""
    return {
        "users.npy": artifact.users if artifact.is_dot_product else None,
        "items.npy": artifact.items if artifact.is_dot_product else None,
        "weights.npz": artifact.weights,
        "user_ids.json": artifact.user_ids,
        "item_ids.json": artifact.item_ids,
        "popularity.npy": artifact.popularity,
        "trend.npy": artifact.trend,
        "tie_priorities.npy": artifact.tie_priorities,
        "histories.npz": _encode_histories(artifact),
        "new_users.npz": artifact.new_users and _encode_new_users(artifact.new_users),
        "cell.json": artifact.cell,
    }


def _encode_histories(artifact: ModelArtifact) -> dict[str, np.ndarray] | None:
    if (history := artifact.history) is None:
        return None
    fallback = np.frombuffer(json.dumps(artifact.fallback_histories).encode(), np.uint8)
    arrays: dict[str, np.ndarray] = {"offsets": history.offsets, "items": history.items, "fallback": fallback}
    if artifact.filtered is not None:
        arrays |= {"filtered_offsets": artifact.filtered.offsets, "filtered_items": artifact.filtered.items}
    return arrays if artifact.user_degrees is None else arrays | {"degrees": artifact.user_degrees}


def _decode_histories(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Return the fields of the artifact that `_encode_histories` returned `arrays` for, which may be empty."""
    history, filtered = (
        Pairs(arrays[f"{prefix}offsets"], arrays[f"{prefix}items"]) if f"{prefix}items" in arrays else None
        for prefix in ("", "filtered_")
    )
    fallback = json.loads(arrays["fallback"].tobytes()) if "fallback" in arrays else {}
    return {
        "history": history,
        "filtered": filtered,
        "fallback_histories": fallback,
        "user_degrees": arrays.get("degrees"),
    }


def _compute_manifest_checksum(manifest: Mapping[str, Any]) -> int:
    fields = {key: value for key, value in manifest.items() if key != "checksum"}
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _parse_manifest(directory: Path, content: bytes) -> dict[str, Any]:
    """Return the manifest, with None in `checksums` for each file that format 1 has no checksum of."""
    with suppress(ValueError, KeyError, TypeError):
        manifest: dict[str, Any] = json.loads(content)
        if (version := manifest["format"]) > FORMAT:
            raise UserError(f"{directory} has model format {version}, and this embscale reads {FORMAT}: upgrade it")
        if version == 1 and {"user_checksums", "trained_on"} <= {*manifest}:
            unchecked = ["users.npy"] * ("items.npy" in manifest["checksums"])
            unchecked += ["new_users.npz"] * bool(manifest["new_users"])
            return manifest | {"checksums": manifest["checksums"] | dict.fromkeys(unchecked)}
        if manifest["checksum"] == _compute_manifest_checksum(manifest):
            return manifest
    raise ValueError(f"{MANIFEST} is damaged")


def _read_files(directory: Path, manifest: Mapping[str, Any]) -> ModelArtifact:
    checksums = manifest["checksums"]
    if not {*checksums} <= {*FILES}:
        raise ValueError(f"{MANIFEST} is damaged")
    with ExitStack() as stack:  # all are opened first, so that a replacement during a long read has no effect
        files = {name: stack.enter_context((directory / name).open("rb")) for name in checksums}
        values = {name: _decode_file(name, file.read(), checksums[name]) for name, file in files.items()}
    if weights := values.get("weights.npz"):
        users, items = (next(weights[key] for key in weights if key.startswith(role)) for role in ("users_", "items_"))
    else:
        users, items = values["users.npy"], values["items.npy"]
    new_users = values.get("new_users.npz")
    if manifest["format"] == 1:
        _verify_format_1(manifest, users, items, new_users)
    return ModelArtifact(
        cell=values["cell.json"],
        user_ids=values["user_ids.json"],
        item_ids=values["item_ids.json"],
        users=users,
        items=items,
        popularity=values["popularity.npy"],
        trend=values.get("trend.npy"),
        tie_priorities=values.get("tie_priorities.npy"),
        weights=weights,
        fold_in=partial(_decode_new_users, new_users) if new_users else None,
        **_decode_histories(values.get("histories.npz", {})),
        **{name: manifest[name] for name in _METADATA_FIELDS if name in manifest},
    )


def _decode_file(name: str, content: bytes, checksum: int | None) -> Any:
    """Return the value in `content`, the bytes of the file `name`. Raise ValueError unless they match `checksum`."""
    if checksum is None or zlib.crc32(content) == checksum:
        with suppress(ValueError, EOFError, OSError, RuntimeError, BadZipFile):
            if name.endswith(".json"):
                return json.loads(content)
            arrays = np.load(io.BytesIO(content))
            is_lazy = name == "new_users.npz" and checksum is not None  # it is large, and most requests do not use it
            return dict(arrays) if name.endswith(".npz") and not is_lazy else arrays
    raise ValueError(f"{name} is damaged or belongs to another model")


def _verify_format_1(
    manifest: Mapping[str, Any], users: np.ndarray, items: np.ndarray, new_users: Mapping[str, np.ndarray] | None
) -> None:
    """Verify the two files that format 1 has no whole checksum of."""
    blocks = np.split(np.ascontiguousarray(users), range(_FORMAT_1_BLOCK_ROWS, len(users), _FORMAT_1_BLOCK_ROWS))
    if [zlib.crc32(block.data) for block in blocks] != manifest["user_checksums"]:
        raise ValueError("users.npy is damaged or belongs to another model")
    if new_users is not None and np.sum(new_users.get("root.is_trained", 0)) != len(items):
        raise ValueError("new_users.npz is damaged or belongs to another model")


def _encode_new_users(new_users: Any) -> dict[str, np.ndarray]:
    from embscale.serving.serialization import serialize_dataclass  # imports SciPy

    return serialize_dataclass(new_users)


def _decode_new_users(arrays: Mapping[str, np.ndarray]) -> Any:
    from embscale.serving.new_users import NewUsers  # imports SciPy
    from embscale.serving.serialization import deserialize_dataclass

    return deserialize_dataclass(NewUsers, arrays)

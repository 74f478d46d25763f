"""The results of outside models, which `embscale evaluate` stores in a study."""

import hashlib
import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from embscale.runtime.files import open_atomically
from embscale.study.store import Study


class ExternalResult(BaseModel):
    """The test scores of a model that was trained elsewhere, on one split of a study."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    name: str
    """The user's text. A later result with the same name and fingerprint replaces this one."""
    fingerprint: str
    input_type: Literal["vectors", "lists"]
    dim: int | None = None
    """The width of its vectors. Like `dtype` and `vector_bytes`, it is None for lists."""
    dtype: str | None = None
    vector_bytes: int | None = None
    metrics: dict[str, float]
    """The test metrics, under the keys of `Record.metrics`."""
    user_ndcg: np.ndarray = Field(exclude=True)
    """Each evaluated user's test NDCG@20, in the order of `CellDirectory.read_user_ndcg`."""
    notes: list[str] = []
    """Sentences on what the input lacked, such as users or items."""
    warnings: list[str] = []
    """Sentences on why the scores may be invalid, such as training on the test part."""


def write_external_result(study: Study, result: ExternalResult) -> None:
    """Store `result` in `study` atomically."""
    path = _get_directory(study, result.fingerprint) / f"{hashlib.sha256(result.name.encode()).hexdigest()[:16]}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        np.savez(file, summary=result.model_dump_json(), user_ndcg=result.user_ndcg)


def read_external_results(study: Study, fingerprint: str) -> list[ExternalResult]:
    """Return the results of `study` on the split `fingerprint`, in order of name. Corrupt files are skipped."""
    results = []
    for path in _get_directory(study, fingerprint).glob("*.npz"):
        with suppress(ValueError, KeyError, EOFError, zipfile.BadZipFile), path.open("rb") as file:
            arrays = np.load(file)
            results.append(ExternalResult(**json.loads(arrays["summary"].item()), user_ndcg=arrays["user_ndcg"]))
    return sorted(results, key=lambda result: result.name)


def _get_directory(study: Study, fingerprint: str) -> Path:
    return study.path / "external" / fingerprint

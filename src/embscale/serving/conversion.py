"""The conversion of a model to another data type or vector space."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from embscale.runtime.errors import UserError
from embscale.runtime.quantization import (
    compute_item_scale,
    create_mixing_rotation,
    parse_dtype,
    rotate_vectors,
    round_users,
    round_vectors,
)
from embscale.serving.alignment import compute_alignment
from embscale.serving.artifact import ModelArtifact

if TYPE_CHECKING:
    from embscale.serving.new_users import NewUsers


def convert_artifact(artifact: ModelArtifact, dtype: str | None, item_scale: float | None = None) -> ModelArtifact:
    """Return `artifact` with its vectors in `dtype`, or unchanged if that is None.

    Args:
        item_scale: The factor of the item vectors, by default `compute_item_scale` of them.
    """
    if dtype is None or (dtype := parse_dtype(dtype)) == artifact.dtype:
        return artifact
    if not artifact.is_dot_product:
        raise create_dtype_error(artifact.cell["config"]["model"]["name"], dtype)
    rotated = _rotate_artifact(artifact, create_mixing_rotation(artifact.items.shape[1], dtype))
    return _round_artifact(rotated, dtype, item_scale or compute_item_scale(rotated.items, dtype))


def align_artifact(artifact: ModelArtifact, reference: ModelArtifact) -> ModelArtifact:
    """Return `artifact`, in its own data type, in the vector space of `reference`.

    If the types are equal, the items also keep the scale of `reference` as far as their range allows, so that old and
    new item rows compete fairly in one index.
    """
    if artifact.item_scale == reference.item_scale and np.array_equal(artifact.items, reference.items):
        return artifact
    rotated = _rotate_artifact(artifact, compute_alignment(artifact, reference))
    preferred = reference.item_scale if reference.dtype == artifact.dtype else None
    return _round_artifact(rotated, artifact.dtype, compute_item_scale(rotated.items, artifact.dtype, preferred))


def create_dtype_error(model_name: str, dtype: str) -> UserError:
    """Return the error for storing the model `model_name`, which has no vectors, in `dtype`."""
    return UserError(f"model {model_name} cannot be stored in {dtype}, since its score is not a dot product of vectors")


def _rotate_artifact(artifact: ModelArtifact, rotation: np.ndarray | None) -> ModelArtifact:
    """Return `artifact` in float32 under `rotation`, from its unrounded vectors if it still has them."""
    users, items = artifact.unrounded or (artifact.users.astype(np.float32, copy=False), artifact.unscale_items())
    fold_in = artifact.fold_in
    if rotation is not None and fold_in is not None:
        fold_in = partial(_rotate_new_users, artifact, rotation)  # lazily, since building a teacher is slow
    users, items = rotate_vectors(users, rotation), rotate_vectors(items, rotation)
    return replace(artifact, users=users, items=items, item_scale=1.0, unrounded=None, fold_in=fold_in)


def _rotate_new_users(artifact: ModelArtifact, rotation: np.ndarray) -> "NewUsers":
    assert artifact.new_users
    return artifact.new_users.apply_rotation(rotation)


def _round_artifact(artifact: ModelArtifact, dtype: str, item_scale: float) -> ModelArtifact:
    """Return the float32 `artifact` in `dtype`, with its items multiplied by `item_scale`."""
    return replace(
        artifact,
        users=round_users(artifact.users, dtype),
        items=round_vectors(artifact.items, item_scale, dtype),
        item_scale=item_scale,
        unrounded=None if dtype == "float32" else (artifact.users, artifact.items),
    )

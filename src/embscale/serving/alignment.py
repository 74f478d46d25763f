"""The rotation of a model's vectors into the space of another model, so that old and new vectors can be mixed.

Training determines the vectors only up to a rotation. A rotation changes no score and no cosine within a model.
"""

import numpy as np

from embscale.runtime.quantization import MAX_ROTATED_DIM
from embscale.serving.artifact import ModelArtifact
from embscale.serving.ids import find_shared_rows

_ROWS_PER_BLOCK = 2**14


def get_alignment_error(artifact: ModelArtifact, reference: ModelArtifact) -> str | None:
    """Return the reason why `artifact` cannot be aligned to `reference`, or None."""
    if not (artifact.is_dot_product and reference.is_dot_product):
        return "only dot-product models have a vector space"
    if (dim := artifact.items.shape[1]) != reference.items.shape[1]:
        return f"the width changes from {reference.items.shape[1]:,} to {dim:,}"
    if dim > MAX_ROTATED_DIM:  # the cost grows with the cube of the width
        return f"the width is above {MAX_ROTATED_DIM:,}"
    if {*reference.item_ids}.isdisjoint(artifact.item_ids):
        return "the two models share no item"
    return None


def compute_alignment(artifact: ModelArtifact, reference: ModelArtifact) -> np.ndarray:
    """Return the rotation that brings the vectors of `artifact` closest to those of `reference` with the same ids.

    This is the orthogonal Procrustes problem. Users and items have equal total weight, whatever their counts and norms,
    so the two models can have different data types.
    """
    covariance = _compute_covariance(artifact.items, artifact.item_ids, reference.items, reference.item_ids)
    covariance += _compute_covariance(artifact.users, artifact.user_ids, reference.users, reference.user_ids)
    left, _, right = np.linalg.svd(covariance)
    return (left @ right).astype(np.float32)


def _compute_covariance(
    vectors: np.ndarray, ids: list[str], reference_vectors: np.ndarray, reference_ids: list[str]
) -> np.ndarray:
    """Return the cross-covariance, with unit norm, of the `vectors` and `reference_vectors` that share an id."""
    reference_rows, rows = find_shared_rows(reference_ids, ids)
    covariance = np.zeros((vectors.shape[1],) * 2)
    for start in range(0, len(rows), _ROWS_PER_BLOCK):
        block = slice(start, start + _ROWS_PER_BLOCK)
        covariance += np.matmul(vectors[rows[block]].T, reference_vectors[reference_rows[block]], dtype=np.float32)
    return covariance / (np.linalg.norm(covariance) or 1)

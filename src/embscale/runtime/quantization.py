"""The data types in which vectors are stored. In each, the dot product of two stored rows ranks the items.

A user's ranking is unchanged by a rotation of all vectors, by one positive scale for all items, and by any positive
scale of that user's vector. Rounding uses these three, so a vector store needs no scale.
"""

from typing import Literal, get_args

import numpy as np

from embscale.runtime.errors import UserError
from embscale.runtime.randomness import create_rng

DType = Literal["float32", "float16", "int8"]
DTYPES: tuple[DType, ...] = get_args(DType)

MAX_ROTATED_DIM = 4096
"""The largest width that is rotated. A rotation has the square of the width as its size."""
_INT8_LIMIT = 127
_MIN_INT8_RANGE = 0.75
"""The fraction of int8's range that the items use at least, when they keep another model's scale."""
_FLOAT16_NORMS = 2**-4, 2**7
"""Smaller norms lose digits to subnormal values, and two larger ones can have a dot product that overflows."""
_VALUES_PER_BLOCK = 2**21


def count_vector_bytes(dim: int, dtype: str) -> int:
    """Return the size of one stored vector of width `dim` in `dtype`. No scale is stored with it."""
    return dim * np.dtype(dtype).itemsize


def parse_dtype(dtype: object) -> DType:
    """Return the entry of `DTYPES` that the name or NumPy type `dtype` specifies, or raise UserError."""
    for name in DTYPES:
        if dtype is getattr(np, name) or str(dtype) == name:
            return name
    raise UserError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")


def quantize_vectors(users: np.ndarray, items: np.ndarray, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the float32 tables `users` and `items` as they are stored in `dtype`.

    Cast the results to float32 before multiplying them, since NumPy accumulates int8 products in int8.
    """
    rotation = create_mixing_rotation(items.shape[1], dtype)
    users, items = rotate_vectors(users, rotation), rotate_vectors(items, rotation)
    return round_users(users, dtype), round_vectors(items, compute_item_scale(items, dtype), dtype)


def create_mixing_rotation(dim: int, dtype: str) -> np.ndarray | None:
    """Return the fixed rotation that vectors of width `dim` get before they are rounded to `dtype`, or None.

    It spreads each column evenly over all columns. Without it, a few outliers take up the range of int8: the
    singular vectors of a sparse log are concentrated on single items.
    """
    if dtype != "int8" or dim > MAX_ROTATED_DIM:
        return None
    midpoints, signs = np.arange(dim) + 0.5, create_rng(0, "mixing").choice([-1, 1], (dim, 1))
    return (signs * np.sqrt(2 / dim) * np.cos(np.pi / dim * np.outer(midpoints, midpoints))).astype(np.float32)


def rotate_vectors(vectors: np.ndarray, rotation: np.ndarray | None) -> np.ndarray:
    """Return the float32 product of `vectors` and `rotation`, or `vectors` if it is None.

    It is computed in float64, so that a row is rounded alike whichever other rows and BLAS library it is used with.
    """
    if rotation is None:
        return vectors
    rotated, rotation = np.empty(vectors.shape, np.float32), rotation.astype(np.float64)
    for start in range(0, len(vectors), row_count := _VALUES_PER_BLOCK // len(rotation)):
        rotated[start : start + row_count] = vectors[start : start + row_count].astype(np.float64) @ rotation
    return rotated


def compute_item_scale(items: np.ndarray, dtype: str, preferred: float | None = None) -> float:
    """Return the factor by which all `items` are multiplied before they are rounded to `dtype`.

    It is the admissible one nearest to `preferred`, which defaults to the largest for int8 and otherwise to 1.
    """
    return 1.0 if dtype == "float32" else float(_fit_scale(_measure_rows(items, dtype).max(), dtype, preferred))


def round_users(users: np.ndarray, dtype: str) -> np.ndarray:
    """Return `users` in `dtype`, each row with its own scale."""
    scales = 1.0 if dtype == "float32" else _fit_scale(_measure_rows(users, dtype)[:, None], dtype, None)
    return round_vectors(users, scales, dtype)


def round_vectors(vectors: np.ndarray, scale: float | np.ndarray, dtype: str) -> np.ndarray:
    """Return `vectors` times `scale` in `dtype`. The scale of float32 is always 1."""
    if dtype == "float32":
        return vectors.astype(np.float32, copy=False)
    scaled = vectors * np.float32(scale)
    return (np.rint(scaled, out=scaled) if dtype == "int8" else scaled).astype(dtype)


def _measure_rows(vectors: np.ndarray, dtype: str) -> np.ndarray:
    """Return the size of each row that the range of `dtype` limits: its largest value for int8, or else its norm."""
    if dtype == "int8":
        return np.maximum(vectors.max(axis=1), -vectors.min(axis=1))
    return np.sqrt(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float64))


def _fit_scale(sizes: np.ndarray, dtype: str, preferred: float | None) -> np.ndarray:
    """Return the scales nearest to `preferred` that bring `sizes`, from `_measure_rows`, into the range of `dtype`."""
    lowest, highest = (_MIN_INT8_RANGE * _INT8_LIMIT, _INT8_LIMIT) if dtype == "int8" else _FLOAT16_NORMS
    sizes, default = np.maximum(sizes, 1e-30), np.inf if dtype == "int8" else 1
    return np.clip(preferred or default, lowest / sizes, highest / sizes).astype(np.float32)

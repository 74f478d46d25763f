"""The rounding of vectors to their stored types."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.runtime.quantization import DTYPES, count_vector_bytes, create_mixing_rotation, quantize_vectors


def compute_score_error(users, items, dtype):
    """Return the largest distance between a user's exact and stored scores, both scaled to unit norm."""
    tables = (users, items), quantize_vectors(users, items, dtype)
    exact, stored = (left.astype(np.float64) @ right.astype(np.float64).T for left, right in tables)
    exact, stored = (scores / np.linalg.norm(scores, axis=1, keepdims=True) for scores in (exact, stored))
    return np.linalg.norm(exact - stored, axis=1).max()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0), ("float16", 1e-3), ("int8", 0.03)])
@given(st.integers(0, 99), st.integers(1, 40), st.integers(-12, 12))
def test_stored_rows_give_each_user_the_same_scores_up_to_a_factor(dtype, tolerance, seed, dim, exponent):
    rng = np.random.default_rng(seed)
    users = (rng.standard_normal((9, dim)) * 10 ** rng.uniform(-12, 12, (9, 1))).astype(np.float32)
    items = (rng.standard_normal((50, dim)) * 10.0**exponent).astype(np.float32)
    assert compute_score_error(users, items, dtype) <= tolerance
    stored_users, stored_items = quantize_vectors(users, items, dtype)
    assert stored_users[0].nbytes == stored_items[0].nbytes == count_vector_bytes(dim, dtype)
    np.testing.assert_array_equal(quantize_vectors(users[3:4], items, dtype)[0], stored_users[3:4])
    if dtype == "float16":
        assert np.isfinite(stored_users @ stored_items.T).all()


def test_an_item_with_a_column_of_its_own_does_not_use_up_the_range_of_int8():
    rng = np.random.default_rng(0)
    users, items = (rng.standard_normal((count, 128), np.float32) for count in (9, 500))
    users[:, 5], items[0, 5] = 0, 200
    assert compute_score_error(users, items, "int8") < 0.1  # it is 0.45 without the rotation


@pytest.mark.parametrize("dim", [1, 2, 7, 64])
def test_the_mixing_rotation_is_orthogonal(dim):
    rotation = create_mixing_rotation(dim, "int8")
    np.testing.assert_allclose(rotation @ rotation.T, np.eye(dim), atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_vectors_stay_zero(dtype):
    zeros = np.zeros((2, 3), np.float32)
    assert not np.any(quantize_vectors(zeros, zeros, dtype))


def test_float16_only_rounds_vectors_of_ordinary_norms():
    vectors = np.random.default_rng(0).standard_normal((9, 8), np.float32)
    np.testing.assert_array_equal(quantize_vectors(vectors, vectors, "float16"), [vectors.astype(np.float16)] * 2)

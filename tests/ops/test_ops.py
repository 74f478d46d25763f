from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from embscale.ops import products, tiling
from embscale.ops.adam import AdamState, apply_adam_
from embscale.ops.attention import compute_attention
from embscale.ops.deferred import LazyAdamState
from embscale.ops.dropout import Mask, apply_dropout, draw_mask_keys
from embscale.ops.group import ProcessGroup
from embscale.ops.infonce import build_contrasts, compute_info_nce_
from embscale.ops.init import Initializer
from embscale.ops.mlp_grid import add_mlp_grid_
from embscale.ops.scores import Triples, pair_scores
from embscale.ops.sparse import LazyProduct, SparseMatrix
from embscale.runtime.threads import set_thread_count


@settings(max_examples=16)
@given(seed=st.integers(0, 99), scale=st.sampled_from([1e-10, 1e-8, 1e-6, 1.0]), restore_at=st.integers(0, 599))
def test_deferred_adam_is_dense_adam(seed, scale, restore_at):
    """With gradients around eps, rows that idle past the horizon, and a restart from the stored state."""
    random = np.random.default_rng(seed)
    dense = torch.zeros(12, 3, dtype=torch.float64, requires_grad=True)
    optimizer, weight, clock = (
        torch.optim.Adam([dense], 1e-3),
        AdamState.from_value(dense.detach().clone()),
        LazyAdamState(12, 1e-3, dense.device),
    )
    for step, taking_part in enumerate(random.random((600, 12)) < np.geomspace(1, 0.002, 12)):
        if step == restore_at:
            stored, clock = clock.get_row_steps(), LazyAdamState(12, 1e-3, dense.device)
            clock.restore_state(step, stored)
        rows = torch.from_numpy(np.flatnonzero(taking_part).astype(np.int32))
        grad = torch.from_numpy(random.normal(0, scale, (len(rows), 3)))
        apply_adam_(weight, LazyProduct.from_value(grad), step + 1, 1e-3, current_rows=clock.read_rows(weight, rows))
        clock.end_step(rows)
        dense.grad = torch.zeros_like(dense).index_add_(0, rows, grad)
        optimizer.step()
    clock.flush_updates_([weight])
    assert (weight.value - dense).abs().max() < 1e-6 * dense.abs().max()
    torch.testing.assert_close(weight.square, optimizer.state[dense]["exp_avg_sq"], rtol=1e-9, atol=0)


@pytest.mark.parametrize("temperature", [0.5, 0.001])
@pytest.mark.parametrize("many", [100, 1000])
@pytest.mark.parametrize("threads", [1, 2])
def test_info_nce_in_slices(temperature, many, threads, monkeypatch):
    """With 100 as many, the items' logits are streamed and the users' are held."""
    monkeypatch.setattr(tiling, "STREAMING_MIN_CANDIDATES", many)
    monkeypatch.setattr(tiling, "STREAMING_MAX_WIDTH", 0)
    monkeypatch.setattr(tiling, "MAX_CACHED_LOGITS", 1000)
    monkeypatch.setitem(tiling.MAX_LOGITS, False, 4000 if many > 100 else 160)
    set_thread_count(threads)
    torch.manual_seed(0)
    first, second = (torch.randn(200, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    ids = np.random.default_rng(0).integers([[0], [90]], [[90], [200]], (2, 150))
    logits = F.normalize(first) @ F.normalize(second).T / temperature
    users, items = torch.from_numpy(ids)
    plain = F.cross_entropy(logits[users, :90], users, reduction="sum")
    plain += F.cross_entropy(logits[items, 90:], items - 90, reduction="sum")
    anchors, contrasts = build_contrasts(ids, 90, 200, first.device)
    loss = compute_info_nce_(first[anchors], second.clone(), contrasts, temperature, ProcessGroup())
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(*(torch.autograd.grad(3 * value, [first, second]) for value in (loss, plain)))


@settings(max_examples=40, deadline=None)
@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 150), st.integers(1, 70)),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    sharpness=st.sampled_from([0.5, 1 / (tiling.MIN_STABLE_TEMPERATURE * np.log(2))]),
)
def test_attention_is_its_definition_on_any_number_of_threads(shape, dtype, sharpness):
    (n, m, width), generator = shape, torch.Generator().manual_seed(0)
    queries, keys = (F.normalize(torch.randn(rows, width, dtype=dtype, generator=generator)) for rows in (n, m))
    factors, actual = torch.rand(m, dtype=dtype, generator=generator), []
    for threads in (1, 2):
        set_thread_count(threads)
        actual.append(compute_attention(queries, keys, factors, sharpness))
    with mock.patch("embscale.ops.kernel.ENABLED", False):
        totals, sums = compute_attention(queries.double(), keys.double(), factors.double(), sharpness)
    assert all(map(torch.equal, *actual))
    error = 100 * torch.finfo(dtype).eps  # a cosine's last bit is multiplied by the sharpness
    assert (actual[0][0] / totals - 1).abs().max() < error
    assert ((actual[0][1] - sums) / totals[:, None]).abs().max() < error


def test_attention_passes_on_what_is_not_a_number():
    keys = torch.tensor([[1.0, 0.0], [torch.nan, 0.0]])
    assert compute_attention(torch.ones(3, 2), keys, torch.ones(2), 1.0)[0].isnan().all()


@given(
    shape=st.tuples(st.integers(1, 9), st.sampled_from([1, 64, 100, 300]), st.integers(1, 20), st.integers(1, 9)),
    spread=st.sampled_from([0.0, 0.1, 3.0]),
)
def test_the_mlp_grid_equals_its_definition(shape, spread):
    """With a small `spread` around the units' means most units are skipped, and with a large one none is."""
    (user_count, item_count, unit_count, output_count), rng = shape, np.random.default_rng(0)
    shapes = (user_count, item_count), (user_count, unit_count), (item_count, unit_count), (output_count, unit_count)
    scores, users, items, matrix, bias, output, means = (
        torch.from_numpy(rng.normal(size=size)) for size in (*shapes, output_count, output_count, unit_count)
    )
    users, items = spread * users, spread * items + means
    expected = scores + F.linear((users[:, None] + items).relu(), matrix, bias).relu() @ output
    set_thread_count(1)
    with mock.patch("embscale.ops.mlp_grid._BAND_ITEMS", 128):
        add_mlp_grid_(scores, users, items, matrix, bias, output)
    torch.testing.assert_close(scores, expected)


def test_dropout_masks_are_fair_and_independent(kernels):
    random, ones = np.random.default_rng(0), torch.ones(3000, 300)
    mask = Mask(torch.from_numpy(draw_mask_keys(random, 3000)), torch.from_numpy(draw_mask_keys(random, 1, 300)), 0.1)
    out = apply_dropout(ones, None, mask).numpy()
    assert np.unique(out) == pytest.approx([0, 1 / 0.9])
    assert (out == 0).mean() == pytest.approx(0.1, abs=0.002)
    for draws in (out.T, out[:300]):
        correlations = np.corrcoef(draws)[np.triu_indices(300, 1)]
        assert correlations.std() * draws.shape[1] ** 0.5 == pytest.approx(1, abs=0.1)


@given(width=st.integers(1, 200), cuts=st.sets(st.integers(1, 199), max_size=4))
def test_any_block_draws_its_own_part_of_the_weights(width, cuts):
    init, ends = Initializer((3,), "normal", 1.0), [0, *sorted(cut for cut in cuts if cut < width), width]
    parts = [init.draw_weights(7, "table", width, slice(*pair)) for pair in pairwise(ends)]
    assert torch.equal(torch.cat(parts, 1), init.draw_weights(7, "table", width))


def test_bfloat16_rounds_products_and_float32_does_not():
    left, right = torch.rand(2, 30, 30, generator=torch.Generator().manual_seed(0))
    errors = {}
    for precision in ("bfloat16", "float32"):
        products.use_precision(precision)
        errors[precision] = (
            (products.multiply_matrices(left, right, torch.ones(30, 30), add=True) / (left @ right + 1) - 1).abs().max()
        )
    assert errors["float32"] < 1e-6 < 1e-4 < errors["bfloat16"] < 2e-2


WIDTHS = st.sampled_from([1, 2, 16, 17, 32, 33, 63, 64, 100, 128, 256, 300, 448])
"""Around the ends of strips, and wide enough for threads to divide the columns."""


@given(
    seed=st.integers(0, 99),
    width=WIDTHS,
    density=st.sampled_from([0.0, 0.05, 0.6]),
    base=st.sampled_from(["none", "all", "first", "some"]),
    threads=st.integers(1, 3),
    tuned=st.booleans(),
)
def test_a_sparse_product_and_adam_on_it_are_the_dense_ones(seed, width, density, base, threads, tuned):
    random = np.random.default_rng(seed)
    matrix = sparse.random_array((23, 40), density=density, rng=random).tocsr()
    dense, start, value, l2 = (torch.from_numpy(random.normal(size=(n, width))) for n in (40, 23, 23, 23))
    rows = torch.from_numpy(random.permutation(23) if base == "some" else np.arange(23)).int()
    rows = rows[: {"none": 0, "all": 23}.get(base, 9)]
    start, l2 = start[: len(rows)], l2[:, 0].abs()
    expected = (torch.from_numpy(matrix.toarray()) @ dense).index_add_(0, rows, start) / 4
    plain = torch.optim.Adam([reference := value.clone()], 0.1)

    parts = None if base == "none" else start, 0.25, rows if base == "some" else None
    product, weight = (
        LazyProduct(SparseMatrix.from_scipy(matrix, dense.device), dense, *parts),
        AdamState.from_value(value),
    )
    set_thread_count(threads)
    with mock.patch("embscale.ops.sparse._MIN_PARALLEL_WORK", 0), mock.patch("embscale.ops.kernel.ENABLED", tuned):
        torch.testing.assert_close(product.compute_value(), expected)
        for step, (grad, factors) in enumerate(
            [(product, None), (product, l2), (LazyProduct.from_value(expected), None)], 1
        ):
            reference.grad = expected if factors is None else expected + l2[:, None] * reference
            plain.step()
            apply_adam_(weight, grad, step, 0.1, factors)
    torch.testing.assert_close(value, reference)


@given(seed=st.integers(0, 99), width=WIDTHS, threads=st.integers(1, 3), weighted=st.booleans())
def test_threads_divide_scores_without_changing_them(seed, width, threads, weighted):
    random = np.random.default_rng(seed)
    table, ids = torch.from_numpy(random.normal(size=(9, width))), random.integers(9, size=(3, 11), dtype=np.int32)
    set_thread_count(threads)
    with mock.patch("embscale.ops.sparse._MIN_PARALLEL_WORK", 0):
        scores = pair_scores(table, Triples.from_rows(ids, 9, table.device), table[0] if weighted else None)
    torch.testing.assert_close(scores, (table[ids[0]] * (table[0] if weighted else 1) * table[ids[1:]]).sum(2))


@given(
    shape=st.sampled_from([(20, 30, 40), (300, 17, 16), (16, 1400, 24), (24, 70, 16)]),
    layouts=st.tuples(*[st.sampled_from(["rows", "columns", "strided"])] * 3),
    into=st.sampled_from(["new", "out", "add"]),
)
def test_onednns_products_are_torchs(shape, layouts, into):
    def make_matrix(rows, columns, layout):
        values = torch.randn(rows, 2 * columns, generator=torch.Generator().manual_seed(rows))[:, :columns]
        return {"rows": values.contiguous(), "columns": values.T.contiguous().T, "strided": values}[layout]

    m, k, n = shape
    left, right, out = map(make_matrix, (m, k, m), (k, n, n), layouts)
    expected = left.double() @ right.double() + out * (into == "add")
    with mock.patch.multiple(products, ONEDNN=torch.backends.mkldnn.is_available(), _LARGE=0, _MAX_RESULT_FLOATS=0):
        actual = products.matmul(left, right, None if into == "new" else out, add=into == "add")
    torch.testing.assert_close(actual.double() if into == "new" else out.double(), expected, rtol=1e-5, atol=1e-3)

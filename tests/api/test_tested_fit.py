"""Cells with `protocol.refit` and `protocol.dtype`, against plain NumPy evaluations of separate fits."""

import numpy as np
import pytest

from embscale.data.merging import merge_parts
from embscale.production.refit import refit_cell
from embscale.ranking.metrics import compute_ndcg
from embscale.runtime.errors import UserError
from embscale.runtime.quantization import quantize_vectors
from embscale.study.record import TEST, VALID
from embscale.study.store import Study
from embscale.training.fitting import load_fitted_model
from tests.support import TINY, compose_settings, train_in_process

MODELS = {"ials": (), "lightgcn": ("trainer.max_epochs=2",)}


def compute_plain_ndcg(vectors, dtype, masked, targets):
    """Return the mean NDCG@20 of `vectors` in `dtype` under the worst and the best order of tied items."""
    users, items = (table.astype(np.float64) for table in quantize_vectors(*vectors, dtype))
    scores, evaluated = users @ items.T, np.flatnonzero(targets.counts)
    scores[masked.users, masked.items] = -np.inf
    is_target = np.zeros(scores.shape)
    is_target[targets.users, targets.items] = 1
    orders = (np.lexsort([sign * is_target, -scores])[evaluated, :20] for sign in (1, -1))
    return [compute_ndcg(lists, targets.select_rows(evaluated)).mean() for lists in orders]


@pytest.fixture(scope="module", params=MODELS)
def cells(request, tmp_path_factory):
    """A study, the overrides of its one model, and its records by `protocol.refit` and type."""
    path = tmp_path_factory.mktemp("tested")
    overrides = (*TINY, f"model={request.param}", *MODELS[request.param], "model.dim=4", "logger=none")
    records = train_in_process(path, *overrides, "protocol.refit=false,true", "protocol.dtype=float32,int8")
    return Study.open(path), overrides, {(record.config.protocol.refit, record.dtype): record for record in records}


def test_a_refit_changes_the_test_and_the_weights_but_not_validation(cells):
    study, _, records = cells
    plain, refitted = records[False, "float32"], records[True, "float32"]
    assert len({record.id for record in records.values()}) == 4
    assert (refitted.metrics[VALID], refitted.popular[VALID]) == (plain.metrics[VALID], plain.popular[VALID])
    assert refitted.popular[TEST] != plain.popular[TEST]
    merged = merge_parts(study.load_dataset(plain.data.fingerprint), False)
    expected, (users, items) = refit_cell(study, plain, without_test=True), load_fitted_model(study, refitted).vectors
    np.testing.assert_allclose(users, expected.users, atol=1e-5)
    np.testing.assert_allclose(items[merged.popularity > 0], expected.items, atol=1e-5)
    assert refitted.unreachable_fraction == np.mean(~np.isin(merged.test.items, merged.train.items))


def test_metrics_are_those_of_the_vectors_as_stored(cells):
    study, _, records = cells
    data = study.load_dataset(records[False, "int8"].data.fingerprint)
    first_fit = load_fitted_model(study, records[False, "float32"]).vectors
    for (has_refit, dtype), record in records.items():
        tested = load_fitted_model(study, records[has_refit, "float32"]).vectors
        np.testing.assert_array_equal(np.vstack(load_fitted_model(study, record).vectors), np.vstack(tested))
        for key, (low, high) in (
            (VALID, compute_plain_ndcg(first_fit, dtype, data.train, data.valid)),
            (TEST, compute_plain_ndcg(tested, dtype, data.train | data.valid, data.test)),
        ):
            assert low - 1e-9 <= record.metrics[key] <= high + 1e-9
    assert records[False, "int8"].metrics != records[False, "float32"].metrics


def test_a_further_cutoff_is_measured_on_the_same_fits(cells):
    study, overrides, records = cells
    overrides = (*overrides, "protocol.dtype=int8", "protocol.top_k=[3]")
    for record in train_in_process(study.path, *overrides, "protocol.refit=false,true"):
        assert record.metrics.items() > records[record.config.protocol.refit, "int8"].metrics.items()
        assert record.metrics["valid_recall@3"] <= record.metrics["valid_recall@5"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("protocol.refit=true trainer=ddp", "protocol.refit needs a cell on one device"),
        ("protocol.dtype=int8 trainer=sharded", "protocol.dtype needs a cell on one device"),
        ("protocol.dtype=float16 model=neumf", "needs a dot product"),
    ],
)
def test_unsupported_cells_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        compose_settings(*overrides.split())

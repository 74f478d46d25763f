from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from embscale.ranking.metrics import compute_ndcg
from embscale.ranking.top_k import ItemScores
from embscale.runtime.csr import Pairs
from embscale.solvers.base import Problem, get_default_settings
from embscale.solvers.cache import CacheEntry
from embscale.solvers.families import SOLVERS, WIDTHLESS_MODELS
from embscale.solvers.matrices import as_csr
from tests.solvers import plain

every_solver = pytest.mark.parametrize("model_class", SOLVERS.values())
SMALL = {
    "svd": {"rank": 8},
    "ials": {"epochs": 2},
    "distilled": {"rank": 8, "epochs": 2, "negatives": 16, "ials_share": 0.5, "ials_dim": 4},
}


@every_solver
@settings(max_examples=10)
@given(plain.matrices, st.sampled_from([1, 2, 7, 300]))
def test_any_width_on_any_small_matrix(model_class, train, dim):
    solver = model_class(dim)
    users, items = solver.fit(Problem(train))
    assert (users.shape, items.shape) == ((train.shape[0], dim), (train.shape[1], dim))
    assert users.dtype == items.dtype == np.float32
    assert np.isfinite(users @ items.T).all()
    assert not items[~train.toarray().any(0)].any()
    assert np.isfinite(solver.fold_in(Problem(train), items)(train[:2], items)).all()
    assert solver.memory(*train.shape, train.nnz) >= users.nbytes + items.nbytes
    assert solver.seconds(*train.shape, train.nnz) > 0


@pytest.mark.parametrize("name", SOLVERS)
def test_result_is_independent_of_thread_count_and_cache_contents(name, tmp_path):
    train = plain.make_planted_split(700, 90)[0]

    def fit_vectors(dim, *arguments, **changes):
        return np.concatenate(SOLVERS[name](dim, **SMALL[name] | changes).fit(Problem(train, *arguments)))

    uncached = fit_vectors(6, 1)
    assert not np.array_equal(fit_vectors(6, 2, 1, tmp_path), uncached)
    fit_vectors(20, 1, 1, tmp_path)
    fit_vectors(6, 1, 1, tmp_path, **{"l2": 1.0} if name == "ials" else {"item_power": 0.5})
    for _ in range(2):
        np.testing.assert_array_equal(fit_vectors(6, 1, 3, tmp_path), uncached)


def test_an_entry_is_computed_once_for_each_matrix_and_settings(tmp_path):
    calls = []

    def get_arrays(seed, rank):
        entry = CacheEntry(
            Problem(plain.make_random_matrix(5, 5, 0.5, seed), cache_directory=tmp_path / "new"), "part", {"rank": rank}
        )
        return entry.get_or_compute(lambda: calls.append(1) or [np.array(seed), np.array(rank)])

    requests = [(0, 1), (0, 1.0), (1, 1), (0, 2)] * 3
    with ThreadPoolExecutor(4) as pool:
        assert [tuple(result) for result in pool.map(get_arrays, *zip(*requests, strict=True))] == requests
    assert len(calls) == 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:300],
        lambda content: bytes(len(content)),
        lambda content: content[:400] + bytes(100) + content[500:],
    ],
)
def test_a_corrupt_cache_entry_is_recomputed(tmp_path, damage):
    entry, result = (
        CacheEntry(Problem(plain.make_random_matrix(5, 5, 0.5, 0), cache_directory=tmp_path), "part", {}),
        np.arange(1, 999),
    )
    entry.write_arrays([result])
    entry.get_path().write_bytes(damage(entry.get_path().read_bytes()))
    np.testing.assert_array_equal(entry.get_or_compute(lambda: [result])[0], result)
    np.testing.assert_array_equal(entry.read_arrays()[0], result)


@pytest.mark.parametrize("name", SOLVERS)
def test_folded_in_users_score_as_well_as_trained_users(name):
    train, valid, test = plain.make_planted_split(1000, 100)
    solver, new = SOLVERS[name](8, **{"ials": {"unobserved": 0.3}}.get(name, {"knee": 4, "rank": 16})), np.arange(100)

    def compute_quality(users, items):
        lists = plain.rank_all_users(ItemScores.from_vectors(users, items), train[new])
        return compute_ndcg(lists, Pairs.from_matrix(as_csr(valid + test)).select_rows(new)).mean()

    others = Problem(train[100:])
    _, items = solver.fit(others)
    folded = solver.fold_in(others, items)(train[new], items)
    assert folded.dtype == np.float32
    assert compute_quality(folded, items) > 0.95 * compute_quality(*solver.fit(Problem(train)))


@pytest.mark.parametrize(("name", "exact"), [("svd", {}), ("ials", {"steps": 20})])
def test_folding_in_a_trained_user_gives_their_vector(name, exact):
    problem, solver = Problem(plain.make_planted_split()[0]), SOLVERS[name](6, **exact)
    users, items = solver.fit(problem)
    np.testing.assert_allclose(solver.fold_in(problem, items)(problem.train, items), users, atol=1e-4)


@pytest.mark.parametrize("model_class", (SOLVERS | WIDTHLESS_MODELS).values())
def test_settings_are_plain_values_with_defaults(model_class):
    assert {*model_class.__dataclass_fields__} - {"dim"} == {*get_default_settings(model_class)}
    assert all(isinstance(value, int | float | str) for value in get_default_settings(model_class).values())

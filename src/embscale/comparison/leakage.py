"""Tests of whether an outside model was trained on the test part. Each returns a warning, or None."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from embscale.analysis.differences import estimate_mean_variance
from embscale.comparison.external_input import ExternalVectors
from embscale.data.dataset import Dataset
from embscale.data.merging import merge_parts
from embscale.ranking.metrics import compute_ndcg
from embscale.ranking.top_k import ItemScores, rank_items
from embscale.runtime.csr import Pairs
from embscale.runtime.randomness import create_rng
from embscale.runtime.threads import count_usable_cores, limit_blas_to_one_thread
from embscale.solvers.matrices import build_matrix

MAX_USERS, MAX_COMPONENTS = 10_000, 64
"""The size of the sample of users that a test uses, and the number of principal components of their vectors."""
MIN_INFLUENCE_RATIO, MIN_Z_SCORE = 0.5, 5
"""Models that were trained on the test part measured a ratio of 0.57 or more, and others at most 0.3."""
MAX_SCORE_RATIO = 1.25
"""The largest plausible multiple of the best score that is known to use no test data."""
MIN_CHANCE_HITS, MAX_HIT_FRACTION = 12, 0.05

_PREFIX = "It looks trained on the test part"
_REMEDIATION = "Train it on the files of `embscale split`, without test.csv."


@limit_blas_to_one_thread()  # threads slow down such narrow products
def check_influence(vectors: ExternalVectors, data: Dataset) -> str | None:
    """Warn if the users' `vectors` depend on their test items in `data` about as much as on their training items.

    In any collaborative model a user's vector is close to a linear function of their items' vectors. The residual of
    that regression points towards the items that training used and the regression omits, and barely towards others.
    The control is the larger such effect of a random tenth of the training items and of the validation items, which
    a model that knows about time weights most.
    """
    users = np.flatnonzero((data.test.counts > 0) & ~np.isnan(vectors.users[:, 0]))
    users = users[_sample_rows(len(users))]
    if not (component_count := min(len(users) // 10, MAX_COMPONENTS)):
        return None
    user_vectors, item_vectors = _whiten_vectors(vectors.users[users], np.nan_to_num(vectors.items), component_count)
    train, valid, test = (
        build_matrix(pairs.select_rows(users), data.n_items)
        for pairs in (data.train, data.get_rows("valid").to_pairs(), _find_new_targets(data))
    )
    probe = train.copy()
    probe.data *= create_rng(0, "leakage").random(train.nnz) < 0.1
    *controls, (test_mean, test_error) = (
        _measure_influence(user_vectors, item_vectors, known, omitted)
        for known, omitted in (([train - probe, valid], probe), ([train], valid), ([train, valid], test))
    )
    control_mean, control_error = max(controls, key=lambda control: control[0] - 2 * control[1])
    is_significant = control_mean > MIN_Z_SCORE * control_error and test_mean > MIN_Z_SCORE * test_error
    if not is_significant or test_mean < MIN_INFLUENCE_RATIO * control_mean:
        return None
    return (
        f"{_PREFIX}: its user vectors depend on their test items {test_mean / control_mean:.0%} as much as on their "
        f"training items, where that is usually under 30%. {_REMEDIATION}"
    )


def check_missing_hits(lists: np.ndarray, users: np.ndarray, data: Dataset) -> str | None:
    """Warn if the `lists` of `users` have almost none of the test items that they would have in a random assignment.

    That is the result of a model that was trained on all of `data`, and omits each user's training items.
    """
    has_list = lists[:, 0] >= 0
    lists, targets = lists[has_list], _find_new_targets(data).select_rows(users[has_list])
    list_counts = np.bincount(lists[lists >= 0], minlength=data.n_items)
    chance_hits, hits = list_counts[targets.items].sum() / max(len(lists), 1), targets.contains_items(lists).sum()
    if chance_hits < MIN_CHANCE_HITS or hits > MAX_HIT_FRACTION * chance_hits:
        return None
    return (
        f"{_PREFIX}, with the test items filtered out as seen, so its score is too low: its lists contain {hits:,} "
        f"of their users' test items, and would contain about {chance_hits:,.0f} if they were shuffled among the "
        f"users. {_REMEDIATION}"
    )


def check_score(user_ndcg: np.ndarray, users: np.ndarray, data: Dataset, best_score: float, k: int) -> str | None:
    """Warn if `user_ndcg`, the NDCG@`k` of `users` in `data`, is significantly above every plausible score.

    `best_score` is the highest in the study. As the study may have only weak models, a score that is far above it is
    also compared with baselines that are fitted here, on all but the test part.
    """
    if len(users) < 2:
        return None
    lower_bound = user_ndcg.mean() - estimate_mean_variance(user_ndcg).margin
    if lower_bound <= MAX_SCORE_RATIO * best_score:
        return None
    rows = _sample_rows(len(users))
    best_score = max(best_score, _score_baselines(data, users[rows], k))
    if lower_bound <= MAX_SCORE_RATIO * best_score:
        return None
    return (
        f"{_PREFIX}: it scores {user_ndcg.mean():.4f}, and the best model that is known to use no test data "
        f"{best_score:.4f}. Only further inputs, such as item features, could explain that. {_REMEDIATION}"
    )


def _sample_rows(count: int) -> np.ndarray:
    return np.sort(create_rng(0, "leakage").permutation(count)[:MAX_USERS])


def _find_new_targets(data: Dataset) -> Pairs:
    """Return the test pairs with no earlier row. A repeat, or a purchase after a view, is known without a leak."""
    keys = data.test.keys
    known = np.append(data.train.keys, data.get_rows("valid").to_pairs().keys)
    return Pairs.from_keys(keys[~np.isin(keys, known, kind="sort")], data.n_users)


def _normalize_rows(table: np.ndarray) -> np.ndarray:
    return np.asarray(table / np.linalg.norm(table, axis=1, keepdims=True).clip(1e-30))


def _whiten_vectors(users: np.ndarray, items: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` principal components of unit `users`, in the basis in which `items` has orthonormal columns.

    The result does not depend on the basis of the model's vectors, or on the scale of a user's.
    """
    items = items.astype(np.float64)
    variances, basis = np.linalg.eigh(items.T @ items)
    is_used = variances > 1e-10 * variances[-1]
    scales, basis = np.sqrt(variances[is_used]), basis[:, is_used]
    users = _normalize_rows(users @ basis * scales)
    components = np.linalg.eigh(users.T @ users)[1][:, -count:]
    return users @ components, items @ (basis / scales @ components)


def _measure_influence(
    users: np.ndarray, items: np.ndarray, known: Sequence[sp.csr_array], omitted: sp.csr_array
) -> tuple[float, float]:
    """Regress `users` on their sums of `items` in each of `known`, and project the residuals on the `omitted` items.

    Returns the mean projection over the users who have an omitted item, and its standard error.
    """
    sums, counts = [part @ items for part in known], sum(part.sum(axis=1) for part in known)
    norms = np.linalg.norm(sum(sums), axis=1, keepdims=True).clip(1e-30)
    features = np.column_stack([np.hstack(sums) / norms, np.ones(len(users)), np.maximum(counts, 1) ** -0.5])
    residuals = users - features @ np.linalg.lstsq(features.T @ features, features.T @ users, rcond=1e-12)[0]
    omitted_counts = omitted.sum(axis=1)
    projections = (residuals * (omitted @ _normalize_rows(items))).sum(1)[omitted_counts > 0]
    projections /= omitted_counts[omitted_counts > 0]
    if len(projections) < 2:
        return 0, np.inf
    return projections.mean(), max(estimate_mean_variance(projections).value ** 0.5, 1e-6)  # above rounding errors


def _score_baselines(data: Dataset, users: np.ndarray, k: int) -> float:
    """Return the best NDCG@`k` of `users` among untuned models that are fitted on all but the test part of `data`."""
    from embscale.solvers.base import Problem  # the solvers load Numba
    from embscale.solvers.families import BASELINES
    from embscale.solvers.lists import rank_users
    from embscale.solvers.svd import FilteredSVD

    merged = merge_parts(data, include_test=False)
    problem = Problem.from_dataset(merged, threads=count_usable_cores())
    models = [model_class() for name, model_class in BASELINES.items() if name != "ease"]  # EASE takes cubic time
    lists = [rank_users(problem, model, users, k, merged.seen) for model in models]
    scores = ItemScores.from_vectors(*FilteredSVD(dim=64, rank=64).fit(problem))
    lists.append(rank_items(scores, users, merged.seen, k, problem.threads)[0])
    return max(float(compute_ndcg(rows, data.test.select_rows(users)).mean()) for rows in lists)

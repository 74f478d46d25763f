"""The checks that a model must pass against the model that it replaces."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from embscale.runtime.csr import Pairs
from embscale.runtime.randomness import create_rng
from embscale.serving.artifact import ModelArtifact
from embscale.serving.ids import find_shared_rows

MIN_INTERACTION_RATIO = 0.75
MAX_INTERACTION_RATIO = 3
MAX_SECONDS_EARLIER = 24 * 3600
MIN_ID_OVERLAP = 0.5
MIN_AGREEMENT_GAIN = 0.07
"""How much more a user's old and new list must overlap than two different users' do, which popular items explain.

Logs with shuffled ids gained up to 0.05, and BPR on a sparse, valid log as little as 0.13.
"""
SUFFICIENT_AGREEMENT = 0.5
"""The overlap that passes in any case, so that a model that is barely personalized can be replaced."""
_SAMPLED_USERS = 500
_LIST_LENGTH = 20


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check, with the measured values and the limit as text."""

    measurement: str
    limit: str
    has_passed: bool


def check_replacement(new: ModelArtifact, old: ModelArtifact) -> Iterator[CheckResult]:
    """Yield the result of each check of `new` against `old` that both have the data for."""
    yield _check_interactions(new, old)
    if new.latest_time is not None and old.latest_time is not None:
        yield CheckResult(
            f"latest timestamp: {_format_time(new.latest_time)}, previously {_format_time(old.latest_time)}",
            "at most one day earlier",
            new.latest_time >= old.latest_time - MAX_SECONDS_EARLIER,
        )
    shared_users, shared_items = (
        find_shared_rows(old.user_ids, new.user_ids),
        find_shared_rows(old.item_ids, new.item_ids),
    )
    yield _check_id_overlap("user", _get_user_degrees(old), shared_users[0])
    yield _check_id_overlap("item", old.popularity, shared_items[0])
    # A tested cell has a test score of its own, so only a refit needs the old model as evidence of its quality.
    if new.is_refit and new.can_score and old.can_score and len(shared_users[0]) and len(shared_items[0]):
        yield _check_list_agreement(*_rank_shared_sample(new, old, shared_users, shared_items))


def _check_interactions(new: ModelArtifact, old: ModelArtifact) -> CheckResult:
    new_count, old_count = int(new.popularity.sum()), int(old.popularity.sum())
    ratio = new_count / max(old_count, 1)
    max_ratio = MAX_INTERACTION_RATIO / (old.cell["config"].get("dataset", {}).get("sample_users") or 1)
    return CheckResult(
        f"interactions: {new_count:,}, previously {old_count:,} ({ratio - 1:+.1%})",
        f"from {MIN_INTERACTION_RATIO - 1:+.0%} to {max_ratio - 1:+.0%}",
        MIN_INTERACTION_RATIO <= ratio <= max_ratio,
    )


def _get_user_degrees(artifact: ModelArtifact) -> np.ndarray:
    """Return each user's number of pairs. Format 1 has only the histories, and without those all users count alike."""
    if artifact.user_degrees is not None:
        return artifact.user_degrees
    return np.ones(len(artifact.user_ids)) if artifact.history is None else artifact.history.counts


def _check_id_overlap(role: str, old_degrees: np.ndarray, retained_rows: np.ndarray) -> CheckResult:
    """Weight the old ids by their interactions, since a sliding window drops many ids that have few."""
    overlap = old_degrees[retained_rows].sum() / old_degrees.sum()
    return CheckResult(
        f"{role} ids retained: {len(retained_rows):,} of {len(old_degrees):,}, with {overlap:.0%} of the interactions",
        f"at least {MIN_ID_OVERLAP:.0%}",
        overlap >= MIN_ID_OVERLAP,
    )


def _check_list_agreement(old_lists: np.ndarray, new_lists: np.ndarray) -> CheckResult:
    def measure_overlap(lists: np.ndarray) -> float:
        is_retained = (old_lists[:, :, None] == lists[:, None, :]).any(axis=2)[old_lists >= 0]
        return float(is_retained.mean()) if len(is_retained) else 1

    agreement, baseline = measure_overlap(new_lists), measure_overlap(np.roll(new_lists, 1, axis=0))
    threshold = min(baseline + MIN_AGREEMENT_GAIN, SUFFICIENT_AGREEMENT)
    return CheckResult(
        f"list agreement: {agreement:.0%} for the same user, {baseline:.0%} for different users",
        f"at least {threshold:.0%}",
        agreement >= threshold,
    )


def _rank_shared_sample(
    new: ModelArtifact,
    old: ModelArtifact,
    shared_users: tuple[np.ndarray, np.ndarray],
    shared_items: tuple[np.ndarray, np.ndarray],
) -> list[np.ndarray]:
    """Return the top items of `old` and of `new`, as rows of `new`, for a sample of users.

    Args:
        shared_users: The rows in `old` and in `new` of the users that both have.
        shared_items: The same for items. Only these are ranked, less those in a user's history in either model.
    """
    sample = create_rng(0, "list agreement").permutation(len(shared_users[0]))[:_SAMPLED_USERS]
    models = [(model, shared_users[side][sample], shared_items[side]) for side, model in enumerate((old, new))]
    excluded, new_rows = Pairs.create_empty(len(sample)), shared_items[1]
    for model, users, items in models:
        if model.history is not None:
            history, to_new_row = model.history.select_rows(users), np.full(len(model.item_ids), -1)
            to_new_row[items] = new_rows
            is_shared = to_new_row[history.items] >= 0
            excluded |= Pairs.from_ids(history.users[is_shared], to_new_row[history.items][is_shared], len(sample))

    def rank_sample(model: ModelArtifact, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        score = model.create_score_function(items)
        k = min(_LIST_LENGTH, len(items) // 10 + 1)  # long lists from a small catalogue would always overlap
        return new.rank_rows(lambda rows: score(users[rows]), np.arange(len(users)), excluded, k, new_rows)[0]

    return [rank_sample(*arguments) for arguments in models]


def _format_time(seconds: float) -> str:
    return str(np.datetime64(int(seconds), "s")).replace("T", " ")

"""The test scores of an outside model, with the masks, users, order of ties and metrics of a study's cells."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from embscale.analysis.contrasts import estimate_user_score
from embscale.analysis.differences import Difference, estimate_mean_variance
from embscale.comparison.external_input import ExternalLists, ExternalVectors
from embscale.comparison.leakage import check_influence, check_missing_hits, check_score
from embscale.comparison.output import format_difference
from embscale.config.schema import MAIN_K
from embscale.data.merging import merge_parts
from embscale.ranking.exposure import compute_exposure, sample_exposure_users
from embscale.ranking.metrics import compute_list_metrics, compute_ndcg
from embscale.ranking.top_k import ItemScores, find_popular_items, rank_items
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count
from embscale.runtime.threads import count_usable_cores
from embscale.study.external import ExternalResult
from embscale.study.record import TEST, Record
from embscale.study.searched import SearchState
from embscale.study.store import Study

PRUNING_ITEMS = 2048
"""The number of popular items that are ranked first on a large catalogue."""


@dataclass(frozen=True)
class ExternalComparison:
    """The `result` of an outside model, and its `difference` in NDCG@20: its score minus that of the cell `record`."""

    result: ExternalResult
    record: Record
    difference: Difference

    def as_json(self) -> dict[str, Any]:
        """Return the output of `embscale evaluate --json`."""
        result, record, difference = self.result, self.record, self.difference
        return {
            **result.model_dump(include={"name", "input_type", "dim", "dtype", "vector_bytes"}),
            **{"dataset": record.data.name, "users": len(result.user_ndcg), **result.metrics},
            f"{TEST}_margin": estimate_user_score(result.metrics[TEST], result.user_ndcg).margin,
            **{"difference": difference.value, "margin": difference.margin, "p_value": difference.p_value},
            "is_tie": difference.is_tie,
            "advised": {"cell": record.id, "model": record.model, "dim": record.dim, TEST: record.metrics[TEST]},
            **result.model_dump(include={"notes", "warnings"}),
        }


class ExternalEvaluation:
    """Scores outside models on the test part of the cell `record` of `study`."""

    def __init__(self, study: Study, record: Record) -> None:
        self.study, self.record, self.data = study, record, study.load_dataset(record.data.fingerprint)
        self.users, self.top_k = np.flatnonzero(self.data.test.counts), record.config.protocol.top_k
        cell_ndcg = study.get_cell_directory(record.id).read_user_ndcg()
        if cell_ndcg is None or len(cell_ndcg) != len(self.users):
            raise UserError(f"user_ndcg.npy of {record.id} is missing or damaged: delete that cell and train it again")
        self.cell_ndcg = cell_ndcg.astype(np.float64)
        self.popularity = (merge_parts(self.data, False) if record.config.protocol.refit else self.data).popularity
        self._is_trained, self._seen = self.popularity > 0, reduce(or_, self.data.get_masks("test"))

    def compare_vectors(self, vectors: ExternalVectors, name: str) -> ExternalComparison:
        """Rank all items by the dot products of `vectors`, and compare that model, called `name`, with the cell."""
        has_item = ~np.isnan(vectors.items[:, 0])
        # An item with no training pair is a zero vector in a solver's cell, and is omitted from an export of it.
        items = np.where((has_item | self._is_trained)[:, None], vectors.items, 0)
        lists, notes = self._rank_items(vectors.users, items), []
        if missing_count := np.count_nonzero(self._is_trained & ~has_item):
            fraction = (self._is_trained & ~has_item)[self.data.test.items].mean()
            notes.append(
                f"It has no vector for {missing_count:,} of the {np.count_nonzero(self._is_trained):,} training "
                f"items. They are never listed, and are {fraction:.1%} of the test pairs."
            )
        if vectors.unknown_item_count:
            notes.append(f"Not ranked: {format_count(vectors.unknown_item_count, 'item')} that the study lacks.")
        dim, dtype = vectors.items.shape[1], vectors.dtype
        fields = {"input_type": "vectors", "dim": dim, "dtype": dtype.name, "vector_bytes": dim * dtype.itemsize}
        return self._compare_model(lists, notes, check_influence(vectors, self.data), name=name, **fields)

    def compare_lists(self, rows: ExternalLists, name: str) -> ExternalComparison:
        """Remove the items that a cell cannot list from `rows`, and compare that model, `name`, with the cell."""
        is_evaluated = self.data.test.counts[rows.users] > 0
        users, items = rows.users[is_evaluated], rows.items[is_evaluated]
        is_seen = (items >= 0) & np.isin(users << 32 | items, self._seen.keys, kind="sort")
        removed = {"that the user already has": is_seen, "that the study lacks": items < 0}
        notes = [
            f"Removed from the lists, with later items moved up: {format_count(count, 'row')} with an item {reason}."
            for reason, mask in removed.items()
            if (count := int(mask.sum()))
        ]
        is_kept, k = ~is_seen & (items >= 0), max(self.top_k)
        users, items = users[is_kept], items[is_kept]
        positions, lists = np.arange(len(users)) - np.searchsorted(users, users), np.full((len(self.users), k), -1)
        lists[np.searchsorted(self.users, users[positions < k]), positions[positions < k]] = items[positions < k]
        candidate_counts = np.count_nonzero(self._is_trained) - self._seen.counts[self.users]
        lengths = (lists >= 0).sum(1)
        if short_count := int(np.count_nonzero((lengths > 0) & (lengths < np.minimum(candidate_counts, k)))):
            notes.append(
                f"Shorter than {k} items: {format_count(short_count, 'list')}. The missing positions count as misses, "
                "so supply longer lists for a fair comparison."
            )
        warning = check_missing_hits(lists[:, :MAIN_K], self.users, self.data)
        return self._compare_model(lists, notes, warning, name=name, input_type="lists")

    def _rank_items(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return each evaluated user's list by the vectors `users` and `items`.

        On a large catalogue most users have no hit. If K of the most popular items outscore all of a user's targets,
        those stand in for the list, unless the user is in the sample whose coverage is measured.
        """
        data, k = self.data, max(self.top_k)
        rank = partial(rank_items, excluded=self._seen, k=k, thread_count=count_usable_cores(), use_numba=False)
        lists, is_open = np.empty((len(self.users), k), np.int32), np.ones(len(self.users), bool)
        if data.n_items > 4 * PRUNING_ITEMS:
            popular = items[columns := find_popular_items(self.popularity, PRUNING_ITEMS)]
            lists, scores = rank(ItemScores(data.n_items, lambda rows: users[rows] @ popular.T, columns), self.users)
            products = users[data.test.users] * items[data.test.items]
            upper_bounds = products.sum(1) + 1e-3 * np.abs(products).sum(1)  # whatever the order of the sum
            is_open = np.fmax.reduceat(upper_bounds, data.test.offsets[self.users]) >= scores[:, -1]
            is_open |= (lists[:, 0] < 0) | np.isin(self.users, sample_exposure_users(data))
        lists[is_open] = rank(ItemScores.from_vectors(users, items), self.users[is_open])[0]
        return lists

    def _compare_model(
        self, lists: np.ndarray, notes: list[str], warning: str | None, **fields: Any
    ) -> ExternalComparison:
        """Return the comparison for `lists`, which has a row per evaluated user. `fields` describe the model."""
        data, users = self.data, self.users
        if not (has_list := lists[:, 0] >= 0).any():
            raise UserError(
                f"the model lists no item for any of the study's {format_count(len(users), 'test user')}, after the "
                "items that they already have are removed. Cover the users of test.csv of `embscale split`"
            )
        targets = data.test.select_rows(users)
        metrics = {f"test_{key}": value for key, value in compute_list_metrics(lists, targets, self.top_k).items()}
        metrics |= compute_exposure(lists[np.isin(users, sample_exposure_users(data))], self.popularity, self.top_k)
        user_ndcg = compute_ndcg(lists[:, :MAIN_K], targets).astype(np.float32)  # as a cell stores it
        best_score = self._find_best_score(has_list)
        warning = warning or check_score(user_ndcg[has_list], users[has_list], data, best_score, MAIN_K)
        result = ExternalResult(
            fingerprint=self.record.data.fingerprint,
            metrics=metrics,
            user_ndcg=user_ndcg,
            notes=[*notes, *self._iter_notes(user_ndcg, has_list, is_explained=bool(warning))],
            warnings=[warning] if warning else [],
            **fields,
        )
        return ExternalComparison(result, self.record, _estimate_difference(user_ndcg, self.cell_ndcg))

    def _find_best_score(self, mask: np.ndarray) -> float:
        """Return the best test NDCG@20 of the cell, also for the users of `mask`, and of the search's other models."""
        search = SearchState.read(self.study.get_search_path(self.record.data.source))
        is_current = search and search.fingerprint == self.record.data.fingerprint
        others = [*search.baselines.values(), search.teacher] if search and is_current else []
        return max(self.record.metrics[TEST], self.cell_ndcg[mask].mean(), *(other.test for other in others if other))

    def _iter_notes(self, user_ndcg: np.ndarray, has_list: np.ndarray, is_explained: bool) -> Iterator[str]:
        if not has_list.all():
            covered = _estimate_difference(user_ndcg[has_list], self.cell_ndcg[has_list])
            yield (
                f"It lists nothing for {np.count_nonzero(~has_list):,} of the {len(has_list):,} test users, who score "
                f"0. On the others, it differs from the advised cell by {format_difference(covered)}."
            )
        popular = self.record.popular.get(TEST, 0)
        if user_ndcg[has_list].mean() < popular / 2 and not is_explained:
            yield (
                f"It scores under half of what the most popular items do ({popular:.4f}). Check that each row has its "
                "original id, and not a row number or the id of another row."
            )


def _estimate_difference(scores: np.ndarray, base_scores: np.ndarray) -> Difference:
    differences = scores - base_scores
    variances = [estimate_mean_variance(differences)] if len(differences) > 1 else []
    return Difference(float(differences.mean()), float(base_scores.mean()), variances, ("users",) * len(variances))

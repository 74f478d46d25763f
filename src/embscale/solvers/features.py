"""The learned teacher's candidates, and their features. Numba is imported at the first use."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp

from embscale.ranking.top_k import find_popular_items, rank_items
from embscale.runtime.csr import Pairs, get_csr_arrays
from embscale.runtime.events import MAX_TYPES, Events
from embscale.runtime.randomness import create_rng
from embscale.solvers.histories import Histories
from embscale.solvers.linear import Linear
from embscale.solvers.matrices import (
    assemble_matrix,
    build_list_matrix,
    compute_degree_power,
    count_item_degrees,
    count_user_degrees,
)

BLEND_CANDIDATES, TRENDING_CANDIDATES, HISTORY_CANDIDATES = 150, 50, 100
TREND_HALF_LIVES = 0.1, 0.4, 1.6
HISTORY_HALF_LIVES = 0.25, 1.0, 4.0, 16.0
"""In periods, as `Events.period` defines them."""
POSITION_HALF_LIVES = 3, 20
"""In rows of a user's history, counted from the latest."""
SECOND_STEP_ITEMS = 30
"""The number of best candidates from which a second step goes through the neighbours."""
BAND_ENDS = 8, 32, 128
NEIGHBOUR_BUDGET, MIN_NEIGHBOURS, MAX_NEIGHBOURS = 3 * 10**7, 128, 2048
"""An item keeps `NEIGHBOUR_BUDGET / users` of its users, within these limits, so that time is linear in the data."""


@dataclass(frozen=True)
class FeatureModel:
    """Everything that features are computed from. The class and field names are stored in `new_users.npz`."""

    blend: Linear
    band_ends: np.ndarray
    """The column at which each band of the blend's factors ends."""
    link_scales: np.ndarray
    """Per item, a factor that turns its links into cosines, apart from a factor per target."""
    neighbours: sp.csr_array
    """Items x training users. An entry is the recency of that pair."""
    user_scales: np.ndarray
    degrees: np.ndarray
    item_features: np.ndarray
    """Features x items."""
    trending: np.ndarray
    """The trending items, best first."""
    end: float | None
    """`Events.end` of the training rows."""
    period: float
    has_types: bool
    repeats: bool

    @classmethod
    def from_blend(cls, blend: Linear, rank: int, source_power: float, train: Histories, seed: int) -> Self:
        """Return the model for `train`, given the `blend` fitted to it with this SVD `rank` and `source_power`."""
        assert blend.inputs is not None
        rows, degrees = train.rows, count_item_degrees(train.matrix)
        width, ages = blend.inputs.shape[1], rows.compute_ages()
        trending = find_popular_items(rows.compute_trend(len(degrees)), 4 * TRENDING_CANDIDATES)
        return cls(
            blend,
            np.minimum([*np.minimum(BAND_ENDS, rank), rank, width], width),
            compute_degree_power(degrees, source_power - 0.5),
            _build_neighbours(rows, ages, len(degrees), seed),
            compute_degree_power(count_user_degrees(train.matrix), -0.5),
            degrees,
            np.array([*_iter_item_features(rows, ages, degrees, blend)], np.float32),
            trending,
            None if rows.times is None else rows.end,
            rows.period if train.has_times else 1.0,
            rows.types is not None,
            rows.repeats,
        )

    def compute_features(self, histories: Histories, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the candidates of `users`, padded with -1, and a features x users x candidates array.

        Feature 0 is the blend's score.
        """
        rows, matrix = histories.rows.select_users(users), histories.matrix[users]
        seen, ages = histories.seen.select_rows(users), self._compute_ages(rows)
        pair_sums = self._sum_rows_by_pair(rows, ages) if self.repeats or self.has_types else None
        candidates = self._select_candidates(matrix, seen, pair_sums)
        selves = users if histories.is_training else np.full(len(users), -1)
        scores = list(self._iter_scores(matrix, rows, candidates, selves))
        is_candidate = candidates >= 0
        means = np.array([np.abs(score).sum(1) for score in scores]) / np.maximum(is_candidate.sum(1), 1)
        order = np.argsort(np.where(is_candidate, -scores[0], np.inf), kind="stable")
        features = [
            *(
                np.arcsinh(score / (mean[:, None] + 1e-30), dtype=np.float32)
                for score, mean in zip(scores, means, strict=True)
            ),
            np.log1p(np.argsort(order), dtype=np.float32),
            *self.item_features[:, candidates],
            *(np.broadcast_to(values[:, None], candidates.shape) for values in self._iter_user_features(rows, ages)),
        ]
        if pair_sums:
            features += [*pair_sums[1][:, pair_sums[0].find_items(candidates)]]
        return candidates, np.array(features, np.float32)

    def _select_candidates(
        self, matrix: sp.csr_array, seen: Pairs, pair_sums: tuple[Pairs, np.ndarray] | None
    ) -> np.ndarray:
        """Return the union of the blend's best items, trending items and the user's own, without `seen`."""
        user_count = matrix.shape[0]
        known = Pairs.from_matrix(matrix)  # the blend's scores of these are undefined
        lists = [
            rank_items(self.blend.bind_histories(Histories(matrix)), np.arange(user_count), known, BLEND_CANDIDATES)[0]
        ]
        if self.end is not None:
            trending = np.tile(self.trending, (user_count, 1))
            lists.append(_filter_lists(trending, ~seen.contains_items(trending), TRENDING_CANDIDATES))
        if pair_sums:
            pairs, sums = pair_sums
            order = np.lexsort([-sums[2, :-1], pairs.users])
            positions = np.arange(len(pairs)) - pairs.offsets[pairs.users]
            listed, is_kept = np.full((user_count, HISTORY_CANDIDATES), -1), positions < HISTORY_CANDIDATES
            listed[pairs.users[is_kept], positions[is_kept]] = pairs.items[order][is_kept]
            lists.append(np.where(seen.contains_items(listed), -1, listed))
        merged = np.sort(np.hstack(lists), axis=1)
        is_new = (merged >= 0) & (np.diff(merged, axis=1, prepend=-1) != 0)
        return _filter_lists(merged, is_new, merged.shape[1]).astype(np.int32)

    def _iter_scores(
        self, matrix: sp.csr_array, rows: Events, candidates: np.ndarray, selves: np.ndarray
    ) -> Iterator[np.ndarray]:
        from embscale.solvers import candidate_kernels as kernels

        blend, item_count = self.blend, len(self.degrees)
        output_rows = np.full(item_count + 1, -1, np.int32)
        output_rows[blend.columns] = np.arange(len(blend.columns))
        output_rows = output_rows[candidates]
        degrees = np.maximum(self.degrees[candidates], 1).astype(np.float32)
        sampling = degrees / np.maximum(np.diff(self.neighbours.indptr)[candidates], 1).astype(np.float32)

        def score_history(history: sp.csr_array) -> tuple[np.ndarray, np.ndarray]:
            bands, links = (np.zeros((count, *candidates.shape), np.float32) for count in (len(self.band_ends), 3))
            kernels.sum_bands(history @ blend.inputs, blend.outputs, output_rows, self.band_ends, bands)
            kernels.sum_item_links(*get_csr_arrays(history), *graph, self.link_scales, candidates, links)
            return bands, links

        def score_neighbours(history: sp.csr_array, power: float) -> np.ndarray:
            offsets, items, weights = get_csr_arrays(history)
            weights = weights * compute_degree_power(self.degrees[items], -power)
            out = np.zeros((4, *candidates.shape), np.float32)
            kernels.sum_user_links(offsets, items, weights, selves, *neighbours, self.user_scales, candidates, out)
            return out * sampling

        graph = get_csr_arrays(sp.csr_array((item_count, item_count)) if blend.graph is None else blend.graph)
        neighbours = get_csr_arrays(self.neighbours)
        bands, links = score_history(matrix)
        yield bands.sum(0) + links[0] + np.append(blend.bias, np.float32(0))[output_rows]
        yield from (*bands, *links)
        walks = score_neighbours(matrix, 0.75)
        yield from walks[: 3 if self.end is None else 4]
        reached = walks[0] / np.sqrt(degrees)
        best = np.argsort(-reached, kind="stable")[:, :SECOND_STEP_ITEMS]
        items, weights = (np.take_along_axis(array, best, 1) for array in (candidates, reached))
        second_step = build_list_matrix(items, weights, item_count)
        yield from score_neighbours(second_step, 0.5)[:2]
        yield from score_neighbours(matrix, 0.25)[1:3]
        for index, weights in enumerate(self._iter_row_weights(rows)):
            history = assemble_matrix(rows.offsets, rows.items, weights, item_count)
            bands, links = score_history(history)
            yield from (bands.sum(0), links[0], links[1])
            if index == 0:
                yield from score_neighbours(history, 0.5)[[1, 3]]

    def _iter_row_weights(self, rows: Events) -> Iterator[np.ndarray]:
        """Yield weights on a history's rows that favour the latest, and those of the target type."""
        if self.end is not None:
            positions = _count_later_rows(rows)
            yield from (np.exp2(-positions / half_life, dtype=np.float32) for half_life in POSITION_HALF_LIVES)
        if self.has_types:
            yield (_get_types(rows) == 0).astype(np.float32)

    def _iter_user_features(self, rows: Events, ages: np.ndarray) -> Iterator[np.ndarray]:
        users, counts = rows.users, np.maximum(rows.counts, 1)
        yield np.log(counts)
        yield np.bincount(users, self.item_features[0, rows.items], len(counts)) / counts
        if self.end is not None:
            yield np.log(0.05 + np.append(ages, 0)[rows.offsets[1:] - 1] * (rows.counts > 0))
        if self.repeats:
            yield rows.to_pairs().counts / counts

    def _sum_rows_by_pair(self, rows: Events, ages: np.ndarray) -> tuple[Pairs, np.ndarray]:
        """Return the pairs of `rows`, and features x pairs of their counts and recency, followed by a column of 0."""
        pairs = rows.to_pairs()
        entries = np.searchsorted(pairs.keys, rows.users.astype(np.int64) << 32 | rows.items)
        weights = [np.exp2(-ages / half_life) for half_life in HISTORY_HALF_LIVES]
        weights += [np.exp2(-_count_later_rows(rows) / half_life) for half_life in POSITION_HALF_LIVES]
        weights += [_get_types(rows) == index for index in range(MAX_TYPES if self.has_types else 1)]
        return pairs, np.log1p([4 * np.bincount(entries, weight, len(pairs) + 1) for weight in weights])

    def _compute_ages(self, rows: Events) -> np.ndarray:
        """Return each row's age in periods, at the end of training or at the user's latest row if that is later."""
        if rows.times is None or self.end is None:
            return np.zeros(len(rows))
        return (np.maximum(rows.times[rows.offsets[1:][rows.users] - 1], self.end) - rows.times) / self.period


def count_neighbours(user_count: int) -> int:
    """Return the number of users that an item keeps, out of `user_count`."""
    return min(max(NEIGHBOUR_BUDGET // user_count, MIN_NEIGHBOURS), MAX_NEIGHBOURS)


def _build_neighbours(rows: Events, ages: np.ndarray, item_count: int, seed: int) -> sp.csr_array:
    """Return items x users recencies. An item with too many users keeps the most recently active."""
    user_count = len(rows.counts)
    priorities = create_rng(seed, "neighbours").permutation(user_count)
    order = np.lexsort([priorities, np.append(ages, 0)[rows.offsets[1:] - 1]])
    matrix = assemble_matrix(rows.offsets, rows.items, np.exp2(-ages), item_count)[order].T.tocsr()
    matrix.sum_duplicates()
    counts = np.diff(matrix.indptr).clip(max=count_neighbours(user_count))
    offsets = np.append(0, np.cumsum(counts))
    entries = np.repeat(matrix.indptr[:-1] - offsets[:-1], counts) + np.arange(offsets[-1])
    users = order[matrix.indices[entries]].astype(np.int32)
    return assemble_matrix(offsets, users, np.minimum(matrix.data[entries], 1), user_count)


def _iter_item_features(rows: Events, ages: np.ndarray, degrees: np.ndarray, blend: Linear) -> Iterator[np.ndarray]:
    """Yield features per item. Counts are relative to the log's size, which differs between learning and use."""
    item_count = len(degrees)

    def normalize_counts(counts: np.ndarray) -> np.ndarray:
        return np.log((counts + 0.5) / max(counts.sum(), 1) * item_count)

    assert blend.inputs is not None
    assert blend.outputs is not None
    leverages = np.zeros(item_count)
    leverages[blend.columns] = np.einsum("ij,ij->i", blend.inputs[blend.columns], blend.outputs)
    yield normalize_counts(degrees)
    yield np.arcsinh(leverages / (np.abs(leverages).sum() / max(np.count_nonzero(degrees), 1) + 1e-30))
    if rows.times is not None:
        trends = [normalize_counts(rows.compute_trend(item_count, half_life)) for half_life in TREND_HALF_LIVES]
        yield from trends
        yield from (np.arcsinh(np.exp(trend) / np.mean(np.sort(np.exp(trend))[-100:])) for trend in trends)
        oldest = np.zeros(item_count, np.float32)
        np.maximum.at(oldest, rows.items, ages)
        yield np.log(0.05 + np.minimum(oldest, 4))
    if rows.types is not None:
        yield normalize_counts(np.bincount(rows.select_targets().items, minlength=item_count))
        yield normalize_counts(np.bincount(rows.items, np.exp2(-ages / TREND_HALF_LIVES[1]), item_count))
    if rows.repeats:
        yield np.log((np.bincount(rows.items, minlength=item_count) + 2) / (degrees + 2))


def _count_later_rows(rows: Events) -> np.ndarray:
    """Return the number of each row's user's rows that have a later time or, without times, a later position."""
    indices, ends = np.arange(len(rows)), rows.offsets[1:][rows.users]
    is_last = np.ones(len(rows), bool)
    if rows.times is not None:
        is_last[:-1] = (np.diff(rows.times) != 0) | (ends[:-1] == indices[1:])
    return (ends - 1 - indices[is_last][np.cumsum(is_last) - is_last]).astype(np.float32)


def _get_types(rows: Events) -> np.ndarray:
    return np.zeros(len(rows), np.int8) if rows.types is None else rows.types


def _filter_lists(lists: np.ndarray, mask: np.ndarray, length: int) -> np.ndarray:
    """Return the first `length` entries of `mask` in each row of `lists`, padded with -1."""
    order = np.argsort(~mask, axis=1, kind="stable")[:, :length]
    compacted = np.take_along_axis(np.where(mask, lists, -1), order, 1)
    return np.pad(compacted, ((0, 0), (0, length - order.shape[1])), constant_values=-1)

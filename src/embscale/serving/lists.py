"""Ranked lists as rows of `user`, `rank`, `item` and `score`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class RankedLists:
    """A ranked list for each of `query_ids`. A score of -inf is padding, and NaN marks a fallback list."""

    query_column: str
    """`user`, or `query` for similar items."""
    query_ids: list[str]
    item_ids: list[str]
    items: np.ndarray
    scores: np.ndarray
    warnings: Sequence[str] = ()
    fallback_name: str = "popular"
    """What the terminal shows in place of a fallback list's scores."""

    def format_rows(self) -> Iterator[list[str]]:
        """Yield the rows as text for the terminal."""
        for query_id, items, scores in zip(self.query_ids, self.items, self.scores, strict=True):
            for rank, (item, score) in enumerate(zip(items, scores, strict=True), 1):
                if score != -math.inf:
                    text = self.fallback_name if math.isnan(score) else f"{score:.4f}"
                    yield [query_id, str(rank), self.item_ids[item], text]

    def to_table(self) -> "pa.Table":
        """Return all rows as an Arrow table."""
        return next(self.iter_tables(len(self.query_ids) + 1))

    def iter_tables(self, list_count: int) -> Iterator["pa.Table"]:
        """Yield at least one Arrow table, each with the rows of up to `list_count` lists."""
        import pyarrow as pa  # slow to import

        query_ids, item_ids = (pa.array(ids, pa.large_string()) for ids in (self.query_ids, self.item_ids))
        has_fallback = np.isnan(self.scores[:, :1]).any()
        for start in range(0, max(len(query_ids), 1), list_count):
            batch = slice(start, start + list_count)
            is_listed = self.scores[batch] != -np.inf
            (rows, ranks), scores = np.nonzero(is_listed), self.scores[batch][is_listed]
            columns = {
                self.query_column: query_ids[batch].take(rows),
                "rank": ranks + 1,
                "item": item_ids.take(self.items[batch][is_listed]),
                "score": pa.array(scores, mask=np.isnan(scores)),
            }
            yield pa.table(columns | ({"fallback": np.isnan(scores)} if has_fallback else {}))

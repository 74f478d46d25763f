"""The model that `embscale.load` returns: recommendations, new users and similar items, by original id."""

import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.events import Events
from embscale.runtime.files import to_absolute_path
from embscale.runtime.quantization import round_users
from embscale.serving.artifact import ModelArtifact, ScoreFunction, create_dot_product_function
from embscale.serving.conversion import convert_artifact
from embscale.serving.directory import read_artifact
from embscale.serving.histories import read_new_histories
from embscale.serving.ids import IdIndex, convert_to_ids, is_single_id
from embscale.serving.lists import RankedLists
from embscale.serving.publishing import publish_artifact

if TYPE_CHECKING:
    import pandas as pd


class SavedModel:
    """A model that is held in memory and depends on no file. Ids are text, and a number stands for its digits."""

    def __init__(self, artifact: ModelArtifact) -> None:
        self.artifact = artifact
        self.users, self.items = IdIndex(artifact.user_ids, "user"), IdIndex(artifact.item_ids, "item")

    def __repr__(self) -> str:
        return f"<embscale {self.artifact.description}: {len(self.users):,} users, {len(self.items):,} items>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.artifact,)

    @property
    def cell(self) -> str:
        """The id of the cell that the model is, or was refitted from."""
        return str(self.artifact.cell["id"])

    @property
    def dtype(self) -> str:
        """The data type of the stored vectors: `float32`, `float16` or `int8`."""
        return self.artifact.dtype

    @property
    def user_ids(self) -> list[str]:
        """The ids of the users that have a vector."""
        return self.artifact.user_ids

    @property
    def item_ids(self) -> list[str]:
        """The ids of the items that can be listed."""
        return self.artifact.item_ids

    @property
    def user_vectors(self) -> np.ndarray:
        """A read-only array of `dtype` with a row for each of `user_ids`."""
        return self._get_vectors(self.artifact.users)

    @property
    def item_vectors(self) -> np.ndarray:
        """A read-only array of `dtype` with a row for each of `item_ids`.

        A score is the dot product of two rows, accumulated in float32 or int32.
        """
        return self._get_vectors(self.artifact.items)

    def recommend(
        self, users: Any = None, k: int = 20, allowed: Iterable[Any] | None = None, *, include_seen: bool = False
    ) -> "pd.DataFrame":
        """Return each distinct user's top items, less those that they have or that a filter removed for them.

        Args:
            users: One id, a collection of ids, a DataFrame with a user column, or None for all. Among several, an
                unknown user gets the trending or popular items with no score, and a further column `fallback` marks
                those rows.
            k: The length of each list.
            allowed: The only items that may be listed.
            include_seen: Whether to list the items that a user has, as a model with `dataset.repeats` always does.

        Returns:
            The columns `user`, `rank`, `item` and `score`.
        """
        return _to_frame(self.rank_for_users(users, k, allowed, include_seen))

    def recommend_for(
        self,
        items: Any,
        k: int = 20,
        allowed: Iterable[Any] | None = None,
        *,
        times: Iterable[Any] | None = None,
        include_seen: bool = False,
    ) -> "pd.DataFrame":
        """Return the top items for users who were not in the data, as `recommend` does, without retraining.

        Args:
            items: One new user's items, oldest first, or a DataFrame of interactions, which is read and filtered as
                the model's log was. A filtered row only excludes its item from the list. Unknown items are ignored and
                counted in a warning. In a DataFrame, a user with no known positive item gets the fallback list.
            k: The length of each list.
            allowed: The only items that may be listed.
            times: The time of each of one user's `items`, which can then be in any order.
            include_seen: Whether to list the items that a user has.
        """
        return _to_frame(self.rank_for_histories(items, k, allowed, include_seen, times))

    def embed_new_users(self, items: Any, *, times: Iterable[Any] | None = None) -> "pd.DataFrame":
        """Return the vectors that `recommend_for` computes for `items` and `times`, in the form of `user_vectors`.

        The result is indexed by user id, and omits users with no known positive item.
        """
        import pandas as pd  # slow to import

        histories = read_new_histories(items, times, self.artifact, self.items)
        _emit_warnings(histories.warnings, stack_level=3)
        vectors = pd.DataFrame(self._fold_in_users(histories.events), pd.Index(histories.user_ids, name="user"))
        return vectors[histories.events.counts > 0]

    def similar_items(self, items: Any, k: int = 20, allowed: Iterable[Any] | None = None) -> "pd.DataFrame":
        """Return the `k` items of `allowed` nearest by cosine to each of `items`, with `query` in place of `user`."""
        return _to_frame(self.rank_similar_items(items, k, allowed))

    def save(
        self,
        path: str | PathLike[str],
        histories: bool = True,
        *,
        new_users: bool = True,
        dtype: str | None = None,
        force: bool = False,
        align_to: "str | PathLike[str] | SavedModel | None" = None,
    ) -> list[str]:
        """Write the model directory `path`, and return the names of its files.

        Args:
            histories: Whether to store every user's items, so that they can be excluded from their lists.
            new_users: Whether to store new_users.npz, which `recommend_for` needs and which can be the largest file.
            dtype: The data type of the vectors, `float32`, `float16` or `int8`, by default the model's own. Another
                type writes a converted copy, and leaves this object unchanged.
            force: Whether to replace a model that this one fails the checks against. Otherwise that raises UserError.
            align_to: The model whose vector space to use. A refit is by default aligned to the model that it replaces.
                Afterwards this object has the aligned vectors too.
        """
        if isinstance(align_to, str | PathLike):
            align_to = SavedModel(read_artifact(to_absolute_path(Path(align_to))))
        directory = to_absolute_path(Path(path)).resolve()
        reference = align_to.artifact if align_to else None
        artifact, names = publish_artifact(
            convert_artifact(self.artifact, dtype),
            directory,
            reference,
            histories=histories,
            new_users=new_users,
            force=force,
        )
        if artifact.dtype == self.dtype:
            self.__dict__ = SavedModel(artifact).__dict__  # discards the cached properties of the unaligned vectors
        return names

    def rank_for_users(self, users: Any, k: int, allowed: Any = None, include_seen: bool = False) -> RankedLists:
        """Return the lists of `recommend`, for its arguments. `users` and `allowed` can also be paths of id files."""
        ids = self.user_ids if users is None else self._read_ids(users, self.users)
        rows = np.arange(len(ids)) if users is None else self.users.find_rows(ids)
        if users is not None and is_single_id(users) and not isinstance(users, Path) and rows[0] < 0:
            raise self.users.create_unknown_id_error(ids[0])
        artifact, (columns, messages) = self.artifact, self._find_allowed_columns(k, allowed)
        if include_seen:
            messages += self._get_seen_warnings()
        elif artifact.history is None and not artifact.repeats:
            messages.append("the model has no histories, so users' existing items are not excluded")
        histories = [artifact.fallback_histories.get(ids[index], ()) for index in np.flatnonzero(rows < 0)]
        unknown = Pairs(np.cumsum([0, *map(len, histories)]), np.fromiter(chain.from_iterable(histories), np.int32))
        score = artifact.create_score_function(columns)
        excluded = artifact.filtered if include_seen else artifact.history
        return self._rank_with_fallback(ids, score, rows, excluded, unknown, k, columns, messages)

    def rank_for_histories(
        self, items: Any, k: int, allowed: Any = None, include_seen: bool = False, times: Any = None
    ) -> RankedLists:
        """Return the lists of `recommend_for`, for its arguments."""
        columns, messages = self._find_allowed_columns(k, allowed)
        histories = read_new_histories(items, times, self.artifact, self.items)
        messages = histories.warnings + messages + (self._get_seen_warnings() if include_seen else [])
        excluded = histories.filtered if include_seen else histories.filtered | histories.events.find_seen_pairs()
        rows = np.where(histories.events.counts > 0, np.arange(len(histories.user_ids)), -1)
        unknown = excluded.select_rows(np.flatnonzero(rows < 0))
        score = create_dot_product_function(self._fold_in_users(histories.events), self.artifact.float_items, columns)
        return self._rank_with_fallback(histories.user_ids, score, rows, excluded, unknown, k, columns, messages)

    def rank_similar_items(self, queries: Any, k: int, allowed: Any = None) -> RankedLists:
        """Return the lists of `similar_items` for the items `queries` and its arguments `k` and `allowed`."""
        rows = self.items.find_rows(ids := self._read_ids(queries, self.items))
        if (rows < 0).any():
            raise self.items.create_unknown_id_error(ids[rows.argmin()])
        columns, messages = self._find_allowed_columns(k, allowed)
        identity = Pairs(np.arange(len(self.items) + 1), np.arange(len(self.items), dtype=np.int32))
        score = create_dot_product_function(self._unit_items, self._unit_items, columns)
        items, scores = self.artifact.rank_rows(score, rows, identity, k, columns)
        return RankedLists("query", ids, self.item_ids, items, scores, messages)

    def _rank_with_fallback(
        self,
        ids: list[str],
        score: ScoreFunction,
        rows: np.ndarray,
        excluded: Pairs | None,
        unknown_excluded: Pairs,
        k: int,
        columns: np.ndarray | None,
        messages: list[str],
    ) -> RankedLists:
        """Rank the `rows` of the users `ids`. Each that is -1 gets the fallback less its row of `unknown_excluded`."""
        is_known = rows >= 0
        known_items, known_scores = self.artifact.rank_rows(score, rows[is_known], excluded, k, columns)
        if is_known.all():
            return RankedLists("user", ids, self.item_ids, known_items, known_scores, messages)
        name, phrase = ("popular", "most popular") if self.artifact.trend is None else ("trending", "trending")
        messages.append(f"unknown users who got the {phrase} items: {(~is_known).sum():,}")
        items = np.empty((len(rows), known_items.shape[1]), known_items.dtype)
        items[is_known], items[~is_known] = known_items, self._rank_fallback(unknown_excluded, k, columns)
        scores = np.where(items >= 0, np.float32(np.nan), np.float32(-np.inf))
        scores[is_known] = known_scores
        return RankedLists("user", ids, self.item_ids, items, scores, messages, name)

    def _rank_fallback(self, excluded: Pairs, k: int, columns: np.ndarray | None) -> np.ndarray:
        """Return the top `k` trending items, or without times popular ones, outside each row of `excluded`."""
        artifact, rows = self.artifact, np.arange(len(excluded.counts))
        counts = (artifact.popularity if artifact.trend is None else artifact.trend).astype(np.float32)[:, None]

        def rank_items(rows: np.ndarray, pairs: Pairs | None, length: int, items: np.ndarray | None) -> np.ndarray:
            score = create_dot_product_function(np.ones((len(rows), 1)), counts, items)
            return artifact.rank_rows(score, rows, pairs, length, items)[0]

        candidates = rank_items(rows[:1], None, k + int(excluded.counts.max()), columns)[0]
        return rank_items(rows, excluded, k, np.sort(candidates))

    def _get_seen_warnings(self) -> list[str]:
        if self.artifact.scores_seen_items:
            return []
        return ["a distilled model's scores for a user's own items are meaningless: choose with dataset.repeats=true"]

    def _find_allowed_columns(self, k: int, allowed: Any) -> tuple[np.ndarray | None, list[str]]:
        """Validate `k`, and return the sorted indices of the `allowed` items with any warning."""
        if not (isinstance(k, int | np.integer) and k > 0):
            raise UserError(f"k must be a positive integer, not {k!r}")
        if allowed is None:
            return None, []
        if not (ids := self._read_ids(allowed, self.items)):
            raise UserError("the list of allowed items is empty")
        if (is_unknown := (rows := self.items.find_rows(ids)) < 0).all():
            raise self.items.create_unknown_id_error(ids[0])
        messages = [f"unknown items among the allowed: {is_unknown.sum():,}"] if is_unknown.any() else []
        return np.sort(rows[~is_unknown]), messages

    def _read_ids(self, source: Any, index: IdIndex) -> list[str]:
        """Return the distinct ids in `source`: one id, a collection, a DataFrame or the path of a file."""
        if isinstance(source, Path) or hasattr(source, "columns"):
            from embscale.data.later_input import read_ids  # imports Arrow

            ids = read_ids(source, index.role, self.artifact.schema, index)
        else:
            ids = convert_to_ids(source)
        ids = list(dict.fromkeys(index.normalize_ids(ids)))
        if isinstance(source, Path) and not any(text in index for text in ids):
            raise UserError(
                f"{source} has no {index.role} of the model, whose ids look like {', '.join(index.ids[:3])}"
            )
        return ids

    def _fold_in_users(self, events: Events) -> np.ndarray:
        return round_users(self._compute_new_vectors(events), self.dtype)

    def _get_vectors(self, vectors: np.ndarray) -> np.ndarray:
        if not self.artifact.is_dot_product:
            raise UserError(f"{self.artifact.description}, has no vectors, since its score is not a dot product")
        view = vectors.view()
        view.flags.writeable = False
        return view

    @cached_property
    def _compute_new_vectors(self) -> Callable[[Events], np.ndarray]:
        if not self.artifact.is_dot_product:
            raise UserError("this model cannot fold in new users, since its score is not a dot product. Use `similar`")
        if not (new_users := self.artifact.new_users):
            flags = "--no-new-users" + " and --no-histories" * (self.artifact.history is None)
            raise UserError(
                "this model cannot fold in new users, since it was saved without new_users.npz. "
                f"Use `similar`, or refit or export it without {flags}"
            )
        return new_users.bind_items(self.artifact.unscale_items(), self.artifact.uses_events)

    @cached_property
    def _unit_items(self) -> np.ndarray:
        items = self.artifact.float_items
        return items / np.sqrt(np.einsum("ij,ij->i", items, items)).clip(1e-30)[:, None]


def _emit_warnings(messages: Iterable[str], stack_level: int) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=stack_level)


def _to_frame(lists: RankedLists) -> "pd.DataFrame":
    _emit_warnings(lists.warnings, stack_level=4)
    return lists.to_table().to_pandas()

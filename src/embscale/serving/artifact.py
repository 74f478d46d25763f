"""The arrays and metadata of a model that is independent of its study."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from embscale.ranking.order import TieOrder
from embscale.ranking.top_k import ItemScores, rank_items
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from embscale.runtime.threads import count_usable_cores

if TYPE_CHECKING:
    from embscale.data.schema import InputSchema
    from embscale.serving.new_users import NewUsers

ScoreFunction = Callable[[np.ndarray], np.ndarray]
"""A function from user indices to a new array with a row of scores for each."""

TRAINING_PART, BEFORE_TEST = "the training part", "the training and validation parts"
"""The values of `ModelArtifact.trained_on` for a cell as it was tested, without and with `protocol.refit`."""

_NEUMF_WEIGHTS = {"users_gmf", "users_mlp", "hidden1", "output_gmf"}


@dataclass(frozen=True)
class ModelArtifact:
    """A model's arrays, with a row only for each user and item that it was trained on. It refers to no file."""

    cell: Mapping[str, Any]
    """The record of the cell that it is, or was refitted from."""
    trained_on: str
    user_ids: list[str]
    item_ids: list[str]
    users: np.ndarray
    items: np.ndarray
    """The stored vectors, whose dot products are the scores or, with `weights`, those of NeuMF's GMF part."""
    popularity: np.ndarray
    """The number of training pairs of each item."""
    history: Pairs | None
    """The items that each user's list omits: those that they have, unless `repeats`, and those of `filtered`."""
    fallback_histories: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The same by id for the users who are in the log but have no vector."""
    filtered: Pairs | None = None
    """The pairs of `history` that it has because a filter removed their rows, such as dislikes."""
    user_degrees: np.ndarray | None = None
    """The number of training pairs of each user."""
    trend: np.ndarray | None = None
    """Each item's count of recent events, if the model was trained with times."""
    repeats: bool = False
    """Whether it was trained with `dataset.repeats`."""
    has_event_types: bool = False
    """Whether it was trained with `dataset.target`."""
    item_scale: float = 1.0
    """The factor by which `items` were multiplied before they were rounded to their type."""
    unrounded: tuple[np.ndarray, np.ndarray] | None = None
    """The float32 `users` and `items` before scaling and rounding. They are not stored, and prevent rounding twice."""
    tie_priorities: np.ndarray | None = None
    """The priority of each item among equal scores, as in evaluation. None ranks the lower index first."""
    weights: Mapping[str, np.ndarray] | None = None
    """The weights of a model whose score is not a dot product."""
    custom_scores: ScoreFunction | None = None
    """Such a model's scores of all items. NeuMF needs none, since its `weights` are enough."""
    fold_in: "NewUsers | Callable[[], NewUsers] | None" = None
    """The method for new users, or a function that builds it on first use."""
    input_schema: Mapping[str, Any] | None = None
    """The fields of the `InputSchema` that its log was read with."""
    latest_time: float | None = None
    """The latest timestamp of its log, in Unix seconds."""
    warnings: Sequence[str] = ()
    """The caveats of the advice that are printed whenever the model is served."""

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields without cached properties and without closures, which cannot be pickled."""
        state = {attribute.name: getattr(self, attribute.name) for attribute in fields(self)}
        return state | {"fold_in": self.new_users, "custom_scores": None if self._is_neumf else self.custom_scores}

    @property
    def description(self) -> str:
        """The model, its width and data type, and its training data, as a phrase."""
        config = self.cell["config"]
        loss = config.get("loss", {}).get("name", "default")
        name = config["model"]["name"] + ("" if loss == "default" else f" loss={loss}")
        dtype = "" if self.dtype == "float32" else f" in {self.dtype}"
        return f"{name} at width {config['model']['dim']:,}{dtype}, trained on {self.trained_on}"

    @property
    def dtype(self) -> str:
        """The name of the data type of the stored vectors."""
        return self.items.dtype.name

    @property
    def is_refit(self) -> bool:
        """Whether it was trained after its cell was tested, and so has no test score of its own."""
        return self.trained_on not in (TRAINING_PART, BEFORE_TEST)

    @property
    def uses_events(self) -> bool:
        """Whether it was trained on rows with times, event types or repeats."""
        return self.trend is not None or self.has_event_types or self.repeats

    @property
    def is_dot_product(self) -> bool:
        """Whether a score is the dot product of a row of `users` and a row of `items`."""
        return self.weights is None

    @property
    def scores_seen_items(self) -> bool:
        """Whether the scores of a user's own items mean anything. A student learns them only under `repeats`."""
        return self.repeats or self.cell["config"]["model"]["name"] != "distilled"

    @property
    def can_score(self) -> bool:
        """Whether scores can be computed without the code of a user's model."""
        return self.is_dot_product or self._is_neumf or self.custom_scores is not None

    @cached_property
    def new_users(self) -> "NewUsers | None":
        """The built `fold_in`."""
        return self.fold_in() if callable(self.fold_in) else self.fold_in

    @cached_property
    def float_items(self) -> np.ndarray:
        """`items` in float32, the type in which scores are accumulated."""
        return self.items.astype(np.float32, copy=False)

    @cached_property
    def schema(self) -> "InputSchema":
        """The schema by which later inputs are read. Format 1 stored none, so there it comes from the settings."""
        from embscale.config.dataset import DatasetConfig  # imports pydantic
        from embscale.data.schema import InputSchema

        if self.input_schema is not None:
            return InputSchema.model_validate(self.input_schema)
        return InputSchema.from_config(DatasetConfig.model_validate(self.cell["config"]["dataset"]))

    def unscale_items(self) -> np.ndarray:
        """Return `items` in float32, at the scale that they were trained at."""
        return self.float_items if self.item_scale == 1 else self.items / np.float32(self.item_scale)

    def create_score_function(self, columns: np.ndarray | None = None) -> ScoreFunction:
        """Return the function that scores the items `columns`, by default all, for given users."""
        if self.weights is None:
            return create_dot_product_function(self.users, self.float_items, columns)
        score_all_items = self._score_all_items
        return score_all_items if columns is None else lambda users: score_all_items(users).take(columns, axis=1)

    def rank_rows(
        self, score: ScoreFunction, rows: np.ndarray, excluded: Pairs | None, k: int, columns: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the top `k` items and their scores for each of `rows`, padded with -1 and -inf.

        Args:
            score: Scores the items `columns` for some of `rows`.
            excluded: The items to omit from each row's list.
            columns: The sorted indices of the items that may be listed, or None for all.
        """
        scores = ItemScores(len(self.item_ids), dense=score, columns=columns)
        k = min(k, len(self.item_ids if columns is None else columns))
        return rank_items(scores, rows, excluded, k, count_usable_cores(), tie_order=self._tie_order, use_numba=False)

    def remove_histories(self) -> Self:
        """Return a copy that reveals no user's items, and so has no teacher that consists of them."""
        is_private = self.new_users is not None and self.new_users.contains_histories
        fold_in = None if is_private else self.new_users
        return replace(self, history=None, fallback_histories={}, filtered=None, user_degrees=None, fold_in=fold_in)

    @property
    def _is_neumf(self) -> bool:
        return {*(self.weights or ())} >= _NEUMF_WEIGHTS

    @cached_property
    def _tie_order(self) -> TieOrder:
        default = np.arange(len(self.item_ids))[::-1].copy()
        return TieOrder(default if self.tie_priorities is None else self.tie_priorities)

    @cached_property
    def _score_all_items(self) -> ScoreFunction:
        if not self.can_score:
            name = self.cell["config"]["model"]["name"]
            raise UserError(f"the scores of model {name} need its source code: serve it from its study")
        if self.custom_scores:
            return self.custom_scores
        from embscale.serving.neumf import create_neumf_score_function  # imports torch

        assert self.weights
        return create_neumf_score_function(self.weights)


def create_dot_product_function(queries: np.ndarray, items: np.ndarray, columns: np.ndarray | None) -> ScoreFunction:
    """Return the function that multiplies rows of `queries` with the rows `columns`, by default all, of `items`.

    `queries` have any stored type, and `items` are in float32.
    """
    candidates = items if columns is None else items[columns]
    return lambda rows: queries[rows].astype(np.float32, copy=False) @ candidates.T

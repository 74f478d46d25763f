"""Building a model artifact from a fitted model and its dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from embscale.data.dataset import Dataset
from embscale.data.merging import merge_parts
from embscale.data.schema import get_input_schema
from embscale.data.stored import load_original_ids
from embscale.ranking.order import get_tie_order
from embscale.runtime.csr import Pairs
from embscale.runtime.events import DEFAULT_HALF_LIFE
from embscale.runtime.quantization import compute_item_scale, create_mixing_rotation, rotate_vectors
from embscale.runtime.threads import count_usable_cores
from embscale.serving.artifact import BEFORE_TEST, TRAINING_PART, ModelArtifact
from embscale.serving.conversion import convert_artifact
from embscale.study.record import Record
from embscale.study.searched import SearchState
from embscale.study.store import Study
from embscale.training.fitted import FittedModel
from embscale.training.fitting import load_fitted_model

if TYPE_CHECKING:
    from embscale.ranking.scorer import Scorer
    from embscale.serving.new_users import NewUsers


def build_cell_artifact(study: Study, record: Record, warnings: Sequence[str] = ()) -> ModelArtifact:
    """Return the finished cell `record` of `study` as it was tested, with `warnings` to print when it is served."""
    data, fitted = study.load_dataset(record.data.fingerprint), load_fitted_model(study, record, count_usable_cores())
    data, trained_on = (
        (merge_parts(data, False), BEFORE_TEST) if record.config.protocol.refit else (data, TRAINING_PART)
    )
    return build_artifact(fitted, record, data, trained_on, warnings, read_half_life(study, record))


def read_half_life(study: Study, record: Record) -> float:
    """Return the half-life of trending items that `choose` tuned in `study` on the data of `record`, or the default."""
    search = SearchState.read(study.get_search_path(record.data.source))
    trending = search.baselines.get("trending") if search else None
    return float(trending.settings["half_life"]) if trending else DEFAULT_HALF_LIFE


def build_artifact(
    fitted: FittedModel, record: Record, data: Dataset, trained_on: str, warnings: Sequence[str], half_life: float
) -> ModelArtifact:
    """Return the artifact of `fitted`, which has the settings and the data type of `record`.

    Users and items with no training pair are omitted, since their vectors are only their initial values.

    Args:
        data: The dataset whose training part it was fitted to. Lists omit the held-out pairs too.
        trained_on: The description of that part.
        warnings: The caveats to print when it is served.
        half_life: That of the trending items, in periods.
    """
    popularity = data.popularity
    has_user, has_item = data.train.counts > 0, popularity > 0
    users, items = fitted.vectors
    user_ids = load_original_ids(data, "user").to_pylist()
    events = data.get_rows("train")
    extras: dict[str, Any]
    if fitted.is_dot_product:
        train = Pairs(data.train.offsets.copy(), data.train.items.copy())  # the study's are memory-mapped
        extras = {"fold_in": partial(_build_new_users, fitted, train, has_item)}
    else:
        tables, weights = fitted.get_weights()
        for name, table in tables.items():
            user_table, item_table = np.split(table, [data.n_users])
            weights = weights | {f"users_{name}": user_table[has_user], f"items_{name}": item_table[has_item]}
        extras = {
            "weights": weights,
            "custom_scores": _CustomScores(fitted.scorer, *map(np.flatnonzero, (has_user, has_item))),
        }
    artifact = ModelArtifact(
        cell=record.model_dump(mode="json", exclude={"history"}),
        trained_on=trained_on,
        user_ids=list(compress(user_ids, has_user)),
        item_ids=list(compress(load_original_ids(data, "item").to_pylist(), has_item)),
        users=users if has_user.all() else users[has_user],
        items=items if has_item.all() else items[has_item],
        popularity=popularity[has_item],
        user_degrees=data.train.counts[has_user],
        trend=None if events.times is None else events.compute_trend(data.n_items, half_life)[has_item],
        repeats=events.repeats,
        has_event_types=events.types is not None,
        tie_priorities=get_tie_order(data.n_items).priorities[has_item],
        input_schema=get_input_schema(data, record.config.dataset).model_dump(mode="json"),
        latest_time=data.stats.latest_time,
        warnings=list(warnings),
        **_build_histories(data, user_ids, has_user, has_item),
        **extras,
    )
    if not (dtype := record.config.protocol.dtype):
        return artifact
    # The omitted items count towards the scale, as they did in evaluation.
    item_scale = compute_item_scale(rotate_vectors(items, create_mixing_rotation(items.shape[1], dtype)), dtype)
    return convert_artifact(artifact, dtype, item_scale)


def _build_histories(data: Dataset, user_ids: list[str], has_user: np.ndarray, has_item: np.ndarray) -> dict[str, Any]:
    """Return the artifact's fields for the items that lists omit. The masks select the users and items that it has."""
    filtered = [] if data.excluded is None else [data.excluded]
    if filtered and len(filtered[0].counts) > data.n_users:
        user_ids = user_ids + load_original_ids(data, "excluded_user").to_pylist()
    seen = [data.seen, *(data.get_rows(part).find_seen_pairs() for part in ("valid", "test"))]
    if data.cold_start is not None and not data.held_out:  # a study of format 1 has only these users' pairs
        seen.append(data.cold_start)
    item_rows, user_rows = np.cumsum(has_item, dtype=np.int32) - 1, np.flatnonzero(has_user)

    def merge_pairs(parts: list[Pairs]) -> Pairs:
        users, items = np.concatenate([part.users for part in parts]), np.concatenate([part.items for part in parts])
        return Pairs.from_ids(users[is_retained := has_item[items]], item_rows[items[is_retained]], len(user_ids))

    history = merge_pairs(seen + filtered)
    return {
        "history": history.select_rows(user_rows),
        "filtered": merge_pairs(filtered).select_rows(user_rows) if filtered else None,
        "fallback_histories": {
            user_ids[row]: history.items[slice(*history.offsets[row : row + 2])].tolist()
            for row in np.setdiff1d(np.flatnonzero(history.counts), user_rows)
        },
    }


def _build_new_users(fitted: FittedModel, train: Pairs, is_trained: np.ndarray) -> "NewUsers":
    from embscale.serving.new_users import NewUsers, Regression  # imports SciPy
    from embscale.solvers.matrices import build_matrix

    method = fitted.build_fold_in() or Regression.from_vectors(build_matrix(train, len(is_trained)), *fitted.vectors)
    return NewUsers(method, is_trained)


@dataclass(frozen=True)
class _CustomScores:
    """The scores of a model that is not a dot product, for the retained `users` and `items` of its dataset."""

    scorer: "Scorer"
    users: np.ndarray
    items: np.ndarray

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        import torch

        indices = (torch.from_numpy(side).to(self.scorer.device) for side in (self.users[rows], self.items))
        return self.scorer.score_grid(*indices).cpu().numpy()

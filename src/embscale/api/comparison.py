"""`embscale.compare` and `embscale.load_user_scores`."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from embscale.analysis.curves import filter_curves, list_metrics, resolve_metric
from embscale.analysis.snapshot import StudySnapshot
from embscale.comparison.output import iter_rows
from embscale.comparison.scores import Group, UserScores, is_user_metric
from embscale.comparison.table import DEFAULT_METRICS, compare_methods
from embscale.data.stored import load_original_ids
from embscale.runtime.errors import UserError
from embscale.study.store import Study


def compare(
    study: str | PathLike[str],
    *,
    dataset: str | None = None,
    model: str | Sequence[str] | None = None,
    dim: int | Sequence[int] | None = None,
    metric: str | Sequence[str] | None = None,
    baseline: str | Sequence[str] | None = None,
    by: str | None = None,
    tuned: bool = False,
) -> pd.DataFrame:
    """Test the methods of `study` against a baseline, and return a row per method, metric and group.

    Args:
        study: The study's directory.
        dataset: A dataset's name or digest. By default each dataset is compared separately.
        model: The models to list, by default all.
        dim: The widths to compare at, by default each method's best on validation.
        metric: The test metrics, by default `recall@20` and `ndcg@20`.
        baseline: The overrides of the baseline, such as `"model=bpr loss=drop"`. The default is plain BPR.
        by: `user_activity` or `item_popularity`, to compare within groups.
        tuned: Whether each model and loss keeps only its best settings on validation.
    """
    filters = _to_list("model", model, str), _to_list("dim", dim, Integral), _to_list("metric", metric, str)
    tables = compare_methods(Study.open(str(study)), dataset, *filters, _to_list("baseline", baseline, str), by, tuned)
    frame = pd.DataFrame(row for table in tables for row in iter_rows(table))
    return frame.astype(dict.fromkeys(("mean", "difference", "margin", "p_value", "uncorrected_p_value"), float))


def load_user_scores(
    study: str | PathLike[str],
    *,
    dataset: str | None = None,
    model: str | Sequence[str] | None = None,
    dim: int | Sequence[int] | None = None,
    metric: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Return a row per finished cell of `study` and evaluated user, with the user's original id and test metrics.

    `dataset`, `model` and `dim` select cells, by default all. `metric` is as for `compare`. A metric is NaN for a
    cell that has neither stored ranks nor weights.
    """
    snapshot = StudySnapshot(Study.open(str(study)))
    curves = [curve for curves in snapshot.select_curves(dataset) for curve in curves]
    curves = filter_curves(curves, _to_list("model", model, str), _to_list("dim", dim, Integral))
    available = [key for key in list_metrics(curves) if key.startswith("test_") and is_user_metric(key)]
    keys = [resolve_metric(name, available) for name in _to_list("metric", metric, str) or DEFAULT_METRICS]
    scores, frames = UserScores(snapshot.study), []
    for curve, run, record in ((c, run, run.record) for c in curves for run in c.done if run.record):
        data = scores.load_dataset(record.data.fingerprint)
        users = np.flatnonzero(data.test.counts)
        columns = {"user": load_original_ids(data, "user").take(users).to_pandas(), "dataset": curve.data}
        columns |= {"model": curve.model, "loss": curve.loss, "settings": curve.setting, "dim": run.dim}
        columns |= {"seed": record.seed, "cell": record.id, "train_interactions": data.train.counts[users]}
        for key in keys:
            columns[key] = np.nan if (values := scores.read_scores(run, key, Group())) is None else values
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def _to_list(name: str, value: Any, expected_type: type) -> list[Any]:
    """Return the argument `name`, which is None, one `value` of `expected_type` or several, as a list."""
    values = (
        [] if value is None else list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    )
    if not all(isinstance(element, expected_type) for element in values):
        raise UserError(
            f"{name} must be one or more {'strings' if expected_type is str else 'integers'}, not {value!r}"
        )
    return values

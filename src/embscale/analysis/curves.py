"""Cells grouped into curves, from a study or from any tool's table."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from embscale.analysis.variance_model import Floats
from embscale.config.defaults import format_overrides
from embscale.runtime.errors import UserError
from embscale.runtime.quantization import DTYPES
from embscale.study.directory import CellDirectory
from embscale.study.record import PLATEAU, VALID, EmbeddingSpectrum, Record
from embscale.study.results import compute_served_bytes, get_curve_settings, get_launch_time
from embscale.study.store import Study
from embscale.study.versions import DatasetVersion, build_dataset_versions

FIRST_EPOCHS = 5
COSTS = ("seconds", "peak_bytes", "served_bytes")
UNREACHABLE = "unreachable_fraction"
CODE_KEYS = {f"{group}._code_": group for group in ("model", "loss", "dataset")}
"""The settings that hold a digest of a user's code, each with the attribute of `Curve` that names that code."""

FLAGS = {
    "plateau": "stopped on the popularity plateau",
    "early": f"best within the first {FIRST_EPOCHS} epochs",
    "capped": "cut off by the epoch cap",
}
"""Conditions under which a cell's score reflects its stopping rule rather than its width."""


@dataclass(frozen=True)
class CellResult:
    """One cell's results, from a study or from a row of a table."""

    dim: int
    replicate: Hashable
    """Its `seed` and split, which pair it with cells of other widths and curves."""
    status: str
    values: Mapping[str, float]
    """Metrics, and whichever diagnostics, `COSTS`, `best_epoch` and `UNREACHABLE` are known."""
    stop_reason: str | None = None
    popularity_metrics: Mapping[str, float] = field(default_factory=dict)
    history: Sequence[float] = ()
    """Validation NDCG@20 per epoch."""
    directory: CellDirectory | None = None
    spectrum: EmbeddingSpectrum | None = None
    split: Hashable = None
    """An identifier of the held-out pairs that it was evaluated on."""
    record: Record | None = None
    id: str | None = None
    study: Study | None = None

    @property
    def flags(self) -> list[str]:
        """The keys of `FLAGS` that apply to the cell."""
        if self.status != "done":
            return []
        is_on_plateau = self.values.get(VALID, np.inf) < PLATEAU * self.popularity_metrics.get(VALID, 0)
        conditions = {
            "plateau": is_on_plateau and self.stop_reason == "patience",
            "early": self.values.get("best_epoch", np.inf) <= FIRST_EPOCHS and self.stop_reason != "max_epochs",
            "capped": self.stop_reason == "max_epochs",
        }
        return [flag for flag, raised in conditions.items() if raised]

    def read_user_ndcg(self) -> Floats | None:
        """Return the test NDCG@20 of each evaluated user, or None if it is not stored."""
        scores = self.directory.read_user_ndcg() if self.directory else None
        return None if scores is None else scores.astype(np.float64)


@dataclass(frozen=True)
class Curve:
    """The cells that differ only in width and seeds."""

    dataset: str
    model: str
    loss: str
    variant: Mapping[str, object]
    """The settings that distinguish it from other curves of its dataset, beyond the model and the loss."""
    runs: Sequence[CellResult]
    version: str = ""
    """What distinguishes its data from other datasets of that name."""
    settings: Mapping[str, str] = field(default_factory=dict)
    """Every known non-default setting, with its value as an override spells it."""
    launched_at: float = 0
    """When its model's code was last trained or launched, as a Unix time."""

    @property
    def data(self) -> str:
        """The full name of its data. Scores compare only between curves that share this."""
        return f"{self.dataset} ({self.version})" if self.version else self.dataset

    @property
    def setting(self) -> str:
        """The overrides that distinguish it from other curves of its dataset and model."""
        return f"{'' if self.loss == 'default' else f'loss={self.loss}'} {format_overrides(self.variant)}".strip()

    @property
    def label(self) -> str:
        return f"{self.model} {self.setting}".strip()

    @property
    def overrides(self) -> dict[str, str]:
        """Those of `settings` that a command line can set."""
        return {key: value for key, value in self.settings.items() if key not in (*CODE_KEYS, "data")}

    @property
    def dtype(self) -> str:
        """The type in which its vectors were evaluated."""
        return dtype if (dtype := self.settings.get("protocol.dtype")) in DTYPES else "float32"

    @property
    def is_refitted(self) -> bool:
        """Whether its test scores come from a second fit, which includes the validation part."""
        return self.settings.get("protocol.refit", "").lower() == "true"

    def list_done_runs(self, dim: int) -> list[CellResult]:
        """Return the finished cells of width `dim`."""
        return [run for run in self.done if run.dim == dim]

    def filter_runs(self, predicate: Callable[[CellResult], bool]) -> Self:
        """Return a copy with the cells that satisfy `predicate`."""
        return replace(self, runs=list(filter(predicate, self.runs)))

    @cached_property
    def done(self) -> list[CellResult]:
        return [run for run in self.runs if run.status == "done"]

    @cached_property
    def dims(self) -> list[int]:
        """The widths with a finished cell."""
        return sorted({run.dim for run in self.done})

    @cached_property
    def _grid_indices(self) -> tuple[list[int], list[int]]:
        replicates = {key: i for i, key in enumerate(dict.fromkeys(run.replicate for run in self.done))}
        return [self.dims.index(run.dim) for run in self.done], [replicates[run.replicate] for run in self.done]

    def build_grid(self, key: str) -> Floats:
        """Return the metric or cost `key` as a `dims` x replicates array, with NaN where a cell has none."""
        return self.scatter_values([run.values.get(key, np.nan) for run in self.done])

    def scatter_values(self, values: Sequence[float]) -> Floats:
        """Return `values`, one for each cell of `done`, as a `dims` x replicates array padded with NaN."""
        rows, columns = self._grid_indices
        grid = np.full((len(self.dims), max(columns, default=-1) + 1), np.nan)
        grid[rows, columns] = values
        return grid

    def get_popularity_score(self, metric: str) -> float | None:
        """Return the popularity baseline's mean `metric` over the finished cells, or None if none has it."""
        scores = [run.popularity_metrics[metric] for run in self.done if metric in run.popularity_metrics]
        return sum(scores) / len(scores) if scores else None


def build_curves(
    study: Study, records: Sequence[Record], versions: Mapping[str, DatasetVersion] | None = None
) -> list[Curve]:
    """Group `records` of `study` into curves. `versions` defaults to the dataset versions of those records."""
    launch_times = study.read_launch_times()
    versions = versions or build_dataset_versions(records, launch_times)
    cells: dict[str, dict[Hashable, Record]] = {}
    for record in sorted(records, key=lambda record: record.status == "done"):
        # Older studies can hold one cell twice, under settings that have no effect.
        cells.setdefault(record.curve, {})[record.dim, record.seed, record.data.fingerprint] = record
    curves = []
    for group in (
        sorted(cells_by_key.values(), key=lambda r: (r.dim, r.seed, r.id)) for cells_by_key in cells.values()
    ):
        first, version = group[0], versions[group[0].data.source]
        runs, latest = (
            [build_cell_result(study, r) for r in group],
            max(get_launch_time(r, launch_times) for r in group),
        )
        settings = get_curve_settings(first, version)
        curves.append(Curve(version.name, first.model, first.loss, {}, runs, version.qualifier, settings, latest))
    names = [(curve.data, curve.model, curve.settings) for curve in curves]
    for index, digest in enumerate(cells):  # older studies can hold two that differ only in settings with no effect
        if names.count(names[index]) > 1:
            curves[index] = replace(curves[index], settings={**curves[index].settings, "curve": digest})
    return assign_variants(curves)


def assign_variants(curves: Sequence[Curve]) -> list[Curve]:
    """Return `curves` sorted, with `variant` set. A `model.` setting is compared only among that model's curves."""

    def get_variant(curve: Curve) -> dict[str, str]:
        peers, variant = [other for other in curves if other.dataset == curve.dataset], dict[str, str]()
        for key, value in curve.settings.items():
            owner = CODE_KEYS.get(key, "model" if key.startswith("model.") else "dataset")
            values = {c.settings.get(key) for c in peers if getattr(c, owner) == getattr(curve, owner)}
            variant |= {key: value} if key != "loss" and len(values) > 1 else {}
        return variant

    with_variants = [replace(curve, variant=get_variant(curve)) for curve in curves]
    return sorted(with_variants, key=lambda c: (c.dataset, c.model, c.loss, c.setting))


def filter_curves(curves: Sequence[Curve], models: Sequence[str] = (), dims: Sequence[int] = ()) -> list[Curve]:
    """Return the cells of `curves` that have one of `models`, in any case, and one of `dims`. Empty means all.

    Raises UserError for a model or width that has no finished cell.
    """
    available_models = sorted({curve.model for curve in curves if curve.done})
    for model in models:
        if model.casefold() not in map(str.casefold, available_models):
            raise UserError(f"no finished cell has --model {model}; there are {', '.join(available_models)}")
    curves = [curve for curve in curves if not models or curve.model.casefold() in map(str.casefold, models)]
    available_dims = sorted({dim for curve in curves for dim in curve.dims})
    for dim in dims:
        if dim not in available_dims:
            raise UserError(f"no finished cell has --dim {dim}; there are {', '.join(map(str, available_dims))}")
    return [kept for curve in curves if (kept := curve.filter_runs(lambda run: not dims or run.dim in dims)).runs]


def list_metrics(curves: Sequence[Curve]) -> list[str]:
    """Return the keys of the metrics that a finished cell of `curves` has, by part, name and cut-off."""
    keys = {key for curve in curves for run in curve.done for key in run.values if "@" in key}
    return sorted(keys, key=lambda key: (key.partition("@")[0], len(key), key))


def resolve_metric(name: str, keys: Sequence[str]) -> str:
    """Return the one of `keys` that `name` spells, in any case and with `test_` optional, or raise UserError."""
    for key in (name.lower(), f"test_{name.lower()}"):
        if key in keys:
            return key
    available = ", ".join(key.removeprefix("test_") for key in keys)
    raise UserError(f"no finished cell has --metric {name}; there are {available}")


def build_cell_result(study: Study, record: Record) -> CellResult:
    """Return the results in `record`, a cell of `study`."""
    costs = {key: value for key in ("seconds", "peak_bytes", "best_epoch") if (value := getattr(record, key))}
    if record.unreachable_fraction is not None:
        costs[UNREACHABLE] = record.unreachable_fraction
    return CellResult(
        record.dim,
        (record.seed, record.data.fingerprint),
        record.status,
        record.metrics | record.diagnostics | costs | {"served_bytes": compute_served_bytes(record)},
        record.stop_reason,
        record.popular,
        record.history.get(VALID, ()),
        study.get_cell_directory(record.id),
        record.spectrum,
        record.data.fingerprint,
        record,
        record.id,
        study,
    )

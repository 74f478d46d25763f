"""The advice on one dataset: the model, width and type to use, and how it compares with the alternatives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from embscale.analysis import sentences
from embscale.analysis.contrasts import (
    Contrast,
    Reference,
    Score,
    compare_with_curve,
    compare_with_reference,
    estimate_score,
)
from embscale.analysis.curves import UNREACHABLE, CellResult, Curve
from embscale.analysis.selection import SUFFICIENT_FRACTION, CellSelection, select_best, select_per_vector, select_width
from embscale.config.defaults import format_overrides
from embscale.runtime.quantization import count_vector_bytes
from embscale.study.external import ExternalResult, read_external_results
from embscale.study.record import TEST, VALID
from embscale.study.searched import Budget, SearchState

TEACHER = "wide teacher"
POPULARITY = "popularity"


@dataclass(frozen=True)
class Advice:
    """The cell that `select_best` picks on one dataset, with what a user must know about it."""

    selection: CellSelection
    curves: Sequence[Curve]
    """All the curves of the dataset, whether compared or excluded."""
    notes: Sequence[str] = ()
    """Caveats that depend on a study's files, such as a damaged record."""
    search: SearchState | None = None
    """The state that `choose` stored, if its baselines were tested as the advised cell was."""
    budget: Budget = field(default_factory=Budget)

    @property
    def dim(self) -> int:
        return self.selection.widths.advised

    @property
    def dtype(self) -> str:
        return self.selection.curve.dtype

    @property
    def name(self) -> str:
        """The advised model and its settings, without those that `choose` tuned."""
        return sentences.format_short_name(self, self.selection.curve)

    @property
    def has_byte_sizes(self) -> bool:
        """Whether the type of the vectors is part of the choice."""
        return bool(self.budget.max_bytes) or any(curve.dtype != "float32" for curve in self.compared_curves)

    @property
    def compared_curves(self) -> list[Curve]:
        """The curves that the selection compared, best first."""
        return [self.selection.curve, *self.selection.alternatives]

    @cached_property
    def score(self) -> Score:
        """The mean test score at the advised width."""
        return estimate_score(self.selection.curve, self.dim)

    @cached_property
    def best_per_vector(self) -> list[CellSelection]:
        """For each width and type within the budget, the selection if it were the only one, by size in bytes."""
        return select_per_vector(self.compared_curves)

    @property
    def frontier(self) -> list[CellResult]:
        """The cells of `best_per_vector`."""
        return [selection.cell for selection in self.best_per_vector]

    @cached_property
    def runner_up(self) -> Contrast | None:
        """The contrast with the next best curve, at the width that it would be advised at."""
        if not (alternatives := self.selection.alternatives):
            return None
        widths = select_width(alternatives[0])
        return self.compare_with_curve(alternatives[0], widths.best if self.budget.is_set else widths.advised)

    @cached_property
    def narrower(self) -> Contrast | None:
        """The contrast with the advised curve's next narrower width."""
        dims = [dim for dim in self.selection.curve.dims if dim < self.dim]
        return self.compare_with_curve(self.selection.curve, dims[-1]) if dims else None

    @property
    def baseline_metrics(self) -> dict[str, dict[str, float]]:
        """The metrics of the models with no width that `choose` tuned: the baselines and the wide teacher."""
        results = self.search.results if self.search else {}
        return {TEACHER if name == "teacher" else name: result.metrics for name, result in results.items()}

    @property
    def baseline_scores(self) -> dict[str, float]:
        """The test NDCG@20 of those models."""
        return {name: metrics[TEST] for name, metrics in self.baseline_metrics.items()}

    @cached_property
    def contrasts_with_baselines(self) -> dict[str, Contrast]:
        """The contrast with each of those models, or with popularity alone if `choose` tuned none."""
        cell, user_ndcg = self.selection.cell, {}
        if self.search and cell.study and cell.record:
            user_ndcg = self.search.read_user_ndcg(cell.study.get_search_path(cell.record.data.source))
        references = {
            name: Reference(name, score, user_ndcg.get("teacher" if name == TEACHER else name), cell.split)
            for name, score in self.baseline_scores.items()
        }
        if POPULARITY not in references and TEST in cell.popularity_metrics:
            scores = cell.directory.read_popularity_ndcg() if cell.directory else None
            references[POPULARITY] = Reference(POPULARITY, cell.popularity_metrics[TEST], scores, cell.split)
        return {name: self._compare_with_reference(reference) for name, reference in references.items()}

    @property
    def best_baseline(self) -> str | None:
        """The name of the tuned baseline that is best on validation, or None if their validation scores are unknown."""
        baselines = self.search.baselines if self.search else {}
        if not all(VALID in baseline.metrics for baseline in baselines.values()):
            return None
        return max(baselines, key=lambda name: baselines[name].metrics[VALID], default=None)

    @cached_property
    def external(self) -> list[tuple[ExternalResult, Contrast]]:
        """The outside models that `evaluate` scored on the advised cell's split, each with its contrast."""
        cell = self.selection.cell
        results = read_external_results(cell.study, str(cell.split)) if cell.study else []
        references = (Reference(r.name, r.metrics[TEST], r.user_ndcg, cell.split) for r in results)
        return list(zip(results, map(self._compare_with_reference, references), strict=True))

    @property
    def headline(self) -> str:
        """One sentence with the model, the width, the test score and its interval."""
        return sentences.format_headline(self)

    @property
    def warning(self) -> str | None:
        """A sentence if the test score exceeds the popularity baseline's by less than 1% or is tied with it."""
        return sentences.format_popularity_warning(self, self.contrasts_with_baselines.get(POPULARITY))

    @property
    def details(self) -> list[str]:
        """The sentences after the headline: the width's reason, the settings, the contrasts and the caveats."""
        return [*sentences.iter_details(self), *self.caveats]

    @cached_property
    def caveats(self) -> list[str]:
        """Sentences on the limits of the advice, which every command that serves its cell prints."""
        contrasts = self.contrasts_with_baselines
        return [
            *sentences.iter_score_caveats(self),
            *sentences.iter_baseline_caveats(self, contrasts.get(POPULARITY), contrasts.get(TEACHER)),
            *sentences.iter_scope_caveats(self),
            *self.notes,
        ]

    def compare_with_curve(self, other: Curve, dim: int) -> Contrast:
        """Return the advised curve and width minus `other` at `dim`."""
        return compare_with_curve(self.selection.curve, self.dim, other, dim, format_full_name(other))

    def as_json(self) -> dict[str, Any]:
        """Return the entry of `advice.json`. The scores without the prefix `mean_` are the advised cell's."""
        curve, cell, score = self.selection.curve, self.selection.cell, self.score
        return {
            **{"dataset": curve.dataset, "model": curve.model, "loss": curve.loss, "dim": self.dim},
            **{"dtype": self.dtype, "vector_bytes": count_vector_bytes(self.dim, self.dtype)},
            **{"cell": cell.id, VALID: cell.values.get(VALID), TEST: cell.values[TEST]},
            **{f"mean_{TEST}": score.value, f"mean_{TEST}_margin": score.margin},
            **{"best_dim": self.selection.widths.best, "seeds": len(curve.list_done_runs(self.dim))},
            **{"refit": curve.is_refitted, UNREACHABLE: cell.values.get(UNREACHABLE)},
            "runner_up": self.runner_up and self.runner_up.as_json(),
            "narrower": self.narrower and self.narrower.as_json(),
            **{"max_dim": self.budget.max_dim, "max_bytes": self.budget.max_bytes},
            **{"baselines": self.baseline_scores, "best_baseline": self.best_baseline},
            "baseline_contrasts": {name: value.as_json() for name, value in self.contrasts_with_baselines.items()},
            "caveats": self.caveats,
        }

    def _compare_with_reference(self, reference: Reference) -> Contrast:
        return compare_with_reference(self.selection.curve, self.dim, reference)


def advise_datasets(curves: Sequence[Curve], searches: Mapping[str, SearchState] | None = None) -> list[Advice]:
    """Return the advice on each dataset with a finished cell in `curves`. `searches` is keyed by `Curve.data`."""
    names = dict.fromkeys(curve.data for curve in curves)
    candidates = (advise_dataset([c for c in curves if c.data == data], (searches or {}).get(data)) for data in names)
    return [advice for advice in candidates if advice]


def advise_dataset(curves: Sequence[Curve], search: SearchState | None, ignore_budget: bool = False) -> Advice | None:
    """Return the advice among one dataset's `curves`, or None if no cell is done.

    The budget of `search` applies unless `ignore_budget` is set.
    """
    budget = search.budget if search and not ignore_budget else Budget()
    if budget.is_set:
        curves = _filter_by_budget(curves, budget)
    if search and budget.is_set and not search.has_refit and any(c.done and not c.is_refitted for c in curves):
        curves = [curve for curve in curves if not curve.is_refitted]  # the latest `choose` requested no refit
    if not (selection := select_best(curves, 1 if search and search.budget.is_set else SUFFICIENT_FRACTION)):
        return None
    if search and (search.fingerprint, search.has_refit) != (selection.cell.split, selection.curve.is_refitted):
        search = None
    return Advice(selection, curves, (), search, budget)


def format_full_name(curve: Curve) -> str:
    """Return the model of `curve` and the overrides that reproduce its scores."""
    return f"{curve.model} {format_overrides(curve.overrides)}".strip()


def _filter_by_budget(curves: Sequence[Curve], budget: Budget) -> list[Curve]:
    """Return the cells of `curves` within the limits of `budget`, and in its types if any finished cell is."""

    def filter_cells(curve: Curve) -> Curve:
        return curve.filter_runs(lambda run: budget.allows_vector(run.dim, curve.dtype))

    curves = [curve for curve in map(filter_cells, curves) if curve.runs]
    requested = [curve for curve in curves if curve.dtype in budget.dtypes]
    return requested if any(curve.done for curve in requested) else curves

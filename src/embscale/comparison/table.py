"""The comparison of one dataset's methods: means, differences from the baseline, and corrected p-values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from embscale.analysis.curves import CellResult, Curve, filter_curves, list_metrics, resolve_metric
from embscale.analysis.differences import Difference, estimate_difference
from embscale.analysis.selection import filter_by_split, filter_newest_code, find_most_common_split
from embscale.analysis.snapshot import StudySnapshot
from embscale.comparison.methods import Method, describe_curves, parse_overrides, select_baseline, select_methods
from embscale.comparison.scores import Group, UserScores, build_groups, is_user_metric
from embscale.config.defaults import to_overrides
from embscale.runtime.errors import UserError
from embscale.runtime.terminal import format_count
from embscale.study.record import TEST
from embscale.study.store import Study

ALPHA = 0.05
DEFAULT_METRICS = ("test_recall@20", TEST)


@dataclass
class Entry:
    """One method's score on one metric and group."""

    method: Method
    metric: str
    group: Group
    seed_count: int
    mean: float | None = None
    difference: Difference | None = None
    """The method minus the baseline. It is None for the baseline, and where either has no score."""
    p_value: float | None = None
    """The p-value of `difference`, after Holm's correction over the table."""
    is_best: bool = False

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value <= ALPHA


@dataclass
class ComparisonTable:
    """The methods of one dataset by metrics and groups. The first method is the baseline."""

    methods: Sequence[Method]
    metrics: Sequence[str]
    user_counts: Mapping[Group, int]
    """The groups, each with its number of evaluated users."""
    at_best_width: bool
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def dataset(self) -> str:
        return self.methods[0].curve.data

    def list_entries(self, method: Method, group: Group) -> list[Entry]:
        """Return the entry of `method` and `group` for each metric."""
        return [entry for entry in self.entries if entry.method is method and entry.group == group]


def compare_methods(
    study: Study,
    dataset: str | None = None,
    models: Sequence[str] = (),
    dims: Sequence[int] = (),
    metrics: Sequence[str] = (),
    baseline: str | Sequence[str] = (),
    grouping: str | None = None,
    is_tuned: bool = False,
) -> list[ComparisonTable]:
    """Return a table for each dataset of `study` that has the baseline. `embscale.compare` describes the arguments."""
    datasets, overrides = StudySnapshot(study).select_curves(dataset), parse_overrides(baseline)
    all_curves = [curve for curves in datasets for curve in curves if curve.done]
    filter_curves(all_curves, models, dims)  # rejects a model or width that no dataset has
    available = [key for key in list_metrics(all_curves) if key.startswith("test_")]
    keys = [*dict.fromkeys(resolve_metric(name, available) for name in metrics or DEFAULT_METRICS)]
    if grouping and (undefined := [key for key in keys if not is_user_metric(key)]):
        raise UserError(f"{undefined[0]} is not a mean over users, so it cannot be grouped with --by")

    tables, skipped, scores = [], [], UserScores(study)
    for curves in ([curve for curve in curves if curve.done] for curves in datasets):
        newest = filter_newest_code(curves)
        comparable = [kept for c in newest if (kept := filter_by_split(c, find_most_common_split(newest))).done]
        listed = [curve for curve in comparable if not models or curve.model.casefold() in map(str.casefold, models)]
        # A refitted cell is tested after training on more data, so it compares only with others that are.
        named = select_baseline(comparable, [], overrides, dims) if overrides else None
        is_refitted = named.curve.is_refitted if named else any(curve.is_refitted for curve in listed)
        unfair = [c for c in listed if c.is_refitted != is_refitted and "protocol.refit" not in overrides]
        listed = [curve for curve in listed if not any(curve is other for other in unfair)]
        methods = select_methods(listed, [*dict.fromkeys(dims)], is_tuned)
        if not methods or not (
            reference := select_baseline(comparable if overrides else listed, methods, overrides, dims)
        ):
            skipped.append(curves[0].data)
            continue
        others = [m for m in methods if m.curve is not reference.curve or m.dim != reference.dim]
        tables.append(table := _build_table([reference, *others], keys, grouping, not dims, scores))
        if count := sum(len(curve.done) for curve in curves) - sum(len(curve.done) for curve in comparable):
            table.notes.append(f"Not compared: {format_count(count, 'cell')} with another split or earlier model code.")
        if unfair:
            setting = f"protocol.refit={str(not is_refitted).lower()}"
            table.notes.append(
                f"Not compared: {format_count(len(unfair), 'curve')} with {setting}, unlike the baseline."
            )
        if dims and (count := sum(not {*dims} & {*curve.dims} for curve in listed)):
            table.notes.append(f"Not compared: {format_count(count, 'curve')} with no finished cell at that width.")
    if not tables:
        request = " ".join([*to_overrides(overrides), *(f"at --dim {dim}" for dim in dims[:1])])
        raise UserError(f"no finished cell matches the baseline {request}; there are {describe_curves(all_curves)}")
    if skipped:
        tables[-1].notes.append(f"No table for {', '.join(skipped)}, where the baseline or the methods are missing.")
    return tables


def correct_p_values(p_values: Sequence[float]) -> list[float]:
    """Return `p_values` with Holm's correction, which bounds the family-wise error rate under any dependence."""
    order = np.argsort(p_values)
    corrected = np.maximum.accumulate(np.asarray(p_values)[order] * np.arange(len(order), 0, -1))
    return [*map(float, np.minimum(corrected, 1)[np.argsort(order)])]


def _build_table(
    methods: Sequence[Method], metrics: Sequence[str], grouping: str | None, at_best_width: bool, scores: UserScores
) -> ComparisonTable:
    """Return the table of `methods` against the first of them, on the splits that all of them have."""
    splits = set.intersection(*({run.split for run in method.runs} for method in methods))
    data = scores.load_dataset(str(next(run.split for run in methods[0].runs if run.split in splits)))
    user_counts = {g: len(np.unique(data.test.users[g.build_mask(data)])) for g in build_groups(data, grouping)}
    table = ComparisonTable(methods, metrics, {g: n for g, n in user_counts.items() if n}, at_best_width)
    for group in table.user_counts:
        for metric in metrics:
            table.entries += _build_column(methods, metric, group, splits, scores)
    tested = [(e, p) for e in table.entries if e.difference and (p := e.difference.p_value) is not None]
    for (entry, _), corrected in zip(tested, correct_p_values([p for _, p in tested]), strict=True):
        entry.p_value = corrected
    if grouping and any(e.seed_count < sum(run.split in splits for run in e.method.runs) for e in table.entries):
        table.notes.append(
            "Some seeds are left out, as they have neither stored ranks nor weights. Train them again with "
            "trainer.keep_weights=all."
        )
    return table


def _build_column(
    methods: Sequence[Method], metric: str, group: Group, splits: set[object], scores: UserScores
) -> list[Entry]:
    """Return the entry of each of `methods` for `metric` and `group`, from their cells on `splits`."""

    def measure_cell(run: CellResult, curve: Curve) -> CellResult | None:
        if not group.grouping:
            return run if metric in run.values else None
        # Other widths only add to the pooled variance, which does not justify ranking their cells again.
        is_listed = any(method.curve is curve and method.dim == run.dim for method in methods)
        values = scores.read_scores(run, metric, group, may_rank=is_listed)
        return None if values is None or not len(values) else replace(run, values={metric: float(values.mean())})

    def measure_curve(curve: Curve) -> Curve:
        return replace(
            curve, runs=[cell for run in curve.done if run.split in splits and (cell := measure_cell(run, curve))]
        )

    curves = {key: measure_curve(curve) for key, curve in {id(m.curve): m.curve for m in methods}.items()}
    baseline, entries = Method(curves[id(methods[0].curve)], methods[0].dim), list[Entry]()
    for method in methods:
        measured = Method(curves[id(method.curve)], method.dim)
        entries.append(entry := Entry(method, metric, group, len(measured.runs)))
        if measured.runs:
            entry.mean = float(np.mean([run.values[metric] for run in measured.runs]))
        if measured.runs and baseline.runs and method is not methods[0]:
            read_scores = partial(scores.read_scores, metric=metric, group=group)
            entry.difference = estimate_difference(
                measured.curve, measured.dim, baseline.curve, baseline.dim, metric, read_scores, use_all_seeds=True
            )
    highest = max((entry.mean for entry in entries if entry.mean is not None), default=None)
    for entry in entries if "popularity" not in metric else ():  # a higher item popularity is not better
        entry.is_best = entry.mean is not None and entry.mean == highest
    return entries

"""The charts of quality against width, settings and costs."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from embscale.analysis.advice import Advice
from embscale.analysis.curves import FLAGS, Curve
from embscale.report.figure import BYTES_LABEL, Figure, Panel, Series, Values, to_json_values, wrap_panels
from embscale.report.names import describe_settings, format_curve_name, format_setting_name
from embscale.report.sweeps import SettingSweep
from embscale.report.view import CurvePoint, DatasetView, Line, build_dataset_views, get_curve_key
from embscale.runtime.quantization import DTYPES, count_vector_bytes
from embscale.runtime.terminal import format_count
from embscale.study.external import ExternalResult
from embscale.study.record import TEST

_COSTS = (
    ("seconds", "training time", "seconds", 1),
    ("peak_bytes", "peak memory", "MiB", 2**20),
    ("served_bytes", "served size", "MiB", 2**20),
)


def build_line_series(view: DatasetView, line: Line, keys: Sequence[str]) -> Series:
    """Return the means of the metrics `keys` against width, with the flags, gaps and advised point of `line`.

    A width with one seed takes its margin from the variance at its curve's other widths, if that is known.
    """
    points, runs = line.points, (run for curve in line.curves for run in curve.runs if run.status != "done")
    unfinished = Counter((run.dim, run.status.replace("_", " ")) for run in runs)

    def get_margins(key: str) -> Iterable[float]:
        return (p.get_margin(key) if len(p.runs) > 1 else p.analysis.estimate_cell_margin(key) for p in points)

    margins = {key: to_json_values(get_margins(key)) for key in keys}
    return Series(
        line.name,
        [point.dim for point in points],
        {key: to_json_values(point.get_mean(key) for point in points) for key in keys},
        margins,
        [_format_tooltip(view, point, line.is_family) for point in points],
        flagged=[bool(point.flags) for point in points],
        extrapolated=[len(p.runs) == 1 and any(row[i] for row in margins.values()) for i, p in enumerate(points)],
        chosen=[*map(view.is_advised, points)],
        labels=[f"advised: {point.dim:,}" * view.is_advised(point) for point in points],
        gaps=[(d, f"{line.name}\nwidth {d:,}: {format_count(n, 'cell')} {s}") for (d, s), n in unfinished.items()],
        key=line.key,
    )


def build_width_panel(view: DatasetView, lines: Sequence[Line], metrics: Sequence[str] = (TEST,)) -> Panel:
    """Return `metrics` against width for `lines`, with the baselines and, after a search, the best at each width."""
    series = [build_line_series(view, line, metrics) for line in lines]
    points = view.select_best_points(view.ranked) if view.advice and view.advice.search else []
    if len({point.curve.model for point in points}) > 1:
        scores = {key: to_json_values(point.get_mean(key) for point in points) for key in metrics}
        series.insert(0, Series("best at each width", [point.dim for point in points], scores, key=""))
    series += _build_reference_series(view, metrics, lambda result: result.dim)
    return Panel(view.name, series, view.subtitle, file="scaling")


def build_bytes_panel(view: DatasetView, metrics: Sequence[str] = (TEST,)) -> Panel:
    """Return `metrics` against the bytes of a vector, with a line for the best compared models of each data type."""
    series = []
    for dtype in DTYPES:
        if points := [point for point in view.frontier if point.curve.dtype == dtype]:
            line = build_line_series(view, Line(f"type {dtype}", dtype, [], points, is_family=True), metrics)
            labels = [f"advised: {point.dim:,} x {dtype}" * view.is_advised(point) for point in points]
            series.append(replace(line, x=[count_vector_bytes(point.dim, dtype) for point in points], labels=labels))
    series += _build_reference_series(view, metrics, lambda result: result.vector_bytes)
    return Panel(f"{view.name}: quality against bytes", series, view.subtitle, BYTES_LABEL, file="bytes")


def build_overview_figure(curves: Sequence[Curve]) -> Figure:
    """Return a panel per dataset, with all its `curves`."""
    panels = [build_width_panel(view, view.default_lines) for view in build_dataset_views(curves)]
    return Figure("curves", "", "", wrap_panels(panels))


def build_frontier_figure(advice: Sequence[Advice]) -> Figure:
    """Return a panel for each of `advice`: against bytes if it chose the data type too, and otherwise against width."""
    views = [DatasetView(entry.curves, entry) for entry in advice]
    panels = [
        build_bytes_panel(view) if entry.has_byte_sizes else build_width_panel(view, view.default_lines)
        for entry, view in zip(advice, views, strict=True)
    ]
    return Figure("curves", "", "", wrap_panels(panels))


def build_heat_map(view: DatasetView, sweep: SettingSweep, metrics: Sequence[str]) -> Panel:
    """Return `metrics` with a row for each value of the settings of `sweep`, and the best at each width framed."""
    best, rows = {point.dim: get_curve_key(point.curve) for point in view.select_best_points(sweep.curves)}, []
    for curve in sweep.sorted_curves:
        line, name = view.curve_lines[get_curve_key(curve)], ", ".join(describe_settings(sweep.get_values(curve)))
        chosen = [best.get(dim) == line.key for dim in curve.dims]
        rows.append(replace(build_line_series(view, line, metrics), name=name, chosen=chosen, key=""))
    model = format_curve_name(sweep.curves[0], dict.fromkeys(sweep.keys, "") | view.shared)
    title = f"{view.name}: {model} by {' and '.join(map(format_setting_name, sweep.keys))}"
    return Panel(title, rows, is_heat_map=True, file="sweep")


def build_cost_figure(view: DatasetView, width_panel: Panel) -> Figure:
    """Return the lines of `width_panel` with each cost in place of the width on the x-axis."""
    panels, series_by_key = [], {series.key: series for series in width_panel.series}
    for key, name, unit, scale in _COSTS:
        rows = []
        for line in view.lines:
            costs, series = [round(point.get_mean(key) / scale, 6) for point in line.points], series_by_key[line.key]
            if costs and all(cost > 0 for cost in costs):
                ends = (series.x[0], series.x[-1]) if any(series.chosen) else ()
                labels = [label or f"{d:,}" * (d in ends) for d, label in zip(series.x, series.labels, strict=True)]
                rows.append(replace(series, x=costs, margin={}, extrapolated=[], labels=labels, gaps=[]))
        if rows:
            panels.append(Panel(f"{view.name}: {name}", rows, view.subtitle, f"{name}, {unit}"))
    caption = "Each line goes from narrow to wide. Times compare only between cells on the same hardware and threads."
    return Figure("costs", "Quality against cost", caption, wrap_panels(panels))


def build_shapes_figure(views: Sequence[DatasetView], metrics: Sequence[str]) -> Figure:
    """Return `metrics` for each of the paper's shapes, from the curve of `views` with the least p-value."""
    panels = []
    for name in ("single-peak", "double-peak", "logarithmic"):
        if examples := [(v, analysis) for v in views for analysis in v.finished if analysis.shape.name == name]:
            view, analysis = min(examples, key=lambda example: example[1].shape.p_value or 0)
            example = DatasetView([analysis.curve])
            panel = build_width_panel(example, example.lines, metrics)
            panels.append(replace(panel, title=f"{name}: {view.name}, {example.subtitle}".strip(", "), file=name))
    caption = "For each of the paper's three shapes, the curve here with the strongest evidence for it, if any has it."
    return Figure("shapes", "The shapes", caption, wrap_panels(panels))


def _build_reference_series(
    view: DatasetView, metrics: Sequence[str], get_x: Callable[[ExternalResult], int | None]
) -> list[Series]:
    """Return a level for each baseline of `view`, and each outside model: a point at `get_x`, or else a level."""

    def to_point(scores: Mapping[str, float]) -> dict[str, Values]:
        return {key: to_json_values([score]) for key, score in scores.items()}

    series = [Series(name, [], to_point(scores)) for name, scores in view.get_baselines(metrics).items()]
    for result, contrast in view.advice.external if view.advice else ():
        x, note = get_x(result), "\n".join([f"The advised model: {contrast.format_verdict()}", *result.warnings])
        series.append(Series(f"{result.name} (outside)", [x] if x else [], to_point(result.metrics), {}, [note]))
    return series


def _format_tooltip(view: DatasetView, point: CurvePoint, names_setting: bool) -> str:
    flags = Counter(flag for run in point.runs for flag in run.flags)
    lines = [f"width {point.dim:,}, {format_count(len(point.runs), 'seed')}"]
    lines += [view.curve_lines[get_curve_key(point.curve)].name] * names_setting
    lines += [f"{gain} test NDCG@20 over {name}" for name, gain in view.format_gains(point).items()]
    lines += [f"{name}: {cost}" for name, cost in point.costs.items()]
    return "\n".join([*lines, *(f"{flag}: {format_count(n, 'seed')} {FLAGS[flag]}" for flag, n in flags.items())])

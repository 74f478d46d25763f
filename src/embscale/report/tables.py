"""The report's tables: rows for the page and for CSV files, and LaTeX."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

from embscale.analysis.curves import COSTS
from embscale.analysis.findings import REFERENCE_DIM, CurveAnalysis, to_optional
from embscale.report import latex
from embscale.report.names import format_curve_name, format_metric_name
from embscale.report.view import CurvePoint, DatasetView, get_curve_key
from embscale.study.record import TEST, VALID

Row = dict[str, str]

SHAPES_CAPTION = (
    "Widths are chosen on validation, and shapes are tested on test NDCG@20, so a peak can differ from the best width. "
    "A rise or fall counts toward a shape only if it is significant at 5% after Bonferroni's correction for every pair "
    "of widths. Each ± is an uncorrected 95% interval over seeds, so a flat curve can have a gain that exceeds its ±."
)
_CURVES_PER_TABULAR = 4  # which fit across a page


def format_shape_row(analysis: CurveAnalysis) -> Row:
    """Return the main columns of `analysis` in `shapes.csv` as text, with each score after its width."""
    row = analysis.to_row()

    def format_interval(key: str, spec: str, omitted_dim: int = 0) -> str:
        if row[key] is None or row["best_dim"] == omitted_dim:
            return ""
        return format(row[key], spec) + (f" ± {margin:{spec.lstrip('+')}}" if (margin := row[f"{key}_margin"]) else "")

    p_value = row["p_value"]
    evidence = "" if p_value is None else "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    return {
        "shape on test": analysis.shape.label,
        "evidence": evidence + (" (over users)" if evidence and row["error_bars_cover"] == "users" else ""),
        "narrowest width within 1%": f"{row['smallest_dim_within_1%']:,}",
        "test NDCG@20 at that width": format_interval(f"within_1%_{TEST}", ".4f"),
        "best width on validation": f"{row['best_dim']:,}" + (" (on test)" if row["chosen_on"] == "test" else ""),
        "test NDCG@20 at the best": format_interval(TEST, ".4f"),
        "best over width 128": format_interval("gain_over_128", "+.1%", REFERENCE_DIM),
        "lost at the widest": format_interval("loss_at_widest", ".1%", analysis.curve.dims[-1]),
    }


def format_cost_row(view: DatasetView, point: CurvePoint) -> Row:
    """Return the scores, gains over baselines and costs of `point` as text."""
    gains = {} if view.advice and view.advice.search else view.format_gains(point)  # a search has paired differences
    return {
        **{"width": f"{point.dim:,}", "test NDCG@20": point.format_score(TEST)},
        **{f"test gain over {name}": gain for name, gain in gains.items()},
        **dict.fromkeys(("training time", "peak memory", "served size"), "") | point.costs,
        **{"validation NDCG@20": point.format_score(VALID).partition(" ")[0], "seeds": str(len(point.runs))},
        "flags": ", ".join(point.flags),
    }


def iter_point_rows(view: DatasetView) -> Iterator[dict[str, Any]]:
    """Yield the rows of `curves.csv` for `view`: one per curve and width."""
    for point in (point for line in view.curve_lines.values() for point in line.points):
        curve, margin = point.curve, to_optional(point.get_margin(TEST))
        yield {
            **{"dataset": curve.dataset, "model": curve.model, "settings": curve.setting, "dim": point.dim},
            **{"seeds": len(point.runs), TEST: point.get_mean(TEST), f"{TEST}_margin": margin},
            **{"flags": " ".join(point.flags)} | {key: to_optional(point.get_mean(key)) for key in (VALID, *COSTS)},
        }


def build_width_rows(view: DatasetView, metric: str) -> list[dict[str, Any]]:
    """Return `metric` with a row per width, and a column of means and one of margins for each curve of `view`."""
    dims, measure = sorted({dim for curve in view.curves for dim in curve.dims}), format_metric_name(metric)
    rows: dict[int, dict[str, Any]] = {dim: {"width": dim} for dim in dims}
    for line in (line for line in view.curve_lines.values() if line.points):
        points, name = {point.dim: point for point in line.points}, format_curve_name(line.curves[0])
        name = line.key if f"{name}: {measure}" in rows[dims[0]] else name
        for dim, row in rows.items():
            row[f"{name}: {measure}"] = to_optional(points[dim].get_mean(metric)) if dim in points else None
            row[f"{name}: ± (95%)"] = to_optional(points[dim].get_margin(metric)) if dim in points else None
    return list(rows.values())


def format_widths_latex(view: DatasetView, metric: str) -> str:
    """Return `metric` by width and curve of `view`, in as many `tabular` environments as fit the width of a page."""
    tabulars = []
    for lines in batched((line for line in view.curve_lines.values() if line.points), _CURVES_PER_TABULAR):
        dims = sorted({point.dim for line in lines for point in line.points})
        columns = [["Width", *(f"{dim:,}" for dim in dims)]]
        for line in lines:
            scores = {point.dim: latex.escape_text(point.format_score(metric)) for point in line.points}
            best_dim = view.analyses[line.key].widths.best
            scores[best_dim] = rf"\textbf{{{scores[best_dim]}}}"
            columns.append([latex.wrap_text(line.name, 18, "c"), *(scores.get(dim, "--") for dim in dims)])
        header, *rows = zip(*columns, strict=True)
        tabulars.append(latex.format_tabular("r" + "c" * len(lines), header, rows))
    comment = f"{_format_subject(view)}: {format_metric_name(metric)}, the mean over seeds with its 95% interval."
    return f"% {latex.escape_text(comment)} The best width on validation is bold.\n" + "\n\\medskip\n".join(tabulars)


def format_shapes_latex(view: DatasetView) -> str:
    """Return a `table` with a row for each finished curve of `view`."""
    labels = (view.curve_lines[get_curve_key(analysis.curve)].name for analysis in view.finished)
    rows = [{"model": label} | format_shape_row(a) for label, a in zip(labels, view.finished, strict=True)]
    columns = list_filled_columns(rows)
    header = [latex.wrap_text(column, 12, "c") for column in columns]
    body = [[latex.wrap_text(row[key], 17) for key in columns] for row in rows]
    tabular = latex.format_tabular("l" + "c" * (len(columns) - 1), header, body)
    return latex.format_table(f"The curves on {_format_subject(view)}. {SHAPES_CAPTION}", tabular, "scriptsize")


def list_filled_columns(rows: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the columns that are not empty in all `rows`."""
    return [key for key in dict.fromkeys(key for row in rows for key in row) if any(row.get(key) for row in rows)]


def _format_subject(view: DatasetView) -> str:
    return view.name + f" ({view.subtitle})" * bool(view.subtitle)

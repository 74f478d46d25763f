"""A comparison as text for the terminal, as CSV rows and as LaTeX."""

from collections.abc import Iterator
from typing import Any

from embscale.analysis.differences import Difference
from embscale.comparison.table import ALPHA, ComparisonTable, Entry
from embscale.report import latex
from embscale.report.names import build_labels, describe_shared, format_curve_name, format_metric_name
from embscale.runtime.terminal import format_count, out, print_table

_SCOPES = {
    ("seeds", "users"): "over users and seeds",
    ("users",): "over users alone where a method has one seed, which leaves out the variance between seeds",
    ("seeds",): "over seeds alone where there are no per-user scores",
}


def iter_rows(table: ComparisonTable) -> Iterator[dict[str, Any]]:
    """Yield a row for each method, metric and group of `table`, with None for what is unknown."""
    for entry in table.entries:
        curve, difference, is_baseline = entry.method.curve, entry.difference, entry.method is table.methods[0]
        yield {
            **{"dataset": curve.data, "method": format_curve_name(curve), "model": curve.model, "loss": curve.loss},
            **{"settings": curve.setting, "dim": entry.method.dim, "metric": entry.metric, "group": entry.group.name},
            "mean": entry.mean,
            "difference": float(difference.value) if difference else 0.0 if is_baseline else None,
            "margin": difference and difference.margin,
            "p_value": entry.p_value,
            "uncorrected_p_value": difference and difference.p_value,
            "covers": " ".join(difference.covers) if difference else "",
            **{"is_baseline": is_baseline, "is_best": entry.is_best, "seeds": entry.seed_count},
            **{"users": table.user_counts[entry.group], "group_description": entry.group.description},
        }


def print_comparison(table: ComparisonTable) -> None:
    """Print `table`, with a block per group."""
    out.print(_describe_scores(table), style="bold")
    header = ["method", "width", "seeds"]
    header += [text for metric in table.metrics for text in (_format_metric(metric), "vs baseline", "p")]
    for group, user_count in table.user_counts.items():
        rows = []
        for method, label in zip(table.methods, _build_method_labels(table), strict=True):
            entries = table.list_entries(method, group)
            seeds = " to ".join(map(str, sorted({entry.seed_count for entry in entries})))
            rows.append(
                [label, f"{method.dim:,}", seeds, *(text for entry in entries for text in _format_cells(entry))]
            )
        out.print(f"\n{group.description} ({format_count(user_count, 'user')})")
        print_table(header, rows)
    out.print(f"\n* marks the best. Each ± is an uncorrected 95% interval. {_describe_test(table)}")
    for note in table.notes:
        out.print(note)


def format_latex(table: ComparisonTable) -> str:
    """Return `table` as a LaTeX `table` whose caption describes the test."""
    header = ["Method", "Width", *(latex.escape_text(_format_metric(metric)) for metric in table.metrics)]
    blocks = []
    for group in table.user_counts:
        title = rf"\multicolumn{{{len(header)}}}{{l}}{{\emph{{{latex.escape_text(group.description)}}}}}"
        blocks.append([[title]] if group.grouping else [])
        for method, label in zip(table.methods, _build_method_labels(table), strict=True):
            cells = map(_format_latex_cell, table.list_entries(method, group))
            blocks[-1].append([latex.wrap_text(label, 32), f"{method.dim:,}", *cells])
    seeds = sorted({entry.seed_count for entry in table.entries} - {0}) or [0]
    caption = f"{_describe_scores(table)} Means are over {f'{seeds[0]} to ' * (len(seeds) > 1)}"
    caption += f"{format_count(seeds[-1], 'seed')}. The best is bold, and percentages are relative to the baseline. "
    caption += f"† and ‡ mark scores above and below the baseline with p ≤ {ALPHA}. {_describe_test(table)}"
    return latex.format_table(caption, latex.format_tabular("lr" + "l" * len(table.metrics), header, *blocks))


def format_difference(difference: Difference) -> str:
    """Return `difference` with its 95% interval, if it has one."""
    return f"{difference.value:+.4f}" + ("" if difference.margin is None else f" ± {difference.margin:.4f}")


def _describe_scores(table: ComparisonTable) -> str:
    shared = ", ".join(describe_shared([*{id(method.curve): method.curve for method in table.methods}.values()]))
    widths = ", at each method's best width on validation" * table.at_best_width
    return f"Test scores on {table.dataset}{f' ({shared})' * bool(shared)}{widths}."


def _describe_test(table: ComparisonTable) -> str:
    differences = [entry.difference for entry in table.entries if entry.difference and entry.p_value is not None]
    if not differences:
        return "No difference could be tested."
    scopes = ", and ".join(text for covers, text in _SCOPES.items() if any(d.covers == covers for d in differences))
    return (
        f"The p-values are from two-sided paired t-tests against the baseline, {scopes}, with Holm's correction for "
        f"{format_count(len(differences), 'comparison')}."
    )


def _build_method_labels(table: ComparisonTable) -> list[str]:
    curves = [method.curve for method in table.methods]
    is_one_curve = all(curve is curves[0] for curve in curves)  # at several widths
    labels = build_labels(curves[:1]) * len(curves) if is_one_curve else build_labels(curves)
    return [f"{labels[0]} (baseline)", *labels[1:]]


def _format_metric(metric: str) -> str:
    name = format_metric_name(metric).removeprefix("test ")
    return name[0].upper() + name[1:]


def _format_cells(entry: Entry) -> list[str]:
    mean = "unknown" if entry.mean is None else f"{'*' * entry.is_best}{entry.mean:.4f}"
    if not (difference := entry.difference):
        return [mean, "", ""]
    p_value = "" if entry.p_value is None else "<0.001" if entry.p_value < 0.001 else f"{entry.p_value:.3f}"
    return [mean, format_difference(difference), p_value]


def _format_latex_cell(entry: Entry) -> str:
    if entry.mean is None:
        return "--"
    text = rf"\textbf{{{entry.mean:.4f}}}" if entry.is_best else f"{entry.mean:.4f}"
    if (difference := entry.difference) and entry.is_significant:
        text += r"$^{\dagger}$" if difference.value > 0 else r"$^{\ddagger}$"
    return text + (rf" (${100 * difference.value / difference.base:+.1f}\%$)" if difference and difference.base else "")

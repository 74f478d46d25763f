"""Charts of training diagnostics: learning curves, the fit of noisy pairs, and the rank of the embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from embscale.analysis.curves import CellResult
from embscale.report.charts import build_line_series
from embscale.report.figure import Figure, Panel, Series, to_json_values, wrap_panels
from embscale.report.view import DatasetView

_MAX_WIDTHS = 6

Coordinates = tuple[Sequence[float], Sequence[float]]


def build_diagnostic_figures(view: DatasetView) -> list[Figure]:
    """Return the diagnostic figures for which the cells of `view` have data."""
    fit = {"clean_fit": ("fit", "clean triples fitted"), "noisy_fit": ("noisy_fit", "noisy triples fitted")}
    drop = {
        "drop_precision": ("detection", "precision of dropping"),
        "drop_recall": ("drop_recall", "recall of dropping"),
    }
    ranks = _iter_width_panels(view, {"effective_rank": ("collapse", "effective rank")})
    spectra = _iter_line_panels(view, _get_singular_values, Panel("", [], "", "index", "singular value / largest"))
    epochs = _iter_line_panels(view, _get_history, Panel("", [], "", "epoch", "validation NDCG@20", log_x=False))
    figures = [
        Figure("learning", "Learning curves", "The first seed, at up to six widths.", wrap_panels([*epochs])),
        Figure(
            "fit",
            "Clean and noisy pairs",
            "The share of training triples that the tested weights rank as they were trained; chance is 0.5. If "
            "memorised noise makes a curve fall, the noisy share climbs at the widths where it falls.",
            wrap_panels([*_iter_width_panels(view, fit)]),
        ),
        Figure(
            "detection",
            "What loss=drop drops",
            "At the tested weights: the share of the dropped samples that are noise (precision), and the share of the "
            "noise that is dropped (recall). Dropping at random would give a recall of 1 - save_ratio.",
            wrap_panels([*_iter_width_panels(view, drop)]),
        ),
        Figure(
            "collapse",
            "Embedding collapse",
            "The effective rank of the final embeddings, and the first seed's singular values at up to six widths.",
            wrap_panels([*ranks, *spectra]),
        ),
    ]
    return [figure for figure in figures if figure.rows]


def _iter_width_panels(view: DatasetView, measures: Mapping[str, tuple[str, str]]) -> Iterator[Panel]:
    """Yield a panel for each of `measures`, which maps a key to its file and label, of the lines that have them all."""
    lines = [line for line in view.lines if any({*measures} <= {*run.values} for p in line.points for run in p.runs)]
    for key, (file, label) in measures.items() if lines else ():
        rows = (build_line_series(view, line, [key]) for line in lines)
        series = [replace(row, y={"": row.y[key]}, margin={"": row.margin[key]}, chosen=[], labels=[]) for row in rows]
        yield Panel(f"{view.name}: {label}", series, view.subtitle, y_label=label, file=file)


def _iter_line_panels(
    view: DatasetView, get_coordinates: Callable[[CellResult], Coordinates | None], blank: Panel
) -> Iterator[Panel]:
    """Yield a copy of `blank` per line, with the coordinates of its first seed at up to `_MAX_WIDTHS` widths."""
    for line in view.lines:
        traces = [(point.dim, *xy) for point in line.points if (xy := get_coordinates(point.runs[0]))]
        if traces:
            sampled = (traces[int(i)] for i in np.unique(np.linspace(0, len(traces) - 1, _MAX_WIDTHS).round()))
            series = [Series(f"width {dim:,}", [*x], {"": to_json_values(y)}, key=line.key) for dim, x, y in sampled]
            yield replace(blank, title=f"{view.name}: {line.name}", subtitle=view.subtitle, series=series)


def _get_history(run: CellResult) -> Coordinates | None:
    return (range(1, len(run.history) + 1), run.history) if len(run.history) > 1 else None


def _get_singular_values(run: CellResult) -> Coordinates | None:
    return (
        (spectrum.ranks, [v / (spectrum.values[0] or 1) for v in spectrum.values])
        if (spectrum := run.spectrum)
        else None
    )

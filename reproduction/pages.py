"""The figures and tables that the manual takes from the published results."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from embscale.analysis.advice import advise_datasets
from embscale.analysis.csv_import import read_results_table
from embscale.report.charts import build_frontier_figure, build_width_panel
from embscale.report.diagnostics import build_diagnostic_figures
from embscale.report.figure import Figure, wrap_panels
from embscale.report.probed import ProbeResult
from embscale.report.view import POPULARITY, DatasetView
from reproduction import groups, seeds, tables
from reproduction.published import RESULTS
from reproduction.selections import SELECTIONS

_BLOCK = re.compile(r"(<!-- (\w+): (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
"""A generated table. Its marker has its type, then a selection and any widths, a grouping, or a probe and dataset."""


def iter_figures(table: pd.DataFrame, probes: Sequence[ProbeResult]) -> Iterator[Figure]:
    """Yield the manual's figures from the published cells `table` and `probes`."""
    for name, selection in SELECTIONS.items():
        if not selection.panels:
            continue
        curves, panels = selection.select_curves(table), []
        for title in dict.fromkeys(getattr(curve, selection.panels) for curve in curves):
            view = DatasetView([curve for curve in curves if getattr(curve, selection.panels) == title])
            by_setting = len({curve.model for curve in view.curves}) == 1 < len(view.curves)
            lines = []
            for line, curve in zip(view.lines, view.curves, strict=True):
                label = (
                    (curve.setting or selection.default_label)
                    if by_setting
                    else tables.format_label(curve, view.curves)
                )
                lines.append(replace(line, key=label, name=label))
            panels.append(replace(build_width_panel(view, lines), title=title))
        yield Figure(name, "", "", wrap_panels(panels, 3 if len(panels) % 2 else 2))
    diagnostics = build_diagnostic_figures(DatasetView(SELECTIONS["noise"].select_curves(table)))
    yield from (replace(figure, name="noise-fit") for figure in diagnostics if figure.name == "fit")
    yield Figure("seeds", "", "", [[*map(seeds.build_seed_panel, SELECTIONS["peaks"].select_curves(table))]])
    yield from (replace(result.figure, name=f"probe-{result.probe}-{result.dataset}") for result in probes)
    yield _build_choose_figure()


def render_page(page: Path, table: pd.DataFrame, probes: Sequence[ProbeResult]) -> str:
    """Return the text of `page`, with each marked table generated from the cells `table` and `probes`."""

    def iter_rows(table_type: str, name: str, *words: str) -> Iterable[Sequence[str]]:
        if table_type == "groups":
            return groups.build_groups_table(name)
        if table_type == "probe":
            (result,) = (result for result in probes if (result.probe, result.dataset) == (name, *words))
            return ("Statement", "Measure", "Found", "Needs", "Verdict"), *(c.format_cells() for c in result.checks)
        return getattr(tables, f"build_{table_type}_table")(SELECTIONS[name].select_curves(table), *map(int, words))

    return _BLOCK.sub(
        lambda block: block[1] + _format_markdown(iter_rows(block[2], *block[3].split())) + block[4], page.read_text()
    )


def _build_choose_figure() -> Figure:
    """Return the chart of a run of `choose`, without the popularity baseline, which would flatten it."""
    curves, searches, _ = read_results_table(RESULTS / "choose.csv")
    (panel,) = build_frontier_figure(advise_datasets(curves, searches)).panels
    series = [row for row in panel.series if row.name != POPULARITY]
    return Figure("choose", "", "", [[replace(panel, subtitle="", series=series)]])


def _format_markdown(rows: Iterable[Sequence[str]]) -> str:
    """Return `rows`, a header and a body, as a Markdown table without its empty columns."""
    columns = ([cell.replace("|", r"\|") for cell in column] for column in zip(*rows, strict=True) if any(column[1:]))
    header, *body = zip(*columns, strict=True)
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))

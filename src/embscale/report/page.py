"""The report's page, and the list of charts that are saved beside it."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any

import jinja2
import vl_convert

from embscale.analysis import comparison_table
from embscale.analysis.advice import format_full_name
from embscale.analysis.curves import FLAGS, list_metrics
from embscale.report import charts, descriptions, names, tables
from embscale.report.diagnostics import build_diagnostic_figures
from embscale.report.drawing import CHART_TYPES, build_template, build_template_arguments
from embscale.report.figure import Panel
from embscale.report.probed import ProbeResult
from embscale.report.styles import Styles
from embscale.report.sweeps import find_sweeps
from embscale.report.view import DatasetView
from embscale.runtime.files import get_cache_directory, write_text
from embscale.study.record import TEST

_MAX_STEM_LENGTH = 60


@dataclass
class Page:
    """A report's content. `metric` is that of the saved figures and width tables, and the charts' first one."""

    name: str
    views: Sequence[DatasetView]
    probes: Sequence[ProbeResult] = ()
    notes: Sequence[str] = ()
    metric: str = TEST

    def __post_init__(self) -> None:
        curves = [curve for view in self.views for curve in view.curves]
        self.metrics = list_metrics(curves)
        self.statuses = Counter(run.status.replace("_", " ") for curve in curves for run in curve.runs)
        # Families get the solid styles, and then the curves that are shown first.
        families = [line for view in self.views for line in view.default_lines if line.is_family]
        lines = [line for view in sorted(self.views, key=lambda view: view.is_grouped) for line in view.lines]
        self.styles = Styles(line.key for line in families + lines)
        self.files: dict[str, Panel] = {}
        """The charts to save, by file stem. Rendering the page fills it."""
        self._charts: list[dict[str, Any]] = []
        self.suffixes: dict[str, str] = {}
        """The suffix of each dataset's file stems."""
        for view in self.views:
            stem = "-" + re.sub(r"[^a-z0-9]+", "-", view.name.lower())[:_MAX_STEM_LENGTH].strip("-")
            self.suffixes[view.name] = _make_unique_stem(stem, {*self.suffixes.values()}) if len(self.views) > 1 else ""

    def add_chart(self, panel: Panel, view: DatasetView | None = None) -> dict[str, Any]:
        """Register `panel`, of the dataset `view` if any, and return its index, rows, stem and hidden keys."""
        (chart_type, arguments), stem = build_template_arguments(panel, self.styles), ""
        hidden = view.curve_lines.keys() if view and view.is_grouped else ()
        if panel.file:
            stem = _make_unique_stem(panel.file + (self.suffixes[view.name] if view else ""), self.files)
            shown = [series for series in panel.series if series.key not in hidden] or panel.series
            measured = [series for series in shown if {"", self.metric} & {*series.y}]
            self.files[stem] = replace(panel, series=measured, metric=self.metric, is_annotated=False)
        self._charts.append({"type": chart_type, "spec": arguments, "file": stem, "isFixed": bool(panel.y_label)})
        return {"index": len(self._charts) - 1, "rows": arguments["datasets"]["series"], "file": stem, "hidden": hidden}

    def render_html(self) -> str:
        """Return the page as one HTML document that needs no network."""
        loader, extensions = jinja2.PackageLoader(__package__), ["jinja2.ext.do"]
        environment = jinja2.Environment(
            loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, extensions=extensions
        )
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        templates = {chart_type: build_template(chart_type) for chart_type in CHART_TYPES}
        return environment.get_template("page.html").render(
            **{"page": self, "charts": charts, "descriptions": descriptions, "names": names, "tables": tables},
            **{function.__name__: function for function in (build_diagnostic_figures, format_full_name, find_sweeps)},
            **{"comparison_table": comparison_table, "flags": FLAGS, "vega": _load_vega_bundle()},
            content={"charts": self._charts, "templates": templates, "defaultMetric": self.metric},
        )


def _load_vega_bundle() -> str:
    """Return Vega-Embed and its dependencies as one script, cached as bundling is as slow as a small report."""
    path = get_cache_directory() / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError):
        return path.read_text("utf-8")
    script: str = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, script)
    return script


def _make_unique_stem(stem: str, taken: Collection[str]) -> str:
    return next(name for n in range(1, len(taken) + 2) if (name := stem if n == 1 else f"{stem}-{n}") not in taken)

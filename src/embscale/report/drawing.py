"""The appearance of charts, described once in Vega-Lite for the page, the files and the notebook.

A template is independent of any study. A chart is a template with a dataset `series` (see `styles.py`) and parameters,
so the page changes metric, theme or curves by passing others, and no user text is ever part of an expression.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from textwrap import wrap
from typing import Any
from xml.etree import ElementTree

import altair as alt
import vl_convert
from altair.utils.schemapi import debug_mode

from embscale.report.figure import BYTES_LABEL, Figure, Panel, Series
from embscale.report.names import format_metric_name
from embscale.report.styles import CROSS, GREY, RED, Styles, sanitize_text
from embscale.runtime.files import open_atomically

Spec = dict[str, Any]

CHART_TYPES = ("log", "linear", "heat")

_FONT = "Liberation Sans, Arial, Helvetica, sans-serif"
Expr: Any = alt.ExprRef
_FOREGROUND = Expr("foreground")
_OPACITY = "highlight < 0 || highlight == datum.id ? datum.opacity : 0.12"
_SVG, _GAP = "http://www.w3.org/2000/svg", 16
_VALUES = "datum.y[''] || datum.y[metric] || []"
_IDS = "pluck(data('series'), 'id')"
_ENTRY = f"data('series')[indexof({_IDS}, datum.value)]"  # the series of a legend's entry or an axis's label
_TOOLTIP: dict[str, Any] = {"description": "tip:N", "tooltip": "tip:N"}
_INWARD = "scale('x', datum.x) > width - 40 ? 'right' : scale('x', datum.x) < 40 ? 'left' : 'center'"
_WIDTH = "format(datum.value, datum.value < 100 ? '.3~g' : ',.0f')"


def _build_line_chart(log_x: bool) -> Any:
    """Return the template of series against x, with their error bars, baselines and gaps."""
    x = alt.X("x:Q").axis(values=Expr("ticks"), labelExpr=_WIDTH, grid=False, tickCount=Expr("ticks ? 99 : 6"))
    x = x.scale(type="log", base=2, nice=False, padding=14) if log_x else x.scale(zero=False, nice=False, padding=14)
    y = alt.Y("value:Q").axis(tickCount=6)
    y = y.scale(zero=False, nice=False, padding=20)
    colour, dash, opacity = Expr("datum.colour"), Expr("datum.dash"), Expr(_OPACITY)
    legend = alt.Legend(
        title=None,
        labelExpr=f"{_ENTRY}.lines",
        symbolType=Expr(f"{_ENTRY}.symbol"),
        symbolDash=Expr(f"{_ENTRY}.dash"),
        symbolOpacity=Expr(f"{_ENTRY}.opacity"),
        symbolStrokeColor=Expr(f"{_ENTRY}.colour"),
        symbolFillColor=Expr(f"{_ENTRY}.hollow ? surface : {_ENTRY}.colour"),
    )
    # Each series has its style in the data, and a legend needs a scale, so a constant scale carries the legend.
    by_series = alt.StrokeWidth("id:O", legend=legend).scale(domain=Expr(_IDS), range=[1.6, 1.6])
    on_x, fill = alt.Chart().transform_filter("isValid(datum.x)").encode(x), "datum.flagged ? surface : datum.colour"
    points, levels = on_x.encode(y), alt.Chart().transform_filter("!isValid(datum.x)").encode(y, **_TOOLTIP)
    markers = points.mark_point(shape=Expr("datum.marker"), size=Expr("datum.notes ? 40 : 0"), opacity=opacity)
    low, high = (alt.value(Expr(f"clamp(scale('y', datum.value {s} datum.spread), 0, height)")) for s in "-+")
    annotated, bar_dash = points.transform_filter("isAnnotated"), Expr("datum.extrapolated ? [1, 2] : [1, 0]")
    values = alt.layer(
        on_x.transform_filter("datum.spread")
        .mark_rule(stroke=colour, strokeDash=bar_dash, opacity=opacity, aria=False)
        .encode(y=low, y2=high),
        on_x.mark_rule(opacity=0, aria=False).encode(y="low:Q", y2="high:Q"),
        levels.mark_rule(stroke=colour, strokeDash=dash, strokeWidth=1.3, opacity=opacity),
        points.mark_line(stroke=colour, strokeDash=dash, opacity=opacity, order=False, aria=False).encode(by_series),
        markers.encode(stroke=alt.value(colour), fill=alt.value(Expr(fill)), strokeWidth=alt.value(1.3), **_TOOLTIP),
        annotated.transform_filter("datum.chosen").mark_point(size=300, stroke=_FOREGROUND, opacity=1, aria=False),
        annotated.transform_filter("datum.labels")
        .mark_text(dy=-17, align=Expr(_INWARD), fill=_FOREGROUND, aria=False)
        .encode(text="labels:N"),
    )
    # A stalled seed's error bar must not flatten the curves, so an invisible rule bounds what bars add to the domain.
    bounded = _flatten_points(values).transform_joinaggregate(least="min(value)", most="max(value)")
    bounded = bounded.transform_calculate(
        padding="max(datum.most - datum.least, abs(datum.most) / 2) / 10",
        low="max(datum.value - datum.spread, datum.least - datum.padding)",
        high="min(datum.value + datum.spread, datum.most + datum.padding)",
    )
    gaps = alt.Chart().transform_flatten(["gaps"]).transform_calculate(x="datum.gaps[0]", tip="datum.gaps[1]")
    crosses = gaps.mark_point(shape=CROSS, stroke=RED, opacity=1, y=Expr("height - 7")).encode(x, **_TOOLTIP)
    return alt.layer(bounded, crosses).properties(width=400, height=260)


def _build_heat_map() -> Any:
    """Return the template with a row per series and a column per width."""
    cells = alt.Chart().encode(
        alt.X("x:O").axis(labelExpr=_WIDTH, labelAngle=0, domain=False, labelOverlap=False, orient="top"),
        alt.Y("id:O").axis(title=None, labelExpr=f"{_ENTRY}.lines", labelLimit=0, grid=False, labelOverlap=False),
    )
    legend = alt.Legend(direction="horizontal", gradientLength=180, values=Expr("domain('fill')"), format="#.3g")
    shade = alt.Fill("value:Q", legend=legend).scale(range=[Expr("surface"), _FOREGROUND], interpolate="rgb")
    text_colour = Expr("luminance(scale('fill', datum.value)) < 0.2 ? 'white' : 'black'")
    layers = alt.layer(
        cells.mark_rect(stroke=GREY, strokeWidth=0.5).encode(shade, **_TOOLTIP),
        cells.transform_filter("datum.chosen").mark_rect(filled=False, stroke=RED, strokeWidth=2.5, aria=False),
        cells.mark_text(fontSize=10, fill=text_colour, aria=False).encode(alt.Text("value:Q", format="#.3g")),
    )
    return _flatten_points(layers).properties(width=alt.Step(48), height=alt.Step(40))


def _flatten_points(layers: Any) -> Any:
    """Give `layers` a row for each point that has a `value` of the metric, with its `spread` and its `tip`."""
    interval = "format(datum.value, '#.4g') + (isValid(datum.spread) ? ' ± ' + format(datum.spread, '#.2g') : '')"
    note = "(datum.notes || (isValid(datum.x) ? xLabel + ' ' + datum.x : ''))"
    return (
        layers.transform_calculate(value=_VALUES, spread=_VALUES.replace("datum.y", "datum.margin"))
        .transform_flatten(["x", "value", "spread", "notes", "flagged", "extrapolated", "chosen", "labels"])
        .transform_filter("isValid(datum.value)")
        .transform_calculate(tip=rf"trim(datum.name + '\n' + measure + ': ' + {interval} + '\n' + {note})")
    )


@cache
@debug_mode(False)  # validating each part against the schema takes a second, so the tests do that
def build_template(chart_type: str) -> Spec:
    """Return the specification of a `heat`, `log` or `linear` chart, without its data and parameters."""
    chart = _build_heat_map() if chart_type == "heat" else _build_line_chart(chart_type == "log")
    chart = chart.properties(data=alt.NamedData("series"), background=Expr("surface"))
    text = {"labelColor": _FOREGROUND, "titleColor": _FOREGROUND, "labelFontSize": 11, "titleFontSize": 12}
    text |= {"titleFontWeight": "normal"}
    legend = {"orient": "bottom", "direction": "vertical", "offset": 10, "labelLimit": 0, "symbolLimit": 0}
    legend |= {"symbolSize": 44, "symbolStrokeWidth": 1.4, "labelOffset": 13, "rowPadding": 3}
    axis = {"gridColor": GREY, "gridOpacity": 0.2, "labelOverlap": True, "labelSeparation": 6, "labelFlush": False}
    return chart.configure(
        font=_FONT,
        view={"stroke": None},
        title={"anchor": "start", "color": _FOREGROUND, "subtitleColor": _FOREGROUND, "subtitleFontSize": 11},
        axis=text | axis,
        axisY={"domain": False, "ticks": False, "labelPadding": 5},
        legend=text | legend | {"gradientStrokeColor": GREY, "gradientStrokeWidth": 0.5},
    ).to_dict(validate=False)


def build_template_arguments(panel: Panel, styles: Styles) -> tuple[str, Spec]:
    """Return the chart type of `panel`, and the title, parameters and data that complete that type's template."""
    chart_type = "heat" if panel.is_heat_map else "log" if panel.log_x else "linear"
    measure = panel.y_label or format_metric_name(panel.metric)
    widths = sorted({x for series in panel.series for x in (*series.x, *dict(series.gaps))})
    has_discrete_x = panel.x_label in ("width", "depth", BYTES_LABEL)
    parameters: Spec = {"xLabel": panel.x_label, "ticks": widths if has_discrete_x else None}
    parameters |= {"metric": panel.metric, "measure": measure, "foreground": "#222222", "surface": "#ffffff"}
    parameters |= {"isAnnotated": panel.is_annotated, "highlight": -1}
    title = {"text": wrap(sanitize_text(panel.title), 54), "subtitle": wrap(sanitize_text(panel.subtitle), 72) or ""}
    return chart_type, {
        **({"title": title | {"offset": 8}} if panel.is_annotated else {}),
        "encoding": {"x": {"title": panel.x_label}, "fill" if panel.is_heat_map else "y": {"title": measure}},
        "params": [{"name": name, "value": value} for name, value in parameters.items()],
        "datasets": {"series": styles.build_rows(panel)},
    }


def build_spec(panel: Panel, styles: Styles | None = None) -> Spec:
    """Return the complete Vega-Lite specification of `panel`, with the series' `styles`."""
    chart_type, arguments = build_template_arguments(panel, styles or Styles())
    return build_template(chart_type) | arguments


def build_altair_chart(panel: Panel) -> alt.LayerChart:
    """Return `panel` as an Altair chart."""
    return alt.LayerChart.from_dict(build_spec(panel))


def render_svg(rows: Sequence[Sequence[Panel]], styles: Styles | None = None) -> str:
    """Return the grid of panels `rows` as one SVG document."""
    styles = styles or Styles()
    grid = [[ElementTree.fromstring(vl_convert.vegalite_to_svg(build_spec(p, styles))) for p in row] for row in rows]
    step, top = max(int(svg.attrib["width"]) for row in grid for svg in row) + _GAP, 0
    canvas = ElementTree.Element(f"{{{_SVG}}}svg")
    ElementTree.SubElement(canvas, f"{{{_SVG}}}rect", width="100%", height="100%", fill="white")
    for row in grid:
        for column, svg in enumerate(row):
            svg.attrib |= {"x": str(column * step), "y": str(top)}
        canvas.extend(row)
        top += max(int(svg.attrib["height"]) for svg in row) + _GAP
    width, height = step * max(map(len, grid)) - _GAP, top - _GAP
    canvas.attrib |= {"width": str(width), "height": str(height), "viewBox": f"0 0 {width} {height}"}
    ElementTree.register_namespace("", _SVG)
    return ElementTree.tostring(canvas, "unicode")


def start_renderer() -> None:
    """Build the templates and start the JavaScript engine, which takes most of the time of a small report."""
    for chart_type in CHART_TYPES:
        build_template(chart_type)
    render_svg([[Panel("", [Series("line", [1], {"": [0]})])]])


FORMATS: dict[str, Callable[[str], bytes]] = {
    "pdf": vl_convert.svg_to_pdf,
    "svg": str.encode,
    "png": partial(vl_convert.svg_to_png, scale=2),
}
"""The converter from SVG to each file suffix."""


def save_figure(figure: Figure | Panel, paths: Iterable[Path], styles: Styles | None = None) -> None:
    """Write `figure` to each of `paths`, in the format of its suffix."""
    svg = render_svg(figure.rows if isinstance(figure, Figure) else [[figure]], styles)
    for path in paths:
        with open_atomically(path) as file:
            file.write(FORMATS[path.suffix[1:]](svg))

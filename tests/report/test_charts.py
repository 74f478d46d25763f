"""What the charts show, read from their data and from what Vega draws."""

import re
from dataclasses import replace
from itertools import combinations

import pytest
import vl_convert

from embscale.analysis.advice import advise_datasets
from embscale.analysis.curves import CellResult, Curve, assign_variants
from embscale.analysis.findings import CurveAnalysis
from embscale.report.charts import build_frontier_figure, build_heat_map, build_width_panel
from embscale.report.descriptions import describe_shape
from embscale.report.drawing import build_altair_chart, build_spec
from embscale.report.figure import Panel, Series
from embscale.report.names import build_labels, describe_shared
from embscale.report.page import Page
from embscale.report.styles import Styles
from embscale.report.sweeps import find_sweeps
from embscale.report.view import build_dataset_views
from embscale.study.record import TEST, VALID
from embscale.study.searched import BaselineResult, SearchState

DIMS = (8, 32, 128)


def build_curve(valid, model="bpr", settings=None, dims=DIMS):
    """Return a one-seed curve with the validation scores `valid`, whose test scores rank in reverse."""
    runs = [
        CellResult(dim, 1, "done", {VALID: score, TEST: 1 - score}, popularity_metrics={TEST: 0.1}, split="s")
        for dim, score in zip(dims, valid, strict=True)
    ]
    return Curve("films", model, "default", {}, runs, settings=settings or {})


def build_view(*curves):
    (view,) = build_dataset_views(curves := assign_variants(curves), advise_datasets(curves))
    return view


@pytest.fixture
def swept():
    return build_view(
        build_curve([0.1, 0.2, 0.4]),
        build_curve([0.3, 0.1, 0.1], settings={"protocol.lr": "0.01"}),
        build_curve([0.2, 0.3, 0.2], settings={"protocol.lr": "0.0003"}),
        build_curve([0.5, 0.5, 0.5], settings={"noise.ratio": "0.1"}),
        build_curve([0.1, 0.1, 0.1], "sgl"),
    )


def collect_marks(panel):
    """Return the items that Vega draws for `panel`, by role and mark type."""
    items, groups = {}, [vl_convert.vegalite_to_scenegraph(build_spec(panel))["scenegraph"]]
    for group in groups:
        items.setdefault((group.get("role"), group["marktype"]), []).extend(group["items"])
        groups += [mark for item in group["items"] for mark in item.get("items", ())]
    return items


def test_a_swept_setting_gets_a_heat_map_with_the_best_on_validation(swept):
    (sweep,) = find_sweeps(swept.curves)
    panel = build_heat_map(swept, sweep, [TEST])
    assert panel.title == "films: BPR by learning rate"
    assert {row.name: row.chosen for row in panel.series} == {
        "learning rate 0.0003": [False, True, False],
        "learning rate 0.001": [False, False, True],
        "learning rate 0.01": [True, False, False],
    }
    marks = collect_marks(panel)
    texts = sorted(marks["mark", "text"], key=lambda text: (text["y"], text["x"]))
    assert [text["text"] for text in texts[:4]] == ["0.800", "0.700", "0.800", "0.900"]
    assert [label["text"] for label in marks["legend-label", "text"]] == ["0.600", "0.900"]


def test_the_lead_chart_has_every_model_the_baseline_and_the_advised_point(swept):
    drawn = collect_marks(build_width_panel(swept, swept.lines))
    (label,), (ring,) = drawn["mark", "text"], (item for item in drawn["mark", "symbol"] if item["size"] > 100)
    (advised,) = (
        item for item in drawn["mark", "symbol"] if "BPR\ntest NDCG@20: 0.6000" in item.get("description", "")
    )
    assert (label["text"], ring["x"], ring["y"]) == ("advised: 128", advised["x"], advised["y"])
    assert "+500.0% test NDCG@20 over most popular" in advised["description"]
    assert len({item["stroke"] for item in drawn["mark", "line"]}) == 5
    assert [item["text"] for item in drawn["legend-label", "text"]][-2:] == [["SGL"], ["most popular"]]
    assert min(item["y"] for item in drawn["legend", "group"]) > drawn["frame", "group"][0]["height"]


def test_a_search_joins_the_best_at_each_width_and_shows_its_baselines():
    curves = [build_curve([0.2], "ials", dims=[8]), build_curve([0.3, 0.4], "distilled", dims=[32, 128])]
    search = SearchState(
        fingerprint="s",
        seed=1,
        max_dim=128,
        baselines={"ease": BaselineResult(settings={}, test=0.5, metrics={TEST: 0.5, "test_hit@5": 0.7})},
    )
    (panel,) = build_frontier_figure(advise_datasets(curves, {"films": search})).panels
    assert {series.name: series.y[TEST] for series in panel.series} == {
        "best at each width": [0.8, 0.7, 0.6],
        **{"iALS": [0.8], "Distilled": [0.7, 0.6], "EASE": [0.5], "most popular": [0.1]},
    }
    assert next(series for series in panel.series if series.name == "EASE").y["test_hit@5"] == [0.7]


def test_among_many_curves_a_family_has_its_best_comparable_setting_at_each_width():
    curves = [build_curve([n / 20, 0.5 - n / 20, 0.1], settings={"x": str(n)}) for n in range(1, 9)]
    view = build_view(*curves, build_curve([0.9] * 3, settings={"noise.ratio": "0.1"}), build_curve([0.2] * 3, "sgl"))
    assert [line.name for line in view.default_lines] == ["BPR", "SGL"]
    assert [point.curve.setting for point in view.default_lines[0].points[:2]] == ["x=8", "x=1"]
    assert len({line.name for line in view.lines}) == 12


def test_the_advised_row_is_shaded_even_if_another_model_is_best_at_its_width():
    view = build_view(build_curve([0.1, 0.399, 0.4]), build_curve([0.1, 0.3995, 0.2], "sgl"))
    table = Page("study", [view]).render_html().partition("<h2>The best model")[2].partition("</table>")[0]
    (row,) = re.findall(r"<tr class=advised>(.*?)</tr>", table, re.DOTALL)
    assert re.findall(r">([^<]+)</td>", row)[:2] == ["BPR", "32"]
    assert ">SGL<" in table


def test_a_width_with_one_seed_has_the_widest_error_bar_and_a_lone_point_has_one():
    def build_seeds(model, seed_counts):
        cells = [(dim, seed) for dim, count in zip(DIMS, seed_counts, strict=True) for seed in range(count)]
        runs = [CellResult(dim, seed, "done", {TEST: dim / 100 + seed * dim % 5 / 500}) for dim, seed in cells]
        return Curve("films", model, "default", {}, runs)

    view = build_view(build_seeds("bpr", (3, 3, 1)), build_seeds("sgl", (3, 0, 0)))
    rules = [item for item in collect_marks(build_width_panel(view, view.lines))["mark", "rule"] if item["opacity"]]
    lengths = [abs(rule["y"] - rule["y2"]) for rule in rules]
    assert [rule["strokeDash"] for rule in rules] == [[1, 0], [1, 0], [1, 2], [1, 0]]
    assert lengths[2] == pytest.approx(lengths[0] * 3**0.5, rel=1e-3)
    assert lengths[3] > 0


def test_a_peak_on_test_is_told_from_the_best_width_on_validation():
    scores = zip(DIMS, (0.1, 0.2, 0.3), (0.1, 0.3, 0.2), strict=True)
    runs = [
        CellResult(dim, seed, "done", {VALID: valid, TEST: test + seed * dim % 5 / 1000})
        for dim, valid, test in scores
        for seed in range(3)
    ]
    assert describe_shape(CurveAnalysis(Curve("films", "bpr", "default", {}, runs))) == (
        "rises to one peak, at width 32 on test, and then falls; on validation the best width is 128"
    )


def test_labels_omit_what_all_curves_share():
    settings = {"protocol": "scaled"}, {"protocol": "scaled", "optimizer": "sgd", "optimizer.momentum": "0.9"}
    curves = assign_variants([build_curve([0.1] * 3, settings=values) for values in settings])
    assert build_labels(curves) == ["default settings", "SGD optimizer, optimizer momentum 0.9"]
    assert describe_shared(curves) == ["BPR", "scaled protocol"]
    assert build_labels([curves[0], replace(curves[0], model="neumf", loss="truncated")]) == ["BPR", "NeuMF, T-CE loss"]


def test_no_two_curves_look_alike():
    styles = Styles()
    looks = [(s["colour"], s["marker"], tuple(s["dash"])) for s in map(styles.get_style, map(str, range(300)))]
    assert len({*looks}) == 300
    for (index, first), (other_index, second) in combinations(enumerate(looks), 2):
        if index >= 11 and other_index - index < 35:
            assert sum(a != b for a, b in zip(first, second, strict=True)) >= 2


@pytest.mark.parametrize("options", [{}, {"log_x": False}, {"is_heat_map": True}], ids=["log", "linear", "heat"])
def test_the_notebooks_chart_is_valid_and_draws_what_the_file_does(options):
    panel = Panel("title", [Series("a", [1, 2], {TEST: [0.1, 0.2]})], **options)
    as_chart = vl_convert.vegalite_to_png(build_altair_chart(panel).to_dict(validate=True))
    assert as_chart == vl_convert.vegalite_to_png(build_spec(panel))

"""The report's page in Chromium."""

import base64
import os
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select

from embscale.cli import main
from reproduction import published
from tests.report.support import HOSTILE
from tests.support import wait_until

pytestmark = pytest.mark.slow

LEAD = ".dataset:not([hidden]) .lead"
POINTS = ".role-mark > path[aria-label]"


class PageDriver:
    """Drives the report's page in `browser`."""

    def __init__(self, browser):
        self.browser, self.devtools = browser, lambda command, **values: browser.execute_cdp_cmd(command, values)

    def open_page(self, url, width=1280, scheme="light"):
        self.devtools(
            "Emulation.setDeviceMetricsOverride", width=width, height=800, deviceScaleFactor=1, mobile=width < 600
        )
        self.devtools("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])
        self.browser.get("about:blank")
        self.browser.get(url)
        wait_until(self.list_tooltips)

    def find_element(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def map_elements(self, selector, expression):
        script = f"return [...document.querySelectorAll(arguments[0])].map((node) => {expression})"
        return self.browser.execute_script(script, selector)

    def list_tooltips(self, figure=LEAD):
        return self.map_elements(f"{figure} {POINTS}", "node.ariaLabel")

    def list_curves(self):
        return {tip.partition("\n")[0] for tip in self.list_tooltips()}

    def select_option(self, select, value):
        Select(self.find_element(f"#{select}")).select_by_value(value)

    def expand_details(self):
        self.map_elements("details", "node.open = true")
        wait_until(lambda: all(self.map_elements(".plot", "!node.checkVisibility() || !!node.querySelector('svg')")))


@pytest.fixture(scope="module")
def browser(require):
    require(shutil.which("chromium") and shutil.which("chromedriver"), "chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-sync"
    quiet += " disable-background-networking disable-component-update"
    for flag in [*quiet.split(), *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """A driver. After each test, the page must have logged no error and fetched nothing."""
    yield PageDriver(browser)
    assert browser.get_log("browser") == []
    assert (
        browser.execute_script("return performance.getEntriesByType('resource').length + document.images.length") == 0
    )


def write_page(source, directory):
    assert main(["report", str(source), "--out", str(directory)]) == 0
    return (directory / "index.html").as_uri()


@pytest.fixture(scope="module")
def small(report):
    return (report / "index.html").as_uri()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "cells.csv"
    published.read_cells().query("dataset in ('ml-100k', 'douban')").to_csv(path, index=False)
    return write_page(path, path.parent / "report")


@pytest.fixture(scope="module")
def douban(tmp_path_factory):
    """Four published curves and a second dataset, which stay as they are when more cells are published."""
    directory, rows = tmp_path_factory.mktemp("douban"), published.read_cells()
    first = "dataset == 'douban' and model != 'sgl' and seed == 1 and dim in (16, 128, 512, 2048, 8192)"
    second = "dataset == 'modcloth-marketbias' and model == 'neumf' and dim <= 512"
    rows.query(f"settings in ('', 'loss=drop') and ({first} or {second})").to_csv(directory / "cells.csv", index=False)
    return write_page(directory / "cells.csv", directory / "report")


def test_tooltips_give_the_chosen_metric_and_the_costs(page, small, study):
    def hover_over(selector):
        ActionChains(page.browser).move_to_element(page.find_element(f"{LEAD} {selector}")).perform()
        return page.find_element("#tooltip").text

    def compute_mean(metric):
        return np.mean([r.metrics[metric] for r in study.read_records() if (r.loss, r.dim) == ("default", 2)])

    page.open_page(small)
    assert page.find_element(".answer").text.startswith(f"On {HOSTILE}, use bpr")
    tip = hover_over(POINTS)
    assert tip.startswith(f"BPR\ntest NDCG@20: {compute_mean('test_ndcg@20'):#.4g} ± ")
    assert all(words in tip for words in ("over most popular", "training time", "peak memory", "served size: 1 KiB"))
    page.select_option("metric", "test_recall@5")
    wait_until(lambda: "recall@5" in page.list_tooltips()[0])
    assert hover_over(POINTS).startswith(f"BPR\ntest recall@5: {compute_mean('test_recall@5'):#.4g} ± ")
    assert hover_over("[aria-label$=failed]") == "BPR_Drop (save ratio 0.8)\nwidth 2: 1 cell failed"
    assert "Raise trainer.max_epochs" in page.find_element("main").text
    page.expand_details()


def test_a_large_study_starts_with_families_and_filters_the_rest(page, large):
    page.open_page(f"{large}#data=ml-100k")
    families = page.list_curves()
    assert families == {"BPR", "BPR_Drop", "Distilled", "iALS", "LightGCN", "NeuMF", "SGL", "SimGCL", "SVD"}
    assert len({*page.map_elements(f"{LEAD} {POINTS}", "node.getAttribute('stroke')")}) == len(families)
    assert page.map_elements(f"{LEAD} :is(input, button, summary)", "node.checkVisibility()").count(True) < 15
    page.find_element(f"{LEAD} summary").click()
    page.find_element(f"{LEAD} [type=search]").send_keys("drop 0.85")
    page.find_element(f"{LEAD} details [data-show=all]").click()
    wait_until(lambda: page.list_curves() == {*families, "BPR_Drop (save ratio 0.85)"})
    page.expand_details()
    assert set(page.map_elements(".scroll, html", "node.scrollWidth - node.clientWidth")) == {0}


def test_a_legend_entry_highlights_its_curve(page, douban):
    def list_opaque(figure):
        marks = page.map_elements(f"{figure} {POINTS}", "[node.ariaLabel, node.getAttribute('opacity')]")
        return {tooltip.partition("\n")[0] for tooltip, opacity in marks if opacity == "1"}

    page.open_page(f"{douban}#data=douban")
    costs = ".dataset:not([hidden]) .grid figure:first-child"
    for figure, entry, expected in ((LEAD, "[value=neumf]", "NeuMF"), (costs, ".role-legend-label text", "BPR")):
        element = wait_until(lambda f=figure, e=entry: page.browser.find_elements(By.CSS_SELECTOR, f"{f} {e}"))[0]
        ActionChains(page.browser).move_to_element(element).perform()
        wait_until(lambda f=figure, name=expected: list_opaque(f) == {name}, 20)
    assert list_opaque(LEAD) == page.list_curves()


def test_a_tooltip_describes_the_topmost_marker_and_a_missing_baseline_is_disabled(page, tmp_path):
    rows = "dataset,model,dim,seed,test_ndcg@20,test_hit@5,popular_test_ndcg@20\nd,a,8,1,.2,.3,.1\nd,b,8,1,.2,.3,.1"
    (path := tmp_path / "r.csv").write_text(rows)
    page.open_page(write_page(path, tmp_path))
    ActionChains(page.browser).move_to_element(page.find_element(f"{LEAD} {POINTS}")).perform()
    assert page.find_element("#tooltip").text.startswith("b\n")
    assert "Every point has one seed" in page.find_element("main").text
    page.select_option("metric", "test_hit@5")
    assert not page.find_element("[value='most popular']").is_enabled()


def test_links_to_files_keep_the_page_and_hold_one_dataset(page, douban):
    page.open_page(f"{douban}#data=douban")
    links = dict(page.map_elements(".dataset:not([hidden]) a", "[node.getAttribute('href'), node.target]"))
    assert {"shapes-douban.csv", "shapes-douban.tex", "figures/scaling-douban.pdf"} <= {*links}
    assert {*links.values()} == {"_blank"}


def test_a_printed_chart_fits_the_paper(page, douban):
    page.open_page(f"{douban}#data=douban")
    page.devtools("Emulation.setEmulatedMedia", media="print")
    page.map_elements("body", "node.style.width = '500px'")
    fits = "node.getBoundingClientRect().width <= node.closest('figure').offsetWidth"
    assert page.map_elements(f"{LEAD} .plot svg", fits) == [True]


def test_the_answer_warns_when_popularity_is_as_good(page, douban):
    page.open_page(f"{douban}#data=modcloth-marketbias")
    assert "does not beat recommending the most popular" in page.find_element(".dataset:not([hidden]) .answer").text


def test_the_choices_and_the_charts_agree_after_back(page, douban):
    page.open_page(douban)
    page.select_option("data", "douban")
    page.select_option("metric", "test_recall@20")
    page.find_element(f"{LEAD} input[value=bpr]").click()
    for leave in (lambda: page.browser.get("about:blank"), lambda: page.select_option("data", "modcloth-marketbias")):
        leave()
        page.browser.back()
        wait_until(lambda: page.list_curves() == {"BPR_Drop", "LightGCN", "NeuMF"})
        assert all("test recall@20: " in tip for tip in page.list_tooltips())
        assert page.map_elements("select", "node.value") == ["douban", "test_recall@20"]
        assert not page.find_element(f"{LEAD} input[value=bpr]").is_selected()


def test_the_keyboard_reaches_points_and_curves(page, douban):
    def press_keys(*keys):
        ActionChains(page.browser).send_keys(*keys).perform()

    page.open_page(f"{douban}#data=douban")
    press_keys(*[Keys.TAB] * 6, *[Keys.ARROW_RIGHT] * 3)
    assert page.find_element("#tooltip").text.startswith("BPR\ntest NDCG@20")
    assert "width 128" in page.find_element("#tooltip").text
    press_keys(Keys.ESCAPE)
    assert not page.find_element("#tooltip").is_displayed()
    press_keys(*[Keys.TAB] * 3, Keys.SPACE)
    wait_until(lambda: page.list_curves() == {"BPR_Drop", "LightGCN", "NeuMF"})


def test_touch_on_a_dark_phone(page, large):
    page.open_page(f"{large}#data=douban", width=360, scheme="dark")
    assert set(page.map_elements(f"{LEAD} .plot text", "node.getAttribute('fill')")) == {"rgb(232, 232, 232)"}
    page.map_elements(f"{LEAD} .plot", "node.scrollIntoView()")
    (box,) = page.map_elements(f"{LEAD} [aria-label^='BPR\\a '][aria-label*='8,192']", "node.getBoundingClientRect()")
    page.devtools("Input.dispatchTouchEvent", type="touchStart", touchPoints=[{"x": box["x"], "y": box["y"] + 20}])
    page.devtools("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])
    wait_until(lambda: "width 8,192" in page.find_element("#tooltip").text)
    page.expand_details()
    assert page.map_elements("html", "node.scrollWidth") == [360]
    assert set(page.map_elements(".scroll", "node.scrollWidth - node.clientWidth")) == {0}


def test_a_chart_is_saved_as_shown(page, douban, tmp_path):
    page.open_page(f"{douban}#data=douban", scheme="dark")
    page.devtools("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
    assert page.find_element(f"{LEAD} [data-format=pdf]").get_attribute("href").endswith("figures/scaling-douban.pdf")
    page.select_option("metric", "test_recall@20")
    page.find_element(f"{LEAD} input[value=neumf]").click()
    for suffix in ("svg", "png"):
        page.find_element(f"{LEAD} [data-format={suffix}]").click()
        wait_until((tmp_path / f"scaling-douban-test_recall-20.{suffix}").exists)
    texts = {*ElementTree.parse(tmp_path / "scaling-douban-test_recall-20.svg").getroot().itertext()}
    assert {text for text in texts if not text[0].isdigit() and "seed" not in text and "flagged" not in text} == {
        *("width", "test recall@20", "BPR", "BPR_Drop", "LightGCN", "most popular")
    }
    assert (tmp_path / "scaling-douban-test_recall-20.png").read_bytes().startswith(b"\x89PNG")

    page.browser.execute_script("window.print = () => (window.printed = true)")
    page.find_element(f"{LEAD} [data-format=pdf]").click()
    wait_until(lambda: page.browser.execute_script("return window.printed"))
    assert {*page.map_elements("#printout text", "node.textContent")} == texts
    pdf = base64.b64decode(page.devtools("Page.printToPDF", preferCSSPageSize=True)["data"])
    assert b"/Count 1\n" in pdf

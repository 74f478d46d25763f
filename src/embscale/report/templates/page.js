"use strict";
// Completes the templates of drawing.py with the reader's choices, which the URL fragment stores. Text enters only as data.
(() => {
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const [dataset, metric, tooltip, printout] = ["data", "metric", "tooltip", "printout"].map((id) => document.getElementById(id));
const { charts, templates, defaultMetric } = JSON.parse(document.getElementById("content").textContent);
const sections = queryAll(".dataset"), pageTitle = document.title;
const getCheckboxes = (node) => queryAll("[type=checkbox]", node?.closest(".dataset") ?? printout);
const getHiddenKeys = (node) => getCheckboxes(node).filter((box) => !box.checked).map((box) => box.value);
const hasMetric = (row) => row.gaps.length || (row.y[""] ?? row.y[metric.value])?.some((value) => value !== null);

/** Return the chart of `figure` with the chosen curves and metric and with `parameters`, or null if it has no series. */
function buildSpec(figure, parameters) {
  const chart = charts[figure.dataset.chart], hidden = getHiddenKeys(figure);
  const { title, ...spec } = structuredClone({ ...templates[chart.type], ...chart.spec }), { series } = spec.datasets;
  if (!chart.isFixed) {
    parameters = { ...parameters, metric: metric.value, measure: metric.selectedOptions[0].text };
    (spec.encoding.y ?? spec.encoding.fill).title = parameters.measure;
  }
  for (const parameter of spec.params) parameter.value = parameters[parameter.name] ?? parameter.value;
  const lines = series.filter((row) => !row.explains && !hidden.includes(row.key || row.name) && hasMetric(row));
  const symbols = series.filter((row) => row.explains && lines.some((line) => line[row.explains].some(Boolean)));
  return lines.length ? { ...spec, datasets: { series: [...lines, ...symbols] } } : null;
}

const OPTIONS = { renderer: "svg", actions: false, tooltip: () => {}, defaultStyle: false, logLevel: 1 };
const embedChart = async (node, spec, patch) => (await vegaEmbed(node, spec, { ...OPTIONS, patch })).view;

/** Draw `figure` in the page's colours and at its width, unless it is not visible or has not changed. */
async function drawFigure(figure) {
  if (!figure.parentNode.checkVisibility()) return;
  const plot = figure.querySelector(".plot"), isLead = figure.matches(".lead");
  const { color: foreground, backgroundColor: surface } = getComputedStyle(document.body);
  const spec = buildSpec(figure, { foreground, surface });
  figure.hidden = !spec && !isLead;
  for (const entry of queryAll(".legend [data-id]", figure)) {
    const row = charts[figure.dataset.chart].spec.datasets.series[entry.dataset.id];
    if (row.explains) entry.hidden = !spec?.datasets.series.some(({ id }) => id === row.id);
    else entry.control.disabled = !hasMetric(row);
  }
  const state = JSON.stringify([plot.clientWidth, foreground, metric.value, getHiddenKeys(figure)]);
  if (!plot.checkVisibility() || plot.state === state) return;
  plot.state = state;
  if (!spec) return plot.replaceChildren("Nothing to show: choose a curve that has this metric.");
  if (typeof spec.width === "number") {
    const height = isLead || figure.parentNode.matches(".wide") ? Math.min(plot.clientWidth * 0.75, 380) : 220;
    Object.assign(spec, { width: plot.clientWidth, height, autosize: { type: "fit-x", contains: "padding" } });
  }
  const node = document.createElement("div");
  const view = await embedChart(node, spec, (vega) => (isLead ? { ...vega, legends: [] } : vega)); // it has checkboxes
  view.finalize();
  if (plot.state === state) Object.assign(plot, { view }).replaceChildren(node);
}

function drawFigures() {
  tooltip.hidden = true;
  for (const part of queryAll("details[data-key]")) part.hidden = getHiddenKeys(part).includes(part.dataset.key);
  queryAll("figure").forEach(drawFigure);
}

function readFragment() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const [select, fallback] of [[dataset, sections[0]?.dataset.name], [metric, defaultMetric]]) {
    select.value = state.get(select.id);
    if (select.selectedIndex < 0) select.value = fallback;
  }
  sections.forEach((section, index) => (section.hidden = index !== dataset.selectedIndex));
  for (const box of getCheckboxes(sections[dataset.selectedIndex])) {
    box.checked = box.defaultChecked !== state.getAll("toggle").includes(box.value);
    if (box.checked) box.closest("details")?.setAttribute("open", "");
  }
  drawFigures();
}

function writeFragment(isNewDataset) {
  const state = new URLSearchParams({ data: dataset.value, metric: metric.value });
  for (const box of isNewDataset ? [] : getCheckboxes(sections[dataset.selectedIndex])) {
    if (box.checked !== box.defaultChecked) state.append("toggle", box.value);
  }
  history[isNewDataset ? "pushState" : "replaceState"](null, "", `#${state}`);
  readFragment();
}

async function saveFigure(event, figure, format) {
  const { file, isFixed, spec: { title } } = charts[figure.dataset.chart], spec = buildSpec(figure, { isAnnotated: false });
  const isDefault = getCheckboxes(figure).every((box) => box.checked === box.defaultChecked);
  if (format === "pdf" && file && isDefault && (isFixed || metric.value === defaultMetric)) return;
  event.preventDefault();
  if (!spec) return;
  const stem = [file || title.text, isFixed ? [] : metric.value].flat().join(" ").replace(/[^\p{L}\p{N}_]+/gu, "-");
  const view = await embedChart(format === "pdf" ? printout : document.createElement("div"), spec);
  if (format === "pdf") {
    const size = ["width", "height"].map((side) => `${printout.querySelector("svg").getAttribute(side)}px`).join(" ");
    printout.appendChild(document.createElement("style")).textContent = `@page { size: ${size}; margin: 0 }`;
    document.title = stem; // the file name that the dialog proposes
    return print();
  }
  const href = await view.toImageURL(format, format === "png" ? 3 : 1);
  Object.assign(document.createElement("a"), { href, download: `${stem}.${format}` }).click();
}

// A tooltip is a mark's own description. A pointer gets the nearest mark, and the arrow keys each mark in turn.
const getMarks = (plot) => queryAll(".role-mark > [aria-label]", plot);

function showTooltip(mark, x, y) {
  tooltip.hidden = !mark;
  if (!mark) return;
  tooltip.textContent = mark.getAttribute("aria-label");
  const box = mark.getBoundingClientRect(), maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - 6;
  const above = (y ?? box.top) - tooltip.offsetHeight - 14;
  tooltip.style.left = `${scrollX + Math.max(Math.min((x ?? box.left) + 14, maxLeft), 0)}px`;
  tooltip.style.top = `${scrollY + (above > 0 ? above : (y ?? box.bottom) + 14)}px`;
}

function handlePointer({ target, clientX: x, clientY: y }) {
  const getDistance = (mark) => {
    const { left, right, top, bottom } = mark.getBoundingClientRect();
    return Math.hypot(Math.max(left - x, x - right, 0), Math.max(top - y, y - bottom, 0)) + 12 * (mark.tagName === "line");
  };
  const marks = getMarks(target.closest?.(".plot") ?? tooltip).reverse(); // among equals, the topmost
  const nearest = marks.map((mark) => [getDistance(mark), mark]).filter(([distance]) => distance < 36).sort(([a], [b]) => a - b);
  showTooltip(marks.includes(target) ? target : nearest[0]?.[1], x, y);
}

/** Dim every series but the one whose legend entry, in HTML or in the chart, has the pointer or the focus. */
function highlightSeries({ type, target }) {
  const figure = target.closest?.("figure"), view = figure?.querySelector(".plot").view;
  if (!view) return;
  const label = target.closest(".role-legend-label, .role-legend-symbol")?.parentNode.lastChild;
  const row = view.data("series").find(({ id }, index) =>
    label ? queryAll(".role-legend-label", figure)[index] === label : id === Number(target.closest("[data-id]")?.dataset.id));
  view.signal("highlight", row && !row.explains && !type.endsWith("out") ? row.id : -1).runAsync();
}

function handleKey(event) {
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key], plot = event.target;
  if (!step || !plot.matches(".plot")) return showTooltip();
  event.preventDefault();
  const marks = getMarks(plot);
  plot.index = ((plot.index ?? Math.min(-step, 0)) + step + marks.length) % marks.length || 0;
  marks[plot.index]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  showTooltip(marks[plot.index]);
}

addEventListener("click", (event) => {
  const { target } = event, { format, show } = target.dataset;
  if (format && target.closest("figure")) saveFigure(event, target.closest("figure"), format);
  if (show) {
    for (const box of queryAll("label:not([hidden]) input", target.closest("fieldset"))) box.checked = show === "all";
    writeFragment();
  }
});
addEventListener("input", ({ target }) => {
  if (target.type !== "search") return;
  const words = target.value.toLowerCase().split(/\s+/);
  for (const label of queryAll("label", target.closest("fieldset"))) {
    label.hidden = !words.every((word) => `${label.textContent} ${label.control.value}`.toLowerCase().includes(word));
  }
});
addEventListener("change", ({ target }) => writeFragment(target === dataset));
for (const type of ["pointermove", "pointerdown"]) addEventListener(type, handlePointer);
for (const type of ["pointerover", "pointerout", "focusin", "focusout"]) addEventListener(type, highlightSeries);
addEventListener("keydown", handleKey);
addEventListener("toggle", ({ target }) => queryAll("figure", target).forEach(drawFigure), true);
addEventListener("resize", drawFigures);
addEventListener("afterprint", () => (printout.replaceChildren(), (document.title = pageTitle)));
addEventListener("hashchange", () => (readFragment(), scrollTo(0, 0)));
addEventListener("pageshow", readFragment);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFigures);
readFragment();
})();

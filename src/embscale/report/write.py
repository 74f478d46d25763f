"""Writing the report's files."""

import hashlib
import json
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from embscale.analysis.snapshot import StudySnapshot
from embscale.report import tables
from embscale.report.drawing import FORMATS, build_spec, save_figure
from embscale.report.figure import Figure
from embscale.report.page import Page
from embscale.report.probed import read_probes
from embscale.report.view import build_dataset_views
from embscale.runtime.errors import UserError
from embscale.runtime.files import write_csv, write_text

_RENDERER_VERSIONS = [version("embscale"), version("vl-convert-python")]
_LINK = re.compile(rb'href="(figures/[\w-]+\.\w+|(?:widths|shapes-|curves-)[\w-]*\.\w+)"')


def write_study_report(snapshot: StudySnapshot, output_directory: Path) -> None:
    """Write the report on all cells and probes of `snapshot` to `output_directory`."""
    study, views = snapshot.study, build_dataset_views(snapshot.curves, snapshot.advise_datasets(include_older=True))
    write_report(Page(study.path.resolve().name, views, read_probes(study.probes)), output_directory)


def write_report(page: Page, directory: Path) -> None:
    """Write `page` with its figures and tables to `directory`, and remove an earlier page's outdated files."""
    views = sorted((view for view in page.views if view.finished), key=lambda view: view.name)
    if not views and not page.probes:
        raise UserError(f"{page.name} has no finished cell to report on")
    (directory / "figures").mkdir(parents=True, exist_ok=True)
    for suffix, group in ({page.suffixes[view.name]: [view] for view in views} | {"": views}).items():
        shapes = [analysis.to_row() for view in group for analysis in view.finished]
        points = [row for view in group for row in tables.iter_point_rows(view)]
        write_csv(
            directory / f"shapes{suffix}.csv", shapes, None if group else ("dataset", "model", "shape", "best_dim")
        )
        write_csv(directory / f"curves{suffix}.csv", points, None if group else ("dataset", "model", "dim"))
        write_text(directory / f"shapes{suffix}.tex", "\n".join(map(tables.format_shapes_latex, group)))
    for view in views:
        stem = f"widths{page.suffixes[view.name]}"
        write_csv(directory / f"{stem}.csv", tables.build_width_rows(view, page.metric))
        write_text(directory / f"{stem}.tex", tables.format_widths_latex(view, page.metric))
    if page.probes:
        write_csv(directory / "checks.csv", (row for probe in page.probes for row in probe.iter_rows()))

    html = page.render_html()
    _save_figures(page, directory / "figures")
    earlier = _list_linked_files(directory / "index.html")
    write_text(directory / "index.html", html)
    for outdated in earlier - _list_linked_files(directory / "index.html"):
        outdated.unlink(missing_ok=True)


def _save_figures(page: Page, directory: Path) -> None:
    """Save the figures of `page` in `directory`. Rendering dominates a report's time, so unchanged ones are kept."""
    digests_path, digests = directory.parent / ".figure-digests", []
    stored = digests_path.read_bytes().split() if digests_path.exists() else []
    for stem, figure in (page.files | {probe.figure.name: probe.figure for probe in page.probes}).items():
        paths = [directory / f"{stem}.{suffix}" for suffix in FORMATS]
        panels = figure.panels if isinstance(figure, Figure) else [figure]
        source = json.dumps([_RENDERER_VERSIONS, *(build_spec(panel, page.styles) for panel in panels)])
        if (digest := _compute_digest(source, paths)).encode() not in stored:
            save_figure(figure, paths, page.styles)
            digest = _compute_digest(source, paths)
        digests.append(digest)
    write_text(digests_path, "\n".join(digests))


def _compute_digest(source: str, paths: Sequence[Path]) -> str:
    """Return a digest of a figure's `source` and its files `paths`, so that a changed or missing file changes it."""
    return hashlib.sha256(source.encode() + b"".join(path.read_bytes() for path in paths if path.exists())).hexdigest()


def _list_linked_files(path: Path) -> set[Path]:
    """Return the figures and tables that were written with the report page at `path`, which links to each."""
    content = path.read_bytes() if path.is_file() else b""
    return {path.parent / link.decode() for link in _LINK.findall(content) if "· embscale</title>".encode() in content}

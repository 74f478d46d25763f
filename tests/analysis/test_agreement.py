"""A study, its results.csv and the published table give the same curves and the same advice."""

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
import pytest

from embscale.analysis.advice import advise_datasets
from embscale.analysis.csv_import import read_results_table
from embscale.analysis.shapes import CurveShape
from embscale.config.jobs import compose_jobs
from embscale.launch.maintenance import refresh_study
from embscale.report.charts import build_overview_figure
from embscale.solvers.families import SOLVERS
from embscale.study.cell import Cell
from embscale.study.record import TEST, VALID, DatasetSummary
from embscale.study.searched import BaselineResult, SearchState
from embscale.study.store import Study
from reproduction import published
from tests.analysis.support import list_shape_rows
from tests.support import ROOT

SIZES = {"users": 500, "items": 99, "train": 4000, "valid": 500, "test": 500}


def add_cells(study, overrides, level, name="films", source="aaaaaa", day=0, status="done", **model):
    """Store cells for `overrides` with scores near `level`. Those of width 2 stop on the plateau."""
    words = {word.partition("=")[0]: word for word in f"model.dim=2,8,32 seed=1,2 {overrides}".split()}
    for job in compose_jobs([f"study={study.path}", *words.values()]):
        config = job.config.replace_values("model", **model)
        summary = DatasetSummary(name=name, source=source, fingerprint=f"{source}{config.dataset.split_seed}", **SIZES)
        cell, dim = Cell.from_config(config, summary), config.model.dim
        random = np.random.default_rng([dim, config.seed, config.dataset.split_seed, int(level * 100)])
        noise = random.normal(0, 0.002, 2)
        metrics = dict(zip((VALID, TEST), ((0.11 if dim == 2 else level) + noise).round(5).tolist(), strict=True))
        results = {"metrics": metrics, "popular": {VALID: 0.1, TEST: 0.09}, "best_epoch": 160 // dim}
        cell.directory.weights.mkdir(parents=True)
        when = datetime(2021, 1, 4, tzinfo=UTC) + timedelta(days=day)
        cell.record_status(
            status, **(results | {"stop_reason": "patience", "trained_at": when} if status == "done" else {})
        )


def summarize_report(curves, advice):
    """Return the shapes and the advice, without the caveats that depend on a study's files."""
    rows = list_shape_rows(curves)
    return rows, {
        entry.selection.curve.data: (entry.headline, entry.as_json() | {"caveats": _list_table_caveats(entry)})
        for entry in advice
    }


def _list_table_caveats(advice):
    return [line for line in advice.caveats if line not in advice.notes]


def summarize_table(path):
    curves, searches, _ = read_results_table(path)
    return summarize_report(curves, advise_datasets(curves, searches))


def test_all_three_agree(tmp_path):
    study = Study.create(tmp_path / "study")
    add_cells(study, "", 0.2)
    add_cells(study, "protocol=scaled protocol.l2=0 seed=1", 0.25)
    add_cells(study, "model=neumf model.hidden=[4,3] loss=drop", 0.22)
    add_cells(study, "noise.ratio=0.1", 0.4)
    add_cells(study, "", 0.05, name="=books", source="bbbbbb")
    snapshot = refresh_study(study)
    published.publish_study(study, tmp_path)

    rows, advice = expected = summarize_report(snapshot.curves, snapshot.advise_datasets())
    assert summarize_table(study.path / "results.csv") == expected
    assert summarize_table(tmp_path / "cells.csv") == expected
    assert (rows[1]["flags"], rows[1]["popular_ndcg@20"]) == ("early at 32; plateau at 2", pytest.approx(0.09))
    assert advice["films"][0].startswith("On films, use bpr at width")


def test_results_csv_keeps_versions_splits_code_failures_and_what_choose_found(tmp_path):
    study = Study.create(tmp_path)
    add_cells(study, "", 0.5, source="oooooo")
    add_cells(study, "dataset.split_seed=2,10", 0.2, day=1)
    add_cells(study, "model.dim=64 dataset.split_seed=2", 0, day=1, status="failed")
    add_cells(study, "dataset.k_core=5", 0.3, source="kkkkkk", day=1)
    for code, level, day in (("old", 0.4, 1), ("new", 0.3, 2)):
        add_cells(study, "", level, name="shop", source="ssssss", day=day, code=code)
    baselines = {
        "baselines": {"ease": BaselineResult(settings={}, test=0.35)},
        "teacher": BaselineResult(settings={}, test=0.36),
    }
    SearchState(fingerprint="ssssss0", seed=1, max_dim=8, **baselines).write(study.get_search_path("ssssss"))
    snapshot = refresh_study(study)

    _, advice = expected = summarize_report(snapshot.curves, snapshot.advise_datasets(include_older=True))
    assert summarize_table(tmp_path / "results.csv") == expected
    assert len(advice) == 4
    assert advice["shop"][1][TEST] == pytest.approx(0.3, abs=0.01)
    assert (advice["shop"][1]["dim"], advice["shop"][1]["baselines"]) == (8, {"ease": 0.35, "wide teacher": 0.36})


def test_a_results_csv_without_the_settings_column_has_them_in_dotted_ones(tmp_path):
    add_cells(study := Study.create(tmp_path), "noise.ratio=0,0.1", 0.2)
    refresh_study(study)
    pd.read_csv(path := tmp_path / "results.csv").drop(columns="settings").to_csv(path, index=False)
    (advice,) = advise_datasets(read_results_table(path).curves)
    assert advice.selection.excluded_counts == {"more injected noise": 6}


@pytest.fixture(scope="module")
def curves():
    return read_results_table(published.RESULTS / "cells.csv").curves


def test_the_published_table_gives_the_findings_of_the_manual(curves):
    rows_by_curve = {
        (row["dataset"], f"{row['model']} {row['settings']}".strip()): row for row in summarize_report(curves, [])[0]
    }
    assert len(rows_by_curve) == published.read_cells().groupby(["dataset", "model", "settings"]).ngroups
    tables = re.findall(r"<!-- shapes: .+?\n(.+?)<!-- end", (ROOT / "docs/findings.md").read_text(), re.DOTALL)
    documented = [line.strip("| ").split(" | ") for table in tables for line in table.splitlines()[2:]]
    assert len(documented) > 20
    for dataset, label, _, _, shape, best, score, *_ in documented:
        row = rows_by_curve[dataset, label]
        margin = f" ± {row[f'{TEST}_margin']:.4f}" if row[f"{TEST}_margin"] else ""
        label_of_shape = CurveShape(row["shape"], ending=row["ending"]).label
        assert (label_of_shape, f"{row['best_dim']:,}", f"{row[TEST]:.4f}{margin}") == (shape, best, score)


def test_the_published_advice_says_where_nothing_beats_popularity(curves):
    assert not any(entry.warning for entry in advise_datasets(curves))  # on ModCloth the SVD is 2% above it
    trained = [curve for curve in curves if curve.model not in SOLVERS]
    warned = {entry.selection.curve.dataset: entry.warning for entry in advise_datasets(trained) if entry.warning}
    assert [*warned] == ["modcloth-marketbias"]
    assert "It does not beat recommending the most popular items, which tests at 0.1041: -0.0" in warned.popitem()[1]


def test_fewer_seeds_at_some_widths_are_no_failure(curves):
    assert not any(series.gaps for panel in build_overview_figure(curves).panels for series in panel.series)

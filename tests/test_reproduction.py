import re
from dataclasses import replace

import numpy as np
import pytest

from embscale.analysis.curves import CellResult, Curve
from embscale.report.probed import read_probes
from embscale.runtime.errors import UserError
from embscale.study.store import Study
from reproduction import families, pages, published, seeds, tables
from reproduction.selections import ML_100K_BPR, SCALING_ONLY, SELECTIONS
from tests.support import ROOT, TINY, prepare_cells, train_in_process

QUICK = "logger=none", "trainer.max_epochs=1", "trainer.threads=1"


@pytest.mark.slow
def test_the_manual_says_what_the_published_results_say():
    table, probes = published.read_cells(), read_probes(published.RESULTS / "probes")
    manual = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    assert [page.name for page in manual if pages.render_page(page, table, probes) != page.read_text()] == []
    shown = {name for page in manual for name in re.findall(r"figures/([\w-]+)\.png", page.read_text())}
    assert shown == {figure.name for figure in pages.iter_figures(table, probes)}
    assert shown == {path.stem for path in (ROOT / "docs/figures").iterdir()}


def build_curve(by_seed, **variant):
    runs = [
        CellResult(dim, seed, "done", {"valid_ndcg@20": value, "test_ndcg@20": value})
        for seed, values in by_seed.items()
        for dim, value in zip((64, 128, 256, 512, 1024), values, strict=False)
    ]
    return Curve("films", "bpr", "default", variant, runs)


def test_the_tables_compare_like_with_like():
    plain = build_curve({1: [0.1, 0.2, 0.4, 0.2, 0.24], 2: [0.1, 0.2, 0.41, 0.2, 0.26], 3: [0.1, 0.2, 0.39, 0.2, 0.25]})
    assert list(tables.build_shapes_table([plain]))[1][-3::2] == ("256", "+100.0% ± 12.4%")
    assert list(tables.build_falls_table([plain]))[1][2:] == (
        "256",
        "-37.5% ± 6.2% at 1,024",
        "+25.0% ± 12.4% from 512 to 1,024",
    )
    assert list(tables.build_falls_table([build_curve({1: [0.1, 0.3, 0.2]})]))[1][2:] == (
        "128",
        "-33.3% at 256",
        "none",
    )

    changed = build_curve({2: [0.09, 0.2, 0.4, 0.2, 0.13], 3: [0.07]}, x=1)
    _, row = tables.build_changes_table([plain, changed, replace(changed, model="sgl")], 64, 1024, 2048)
    assert row == ("films", "bpr x=1", "-20.0% ± 127.1%", "-50.0%", "")


def test_a_second_peak_stands_out_on_both_sides():
    values = np.array([0.1, 0.3, 0.29, 0.296, 0.2, 0.25])
    assert [seeds.count_peaks(values, share) for share in (0, 0.019, 0.021)] == [2, 2, 1]


def test_the_bound_on_a_second_peak_covers_one_that_is_there_and_shrinks_with_the_noise():
    random, truth, bounds = np.random.default_rng(0), np.array([0.2, 0.3, 0.27, 0.285, 0.2]), {}
    for noise in (0.01, 0.0001):
        curves = (build_curve(dict(enumerate(truth + random.normal(0, noise, (4, 5))))) for _ in range(60))
        bounds[noise] = np.array([seeds.estimate_hidden_peak_bound(one, 5) for one in curves])
    assert (bounds[0.01] >= 0.05).mean() >= 0.9
    assert bounds[0.0001] == pytest.approx(0.05, abs=0.002)


def test_noise_makes_a_second_peak_on_a_level_top_with_the_expected_probability():
    """Three level widths have two peaks when the middle one is the lowest."""
    level = build_curve({1: [0.1, 0.301, 0.299, 0.301, 0.1], 2: [0.1, 0.299, 0.301, 0.299, 0.1]})
    assert seeds.estimate_second_peak_probability(level, 0, 1) == pytest.approx(1 / 3, abs=0.03)
    assert seeds.estimate_second_peak_probability(level, 0.05, 1) == 0


def test_models_are_contrasted_seed_by_seed():
    plain = build_curve({1: [0.2], 2: [0.2], 3: [0.2]})
    weak = build_curve({1: [0.1], 2: [0.14], 3: [0.02]}, x=1)
    strong = replace(build_curve({1: [0.12], 2: [0.18]}, x=1), model="sgl")
    _, row = tables.build_contrasts_table([plain, weak, replace(plain, model="sgl"), strong], 64)
    assert row == ("sgl", "bpr", "+15.0% ± 63.5%")


def test_only_noisy_curves_have_a_fit_of_noise():
    noisy = build_curve({1: [0.1, 0.2], 2: [0.1]}, x=1)
    for run, fit in zip(noisy.runs, (0.6, 0.9, 0.62), strict=True):
        run.values["noisy_fit"] = fit
    _, row = tables.build_fitted_table([build_curve({1: [0.1, 0.2]}), noisy], 64, 128, 256)
    assert row == ("films", "bpr x=1", "0.61 ± 0.13", "0.90", "")


def build_scored_curve(model, valid, test=None, **settings):
    """One seed at widths 32 and 1,024."""
    scores = zip((32, 1024), valid, test or valid, strict=True)
    runs = [
        CellResult(dim, 1, "done", {"valid_ndcg@20": chosen_on, "test_ndcg@20": shown})
        for dim, chosen_on, shown in scores
    ]
    return Curve("films", model, "default", settings, runs, settings=settings)


def test_a_family_is_tuned_on_validation_at_each_width_and_amount_of_noise():
    grid = [
        build_scored_curve("ials", (0.3, 0.2), (0.1, 0.9), l2="1"),
        build_scored_curve("ials", (0.2, 0.3), (0.9, 0.2), l2="2"),
        build_scored_curve("ials", (0.1, 0.1), **{"noise.ratio": "0.3"}),
        build_scored_curve("bpr", (0.5, 0.6)),
    ]
    assert list(tables.build_scores_table(list(families.iter_tuned_curves(grid)), 32, 64, 1024))[1:] == [
        ("films", "bpr", "0.5000", "", "0.6000"),
        ("films", "ials", "0.1000", "", "0.2000"),
        ("films, 30% noise", "ials", "0.1000", "", "0.1000"),
    ]


def test_every_tuned_point_is_the_best_of_several_settings():
    rows = published.read_cells().query(SELECTIONS["distilling"].query)
    assert rows.groupby(["dataset", "model", "dim", rows.settings.str.contains("noise")]).size().min() >= 3


def test_distilling_is_measured_against_the_other_models_that_validation_picks():
    student, narrow = build_scored_curve("distilled", (0.23, 0.9)), build_scored_curve("svd", (0.2, 0.21), (0.2, 0.5))
    _, row = tables.build_distillation_table([student, narrow, build_scored_curve("bpr", (0.1, 0.24), (0.3, 0.24))], 32)
    assert row == ("films", "32", "svd", "bpr at 1,024", "+20.0%", "+15.0%", "75%")
    _, row = tables.build_distillation_table([student, build_scored_curve("svd", (0.2, 0.19))], 32)
    assert row[-3:] == ("+0.0%", "+15.0%", "")


@pytest.mark.slow
def test_a_published_row_names_its_cell_and_no_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBSCALE_DATA", str(tmp_path))
    (path := tmp_path / "my clicks.csv").write_text("user,item\n" + "".join(f"{n % 5},{n}\n" for n in range(40)))
    train_in_process(
        tmp_path / "study", *QUICK, "dataset=file", f"dataset.path={path}", "loss=drop", "loss.get_low=false"
    )
    train_in_process(tmp_path / "study", *QUICK, *TINY, "model=neumf", "model.hidden=[4,3]", "protocol=scaled")
    train_in_process(tmp_path / "study", *QUICK, *TINY, "noise.ratio=0.123456789", "noise.kind=uniform,swapped")
    train_in_process(tmp_path / "study", "logger=none", *TINY, "model=svd")
    for _ in range(2):
        published.publish_study(Study.open(tmp_path / "study"), tmp_path / "out")
    rows = list(published.read_cells(tmp_path / "out").itertuples())
    assert len(rows) == 5
    assert (tmp_path / "out/cells.csv").read_text().count(",max_epochs,1,1,") == 4
    assert [prepare_cells(tmp_path / "again", *published.build_overrides(row))[0].id for row in rows] == [
        row.cell for row in rows
    ]
    assert str(tmp_path) not in (tmp_path / "out/cells.csv").read_text()

    monkeypatch.setenv("EMBSCALE_DATA", str(tmp_path / "elsewhere"))
    with pytest.raises(UserError, match="outside EMBSCALE_DATA"):
        published.publish_study(Study.open(tmp_path / "study"), tmp_path / "out")


@pytest.mark.slow
def test_a_published_cell_trains_to_its_number(tmp_path, fixtures, monkeypatch):
    monkeypatch.setenv("EMBSCALE_DATA", str(fixtures / "data"))
    row = published.read_cells().query(f"{ML_100K_BPR} and {SCALING_ONLY} and dim == 256").iloc[0]
    (record,) = train_in_process(tmp_path, *published.build_overrides(row), "logger=none")
    assert record.id == row.cell
    # Another processor rounds differently, which can move the best epoch.
    assert record.metrics["test_ndcg@20"] == pytest.approx(row["test_ndcg@20"], abs=0.003)

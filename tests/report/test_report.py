"""The files and the terminal output of `embscale report`."""

import io
import re
from xml.etree import ElementTree

import pandas as pd
import pytest

from embscale.analysis.csv_import import read_results_table
from embscale.analysis.curves import build_curves
from embscale.cli import main
from embscale.production.assembly import build_cell_artifact
from embscale.report import drawing
from embscale.study.record import TEST
from embscale.study.results import compute_served_bytes
from embscale.study.store import Study
from tests.analysis.support import list_shape_rows
from tests.report.support import HOSTILE, compile_latex
from tests.support import TINY, train_in_process


def test_one_seed_falls_back_on_users_or_is_undetermined(study):
    from_study = list_shape_rows(build_curves(study, study.read_records()))
    from_table = list_shape_rows(read_results_table(study.path / "results.csv").curves)
    assert [row["error_bars_cover"] for row in from_study] == ["seeds", "users", "users"]
    assert [row["error_bars_cover"] for row in from_table] == ["seeds", "nothing", "nothing"]
    assert [row["shape"] for row in from_table[1:]] == ["undetermined"] * 2
    for key in ("settings", "best_dim", "test_ndcg@20", "unfinished_cells"):
        assert [row[key] for row in from_table] == [row[key] for row in from_study]


def test_the_files_keep_names_as_text(report):
    for stem in ("scaling", "sweep", "collapse"):
        assert (report / f"figures/{stem}.pdf").read_bytes().startswith(b"%PDF")
        assert (report / f"figures/{stem}.png").read_bytes().startswith(b"\x89PNG")
    assert "<img src=x" not in (report / "index.html").read_text()
    assert r"\textgreater{}\$a\_b\$ \& 50\% (" in (report / "shapes.tex").read_text()
    assert set(pd.read_csv(report / "shapes.csv")["dataset"]) == {f"'{HOSTILE}"}


def test_a_saved_figure_has_no_title_no_advised_mark_and_no_shared_setting(report):
    texts = {*ElementTree.parse(report / "figures/scaling.svg").getroot().itertext()}
    assert {text for text in texts if not re.fullmatch(r"[\d.]+", text)} == {
        *("width", "test NDCG@20", "BPR", "BPR_Drop (save ratio 0.8)", "BPR_Drop (save ratio 0.9)", "most popular"),
        *("flagged: limited by its schedule", "cells that did not finish"),
    }


def test_the_width_table_has_full_names_in_csv_and_short_ones_in_latex(study, report):
    table = pd.read_csv(report / "widths.csv", index_col="width")
    (name,) = (name for name in table if re.match(r"BPR_Drop .*save ratio 0.9.*: test NDCG@20", name))
    assert all(words in name for words in ("learning rate 0.02", "batch size 128", "max epochs 4"))
    records = [record for record in study.read_records() if record.settings.get("loss.save_ratio") == 0.9]
    assert table[name].to_dict() == pytest.approx({record.dim: record.metrics[TEST] for record in records})
    comment, latex = (report / "widths.tex").read_text().split("\n", 1)
    assert ("learning rate 0.02" in comment, "learning rate" in latex) == (True, False)
    assert re.search(rf"^16 & .* & (\\textbf{{)?{table[name][16]:.4f}}}? \\\\$", latex, re.MULTILINE)


def test_the_shapes_caption_explains_a_flat_curve_with_a_gain(report):
    assert re.search(r"\\caption\{.*flat curve can have a gain", (report / "shapes.tex").read_text())


@pytest.mark.slow
def test_the_latex_compiles(report, require):
    compile_latex(require, report / "shapes.tex", report / "widths.tex")


def test_filters_limit_the_files_and_the_advice(tmp_path, embscale):
    rows = [f"d,{model},{dim},1,0.{dim},0.{dim + 1}" for model in ("bpr", "sgl", "svd") for dim in (2, 4, 8)]
    (path := tmp_path / "r.csv").write_text("\n".join(["dataset,model,dim,seed,test_ndcg@20,test_recall@5", *rows]))
    filters = "--model", "SGL,svd", "--dim", "2", "--dim", "4", "--metric", "Recall@5"
    assert "use sgl at width 4," in embscale("report", path, "--out", tmp_path, *filters)
    table = pd.read_csv(tmp_path / "widths.csv", index_col="width").dropna(axis=1)
    assert table.to_dict() == {f"{model}: test recall@5": {2: 0.3, 4: 0.5} for model in ("SGL", "SVD")}
    assert "test recall@5" in ElementTree.parse(tmp_path / "figures/scaling.svg").getroot().itertext()
    for flag, value, available in (("--model", "x", "bpr, sgl"), ("--dim", 3, "2, 4, 8"), ("--metric", "x", "ndcg@20")):
        assert f"{flag} {value}; there are {available}" in embscale("report", path, flag, value, expect=2)


@pytest.mark.parametrize("model", ["bpr", "neumf model.hidden=[4,2]"])
def test_the_served_size_is_that_of_the_exported_weights(model, tmp_path):
    (record,) = train_in_process(tmp_path, *TINY, "logger=none", "trainer.max_epochs=1", *f"model={model}".split())
    parts = build_cell_artifact(Study.open(tmp_path), record)
    arrays = parts.weights.values() if parts.weights else (parts.users, parts.items)
    unseen = record.data.users + record.data.items - len(parts.users) - len(parts.items)  # which an export leaves out
    exported = sum(array.nbytes for array in arrays) + unseen * 4 * record.dim * (2 if parts.weights else 1)
    assert compute_served_bytes(record) == pytest.approx(exported, rel=0.01)


def test_a_report_removes_only_its_own_outdated_files(tmp_path, embscale):
    rows = "dataset,model,dim,seed,test_ndcg@20\nd\x01,m,8,1,0.1\n"
    (path := tmp_path / "r.csv").write_text(rows)
    embscale("report", path, "--out", tmp_path)
    (tmp_path / "figures/scaling-mine.pdf").touch()
    path.write_text(rows + "e,m,8,1,0.1\n")
    embscale("report", path, "--out", tmp_path)
    assert {file.stem for file in tmp_path.glob("figures/*.pdf")} == {"scaling-d", "scaling-e", "scaling-mine"}
    assert {file.stem for file in tmp_path.glob("widths*.tex")} == {"widths-d", "widths-e"}
    datasets = {stem: [*pd.read_csv(tmp_path / f"{stem}.csv").dataset] for stem in ("shapes", "shapes-e", "curves-e")}
    assert datasets == {"shapes": ["d\x01", "e"], "shapes-e": ["e"], "curves-e": ["e"]}


def test_a_second_report_renders_only_the_figures_that_changed(tmp_path, embscale, monkeypatch):
    rows = "dataset,model,dim,seed,test_ndcg@20\na,m,8,1,0.1\nb,m,8,1,0.1\nc,m,8,1,0."
    (path := tmp_path / "r.csv").write_text(rows + "1")
    monkeypatch.setitem(drawing.FORMATS, "png", str.encode)
    embscale("report", path, "--out", tmp_path)
    first = {file.name: (file.stat().st_ino, file.read_bytes()) for file in tmp_path.glob("figures/*.png")}
    (tmp_path / "figures/scaling-b.png").write_bytes(b"truncated")
    path.write_text(rows + "2")
    embscale("report", path, "--out", tmp_path)
    second = {file.name: (file.stat().st_ino, file.read_bytes()) for file in tmp_path.glob("figures/*.png")}
    assert second["scaling-a.png"] == first["scaling-a.png"]
    assert second["scaling-b.png"][1] == first["scaling-b.png"][1]
    assert second["scaling-c.png"][1] != first["scaling-c.png"][1]


def test_an_ascii_terminal_gets_escapes(tmp_path, monkeypatch):
    monkeypatch.setattr("embscale.report.write.write_report", lambda page, directory: None)
    (path := tmp_path / "r.csv").write_text("dataset,model,dim,seed,test_ndcg@20\nZoë,m,8,1,0.1\n", "utf-8")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["report", str(path)]) == 0
    assert rb"Zo\xeb" in terminal.buffer.getvalue()


def test_a_missing_study_names_its_siblings(study, embscale):
    assert "such as " + str(study.path.parent) in embscale("report", study.path.with_name("default"), expect=2)


@pytest.mark.parametrize(("n_curves", "named"), [(2, 2), (9, 0)])
def test_many_curves_with_no_shape_are_counted_and_not_listed(n_curves, named, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("embscale.report.write.write_report", lambda page, directory: None)
    rows = [f"data,model{n},8,1,0.{n + 1}" for n in range(n_curves)]
    (path := tmp_path / "scores.csv").write_text("\n".join(["dataset,model,dim,seed,test_ndcg@20", *rows]))
    assert main(["report", str(path)]) == 0
    output = capsys.readouterr().out
    assert output.count("has no shape") == named
    assert ("No shape can be told for 9 curves" in output) == (not named)

"""`embscale evaluate`, against NDCG in plain pandas."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from embscale.api.comparison import load_user_scores
from embscale.api.evaluation import evaluate
from embscale.cli import main
from embscale.runtime.errors import UserError
from embscale.study.external import read_external_results
from embscale.study.record import TEST
from embscale.study.store import Study
from tests.comparison.support import PlainModel, compute_user_ndcg


@pytest.fixture(scope="module")
def known(dated_study):
    return dated_study.parts["train"], dated_study.parts["valid"]


@pytest.fixture(scope="module")
def model(known):
    return PlainModel.fit_als(*known)


@pytest.fixture(scope="module")
def lists(model, known):
    return model.list_items(*known)


@pytest.fixture(scope="module")
def expected_scores(lists, dated_study):
    return compute_user_ndcg(lists, dated_study.parts["test"])


@pytest.mark.parametrize("fixture", ["random_study", "dated_study", "events_study"])
def test_the_exported_cell_has_its_own_metrics(fixture, request, tmp_path, embscale):
    path = request.getfixturevalue(fixture).path
    embscale("export", path, "--out", tmp_path / "model")
    result, (record,) = evaluate(path, vectors=tmp_path / "model"), Study.open(path).read_records()
    assert (result["difference"], result["margin"], result["is_tie"]) == (0, 0, True)
    assert result["warnings"] == result["notes"] == []
    expected = {key: value for key, value in record.metrics.items() if key.startswith("test_")}
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-12)


def test_the_interval_is_paired_over_users(dated_study, lists, expected_scores, tmp_path, capsys):
    lists.to_csv(tmp_path / "lists.csv", index=False)
    assert main(["evaluate", str(dated_study.path), "--lists", str(tmp_path / "lists.csv"), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    cell_scores = load_user_scores(dated_study.path).set_index("user")[TEST][expected_scores.index]
    test = stats.ttest_rel(expected_scores, cell_scores)
    assert result[TEST] == pytest.approx(expected_scores.mean())
    interval = result["difference"] - result["margin"], result["difference"] + result["margin"]
    assert interval == pytest.approx(tuple(test.confidence_interval()), abs=1e-7)
    assert result["p_value"] == pytest.approx(test.pvalue, rel=1e-4)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int8"])
def test_vectors_are_scored_as_stored(dtype, dated_study, model, known, tmp_path):
    tables = (table / table.abs().max(axis=None) * 127 for table in (model.users, model.items))
    stored = PlainModel(*(table.astype(dtype).sample(frac=1, random_state=0) for table in tables))
    result = evaluate(dated_study.path, vectors=stored.save_vectors(tmp_path))
    expected = compute_user_ndcg(stored.list_items(*known), dated_study.parts["test"]).mean()
    assert result[TEST] == pytest.approx(expected, abs=2e-3 if dtype == "int8" else 1e-9)  # integer scores have ties
    assert (result["dtype"], result["vector_bytes"]) == (dtype, 16 * np.dtype(dtype).itemsize)


def test_missing_users_score_0_and_missing_items_are_not_listed(dated_study, model, known, tmp_path):
    test = dated_study.parts["test"]
    items = model.items[30:].rename({model.items.index[40]: "new"})
    subset = PlainModel(model.users.drop(test["user"].unique()[:25]), items)
    result = evaluate(dated_study.path, vectors=subset.save_vectors(tmp_path))
    expected_lists = PlainModel(subset.users, items.drop("new")).list_items(*known)
    assert result[TEST] == pytest.approx(compute_user_ndcg(expected_lists, test).mean())
    notes = " ".join(result["notes"])
    assert all(text in notes for text in ("no vector for 31 of", "1 item that the study lacks", "nothing for 25 of"))


def test_pruning_changes_no_metric(dated_study, model, tmp_path, monkeypatch):
    PlainModel(model.users[20:], model.items[20:]).save_vectors(tmp_path)
    monkeypatch.setattr("embscale.ranking.exposure.MAX_SCORES", 0)
    monkeypatch.setattr("embscale.ranking.exposure.MIN_USERS", 10)
    expected = evaluate(dated_study.path, vectors=tmp_path)
    monkeypatch.setattr("embscale.comparison.external.PRUNING_ITEMS", 50)
    assert evaluate(dated_study.path, vectors=tmp_path) == expected


def test_seen_and_unknprevious_items_are_removed_from_lists(dated_study, model, expected_scores):
    unfiltered = model.list_items(k=250)
    unknown = unfiltered[unfiltered["rank"] == 1].assign(rank=0, item="sold-out")
    result = evaluate(dated_study.path, lists=pd.concat([unfiltered, unknown]).sample(frac=1, random_state=0))
    assert result[TEST] == pytest.approx(expected_scores.mean())
    assert [note.rpartition("an item ")[2] for note in result["notes"]] == [
        "that the user already has.",
        "that the study lacks.",
    ]


def test_a_short_list_has_misses(dated_study, lists, expected_scores):
    result = evaluate(dated_study.path, lists=(short := lists[lists["rank"] <= 5]))
    assert result[TEST] == pytest.approx(compute_user_ndcg(short, dated_study.parts["test"]).mean())
    assert result["notes"][0].startswith(f"Shorter than 20 items: {len(expected_scores):,} lists")


def test_lists_keep_repeats_under_dataset_repeats(events_study):
    previous_items = events_study.parts["train"].groupby(["user", "item"], as_index=False).size()
    previous_items["rank"] = previous_items.groupby("user")["size"].rank(method="first", ascending=False)
    expected = compute_user_ndcg(previous_items, events_study.parts["test"]).mean()
    assert evaluate(events_study.path, lists=previous_items)[TEST] == pytest.approx(expected)
    assert expected > 0.05


@pytest.mark.parametrize(
    ("name", "write", "overrides"),
    [
        ("a.parquet", lambda rows, path: rows.assign(rank=rows["rank"] - 1).to_parquet(path), ()),
        ("a.csv.gz", lambda rows, path: rows.add_suffix("_id").rename(columns={"rank_id": "Rank"}).to_csv(path), ()),
        ("a.csv", lambda rows, path: rows.assign(score=-rows["rank"] / 7).drop(columns="rank").to_csv(path), ()),
        ("a.csv", lambda rows, path: rows.assign(score=0, rank=rows["rank"] * 2.0).to_csv(path, sep=";"), ()),
        ("a.jsonl", lambda rows, path: rows.to_json(path, orient="records", lines=True), ()),
        (
            "a.tsv",
            lambda rows, path: rows.to_csv(path, sep="\t", header=False, index=False, encoding="utf-16"),
            ("dataset.user=0", "dataset.rating=1", "dataset.item=2", "dataset.encoding=utf-16"),
        ),
    ],
)
def test_list_formats_agree(name, write, overrides, dated_study, lists, expected_scores, tmp_path, embscale):
    write(lists, tmp_path / name)
    output = embscale("evaluate", dated_study.path, "--lists", tmp_path / name, "--json", *overrides)
    assert json.JSONDecoder().raw_decode(output)[0][TEST] == pytest.approx(expected_scores.mean())


def test_id_lists_can_be_text_or_arrays(dated_study, model, expected_scores, tmp_path):
    for path in model.save_vectors(tmp_path).glob("*.json"):
        path.unlink()
    (tmp_path / "user_ids.txt").write_text("\r\n".join(model.users.index))
    np.save(tmp_path / "item_ids.npy", model.items.index.to_numpy(str))
    assert evaluate(dated_study.path, vectors=tmp_path)[TEST] == pytest.approx(expected_scores.mean())


def test_a_result_replaces_the_stored_one_of_its_name(study_copy, model, lists, expected_scores, tmp_path, embscale):
    study = Study.open(study_copy)
    evaluate(study_copy, lists=lists[lists["rank"] < 3], name="../als")
    output = embscale("evaluate", study_copy, "--vectors", model.save_vectors(tmp_path / "v"), "--name", "../als")
    assert f"{expected_scores.mean():.4f}" in output
    assert "../als is below the advised cell" in output or "../als ties with the advised cell" in output
    fingerprint = study.read_records()[0].data.fingerprint
    (study_copy / "external" / fingerprint / "truncated.npz").write_bytes(b"PK\x03\x04")
    (stored,) = (result for result in read_external_results(study, fingerprint) if result.name == "../als")
    assert stored.dim == 16
    np.testing.assert_allclose(stored.user_ndcg, expected_scores.sort_index(), atol=1e-6)


def test_an_existing_report_gains_the_result(study_copy, lists, monkeypatch):
    monkeypatch.setattr("embscale.report.write.save_figure", lambda *arguments: None)
    (page := study_copy / "report/index.html").parent.mkdir()
    page.write_text("")
    evaluate(study_copy, lists=lists, name="<b>in use", report=False)
    assert not page.read_text()
    evaluate(study_copy, lists=lists, name="second")
    assert all(text in page.read_text() for text in ("&lt;b&gt;in use", "second"))


def save_array(name, transform):
    return lambda directory: np.save(directory / name, transform(np.load(directory / name)))


def save_ids(name, transform):
    return lambda path: (path / name).write_text(json.dumps(transform(json.loads((path / name).read_text()))))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (save_array("users.npy", lambda table: table[:, 1:]), "width 15 and items.npy 16"),
        (save_array("users.npy", lambda table: table[0]), r"2-D array .* shape \(16,\)"),
        (save_array("users.npy", lambda table: table.astype(complex)), "dtype complex128"),
        (save_array("users.npy", lambda table: np.array([table[0], table[1, 1:]], object)), "pickled"),
        (save_array("items.npy", lambda table: np.vstack([table[:1] * np.nan, table[1:]])), "not finite .* in 1 of"),
        (save_array("items.npy", lambda table: table * 1e300), "not finite in float32"),
        (save_array("items.npy", lambda table: table / np.abs(table).max() * 3e38), "overflow"),
        (save_ids("item_ids.json", lambda ids: ids[1:]), "each row needs one id"),
        (save_ids("item_ids.json", lambda ids: [ids[1], *ids[1:]]), "duplicate id"),
        (save_ids("item_ids.json", lambda ids: [*map(int, ids)]), "lost their leading zeros"),
        (save_ids("user_ids.json", lambda ids: [*range(len(ids))]), "only 0 of the .* user ids .* '0', '1', '2'"),
        (save_ids("user_ids.json", lambda ids: dict.fromkeys(ids)), "flat list"),
        (lambda path: (path / "user_ids.json").write_text("[1,"), "not valid JSON"),
        (lambda path: (path / "user_ids.json").unlink(), "user_ids.json does not exist"),
        (lambda path: (path / "users.npy").unlink(), "users.npy does not exist"),
        (lambda path: (path / "users.npy").write_bytes((path / "users.npy").read_bytes()[:999]), "truncated"),
        (lambda path: (path / "users.npy").write_text("0.1,0.2\n" * 9), "not written by numpy.save"),
    ],
)
def test_invalid_vectors_are_rejected(corrupt, message, dated_study, model, tmp_path):
    corrupt(model.save_vectors(tmp_path))
    with pytest.raises(UserError, match=message):
        evaluate(dated_study.path, vectors=tmp_path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda rows: rows.assign(rank=rows["rank"].clip(2)), "duplicate rank in the rows user='u.*rank='2'"),
        (lambda rows: pd.concat([rows, rows[:1].assign(rank=99)]), "an item twice .* rank='99'"),
        (lambda rows: rows.assign(rank=rows["rank"] / 2), "rank='0.5'.* an integer from 0"),
        (lambda rows: rows.assign(rank=rows["rank"] - 2), "rank='-1'"),
        (lambda rows: rows.assign(item=rows["item"].where(rows.index != 3)), "rank='4', item=''"),
        (lambda rows: rows.drop(columns="rank"), "needs a header with user, rank and item; its columns are user, item"),
        (lambda rows: rows.assign(user=rows["item"], item=rows["user"]), "swapped"),
        (lambda rows: rows[:0], "no rows"),
    ],
)
def test_invalid_lists_are_rejected(corrupt, message, dated_study, lists):
    with pytest.raises(UserError, match=message):
        evaluate(dated_study.path, lists=corrupt(lists))


def test_lists_of_only_seen_items_are_rejected(dated_study):
    with pytest.raises(UserError, match="lists no item for any"):
        evaluate(dated_study.path, lists=dated_study.parts["train"].reset_index(names="rank"))


def test_misaligned_ids_get_a_note(dated_study, model, tmp_path):
    shuffled = PlainModel(model.users, model.items.set_axis(np.roll(model.items.index, 150)))
    result = evaluate(dated_study.path, vectors=shuffled.save_vectors(tmp_path))
    assert "under half of what the most popular items do" in result["notes"][-1]
    assert not result["warnings"]

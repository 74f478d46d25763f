"""Serving models of logs with times, event types and repeats."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import embscale as package
from embscale.serving.model import SavedModel
from embscale.serving.new_users import Regression
from embscale.study.searched import BaselineResult, SearchState
from embscale.study.store import Study
from tests.support import train_in_process

SETTINGS = {
    "times": (),
    "target": ("dataset.target=event=buy",),
    "repeats": ("dataset.repeats=true",),
}


@pytest.fixture(scope="module")
def log():
    """Hourly views, purchases and returns. `old` is the most popular item, and `fresh` the latest."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "user": [f"u{n}" for n in rng.integers(30, size=600)],
            "item": [f"i{n}" for n in rng.integers(40, size=600)],
            "event": rng.choice(["buy", "view"], 600),
            "quantity": rng.choice([1, -1], 600, p=[0.9, 0.1]),
            "time": pd.date_range("2026-01-01", periods=600, freq="h"),
        }
    )
    for item, index in (("old", rows.index[:30]), ("fresh", rows.index[-8:])):
        rows.loc[index, ["item", "event", "quantity"]] = item, "buy", 1
        rows.loc[index, "user"] = [f"u{n}" for n in range(len(index))]
    return rows


@pytest.fixture(scope="module")
def studies(log, tmp_path_factory):
    """A study for each of `SETTINGS`, by name."""
    directory = tmp_path_factory.mktemp("events")
    log.to_csv(path := directory / "log.csv", index=False)
    dataset = "dataset=file", f"dataset.path={path}", "dataset.split=cutoff", "dataset.where='quantity>0'"
    for name, settings in SETTINGS.items():
        model = "model=svd", "model.dim=4", "protocol.refit=true", "logger=none"
        train_in_process(directory / name, *dataset, *settings, *model)
    return {name: directory / name for name in SETTINGS}


@pytest.mark.parametrize("name", SETTINGS)
def test_a_list_omits_filtered_items_and_those_that_cannot_be_targets(log, studies, name, embscale, tmp_path):
    embscale("refit", studies[name], "--out", tmp_path / "copy")
    embscale("refit", studies[name], f"dataset.path={studies[name].parent / 'log.csv'}", "--out", tmp_path / "copy")
    targets = log[(log["event"] == "buy") | (name != "target")]
    returned_pairs, target_pairs = (
        {*zip(rows["user"], rows["item"], strict=True)} for rows in map(targets.query, ["quantity < 0", "quantity > 0"])
    )
    seen_pairs = set() if name == "repeats" else target_pairs
    for model in map(package.load, (studies[name], tmp_path / "copy")):
        candidates = {(user, item) for user in model.user_ids for item in model.item_ids} - (
            returned_pairs - target_pairs
        )
        histories = log[log["item"].isin(model.item_ids)]
        for include_seen, expected in ((False, candidates - seen_pairs), (True, candidates)):
            trained = model.recommend(k=99, include_seen=include_seen)
            for table in (trained, model.recommend_for(histories, k=99, include_seen=include_seen)):
                assert {*zip(table["user"], table["item"], strict=True)} == expected
    assert " old " in embscale("recommend", tmp_path / "copy", "--user", "u1", "--include-seen", "-k", 99)


def test_a_cell_with_a_second_fit_is_exported_with_everything_before_the_test_date(studies, embscale, tmp_path):
    embscale("export", studies["times"], "--out", tmp_path / "tested")
    embscale("refit", studies["times"], "--without-test", "--out", tmp_path / "refitted")
    tested, refitted = (package.load(tmp_path / name) for name in ("tested", "refitted"))
    assert not tested.artifact.is_refit
    assert "fresh" not in tested.item_ids
    np.testing.assert_array_equal(tested.artifact.trend, refitted.artifact.trend)
    np.testing.assert_allclose(tested.user_vectors, refitted.user_vectors, atol=1e-5)
    np.testing.assert_allclose(tested.embed_new_users("i3"), refitted.embed_new_users("i3"), atol=1e-5)


def test_unknown_users_get_the_trending_items_at_the_tuned_half_life(studies, embscale, tmp_path):
    def refit_and_get_first_row():
        embscale("refit", studies["times"], "--out", tmp_path)
        output = embscale("recommend", tmp_path, "--user", "nobody", "--user", "guest", "-k", 1)
        assert "unknown users who got the trending items: 2" in output
        return output.splitlines()[1].split()

    assert refit_and_get_first_row() == ["nobody", "1", "fresh", "trending"]
    (record,) = (study := Study.open(studies["times"])).read_records()
    baselines = {"trending": BaselineResult(settings={"half_life": 1e6}, test=0)}
    path = study.get_search_path(record.data.source)
    SearchState(fingerprint=record.data.fingerprint, seed=record.seed, baselines=baselines).write(path)
    assert refit_and_get_first_row()[2] == "old"
    path.unlink()


def test_a_learned_teacher_serves_new_users_from_its_file_unless_histories_are_omitted(log, studies, tmp_path):
    dataset = (
        "dataset=file",
        f"dataset.path={studies['times'].parent / 'log.csv'}",
        "dataset.split=cutoff",
        "dataset.where='quantity>0'",
    )
    student = "model=distilled", "model.teacher=learned", "model.dim=4", "protocol.dtype=int8", "logger=none"
    train_in_process(tmp_path / "study", *dataset, *SETTINGS["target"], *SETTINGS["repeats"], *student)
    (model := package.load(tmp_path / "study")).save(tmp_path / "model")
    histories = log[log["item"].isin(model.item_ids)][:200]
    expected, stored = model.embed_new_users(histories), package.load(tmp_path / "model")
    pd.testing.assert_frame_equal(stored.embed_new_users(histories), expected)
    for changes in ({"event": "buy"}, {"time": histories["time"].to_numpy()[::-1]}):
        assert not stored.embed_new_users(histories.assign(**changes)).equals(expected)
    assert len(stored.recommend_for(["i3", "i5", "i3"], k=99)) == len(model.item_ids)
    assert {"histories.npz", "new_users.npz"}.isdisjoint(stored.save(tmp_path / "model", histories=False))
    with pytest.raises(package.UserError, match="without --no-new-users and --no-histories"):
        package.load(tmp_path / "model").recommend_for("i3")


def test_the_fold_in_gets_new_users_rows_as_training_had_them(studies):
    def capture_events(name, *arguments, **keywords):
        class Spy(Regression):
            def __call__(self, histories, items, events=None):
                captured.append(events)
                return super().__call__(histories, items)

        captured, artifact = [], package.load(studies[name]).artifact
        SavedModel(replace(artifact, fold_in=replace(artifact.new_users, method=Spy()))).recommend_for(
            *arguments, **keywords
        )
        item_ids = np.zeros(len(artifact.new_users.is_trained), object)
        item_ids[artifact.new_users.is_trained] = artifact.item_ids
        return item_ids[captured[0].items].tolist(), captured[0]

    items, times = ["i5", "i3", "i5"], pd.to_datetime(["2026-02-03", "2026-02-01", "2026-02-02"])
    actual, events = capture_events("times", items)
    assert (actual, events.times, events.types, events.repeats) == (["i5", "i3"], None, None, False)
    for values in (times, times.astype(str).tolist(), [f"{time:%Y-%m-%d %H:%M:%S}" for time in times]):
        actual, events = capture_events("times", items, times=values)
        assert (actual, events.times.tolist()) == (["i3", "i5"], [time.timestamp() for time in times[1:]])
    actual, events = capture_events("repeats", items)
    assert (actual, events.repeats) == (items, True)
    assert capture_events("target", items)[1].types.tolist() == [0, 0]
    actual, events = capture_events(
        "target", pd.DataFrame({"item": items, "time": times, "event": ["buy", "view", "view"]})
    )
    assert (actual, events.types.tolist()) == (["i3", "i5", "i5"], [1, 1, 0])

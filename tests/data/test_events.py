"""The rows behind the pairs, under `dataset.repeats` and `dataset.target`, against pandas."""

import numpy as np
import pandas as pd
import pytest

from embscale.config.dataset import DatasetConfig
from embscale.config.schema import NoiseConfig
from embscale.data.describe import describe_dataset, get_validation_error
from embscale.data.later_input import load_later_dataset, read_histories
from embscale.data.merging import merge_parts
from embscale.data.noise import inject_noise
from embscale.data.stored import load_original_ids
from embscale.runtime.errors import UserError
from tests.data.support import get_row_frame, get_split_pairs, make_event_log
from tests.support import train_in_process

LOG = make_event_log(0)
PAIR = ["user", "item"]
SHORT = "trainer.max_epochs=1", "logger=none"
BUY = {"target": "event=buy"}
MODES = pytest.mark.parametrize("mode", [{}, {"repeats": True}, BUY, BUY | {"repeats": True}], ids=str)
SPLITS = pytest.mark.parametrize("split", ["random", "time", "cutoff", "leave_one_out"])


def select_expected_rows(log, target=None, repeats=False):
    rows = log.drop_duplicates([*PAIR, "timestamp", *["event"] * bool(target)]).sort_values("timestamp")
    rows = rows.assign(is_target=rows.event == "buy" if target else True)
    return rows if repeats else rows[~(rows.is_target & rows.duplicated([*PAIR, "is_target"]))]


def get_rows(data):
    rows = get_row_frame(data)
    return rows.assign(is_target=rows["type"] == 0 if "type" in rows else True)


def to_list(frame, columns=PAIR):
    return sorted(frame[columns].itertuples(index=False, name=None))


def assert_same_events(actual, expected):
    for name in ("offsets", "items", "times", "types", "repeats"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), name)


@MODES
@SPLITS
def test_parts_hold_the_expected_rows_and_pairs(read_dataset, split, mode):
    data, expected = read_dataset(LOG, split=split, **mode), select_expected_rows(LOG, **mode)
    rows, columns = get_rows(data), [*PAIR, "is_target", *["timestamp"] * (split != "random")]
    if split == "random" and not mode.get("repeats"):
        expected = expected.drop_duplicates([*PAIR, "event"] if mode else PAIR)
    assert to_list(rows, columns) == to_list(expected, columns)
    assert (data.events is None) == (split == "random" and not mode)
    assert data.stats.interactions == len(LOG.drop_duplicates(PAIR))

    evaluated = rows[rows.is_target & rows.user.isin(rows.user[rows.part == 0])]
    parts = rows[rows.part == 0], evaluated[evaluated.part == 1], evaluated[evaluated.part == 2]
    assert get_split_pairs(data) == [{*to_list(part)} for part in parts]
    assert len(data.seen) == (0 if mode.get("repeats") else (evaluated.part == 0).sum())
    assert bool(np.isin(data.test.keys, data.train.keys).any()) == bool(
        mode.get("repeats") or (mode and split != "random")
    )
    for part in ("valid", "test"):
        assert not any(np.isin(getattr(data, part).keys, mask.keys).any() for mask in data.get_masks(part))


@MODES
@pytest.mark.parametrize("split", ["time", "cutoff", "leave_one_out"])
def test_no_row_is_earlier_than_one_of_an_earlier_part(read_dataset, split, mode):
    rows = get_rows(read_dataset(make_event_log(1), split=split, **mode))
    assert rows.groupby("user").timestamp.is_monotonic_increasing.all()
    assert (rows.groupby("timestamp" if split == "cutoff" else [*PAIR, "timestamp"]).part.nunique() == 1).all()
    if split == "cutoff":
        assert rows.sort_values("timestamp").part.is_monotonic_increasing
        np.testing.assert_allclose(
            np.bincount(rows.part[rows.is_target]) / rows.is_target.sum(), [0.8, 0.1, 0.1], atol=0.03
        )


@pytest.mark.parametrize(("split", "expected"), [("time", [0, 0, 1, 1, 2, 2, 2]), ("cutoff", [0, 0, 0, 1, 1, 2, 2])])
def test_views_are_split_by_the_date_or_with_the_next_target(read_dataset, split, expected):
    events = ["view", "buy", "view", "buy", "view", "buy", "view"]
    log = pd.DataFrame(
        [(user, (user + time // 2) % 6, time, event) for user in range(6) for time, event in enumerate(events)],
        columns=[*PAIR, "timestamp", "event"],
    )
    assert (
        get_rows(read_dataset(log, split=split, **BUY)).sort_values(["user", "timestamp"]).part.tolist() == expected * 6
    )


def test_a_random_split_holds_out_a_target_with_the_other_rows_of_its_pair(read_dataset):
    rows = get_rows(read_dataset(LOG, **BUY))
    assert (rows.groupby(PAIR).part.nunique() == 1).all()
    assert rows[rows.part > 0].groupby(PAIR).is_target.any().all()
    assert not rows[rows.part > 0].is_target.all()


@MODES
def test_row_order_does_not_matter_and_settings_do(read_dataset, mode):
    data, shuffled = (read_dataset(log, split="time", **mode) for log in (LOG, LOG.sample(frac=1, random_state=0)))
    assert data.stats.fingerprint == shuffled.stats.fingerprint
    assert_same_events(data.events, shuffled.events)
    unique = LOG.drop_duplicates(PAIR)
    assert len({read_dataset(unique, split="time", **settings).stats.source for settings in ({}, mode)}) == 1 + bool(
        mode
    )


@MODES
@pytest.mark.parametrize("split", ["random", "cutoff"])
def test_merging_keeps_every_earlier_row_and_equals_a_later_input(read_dataset, split, mode):
    data = read_dataset(LOG, split=split, **mode)
    rows, merged, complete = get_rows(data), merge_parts(data, False), merge_parts(data, True)
    assert data.stats.untrained_users == (split == "cutoff")
    columns = list(rows.columns)
    assert to_list(get_rows(merged), columns) == to_list(rows.replace({"part": {1: 0}}), columns)
    assert get_split_pairs(merged) == [{*to_list(rows[rows.part < 2])}, set(), get_split_pairs(data)[2]]
    assert get_split_pairs(complete) == get_split_pairs(merge_parts(merged, True)) == [{*to_list(LOG)}, set(), set()]

    later = load_later_dataset(DatasetConfig(path="unused"), data.stats.input_schema, {}, LOG)
    assert to_list(get_rows(later), columns) == to_list(get_rows(complete), columns)
    assert np.array_equal(later.seen.keys, complete.seen.keys)
    if split == "cutoff":
        assert_same_events(later.events, complete.events)


def test_event_types_keep_their_indices_by_name(read_dataset):
    schema = read_dataset(LOG, split="cutoff", **BUY).stats.input_schema
    assert schema.event_types == ("view", "cart")
    log = pd.DataFrame({"user": 1, "item": range(6), "timestamp": 1_700_000_000 + np.arange(6)})
    log["event"] = ["cart", "cart", "buy", "novel", "view", None]
    assert load_later_dataset(DatasetConfig(path="unused"), schema, {}, log).events.types.tolist() == [2, 2, 0, 3, 1, 3]
    assert read_histories(log, schema).types.tolist() == [2, 2, 0, 3, 1, 3]
    assert read_histories(log[["item"]], schema)[-2:] == (None, None)
    with pytest.raises(UserError, match="no column event, which is the study's target column"):
        load_later_dataset(DatasetConfig(path="unused"), schema, {}, log.drop(columns="event"))


def test_held_out_rows_do_not_order_the_event_types(read_dataset):
    carts = LOG.assign(event="cart", timestamp=LOG.timestamp.max())
    assert read_dataset(pd.concat([LOG, carts]), split="cutoff", **BUY).stats.input_schema.event_types == (
        "view",
        "cart",
    )


@pytest.mark.parametrize("time_format", ["%Y-%m-%d %H:%M", "%Y%m%d%H%M", "%Y%m%d%H%M%S", "ms", "two columns"])
def test_calendar_times_are_unix_seconds_in_any_format(read_dataset, time_format):
    stamps = pd.to_datetime(LOG.timestamp // 60 * 60, unit="s")
    if time_format == "two columns":
        log = LOG[PAIR].assign(date=stamps.dt.strftime("%Y-%m-%d"), time=stamps.dt.strftime("%H:%M"))
    else:
        log = LOG[PAIR].assign(
            timestamp=LOG.timestamp // 60 * 60_000 if time_format == "ms" else stamps.dt.strftime(time_format)
        )
    data = read_dataset(log, split="cutoff")
    assert np.array_equal(data.events.times, read_dataset(LOG, split="cutoff").events.times // 60 * 60)
    for history in (log, LOG[PAIR].assign(time=stamps)):
        assert np.array_equal(read_histories(history, data.stats.input_schema).times, LOG.timestamp // 60 * 60)


@pytest.mark.parametrize(
    ("settings", "has_times", "expected"),
    [
        ({"split": "time"}, True, 1 / 4),
        ({"repeats": True}, True, 1 / 4),
        ({"split": "time", **BUY}, True, 0),
        ({}, True, None),
        ({}, False, 2 / 5),
    ],
)
def test_repeat_fraction_omits_duplicates_of_one_time(read_dataset, settings, has_times, expected):
    log = pd.DataFrame({"user": 1, "item": [1, 1, 1, 2, 3], "event": ["buy", "buy", "view", "buy", "buy"]})
    log = log.assign(timestamp=[5, 5, 6, 7, 8]) if has_times else log
    assert read_dataset(log, **settings).stats.repeat_fraction == expected


def test_without_times_every_row_is_a_repeat(read_dataset):
    assert to_list(get_rows(read_dataset(LOG[PAIR], repeats=True))) == to_list(LOG)


def test_k_core_counts_distinct_pairs(read_dataset):
    plain, repeated = (read_dataset(LOG[:200], k_core=4, repeats=repeats) for repeats in (False, True))
    assert plain.stats.interactions == repeated.stats.interactions < len(LOG[:200].drop_duplicates(PAIR))


@MODES
def test_a_predefined_split_keeps_its_parts_and_uses_times_that_agree_with_them(read_dataset, write_file, mode):
    expected = read_dataset(LOG, split="cutoff", **mode)
    parts = LOG.timestamp.map(get_rows(expected).groupby("timestamp").part.max()).to_numpy()
    for name, times in (("ordered", LOG.timestamp), ("reversed", 3_400_000_000 - LOG.timestamp)):
        for index, part in enumerate(("train", "valid", "test")):
            path = write_file(LOG.assign(timestamp=times)[parts == index].to_csv(index=False), f"{name}/{part}.csv")
        data = read_dataset(path.parent, **mode)
        assert get_split_pairs(data) == get_split_pairs(expected)
        assert (
            data.stats.input_schema.requires_time == (name == "ordered") == (data.get_rows("train").times is not None)
        )
    assert_same_events(read_dataset(path.parents[1] / "ordered", **mode).events, expected.events)


def test_a_repeat_in_a_later_file_counts_unless_it_has_the_same_time(read_dataset, write_file):
    write_file("user,item,timestamp\na,x,1\na,y,2\n", "train.csv")
    write_file("user,item,timestamp\na,z,3\n", "valid.csv")
    directory = write_file("user,item,timestamp\na,y,2\na,x,4\n", "test.csv").parent
    assert get_split_pairs(read_dataset(directory, repeats=True))[2] == {("a", "x")}


def test_filtered_views_stay_listable_and_dislikes_do_not(read_dataset):
    log = pd.DataFrame(
        [
            *[("other", item, "buy", 1, 5) for item in "abcde"],
            ("u", "a", "view", None, None),
            *[("u", "b", "view", None, None), ("u", "b", "buy", -1, 5)],
            *[("u", "c", "view", None, None), ("u", "c", "review", None, 1)],
            ("u", "d", "share", None, None),
            *[("u", "e", "buy", 1, 5), ("u", "e", "buy", -1, 5)],
        ],
        columns=[*PAIR, "event", "Quantity", "rating"],
    )
    data = read_dataset(log, where="Quantity>0 & event!=share", min_rating=3, **BUY)
    assert {item for user, item in to_list(get_rows(data)) if user == "u"} == {*"abce"}
    assert load_original_ids(data, "item").take(data.excluded.items).to_pylist() == ["b", "c"]
    assert log["item"][read_histories(log, data.stats.input_schema).is_excluded].tolist() == ["b", "c", "e"]


@pytest.mark.parametrize(("column", "target"), [("purchased", "purchased=1"), ("rating", "rating>=1")])
def test_a_target_column_is_not_a_label(read_dataset, column, target):
    data = read_dataset(LOG[PAIR].assign(**{column: (LOG.event == "buy").astype(float)}), target=target)
    assert get_split_pairs(data) == get_split_pairs(read_dataset(LOG, **BUY))


@MODES
def test_injected_noise_has_rows_and_is_not_masked(read_dataset, mode):
    data = read_dataset(make_event_log(0, 400), split="time", **mode)
    noisy = inject_noise(data, NoiseConfig(ratio=0.1, kind="uniform"), seed=1)
    assert len(noisy.events) - len(data.events) == len(noisy.train) - len(noisy.clean_train) > 0
    assert np.array_equal(noisy.events.to_pairs().keys, noisy.train.keys)
    assert np.array_equal(noisy.seen.keys, data.seen.keys)
    assert {*to_list(get_rows(noisy), ["user", "timestamp"])} == {*to_list(get_rows(data), ["user", "timestamp"])}


def test_the_description_names_targets_and_repeats(read_dataset):
    def describe_targets(**settings):
        config = DatasetConfig(path="unused", split="time", **settings)
        return "\n".join(describe_dataset(read_dataset(LOG, split="time", **settings), config)["target_description"])

    fraction = 1 - len(select_expected_rows(LOG)) / len(select_expected_rows(LOG, repeats=True))
    assert describe_targets().startswith(f"{fraction:.1%} of the rows repeat an earlier pair, and are neither")
    assert describe_targets(repeats=True).startswith("dataset.repeats=true")
    assert "tell view and cart from other events" in describe_targets(**BUY)
    assert "too few targets" in get_validation_error(read_dataset(LOG, target="item=3"))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["bpr", "svd"])
def test_models_train_on_a_log_with_targets_repeats_and_noise(tmp_path, write_file, model):
    source = "dataset=file", f"dataset.path={write_file(make_event_log(0, 400).to_csv(index=False))}"
    settings = "dataset.target=event=buy", "dataset.repeats=false,true", "dataset.split=time", "noise.ratio=0.1"
    records = train_in_process(tmp_path / "study", *source, *settings, f"model={model}", "model.dim=4", *SHORT)
    assert [record.status for record in records] == ["done", "done"]
    assert records[0].curve != records[1].curve

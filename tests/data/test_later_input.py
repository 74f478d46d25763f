"""A later log, history or list of ids is read by the study's schema, or refused with the cause."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.config.dataset import DatasetConfig
from embscale.data.cache import load_dataset
from embscale.data.later_input import load_later_dataset, read_histories, read_ids
from embscale.data.schema import InputSchema, get_input_schema
from embscale.data.stored import has_same_metadata, load_original_ids
from embscale.runtime.errors import UserError
from tests.data.support import FRAME, PAIRS, get_all_pairs

LIKES = FRAME.set_axis(["customer_id", "product", "stars", "day"], axis=1).assign(clicked=True).drop(columns="stars")
LOG = pd.concat([LIKES, LIKES.assign(product="9" + LIKES["product"], clicked=False)], ignore_index=True)
LOG["day"] = LOG["day"].dt.strftime("%d/%m/%Y")


@pytest.fixture
def read_later(write_file):
    """Read `first` with `settings`, and return a function that reads a later text or DataFrame by its schema."""

    def create_reader(first, **settings):
        config = DatasetConfig(path=str(write_file(first, "first.csv")), **settings)
        schema = InputSchema.model_validate_json(get_input_schema(load_dataset(config), config).model_dump_json())

        def read_input(later, **overrides):
            return load_later_dataset(config, schema, overrides, write_file(later) if isinstance(later, str) else later)

        return read_input

    return create_reader


@pytest.mark.parametrize(
    "later",
    [
        LOG.assign(location_id="7", liked=0, timestamp=5).to_csv(index=False),
        LOG.iloc[:, ::-1].to_csv(sep="\t"),
        pd.concat([LOG.astype({"customer_id": float}), LOG[:1].assign(customer_id=np.nan)]).to_csv(index=False),
        LOG.rename(columns={"customer_id": "user", "product": "item"}).set_index("user"),
        LOG.assign(day=pd.to_datetime(LOG["day"], dayfirst=True), clicked=LOG["clicked"] * 1.0),
    ],
    ids=["new columns", "reordered", "float ids", "literal names", "typed"],
)
def test_a_later_log_is_read_like_the_first(read_later, later):
    data = read_later(LOG.to_csv(index=False, sep=";"), split="time", sample_users=0.5, encoding="cp1252")(later)
    assert (get_all_pairs(data), len(data.train)) == (PAIRS, len(PAIRS))
    assert data.stats.latest_time == FRAME["timestamp"].max().floor("D").timestamp()


@pytest.mark.parametrize(
    ("later", "message", "overrides"),
    [
        (LOG.rename(columns={"product": "location_id"}), "no column product", {"item": "location_id"}),
        (LOG.rename(columns={"clicked": "hit"}), "no column clicked", {"rating": "hit"}),
        (LOG.rename(columns={"day": "when"}), "no column day", {"time": "when"}),
        (LOG.assign(day="12/31/2021"), "%d/%m/%Y", {"time_format": "%m/%d/%Y"}),
        (LOG.assign(customer_id="u" + LOG["customer_id"]), "ids are integers", {"user": "customer_id"}),
        (LOG.to_csv(index=False)[:-3], "contains 'Fal'", None),
        (LOG.to_csv(index=False)[:-7], "is blank in 1", {"rating": "clicked", "min_rating": 1}),
        (LOG.to_csv(index=False, header=False), "no column customer_id", None),
    ],
    ids=["item", "label", "time", "time format", "id form", "truncated label", "blank label", "header"],
)
def test_a_log_that_does_not_fit_is_refused(read_later, later, message, overrides):
    read_input = read_later(LOG.to_csv(index=False), split="time")
    with pytest.raises(UserError, match=re.escape(message)):
        read_input(later)
    assert not overrides or read_input(later, **overrides).stats.interactions == len(PAIRS)


def test_a_later_log_keeps_the_filters_and_the_scale(read_later):
    first = FRAME.assign(event="buy")
    read_input = read_later(first.to_csv(), where="event=buy", min_rating=4)
    later = pd.concat([first, first.assign(item="9", event="view")])
    assert get_all_pairs(read_input(later)) == {*map(tuple, first[first["rating"] >= 4].to_numpy()[:, :2])}
    assert get_all_pairs(read_input(later, min_rating=1)) == PAIRS
    with pytest.raises(UserError, match="no column rating"):
        read_input(later.drop(columns="rating"))
    assert get_all_pairs(read_later(FRAME.to_csv())(FRAME.assign(rating=np.arange(len(FRAME)) % 2))) == PAIRS


def test_a_log_without_a_header_keeps_its_width(read_later):
    read_input = read_later(FRAME.to_csv(header=False, index=False))
    assert get_all_pairs(read_input(FRAME.iloc[:, ::-1])) == PAIRS
    with pytest.raises(UserError, match="has 5 columns and the study's data had 4"):
        read_input(FRAME.to_csv(header=False))
    assert get_all_pairs(read_input(FRAME.to_csv(header=False), user=1, item=2, time=4)) == PAIRS


def test_the_schema_of_a_version_0_2_dataset_is_derived(write_file):
    later = LOG.assign(location_id=1)
    config = DatasetConfig(path=str(write_file(LOG.assign(customer_id=LOG["customer_id"] + ".0").to_csv())))
    data = load_dataset(config.model_copy(update={"verbatim_ids": True}))
    notes = ["data.csv: comma-separated, user = customer_id, item = product"]
    stored = dataclasses.replace(data, stats=data.stats.model_copy(update={"input_schema": None, "notes": notes}))
    assert not has_same_metadata(stored, data)
    schema = get_input_schema(stored, config)
    assert get_all_pairs(load_later_dataset(config, schema, {}, later)) == {(f"{u}.0", i) for u, i in PAIRS}
    with pytest.raises(UserError, match="no column clicked"):
        load_later_dataset(config, schema, {}, later.drop(columns="clicked"))


@given(
    rows=st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("uvwxyz"), st.integers(2, 5)), min_size=1),
    k_core=st.integers(0, 2),
)
def test_excluded_pairs_are_the_filtered_rows_of_known_items(rows, k_core):
    frame = pd.DataFrame(rows, columns=["user", "item", "rating"])
    data = load_dataset(DatasetConfig(path="x", min_rating=4, k_core=k_core), frame)
    users, items = (load_original_ids(data, role).to_pylist() for role in ("user", "item"))
    actual = set()
    if data.excluded:
        users += load_original_ids(data, "excluded_user").to_pylist()
        actual = {(users[u], items[i]) for u, i in zip(data.excluded.users, data.excluded.items, strict=True)}
    assert actual == {(user, item) for user, item, _ in rows if item in items} - get_all_pairs(data)


@pytest.fixture(scope="module")
def schema():
    return load_dataset(DatasetConfig(path="x"), LOG).stats.input_schema


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"customer_id": ["n", "m"], "product": [1.0, 2.0], "clicked": ["t", "f"]}, (["n", "m"], [True, False])),
        ({"user_id": ["n", "n"], "item": ["1.0", "2"], "rating": [0, 1], "note": 0}, (["n", "n"], [False, True])),
        ({"user": [7, 8, 9], "item": [1, 2, None]}, (["7", "8"], [True, True])),
        ({"product": [1, 2], "clicked": [0, 1]}, (None, [False, True])),
    ],
)
def test_histories_are_read_by_the_schema(schema, columns, expected):
    frame = pd.DataFrame(columns)
    for variant in (frame, frame.set_index(frame.columns[0])):
        histories = read_histories(variant, schema)
        assert (histories.items, (histories.users, histories.is_positive.tolist())) == (["1", "2"], expected)


def test_histories_apply_the_rating_filter_and_need_their_columns(schema):
    frame = pd.DataFrame({"user": "n", "item": [1, 2], "stars": [5, 1]})
    stated = InputSchema.from_config(DatasetConfig(path="x", min_rating=4))
    assert read_histories(frame, stated).is_positive.tolist() == [True, False]
    with pytest.raises(UserError, match="needs a column 'customer_id' or 'user'"):
        read_histories(frame.rename(columns={"user": "who"}), schema)
    with pytest.raises(UserError, match="neither positive nor negative"):
        read_histories(frame.assign(clicked="Fal"), schema)


@pytest.mark.parametrize(
    "content",
    [
        "7\n=8\n",
        "\ufeffuser_id\r\n7\r\n\r\n=8\r\n7.0",
        'name;Customer ID\n"two\nlines";"7"\nB; =8\n;\n',
        "7,\n=8,\n",
        "kunde\n7\n=8",
        "sep=,\nMy export\n# of Monday\nname,user\nA,7\nB,=8",
        '```\n"7\n=8\n```',
        pd.DataFrame({"customer_id": ["7", "=8", "7", None]}).to_parquet(),
    ],
    ids=range(8),
)
def test_files_of_ids(schema, write_file, content):
    assert read_ids(write_file(content), "user", schema, {"7", "=8"}) == ["7", "=8"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"7,a\n8,b", "several columns"),
        (b'user\n"7\n8"\n', "contains a newline"),
        ("7".encode("utf-16"), "not UTF-8"),
        (b'user,x\n7,"a\n8,b\n', "unclosed quote"),
    ],
)
def test_ambiguous_files_of_ids_name_the_cause(write_file, content, message):
    with pytest.raises(UserError, match=message):
        read_ids(write_file(content), "user", None, {"7", "8"})

"""The conditions of `dataset.where` and `dataset.target`: their syntax, and numbers as people save them."""

import json

import pyarrow as pa
import pytest

from embscale.config.conditions import parse_conditions
from embscale.config.dataset import DatasetConfig
from embscale.config.section import validate_settings
from embscale.data.conditions import match_condition
from embscale.data.later_input import load_later_dataset, read_histories
from embscale.runtime.errors import UserError
from tests.data.support import get_all_pairs, make_event_log

LOG = make_event_log(0, 400)


def match_values(condition, values):
    return match_condition(pa.chunked_array([values], pa.string()), parse_conditions(condition)[0]).tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Unit Price >= -1.5e1", [("Unit Price", ">=", ("-1.5e1",))]),
        ("3<2&&e != a|'b c'", [(3, "<", ("2",)), ("e", "!=", ("a", "b c"))]),
        ("genre==R&B & q>0", [("genre", "=", ("R&B",)), ("q", ">", ("0",))]),
        ("R&D=Tom & Jerry", [("R&D", "=", ("Tom & Jerry",))]),
        ("url='a?x=1&y=2' & q<=1", [("url", "=", ("a?x=1&y=2",)), ("q", "<=", ("1",))]),
        ("income=<=50K|>50", [("income", "=", ("<=50K", ">50"))]),
        ("age>18=yes", [("age>18", "=", ("yes",))]),
    ],
)
def test_conditions_are_parsed(text, expected):
    assert [condition[:3] for condition in parse_conditions(text)] == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": "Quantity"}, "the shell needs in quotes"),
        ({"where": "date>=2020-01-01"}, "compare a column with one number"),
        ({"where": "q>0|q<-5"}, "compare a column with one number"),
        ({"where": "0<q<5"}, "compare a column with one number"),
        ({"where": "=1"}, "should be COLUMN=VALUE"),
        ({"target": "event=buy & q>0"}, "should be one condition"),
    ],
)
def test_malformed_conditions_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        validate_settings(DatasetConfig, {"path": "x", **settings}, "dataset")


@pytest.mark.parametrize(
    "values",
    [
        ["-1200", "2.5", "1200", None],
        ["-1.2e3", "+2.50", "1200.0", "NA"],
        ["-1200", "2,5", "1200,00", ""],
        ["-1,200", "2.5", "1,200", " "],
        ["-1.200", "2,5", "1.200", "NULL"],
        ["($1,200.00)", "$2.50", "$1,200.00", "-"],
        ["1.200,00-", "2,50 €", "1\N{NO-BREAK SPACE}200,00 €", None],
        ["\N{MINUS SIGN}1'200", "2.5", "12,00,000", None],
    ],
)
def test_numbers_compare_in_any_spelling(values):
    expected = {"q<-5": [1, 0, 0, 0], "q<=2.5": [1, 1, 0, 0], "q>2.5": [0, 0, 1, 0], "q>=2.5": [0, 1, 1, 0]}
    assert {condition: match_values(condition, values) for condition in expected} == expected


def test_an_ambiguous_separator_is_refused_only_if_it_decides():
    assert match_values("q>0", ["-1,200", "6", "1,200"]) == [False, True, True]
    with pytest.raises(UserError, match="could mark decimals or thousands"):
        match_values("q>5", ["-1,200", "6", "1,200"])


def test_equality_ignores_case_and_the_spelling_of_whole_numbers():
    assert match_values("q!=0", ["0", "0.0", "0,00", "00", "0.5", None]) == [False] * 3 + [True] * 3
    assert match_values("q=True", ["TRUE", "true", "false", None]) == [True, True, False, False]
    assert match_values("q=payé", ["PAYE\N{COMBINING ACUTE ACCENT}", "paye"]) == [True, False]


def test_a_filter_prefers_the_exact_spelling_and_names_the_others(read_dataset):
    log = LOG.assign(event=LOG.event.mask(LOG.index % 2 == 0, LOG.event.str.upper()))
    exact, both = (read_dataset(log, where=where).stats for where in ("event=buy", "event=buy|BUY"))
    assert exact.dropped["not event=buy"] == (log.event != "buy").sum()
    assert "event=buy drops the other spellings BUY; event=buy|BUY keeps them" in exact.notes
    assert both.fingerprint == read_dataset(log, where="event=Buy").stats.fingerprint
    actual = read_dataset(log, target="event=buy", where="event!=save").stats
    assert actual.fingerprint == read_dataset(LOG[LOG.event != "save"], target="event=buy").stats.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"target": "kind=buy"}, "has no column kind.*Pass dataset.target=NAME=VALUE"),
        ({"target": "event=bought"}, "no row has event=bought; that column contains buy, cart.*Check dataset.target"),
        ({"where": "Quantity>0 & Price>0"}, "has no column Price.*Pass dataset.where="),
        ({"where": "Quantity>0 & event!=veiw"}, "no row has event=veiw.*Check dataset.where$"),
        ({"where": "Quantity>12"}, "no row has Quantity>12"),
        ({"where": "event>0"}, "compares numbers, and column event contains '"),
    ],
)
def test_conditions_that_do_not_fit_the_data_are_refused(read_dataset, settings, message):
    with pytest.raises(UserError, match=message):
        read_dataset(LOG, **settings)


def test_several_conditions_apply_to_frames_and_to_later_inputs(read_dataset):
    is_kept = LOG.Quantity.between(1, 3) & (LOG.event != "share")
    expected = {*LOG.loc[is_kept, ["user", "item"]].itertuples(index=False, name=None)}
    data = read_dataset(LOG.astype({"Quantity": "Float32"}), where=["Quantity>0", "Quantity<=3", "event!=share"])
    assert get_all_pairs(data) == expected
    later, schema = LOG[LOG.event != "share"].iloc[:, ::-1], data.stats.input_schema
    assert get_all_pairs(load_later_dataset(DatasetConfig(path="unused"), schema, {}, later)) == expected
    assert read_histories(LOG, schema).is_positive.tolist() == is_kept.tolist()


def test_conditions_pass_through_the_command_line(embscale, write_file):
    path = write_file(LOG.to_csv(index=False))
    settings = "dataset.where=Quantity>0 & event!=share", "dataset.target=event=buy|cart", "dataset.repeats=true"
    summary = json.loads(embscale("data", "dataset=file", f"dataset.path={path}", *settings, "--json"))
    assert summary["dropped"]["not Quantity>0"] == (LOG.Quantity < 0).sum()
    assert summary["dropped"]["not event!=share"] == ((LOG.Quantity > 0) & (LOG.event == "share")).sum()
    assert summary["input_schema"]["event_types"] == ["view", "save"]

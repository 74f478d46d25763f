"""A time column is recognised by its values and parsed with one format, or the reason is reported."""

import re
from datetime import UTC, datetime, timedelta, timezone

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.config.dataset import DatasetConfig
from embscale.data.describe import describe_split, get_dataset_notes
from embscale.data.settings import ReadSettings
from embscale.data.times import parse_times
from embscale.runtime.errors import UserError
from tests.data.support import FRAME, ROWS, UNIX, format_table, get_split_pairs

TIMES = [row[3] + timedelta(minutes=index % 60) for index, row in enumerate(ROWS)]
MIDNIGHTS = [time.replace(hour=0, minute=0) for time in TIMES]
LATEST = max(row[3] for row in UNIX)


def parse_texts(texts, **settings):
    return parse_times(pa.chunked_array([texts], pa.string()), ReadSettings(path="x", **settings), [])


def to_microseconds(times):
    return [time.replace(tzinfo=time.tzinfo or UTC).timestamp() * 1e6 for time in times]


@pytest.mark.parametrize(
    "time_format",
    [
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%Y-%m-%d %H:%M:%S UTC",
        "%Y/%m/%d %I:%M %p",
        "%Y年%-m月%-d日 %H:%M",
        "%a %d/%m/%Y %H:%M:%S",
        "%-m/%-d/%Y, %-I:%M:%S\u202f%p",
        "%m/%d/%y %H:%M",
        "%d.%m.%Y %H:%M:%S,%f",
        "%H:%M %d-%m-%Y",
        "%d-%b-%y %H:%M",
        "%A, %B %-d, %Y at %I:%M %p",
        "%a %b %e %H:%M:%S UTC %Y",
        "%a, %d %b %Y %H:%M:%S GMT",
        "[%d/%b/%Y:%H:%M:%S +0000]",
        "%Y%m%d %H:%M",
        "%d%m%Y%H%M",
    ],
)
def test_times_round_trip(time_format):
    texts = [time.strftime(time_format) for time in TIMES]
    times = parse_texts(texts)
    assert times.values.tolist() == to_microseconds(TIMES)
    assert times.latest == max(to_microseconds(TIMES)) / 1e6
    assert parse_texts(texts[:2], time_format=times.format).values.tolist() == to_microseconds(TIMES[:2])


@pytest.mark.parametrize("time_format", ["%d%m%Y", "%-m%d%Y", "%b %d, %Y", "%m%d%y", "%d %B %Y"])
def test_dates_round_trip(time_format):
    assert parse_texts([time.strftime(time_format) for time in MIDNIGHTS]).values.tolist() == to_microseconds(MIDNIGHTS)


@given(
    times=st.lists(st.datetimes(datetime(1990, 1, 1), datetime(2060, 1, 1)), min_size=1, max_size=5),
    offset=st.integers(-44, 56),
    time_format=st.sampled_from(["%a %b %d %Y %H:%M:%S GMT%z (Local Time)", "%d/%m/%Y %I:%M:%S %p %z"]),
)
def test_offsets_have_their_sign(times, offset, time_format):
    times = [time.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * offset))) for time in times]
    parsed = parse_texts([time.strftime(time_format) for time in times], day_first=True)
    assert parsed.values.tolist() == to_microseconds(times)


def test_the_precision_of_the_time_of_day_may_vary():
    expected = [datetime(2024, 1, 13), datetime(2024, 1, 2, 8, 5), datetime(2024, 1, 2, 8, 5, 1, 500_000)]
    times = parse_texts(["13/01/2024", "2/1/2024 8:05", "02/01/2024 08:05:01.5"])
    assert times.values.tolist() == to_microseconds(expected)


@pytest.mark.parametrize("texts", [["20240102", "20231231"], ["240102", "240103"], ["17", "3"], ["45000.5", "45001"]])
def test_numbers_in_chronological_order_stay_numbers(texts):
    assert parse_texts(texts).values.tolist() == list(map(float, texts))


@pytest.mark.parametrize(
    ("texts", "time_format", "first"),
    [
        (["24/01/02", "23/02/03"], "%y/%m/%d", datetime(2024, 1, 2)),
        (["01/02/2024 10:00", "02/01/2024 10:00"], "%d/%m/%Y", datetime(2024, 2, 1, 10)),
        (["Tue 02/01/2024", "Thu 01/02/2024"], "%d/%m/%Y", datetime(2024, 1, 2)),
        (["08052024", "05082024"], "%m%d%Y", datetime(2024, 8, 5)),
    ],
)
def test_ambiguous_dates_name_the_formats(texts, time_format, first):
    with pytest.raises(UserError, match=f"dataset.time_format={time_format}"):
        parse_texts(texts)
    assert parse_texts(texts, time_format=time_format).values[0] == to_microseconds([first])[0]


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["13/01/2024", "01/13/2024"], {}, "must have one format"),
        (["13/01/2024", "2024-01-14"], {}, "'2024-01-14' does not match"),
        (["2024-01-13", "2024-01-14 25:00"], {}, "'2024-01-14 25:00' does not match"),
        (["01/13/2024"], {"day_first": True}, "does not match the format %d/%m/%Y"),
        (["2024-01-02"], {"time_format": "%d/%m/%Y"}, "does not match"),
        (["2024-01-02"], {"time_format": "%Q"}, "not a valid strptime format"),
        (["2024-01-02"], {"time_format": "number"}, "does not match"),
    ],
)
def test_a_column_must_fit_one_format(texts, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse_texts(texts, **settings)


def test_an_explicit_format_may_include_the_time_of_day():
    assert parse_texts(["2024.02.01 10h30"], time_format="%Y.%d.%m %Hh%M").latest == 1_704_191_400


STAMPS = FRAME["timestamp"]
COLUMNS = {
    "date and time": {"date": STAMPS.dt.date, "time": STAMPS.dt.time},
    "prefixed": {"order_time": STAMPS.dt.strftime("%I:%M %p"), "order_date": STAMPS.dt.strftime("%d/%m/%Y")},
    "adjacent": {"Datum": STAMPS.dt.strftime("%d.%m.%Y"), "Zeit": STAMPS.dt.strftime("%H:%M")},
    "ts beside timestamp": {"ts": [row[3] for row in UNIX], "timestamp": STAMPS},
    "updated_at": {"updated_at": STAMPS},
    "unknown name": {"zeitpunkt": [row[3] * 10**6 for row in UNIX], "order_id": [row[3] + 9 for row in UNIX[::-1]]},
    "duration": {"time": range(len(ROWS)), "created_at": STAMPS},
    "attributes": {"dt": STAMPS, "birth": STAMPS[::-1].array, "added": STAMPS.groupby(FRAME["item"]).transform("min")},
}


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_the_time_column_is_recognised(read_dataset, write_file, name, suffix):
    frame = FRAME[["user", "item"]].assign(**COLUMNS[name])
    path = write_file(frame.to_csv(index=False) if suffix == "csv" else frame.to_parquet(), f"data.{suffix}")
    expected = get_split_pairs(read_dataset(write_file(format_table(), "clean.csv"), split="time"))
    assert get_split_pairs(read_dataset(path, split="time")) == expected
    assert (read_dataset(path).stats.has_time, read_dataset(path).stats.latest_time) == (True, LATEST)


def test_a_word_among_times_is_a_missing_time(read_dataset, write_file):
    path = write_file(format_table([(1, 1, 1, "unknown"), *ROWS]))
    assert read_dataset(path).stats.has_time
    assert read_dataset(path, split="time").stats.dropped == {"no time": 1}


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"opened": STAMPS, "closed": STAMPS[::-1].array}, "opened or closed. Pass dataset.time"),
        ({"dt": STAMPS.dt.strftime("%y/%m/%d")}, "dataset.time_format=%y/%m/%d"),
        ({"year": 2021, "month": STAMPS.dt.month, "day": STAMPS.dt.day}, "year or month or day"),
        ({"time": STAMPS.dt.time}, "a time of day with no date"),
        ({"dt": [*STAMPS[1:], "2021-13-45"]}, "'2021-13-45' does not match"),
    ],
)
def test_an_unusable_time_is_reported_by_every_split(read_dataset, write_file, columns, message):
    path = write_file(FRAME[["user", "item"]].assign(**columns).to_csv(index=False))
    stats = read_dataset(path).stats
    assert not stats.has_time
    assert message in stats.time_error
    assert any(message in note for note in get_dataset_notes(stats))
    assert "unusable" in describe_split(DatasetConfig(path="x"), stats)
    with pytest.raises(UserError, match=message):
        read_dataset(path, split="time")


def test_a_half_blank_date_column_is_not_passed_over(read_dataset, write_file):
    frame = FRAME[["user", "item"]].assign(zeitpunkt=STAMPS.where(FRAME.index % 2 == 0))
    path = write_file(frame.to_csv(index=False))
    assert "could be column zeitpunkt" in read_dataset(path).stats.time_error
    assert read_dataset(path, time="zeitpunkt").stats.has_time
    assert read_dataset(write_file(frame.assign(dt=STAMPS).to_csv(index=False), "both.csv")).stats.time_column == "dt"


def test_a_skipped_time_column_is_named(read_dataset, write_file):
    nested = pd.Series([{"$date": 1}] * len(ROWS))
    frame = FRAME[["user", "item"]].assign(release_date=STAMPS.astype(str), timestamp=nested)
    stats = read_dataset(write_file(frame.to_json(orient="records", lines=True), "data.jsonl")).stats
    assert (stats.has_time, stats.time_error) == (False, None)
    assert "not taken as the time: release_date, timestamp" in stats.notes[1]


def test_a_constant_column_is_no_time(read_dataset):
    stats = read_dataset(FRAME.assign(timestamp="2024-01-01")).stats
    assert (stats.has_time, stats.time_error) == (False, None)
    assert "same value in every row" in stats.notes[-1]


def test_a_sample_of_the_times_includes_the_last_row(read_dataset, write_file, monkeypatch):
    monkeypatch.setattr("embscale.data.row_times.TIME_SAMPLE_ROWS", 7)
    assert read_dataset(write_file(format_table(sorted(UNIX, key=lambda row: row[3])))).stats.latest_time == LATEST

"""The cache is current, private and bounded, and keeps only the columns in use."""

import os
import time

import pandas as pd
import pytest

from embscale.config.dataset import DatasetConfig
from embscale.data import cache_entries
from embscale.data.frames import stage_input
from embscale.data.later_input import load_later_dataset
from embscale.data.stored import STATS_FILE, open_dataset, save_dataset
from embscale.runtime.errors import UserError
from tests.data.support import FRAME, PAIRS, format_table, get_all_pairs

PRIVATE = FRAME.assign(email="alice@example.com").iloc[:, [4, 0, 1, 2, 3]]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBSCALE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_files(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def test_a_changed_or_corrupt_entry_is_rebuilt_and_replaces_the_old_one(read_dataset, write_file, cache):
    first = read_dataset(path := write_file("user,item\n1,2\n"))
    written = (first.directory / STATS_FILE).stat().st_mtime_ns
    assert (read_dataset(path).directory / STATS_FILE).stat().st_mtime_ns == written
    (first.directory / "item_id_bytes.npy").write_bytes(b"\x93NUM")
    assert get_all_pairs(rebuilt := read_dataset(path)) == {("1", "2")}
    assert get_all_pairs(newer := read_dataset(write_file("user,item\n1,3\n"))) == {("1", "3")}
    assert [*cache.glob("datasets/*/")] == [newer.directory]
    assert get_all_pairs(rebuilt) == {("1", "2")}


@pytest.mark.parametrize(
    ("frame", "overrides", "columns"),
    [
        (PRIVATE, [], ["user", "item", "rating", "timestamp"]),
        (PRIVATE, ["dataset.user=1", "dataset.item=2"], list(PRIVATE)),
        (PRIVATE.rename(columns={"user": "who"}), ["seed=1", "dataset.user=who"], ["who", *FRAME.columns[1:]]),
    ],
)
def test_only_used_columns_are_stored_and_only_for_their_owner(read_dataset, cache, frame, overrides, columns):
    with stage_input(frame, overrides) as path:
        stored = pd.read_parquet(path)
        assert get_all_pairs(read_dataset(path, user=len(columns) - 4)) == PAIRS
    assert list(stored) == columns
    assert "alice" not in stored.to_csv()
    assert [path for path in cache.rglob("*") if path.stat().st_mode & 0o077] == []


def test_different_frames_have_different_names(read_dataset):
    names = [read_dataset(frame).name for frame in (FRAME, PRIVATE, FRAME[1:])]
    assert names[0] == names[1] != names[2]


@pytest.mark.parametrize("error", [UserError("invalid"), SystemExit(143)])
def test_a_failure_leaves_no_file(read_dataset, write_file, cache, monkeypatch, error):
    def raise_error(*_):
        assert list_files(cache)
        raise error

    monkeypatch.setattr("embscale.data.reading.delimited.resolve_layout", raise_error)
    monkeypatch.setattr("embscale.data.reading.columnar.resolve_layout", raise_error)
    for source in (PRIVATE, write_file(PRIVATE.to_csv())):
        with pytest.raises(type(error)):
            read_dataset(source)
        assert list_files(cache) == []


def test_a_later_log_is_not_cached(read_dataset, write_file, cache):
    schema = read_dataset(FRAME).stats.input_schema
    before = list_files(cache)
    for source in (PRIVATE[1:], write_file(format_table())):
        assert load_later_dataset(DatasetConfig(path="x"), schema, {}, source).n_users == 24
    assert list_files(cache) == before


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 2), ("MAX_BYTES", 1), ("MAX_IDLE_SECONDS", 3600)])
def test_the_least_recently_used_entry_is_evicted(read_dataset, write_file, cache, monkeypatch, limit, value):
    paths = [write_file(f"user,item\n1,{night}\n", f"{night}.csv") for night in range(3)]
    for path in paths[:2]:
        os.utime(read_dataset(path).directory / "complete", (0, time.time() - 7200))
    monkeypatch.setattr(cache_entries, limit, value)
    expected = {read_dataset(path).directory for path in (paths[0], paths[2])}
    assert {*cache.glob("datasets/*/")} == expected


def test_incomplete_entries_are_removed_unless_locked(read_dataset, write_file, cache):
    abandoned = write_file("alice", "cache/frames/abandoned/data.parquet")
    with cache_entries.lock_entry(running := cache / "datasets/running"):
        running.mkdir()
        read_dataset(write_file(format_table()))
        assert (running.exists(), abandoned.exists()) == (True, False)


def test_saving_replaces_the_excluded_pairs(read_dataset, tmp_path):
    filtered, plain = read_dataset(FRAME, min_rating=2), read_dataset(FRAME[FRAME["rating"] >= 2])
    assert filtered.stats.fingerprint == plain.stats.fingerprint
    save_dataset(filtered, tmp_path)
    assert open_dataset(tmp_path).excluded.keys.tolist() == filtered.excluded.keys.tolist()
    save_dataset(plain, tmp_path)
    assert (open_dataset(tmp_path).excluded, [*tmp_path.glob("excluded*")]) == (None, [])

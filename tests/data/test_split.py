import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embscale.config.jobs import compose_jobs
from embscale.data import values
from embscale.data.cache import load_dataset
from embscale.data.dataset import Dataset
from embscale.data.sampling import draw_triples
from embscale.data.stored import load_original_ids
from embscale.runtime.csr import Pairs
from embscale.runtime.errors import UserError
from tests.support import make_random_dataset


def write_csv(path, rows, columns=("user", "item")):
    pd.DataFrame(rows, columns=columns).to_csv(path, index=False)
    return path


def get_named_pairs(data, part):
    users, items, pairs = (
        load_original_ids(data, "user").to_pylist(),
        load_original_ids(data, "item").to_pylist(),
        getattr(data, part),
    )
    return {(users[u], items[i]) for u, i in zip(pairs.users, pairs.items, strict=True)}


def test_sizes_follow_the_protocol(read_dataset, tmp_path):
    sizes = {1: (1, 0, 0), 2: (1, 0, 1), 3: (1, 1, 1), 19: (17, 1, 1), 20: (16, 2, 2), 57: (47, 5, 5)}
    path = write_csv(tmp_path / "a.csv", [(f"{n:02}", item) for n in sizes for item in range(n)] * 2)
    data = read_dataset(path)
    assert list(zip(data.train.counts, data.valid.counts, data.test.counts, strict=True)) == list(sizes.values())
    assert len(get_named_pairs(data, "train") | get_named_pairs(data, "valid") | get_named_pairs(data, "test")) == sum(
        sizes
    )
    assert read_dataset(path, split="leave_one_out").test.counts.tolist() == [0, 1, 1, 1, 1, 1]
    other = read_dataset(path, split_seed=1)
    assert get_named_pairs(other, "test") != get_named_pairs(data, "test")
    assert other.stats.source == data.stats.source
    assert other.stats.fingerprint != data.stats.fingerprint


def test_every_pair_is_as_likely_to_be_held_out(read_dataset, tmp_path):
    data = read_dataset(write_csv(tmp_path / "a.csv", [(user, item) for user in range(2000) for item in range(10)]))
    assert np.abs(np.bincount(data.test.items) - 200).max() < 50


@pytest.mark.parametrize(("split", "valid", "test"), [("time", {2, 3}, {0, 1}), ("leave_one_out", {1}, {0})])
def test_the_latest_are_held_out(read_dataset, tmp_path, split, valid, test):
    rows = [("u", item, 100 - item) for item in range(20)] + [("u", 19, 999)]  # a repeat keeps its first time
    data = read_dataset(write_csv(tmp_path / "a.csv", rows, ("user", "item", "time")), split=split)
    assert [{int(item) for _, item in get_named_pairs(data, part)} for part in ("valid", "test")] == [valid, test]


TIMED = ("user", "item", "date")


def format_day(n):
    return f"{np.datetime64('2024-01-01') + np.timedelta64(n, 'D')}"


def test_a_cutoff_has_two_dates_for_all_users(read_dataset, tmp_path):
    rows = [(str(user), str((user + n) % 25), format_day(n)) for user in range(10) for n in range(20)]
    late = [("late", "1", format_day(19)), ("0", "0", format_day(19))]  # a new user, and a repeat of a training pair
    data = read_dataset(write_csv(tmp_path / "a.csv", rows + late, TIMED), split="cutoff")
    for part, first, end in (("train", 0, 16), ("valid", 16, 18), ("test", 18, 20)):
        assert get_named_pairs(data, part) == {
            (user, item) for user, item, date in rows if format_day(first) <= date < format_day(end)
        }
    assert (data.stats.untrained_users, data.stats.evaluated_users) == (1, {"valid": 10, "test": 10})
    assert "validation starts at 2024-01-17 and test at 2024-01-19" in data.stats.notes[-1]


def test_equal_times_stay_on_one_side_of_a_cutoff(read_dataset, tmp_path):
    rows = [(user, (user + n) % 12, 1_700_000_000 + min(n, 2)) for user in range(10) for n in range(10)]
    data = read_dataset(write_csv(tmp_path / "a.csv", rows, TIMED), split="cutoff")
    assert data.stats.split == {"train": 10, "valid": 10, "test": 80}
    assert "test at 2023-11-14 22:13:22, which divides the pairs 10/10/80" in data.stats.notes[-1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lambda user, n: (user, n, format_day(n % 2)), "needs three different times"),
        (lambda user, n: (user, n, format_day(user)), "too few users to evaluate"),
        (lambda user, n: (user, n, format_day(n)), "shares no items with training"),
    ],
)
def test_a_cutoff_that_cannot_be_evaluated_is_refused(read_dataset, tmp_path, row, message):
    path = write_csv(tmp_path / "a.csv", [row(user, n) for user in range(20) for n in range(10)], TIMED)
    with pytest.raises(UserError, match=f"{message}.*dataset.split=time"):
        read_dataset(path, split="cutoff")
    assert read_dataset(path, split="time").stats.evaluated_users == {"valid": 20, "test": 20}


@pytest.mark.parametrize(
    ("header", "value", "has_time"),
    [
        *(("date", format_day(0), True), ("InvoiceDate", "12/1/2010 8:26", True), ("ts", 17, True), ("ts", "", False)),
        *(
            ("time", "10:30", False),
            ("date", "soon", False),
            ("release_date", format_day(0), False),
            ("watch_time", 9, False),
        ),
    ],
)
def test_the_stats_report_a_time_column(read_dataset, tmp_path, header, value, has_time):
    stats = read_dataset(write_csv(tmp_path / "a.csv", [(1, 2, value)], ("user", "item", header))).stats
    assert (stats.has_time, stats.has_split) == (has_time, False)


def test_a_predefined_split_is_used_as_given(read_dataset, tmp_path):
    train = [("a", str(item)) for item in range(20)] + [("b", "0")]
    write_csv(tmp_path / "train.csv", train)
    write_csv(tmp_path / "test.csv", [("a", "0"), ("a", "new"), ("b", "1"), ("cold", "1")])
    data = read_dataset(tmp_path)
    assert data.stats.has_split
    assert get_named_pairs(data, "test") == {("a", "new"), ("b", "1")}
    assert get_named_pairs(data, "train") | get_named_pairs(data, "valid") == set(train)
    assert data.valid.counts.tolist() == [2, 0, 0]
    assert data.stats.dropped == {"also in an earlier part": 1, "user has no training pair": 1}
    assert (data.stats.untrained_users, data.stats.interactions) == (1, 24)
    assert read_dataset(tmp_path, resplit=True).train.counts.tolist() == [17, 1, 1]


def test_parts_are_found_by_conventional_names(read_dataset, tmp_path):
    for item, name in enumerate(["train_data.csv", "eval.csv", "clicks.test.csv", "item_list.csv"]):
        write_csv(tmp_path / name, [("a", item)])
    assert [get_named_pairs(read_dataset(tmp_path), part) for part in ("train", "valid", "test")] == [
        {("a", n)} for n in "012"
    ]


def test_filters(read_dataset, tmp_path):
    core = [(user, item, "buy") for user in "abc" for item in "xyz"]
    chain = [("d", "x", "buy"), ("d", "w", "cart"), ("e", "w", "view")]  # d is removed only after w is
    path = write_csv(tmp_path / "a.csv", core + chain, ("user", "item", "event"))
    assert read_dataset(path, k_core=2).stats.interactions == 9
    assert read_dataset(path, where="event=buy").stats.interactions == 10
    assert read_dataset(path, where="event=cart|view").stats.items == 1
    many = write_csv(tmp_path / "b.csv", [(user, item) for user in range(100) for item in range(3)])
    sample = read_dataset(many, sample_users=0.25)
    assert (sample.n_users, sample.stats.interactions) == (25, 75)


@given(st.lists(st.text("ab é", max_size=12)))
def test_ids_are_numbered_in_the_order_of_their_bytes(texts):
    codes, ids, _ = values.encode_ids(pa.chunked_array([texts[:2], texts[2:]], pa.string()), "user")
    assert ids.to_pylist() == sorted({text.strip() for text in texts} - {""}, key=str.encode)
    assert [[*ids.to_pylist(), ""][code] for code in codes] == [text.strip() for text in texts]


@given(seed=st.integers(0, 99), density=st.sampled_from([0.1, 1.0]))
def test_an_epoch_has_each_pair_once_with_a_true_negative(seed, density):
    data = make_random_dataset(seed, 20, 5, density)
    users, positives, negatives = draw_triples(data, seed, 0) - [[0], [20], [20]]
    train = {(u, i) for u, i in zip(data.train.users, data.train.items, strict=True) if data.train.counts[u] < 5}
    assert sorted(zip(users, positives, strict=True)) == sorted(train)
    assert not train & set(zip(users, negatives, strict=True))


@pytest.mark.parametrize("item_count", [3, 7])
def test_negatives_and_order_are_uniform_and_new_each_epoch(item_count):
    train = Pairs.from_ids(np.repeat(np.arange(3000), item_count), np.tile(np.arange(item_count), 3000), 3000)
    first, second = (draw_triples(Dataset(3000, 10, train, train, train), 1, epoch) for epoch in (0, 1))
    assert np.bincount(first[2] - 3000)[item_count:] == pytest.approx(3000 * item_count / (10 - item_count), rel=0.1)
    assert abs(np.corrcoef(first[0], np.arange(3000 * item_count))[0, 1]) < 0.04
    assert (first[0] != second[0]).mean() > 0.99


def test_synthetic_data_is_skewed_and_marks_its_noise():
    data = load_dataset(compose_jobs([])[0].config.dataset)
    assert np.sort(data.popularity)[-data.n_items // 10 :].sum() > 0.2 * len(data.train)
    assert data.noisy.mean() == pytest.approx(0.1, abs=0.01)
    popularity = data.popularity[data.train.items]
    assert popularity[data.noisy].mean() < 0.8 * popularity[~data.noisy].mean()

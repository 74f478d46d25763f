"""Rows that are not interactions are dropped or refused, and unusual but valid interactions are kept."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy import sparse

from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.data.describe import get_dataset_notes, get_validation_error
from embscale.data.stored import load_original_ids
from embscale.runtime.errors import UserError
from tests.data.support import (
    FRAME,
    HEADER,
    PAIRS,
    ROWS,
    UNIX,
    build_workbook,
    format_table,
    get_all_pairs,
    get_split_pairs,
)

PIVOT = FRAME.pivot_table("rating", "user", "item")
BASKETS = FRAME.groupby("user")["item"].agg(list)
WORDS = {item: "".join(chr(97 + int(digit)) for digit in item) for item in FRAME["item"]}
LISTS = "".join(f"{user} {' '.join(items)}\n" for user, items in BASKETS.items())
MISREAD = {
    "pivot.tsv": (PIVOT.to_csv(sep="\t"), "matrix"),
    "pivot.xlsx": (build_workbook(A=PIVOT.reset_index().replace(np.nan, None).to_numpy().tolist()), "matrix"),
    "words.csv": (PIVOT.rename(columns=WORDS, index=lambda user: "u" * int(user)).to_csv(), "matrix"),
    "zeros.csv": (PIVOT.fillna(0).to_csv(), "matrix"),
    "bare.csv": (PIVOT.notna().astype(int).to_csv(header=False), "matrix"),
    "short.csv": (PIVOT[:12].fillna(0).to_csv(header=False, index=False), "matrix"),
    "plays.csv": ((PIVOT * np.arange(PIVOT.shape[1]) * 20).to_csv(header=False), "matrix"),
    "savetxt.txt": (PIVOT.fillna(0).to_csv(sep=" ", header=False, index=False, float_format="%.18e"), "matrix"),
    "nan.csv": (PIVOT.to_csv(header=False, index=False, na_rep="NaN"), "matrix"),
    "filler.csv": ((PIVOT * 3.17 - 9).fillna(99).to_csv(header=False, index=False), "matrix"),
    "pivot.parquet": (PIVOT.to_parquet(), "matrix"),
    "rating-second.csv": (format_table([(u, r, i) for u, i, r, _ in ROWS], None), "look like ratings"),
    "filtered-index.csv": (FRAME.sample(frac=0.8, random_state=0).to_csv(header=False), "counts the rows"),
    "counter-second.csv": (format_table([(row[0], n + 50, row[1]) for n, row in enumerate(ROWS)], None), "no item of"),
    "percent.csv": (format_table([(u, int(r * 20)) for u, _, r, _ in ROWS], None), "look like ratings"),
    "label-first.csv": (format_table([(int(i) % 2, u, i) for u, i in PAIRS], None), "look like labels"),
    "event-first.csv": (format_table([(["view", "buy"][int(i) % 2], u, i) for u, i in PAIRS], None), "event types"),
    "event-codes.csv": (format_table([(u, 101 + int(i) % 3, i) for u, i in PAIRS], None), "event types"),
    "word-labels.csv": (FRAME.assign(label=np.where(FRAME["rating"] > 2, "ja", "nein")).to_csv(), "where=label=VALUE"),
    "pipes.csv": (BASKETS.map("|".join).to_csv(), "contains lists"),
    "tuples.csv": (BASKETS.map(tuple).to_csv(), "contains lists"),
    "groceries.csv": (BASKETS.map(lambda items: ", ".join(map(WORDS.get, items))).to_csv(), "contains lists"),
    "by-item.csv": (FRAME.groupby("item")["user"].agg(" ".join).to_csv(), "user column .* contains lists"),
    "lists.jsonl": (BASKETS.reset_index().to_json(orient="records", lines=True), "contains lists"),
    "indented.json": (FRAME[["user", "item"]].to_json(indent=2), "orient='records'"),
}


@pytest.mark.parametrize("name", MISREAD)
def test_what_cannot_be_interactions_is_refused(read_dataset, write_file, name):
    with pytest.raises(UserError, match=MISREAD[name][1]):
        read_dataset(write_file(MISREAD[name][0], name))


_random = np.random.default_rng(0)
_users = _random.integers(60, size=3000)
LEGITIMATE = {
    "five items, repeated": (zip(_users, _random.integers(1, 6, 3000), strict=True), HEADER[:2]),
    "28 items, repeated": (zip(_users, _random.integers(28, size=3000), strict=True), None),
    "a few hits": (zip(_users, _random.zipf(2, 3000) - 1, strict=True), None),
    "nine items, once each": ({(user, user * n % 9) for user in range(60) for n in range(4)}, None),
    "a row per user": (((n, n % 40 + 20, n % 5 + 1, 978_300_000 + n) for n in range(300)), None),
    "titles": (((u, f"Good, Bad, {'and ' * (int(i) % 3)}Ugly {i}") for u, i in PAIRS), HEADER[:2]),
    "coordinates": (((u, f"30.{i}, 97.{i}") for u, i in PAIRS), HEADER[:2]),
    "0 to 10": (((u, i, int(i) % 11) for u, i in sorted(PAIRS, key=lambda pair: int(pair[1]) % 11)), HEADER[:3]),
    "all ones": (((u, i, 1, 0) for u, i in PAIRS), None),
    "another flag": (((u, i, int(i) % 2) for u, i in PAIRS), (*HEADER[:2], "is_mobile")),
    "a flag on the click": (((u, i, int(i) % 2) for u, i in PAIRS), (*HEADER[:2], "click_is_mobile")),
    "thousands": (((u, i) for u in ("1", "1.000", "1.001") for i in "abc"), HEADER[:2]),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_unusual_interactions_are_read(read_dataset, write_file, name):
    rows = list(LEGITIMATE[name][0])
    assert get_all_pairs(read_dataset(write_file(format_table(rows, LEGITIMATE[name][1])))) == {
        (str(row[0]), str(row[1])) for row in rows
    }


def test_a_test_part_must_share_items_with_training(read_dataset, write_file):
    write_file(format_table(), "train.csv")
    directory = write_file(format_table([(u, f"i{i}") for u, i in PAIRS], HEADER[:2]), "test.csv").parent
    with pytest.raises(UserError, match=r"test part .* shares no items with training.*dataset.resplit=true"):
        read_dataset(directory)
    assert read_dataset(directory, resplit=True).stats.interactions == 2 * len(PAIRS)


def test_parts_in_different_formats_are_refused(read_dataset, write_file):
    write_file(format_table(UNIX, None, " "), "train.txt")
    with pytest.raises(UserError, match="Save both alike"):
        read_dataset(write_file(LISTS, "test.txt").parent)


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("column", "yes", "no"),
    [("label", 1, 0), ("rating", 1.0, -1.0), ("is_click", True, False), ("Liked", "yes", "no"), ("CtrLabel", 1, 0)],
)
def test_negative_labels_are_dropped_and_counted(read_dataset, write_file, name, column, yes, no):
    rows = [(u, i, yes) for u, i in sorted(PAIRS)] * 4 + [(u, f"9{i}", no) for u, i in PAIRS]  # past the sampled rows
    frame = pd.DataFrame(rows, columns=["user", "item", column])
    content = {"a.csv": frame.to_csv(), "a.jsonl": frame.to_json(orient="records", lines=True)}.get(name)
    data = read_dataset(path := write_file(content or frame.to_parquet(), name))
    assert get_all_pairs(data) == PAIRS
    assert data.stats.dropped[f"labelled negative in column {column}"] == len(PAIRS)
    assert read_dataset(path, min_rating=-1).stats.interactions == 2 * len(PAIRS)


@pytest.mark.parametrize(
    ("positive", "negative"), [("1.000", "0.000"), ("1.0e+00", "0E-9"), ("t", "f"), ("Y", "N"), ("3", "-2.5")]
)
def test_labels_are_compared_as_values(read_dataset, write_file, positive, negative):
    rows = [(u, i, positive) for u, i in PAIRS] * 3 + [(u, f"9{i}", negative) for u, i in PAIRS]
    for name in ("weight", "clicked"):
        assert get_all_pairs(read_dataset(write_file(format_table(rows, ("user", "item", name))))) == PAIRS
    with pytest.raises(UserError, match=r"dataset.rating=2 with dataset.min_rating=1"):
        read_dataset(path := write_file(format_table(rows[::-1], None)))
    assert get_all_pairs(read_dataset(path, min_rating=1)) == PAIRS


@pytest.mark.parametrize(("stray", "count"), [("2", 1), ("0.5", 1), ("maybe", 50), ("2", 100)])
def test_a_third_label_value_is_refused(read_dataset, write_file, stray, count):
    rows = [(1, 1, stray)] * count + [(u, i, int(i) % 2) for u, i in PAIRS]
    with pytest.raises(UserError, match=f"contains '{stray}', which is neither positive nor negative"):
        read_dataset(write_file(format_table(rows, ("user", "item", "label"))))


def test_decimal_ids_are_integers(read_dataset, write_file):
    users = pa.array([Decimal(0), Decimal(10)], pa.decimal128(38, 9))
    path = write_file(b"", "data.parquet")
    pyarrow.parquet.write_table(pa.table({"user": users, "item": [1, 2]}), path)
    assert get_all_pairs(read_dataset(path)) == {("0", "1"), ("10", "2")}


def test_which_column_is_the_label(read_dataset, write_file):
    rows = [("a", "w", 1, 1), ("a", "x", 1, 0), ("a", "y", 1, 0), ("a", "z", 0, 0)]
    path = write_file(format_table(rows, ("user", "item", "click", "like")))
    with pytest.raises(UserError, match=r"column click and like.*dataset.rating=click"):
        read_dataset(path)
    assert [read_dataset(path, **choice).n_items for choice in ({"rating": "like"}, {"where": "like=0"})] == [1, 3]
    path = write_file(format_table([row[:3] for row in rows], ("user", "item", "gekauft")))
    assert "not taken as a label: gekauft" in read_dataset(path).stats.notes[-1]
    assert read_dataset(path, rating="gekauft").n_items == 3


@pytest.mark.parametrize(("column", "no"), [("value", 0), ("sentiment", -1)])
def test_an_ambiguous_label_requires_a_setting(read_dataset, write_file, column, no):
    path = write_file(format_table([("a", "x", 1), ("a", "y", no)], ("user", "item", column)))
    with pytest.raises(UserError, match=f"dataset.rating={column} with dataset.min_rating=1"):
        read_dataset(path)
    assert [read_dataset(path, rating=column, min_rating=least).n_items for least in (1, -1)] == [1, 2]


def test_labels_across_parts(read_dataset, write_file):
    directory = write_file("user,item,rating\na,x,0\na,y,1\n", "test.csv").parent
    for train, tested in (("user,item\na,w\n", 1), ("user,item,rating\na,w,7\n", 2)):
        write_file(train, "train.csv")
        assert len(read_dataset(directory).test) == tested


def test_only_a_matrixs_filled_cells_are_interactions(read_dataset):
    cells = PIVOT.to_numpy()
    filled = {(str(u), str(i)) for u, i in np.argwhere(cells > 0)}
    assert get_all_pairs(read_dataset(sparse.csr_array(cells))) == filled
    assert get_all_pairs(read_dataset(sparse.csr_array(np.where(cells > 0, 1, -1)))) == filled
    for frame in (pd.DataFrame(cells), PIVOT):
        with pytest.raises(UserError, match="user-by-item matrix"):
            read_dataset(frame)
    melted = PIVOT.reset_index().melt("user", value_name="rating")
    assert "dataset.min_rating" in get_validation_error(read_dataset(melted))
    assert get_all_pairs(read_dataset(melted, min_rating=1)) == PAIRS
    assert get_all_pairs(read_dataset(pd.DataFrame(ROWS))) == PAIRS


@pytest.mark.parametrize("marker", ["NA", "NULL", "\\N", "nan", "None", "#N/A", "<NA>"])
@pytest.mark.parametrize(("prefix", "guests", "missing"), [("", 1, True), ("u", 100, True), ("u", 12, False)])
def test_missing_ids(read_dataset, write_file, marker, prefix, guests, missing):
    known = {(prefix + user, item) for user, item in PAIRS}
    path = write_file(format_table([*known, *((marker, 100 + n % 60) for n in range(guests))], HEADER[:2]))
    data = read_dataset(path)
    assert (marker not in load_original_ids(data, "user").to_pylist()) == missing
    assert data.stats.dropped.get("no user or no item", 0) == guests * missing
    assert marker in load_original_ids(read_dataset(path, verbatim_ids=True), "user").to_pylist()


def test_a_missing_id_in_the_first_row_is_no_header(read_dataset, write_file):
    data = read_dataset(write_file(format_table([("NA", 100), *PAIRS], None)))
    assert (get_all_pairs(data), data.stats.dropped) == (PAIRS, {"no user or no item": 1})


@pytest.mark.parametrize("zeros", [".0", ".000"])
def test_whole_numbers_spelled_as_floats(read_dataset, write_file, zeros):
    path = write_file(format_table([(u, i + zeros if int(u) % 2 else i) for u, i in PAIRS], HEADER[:2]))
    assert get_all_pairs(read_dataset(path)) == PAIRS
    assert read_dataset(path, verbatim_ids=True).n_items > read_dataset(path).n_items
    path = write_file(format_table(floats := {(u, i + zeros) for u, i in PAIRS}, HEADER[:2]))
    assert (get_all_pairs(read_dataset(path)), get_all_pairs(read_dataset(path, verbatim_ids=True))) == (PAIRS, floats)


@pytest.mark.parametrize("split", ["time", "cutoff"])
def test_times_in_mixed_units(read_dataset, write_file, split):
    clean = get_split_pairs(read_dataset(write_file(format_table(UNIX)), split=split))
    mixed = read_dataset(
        write_file(format_table([(u, i, r, t * 1000 ** (int(i) % 4)) for u, i, r, t in UNIX])), split=split
    )
    assert get_split_pairs(mixed) == clean
    assert any("converted to seconds" in line for line in get_dataset_notes(mixed.stats))
    with pytest.raises(UserError, match="different units"):
        read_dataset(write_file(format_table([*UNIX, (1, 2, 3, 20210301)])), split=split)


def test_elapsed_times_are_not_taken_for_mixed_units(read_dataset, write_file):
    data = read_dataset(
        write_file(format_table([("u", n, 2**n) for n in range(41)], ("user", "item", "time"))), split="leave_one_out"
    )
    assert get_split_pairs(data)[1:] == [{("u", "39")}, {("u", "40")}]


@pytest.mark.parametrize(
    ("name", "content", "settings"),
    [
        *(("a.csv", format_table(), {key: "nosuch"}) for key in ("time", "rating", "member")),
        ("a.csv", format_table(header=None), {"time": 9}),
        ("a.csv", format_table(PAIRS, HEADER[:2]), {"day_first": True}),
        ("a.csv", format_table(PAIRS, HEADER[:2]), {"split": "cutoff"}),
        ("a.csv", format_table(), {"split": "cutoff", "split_seed": 1}),
        ("a.xlsx", build_workbook(A=[HEADER, *ROWS]), {"member": "nosuch"}),
        ("a.xlsx", build_workbook(A=[HEADER, *ROWS]), {"separator": "comma"}),
        *(("a.txt", LISTS, {key: 2}) for key in ("user", "item", "time", "rating", "min_rating")),
        ("a.parquet", FRAME.to_parquet(), {"format": "adjacency"}),
        ("a.parquet", FRAME.to_parquet(), {"encoding": "cp1252"}),
        ("a.jsonl", '{"user": 1, "item": 2}', {"header": False}),
    ],
    ids=lambda value: str(value) if len(value) < 20 else "",
)
def test_a_setting_that_cannot_apply_is_refused(read_dataset, write_file, name, content, settings):
    assert get_all_pairs(read_dataset(write_file(content, name))) in (PAIRS, {("1", "2")})
    with pytest.raises(UserError, match=rf"dataset\.({[*settings][-1]}|time)"):
        read_dataset(write_file(content, name), **settings)


@pytest.mark.parametrize(
    "setting",
    ["time=x", "user=0", "member=x", "split=cutoff", "min_rating=1", "header=false", "quotes=false", "resplit=true"],
)
def test_the_synthetic_dataset_refuses_settings_for_files(setting):
    with pytest.raises(UserError, match=f"synthetic dataset .* dataset.{setting}"):
        load_dataset(compose_jobs([f"dataset.{setting}"])[0].config.dataset)


def test_columns_may_be_named_under_a_random_split(read_dataset, write_file):
    path = write_file(format_table(header=("user", "item", "note", "when")))
    named = read_dataset(path, time="when", day_first=True, rating="note").stats
    assert (named.fingerprint, named.has_time) == (read_dataset(path).stats.fingerprint, True)

"""However a file was saved, it gives the data of the clean one, or a message that names the cause."""

import bz2
import csv
import gzip
import json
import random
import re

import pandas as pd
import pytest

from embscale.data.stored import load_original_ids
from embscale.runtime.errors import UserError
from tests.data.support import FRAME, HEADER, ROWS, UNIX, build_workbook, build_zip, format_table, get_split_pairs


def format_json_lines(kind):
    rows = (
        {"overall": r, "asin": kind(i), "text": '"asin": 1', "reviewerID": kind(u), "date": str(t)}
        for u, i, r, t in ROWS
    )
    return "\n".join(map(json.dumps, rows))


FORMS = {
    "semicolons.csv": format_table([(u, i, str(r).replace(".", ","), t) for u, i, r, t in ROWS], separator=";"),
    "tabs.tsv": format_table(separator="\t"),
    "pipes.txt": format_table(separator="|"),
    "spaces.txt": format_table(UNIX, separator=" "),
    "aligned.txt": format_table(UNIX, None, " ").replace(" ", "   "),
    "colons.dat": format_table(UNIX, None, "\t").replace("\t", "::"),
    "bare.csv": format_table(header=None),
    "recbole.inter": format_table(UNIX, ("user_id:token", "item_id:token", "rating:float", "timestamp:float"), "\t"),
    "reordered.csv": format_table(
        [(t, "x", i, r, u) for u, i, r, t in ROWS], ("Date", "title", "Movie ID", "Stars", "User-ID")
    ),
    "indexed.csv": FRAME.to_csv(),
    "windows.csv": "\ufeff" + format_table().replace("\n", "\r\n"),
    "mac.csv": format_table().replace("\n", "\r"),
    "titled.csv": "Clicks by user, item and day\nsep=,\n,,,\n\n" + format_table(),
    "commented.tsv": "# exported\tyesterday\nOur clicks\n" + format_table(header=None, separator="\t"),
    "gaps.csv": format_table().replace("\n", "\n\n,,,\n  \n", 40).rstrip(),
    "quoted.csv": format_table(quoting=csv.QUOTE_ALL),
    "padded.csv": format_table().replace(",", " ,\u00a0 "),
    "padded-quotes.csv": format_table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "trailing.csv": format_table().replace("\n", ",\n").replace(",\n", "\n", 1),
    "reviews.csv": format_table([(*row, 'a "b",\nc') for row in ROWS], (*HEADER, "review")),
    "shuffled.csv": format_table(random.Random(0).sample(ROWS, len(ROWS))),
    "totals.csv": format_table([["---"] * 4, *ROWS, ("Total", 1, 2, "")]),
    "r.csv": format_table([(n, *row) for n, row in enumerate(ROWS, 1)]),
    "joined.csv": format_table(ROWS[:50]) + format_table(ROWS[40:]),
    "european.csv": format_table([(u, i, r, t.strftime("%d.%m.%Y %H:%M")) for u, i, r, t in ROWS]),
    "american.csv": format_table([(u, i, r, t.strftime("%m/%d/%y %I:%M %p")) for u, i, r, t in ROWS]),
    "worded.csv": format_table([(u, i, r, t.strftime("%d %b %Y %H:%M")) for u, i, r, t in ROWS]),
    "latin.csv": format_table([(*row, "café") for row in ROWS], (*HEADER, "où")).encode("cp1252"),
    "text.jsonl": format_json_lines(str),
    "numbers.json": format_json_lines(int),
    "array.json": "[\n" + format_json_lines(int).replace("\n", ",\n") + "]",
    "python.jsonl": format_json_lines(str).replace("{", '{"price": NaN, '),
    "data.parquet": FRAME.to_parquet(),
    "floats.parquet": FRAME.astype({"user": float, "item": "category"}).to_parquet(),
    "data.xlsx": build_workbook(
        About=[["Notes"]], Data=[["Clicks"], [], HEADER, *((int(u), i, r, t) for u, i, r, t in ROWS)]
    ),
    "data.csv.gz": gzip.compress(format_table().encode()),
    "data.json.bz2": bz2.compress(format_json_lines(int).encode()),
    "data.zip": build_zip(**{"in/data.csv": format_table(), "README.txt": "hello", "__MACOSX/in/._data.csv": "x"}),
}


@pytest.fixture(scope="module", params=[{}, {"min_rating": 2.5, "split": "time"}], ids=["plain", "filtered"])
def clean_split(request, read_dataset):
    """The settings, and the split that they give the clean table."""
    split, min_rating = get_split_pairs(read_dataset(FRAME, **request.param)), request.param.get("min_rating", 0)
    assert set.union(*split) == {(u, i) for u, i, rating, _ in ROWS if rating >= min_rating}
    return request.param, split


@pytest.mark.parametrize("name", FORMS)
def test_forms_of_one_table(read_dataset, write_file, clean_split, name):
    settings, expected = clean_split
    assert get_split_pairs(read_dataset(write_file(FORMS[name], name), **settings)) == expected


@pytest.mark.parametrize(
    "layout", [(" ", " ", 0), ("\t", "\t", 0), (",", ",", 0), (",", ",", 20), ("\t", " ", 0), (": ", ", ", 0)]
)
def test_adjacency_lists(read_dataset, write_file, layout):
    first, between, padded_to = layout
    lines = [
        user + first + between.join([*items["item"], *[""] * (padded_to - len(items))])
        for user, items in FRAME.groupby("user")
    ]
    lists = write_file("\r\n".join([*lines, f"99{first}", ""]), "lists.txt")
    assert read_dataset(lists).stats.fingerprint == read_dataset(write_file(format_table())).stats.fingerprint


@pytest.mark.parametrize("name", ["ids.csv", "ids.jsonl", "ids.parquet"])
def test_ids_are_text(read_dataset, write_file, name):
    ids = [
        "007",
        "7",
        "7.10",
        "7.1",
        "NA",
        "null",
        "1234567890123456789",
        "1234567890123456788",
        "Zoë",
        "用户",
        "a, b",
        '5" disk',
    ]
    frame = pd.DataFrame([(user, item) for user in ids for item in ids[:5]], columns=["user", "item"])
    content = {"csv": frame.to_csv(index=False), "parquet": frame.to_parquet()}.get(name[4:])
    lines = re.sub(r'"(\d{19})"', r"\1", frame.to_json(orient="records", lines=True))
    assert load_original_ids(read_dataset(write_file(content or lines, name)), "user").to_pylist() == sorted(ids)


@pytest.mark.parametrize("title", ["", "Our users and their films\n"])
def test_the_first_lines_of_a_short_list_are_not_titles(read_dataset, write_file, title):
    assert read_dataset(write_file(f"{title}1 2 3\n2 5\n3 4 5 6\n", "lists.txt")).stats.interactions == 6


def test_files_that_are_parsed_in_many_blocks(read_dataset, write_file, monkeypatch):
    expected = get_split_pairs(read_dataset(write_file(format_table(), "clean.csv")))
    monkeypatch.setattr("embscale.data.reading.delimited.MAX_LINE", 128)
    lists = "\n".join(" ".join([user, *items["item"]]) for user, items in FRAME.groupby("user"))
    for text in (lists, FORMS["reviews.csv"], FORMS["gaps.csv"], FORMS["aligned.txt"]):
        assert get_split_pairs(read_dataset(write_file(text))) == expected


def test_other_encodings(read_dataset, write_file):
    text = format_table([("René", "1"), ("Renè", "1")], ("user", "item"))
    assert read_dataset(write_file(text.encode("cp1252"))).n_users == 2
    for encoding in ("cp1252", "utf-16"):
        data = read_dataset(write_file(text.encode(encoding)), encoding=encoding)
        assert load_original_ids(data, "user").to_pylist() == ["Renè", "René"]


def test_dropped_rows_are_counted(read_dataset, write_file):
    stats = read_dataset(
        write_file("user,item,rating\na,x,5\na,x,4\n,y,5\nb,,5\nc\nb,y,1\nb,z,\n,,\n"), min_rating=2
    ).stats
    assert stats.dropped == {"no user or no item": 3, "no rating": 1, "rated below 2": 1, "repeated pair": 1}
    assert (stats.rows, stats.interactions, stats.users) == (7, 1, 1)


def test_columns_taken_by_position_are_reported(read_dataset, write_file):
    data = read_dataset(write_file("alice,apple\nbob,pear\n"))
    assert data.n_users == 2
    assert "user = column 0 (alice, ...), item = column 1 (apple, ...)" in data.stats.notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message", "remediation"),
    [
        ("empty.csv", "\n\n", "is empty", None),
        ("empty.xlsx", "", "is empty", None),
        ("header.csv", "user,item\n", "a header but no rows", None),
        ("one.csv", "user\n1\n2\n3\n", "a single column", None),
        ("photo.csv", bytes(range(256)) * 9, "dataset.encoding", None),
        ("wide.txt", format_table().encode("utf-16"), "dataset.encoding", {"encoding": "utf-16"}),
        ("names.csv", "a,b,c\n1,2,3\n4,5,6\n", "columns are a, b, c. Pass dataset.user=NAME", {"user": "a", "item": 1}),
        (
            "two.csv",
            "user,item_id,product_id\n1,2,3\n",
            "item_id or product_id. Pass dataset.item",
            {"item": "item_id"},
        ),
        ("visits.tsv", "1\t2010-10-19T23:55:27Z\t5\n1\t2010-10-18T22:17:43Z\t6\n", "contains dates", {"item": 2}),
        ("days.csv", "1,20240301,5\n1,20240302,6\n", "contains dates", {"item": 2}),
        ("stats.csv", "account_id,user,item\n1,2,3\n", "account_id or user. Pass dataset.user", {"user": "user"}),
        ("shop.csv", "user,location,product_name\n1,2,3\n", "location or product_name", {"item": 2}),
        ("default.csv", "V1,V2\nu1,i1\nu2,i2\n", "columns are V1, V2", {"user": "V1", "item": "V2"}),
        ("stray.csv", 'user,item\n1,"Weird\n2,x\n3,12"\n', "contains a newline", {"quotes": False}),
        ("triples.txt", "1 5 1\n2 6 1\n3 7 1\n", "dataset.format=adjacency", {"format": "table"}),
        ("comma.csv", "user,item\n1,2\nSmith, J,3\n", "in quotes", None),
        (
            "quote.tsv",
            'user\titem\tt\n1\t2\t"Weird\n1\t3\tx\n2\t3\ty\n',
            "line 2 of quote.tsv opens a quote",
            {"quotes": False},
        ),
        ("excel.csv", "user,item\n1.23457E+18,2\n", "rounded by a spreadsheet", None),
        ("long.xlsx", build_workbook(A=[HEADER[:2], [1234567890123456789, 2]]), "rounded by a spreadsheet", None),
        ("floats.parquet", pd.DataFrame({"user": [2.0**60], "item": [1]}).to_parquet(), "store them as text", None),
        (
            "sheets.xlsx",
            build_workbook(A=[HEADER[:2], [1, 2]], B=[HEADER[:2], [1, 3]]),
            "dataset.member=SHEET",
            {"member": "B"},
        ),
        ("many.zip", build_zip(a="1,2\n", b="3,4\n"), "dataset.member=FILE", {"member": "b"}),
        ("cut.csv.gz", gzip.compress(format_table().encode())[:-40], "damaged", None),
        ("cut.parquet", FRAME.to_parquet()[:-40], "damaged", None),
        ("cut.xlsx", build_workbook(A=[HEADER])[:-40], "damaged", None),
        ("comma.jsonl", '{"user": 1, "item": 2,}', "line 1 of comma.jsonl is not a JSON object", None),
    ],
    ids=lambda value: value if isinstance(value, str) and re.fullmatch(r"\w+\.[\w.]+", value) else "",
)
def test_ambiguous_files_name_the_remediation(read_dataset, write_file, name, content, message, remediation):
    with pytest.raises(UserError, match=re.escape(message)):
        read_dataset(write_file(content, name))
    assert remediation is None or read_dataset(write_file(content, name), **remediation).stats.interactions


@pytest.mark.parametrize(
    ("value", "settings", "message"),
    [
        ("10:30:00", {"split": "time", "time": "x"}, "a time of day with no date"),
        ("", {"split": "time", "time": "x"}, "the time column is empty"),
        ("1", {"encoding": "utf-16"}, "dataset.encoding"),
        ("soon", {"split": "time", "time": "x"}, "only values such as 'soon'"),
        ("1", {"split": "time"}, "has no time column"),
        ('"1,234"', {"min_rating": 1, "rating": "x"}, "decimals or thousands"),
        ("good", {"min_rating": 1, "rating": "x"}, "'good' is not a number"),
        ("view", {"where": "x=buy"}, "that column contains view"),
    ],
)
def test_invalid_values(read_dataset, write_file, value, settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read_dataset(write_file(f"user,item,x\n1,2,{value}\n"), **settings)


def test_files_above_the_limits_are_refused_unread(read_dataset, write_file):
    for size, message in ((33 * 2**30, "limit of 32 GiB"), (30 * 2**30, "limit of 200,000,000 rows")):
        with (path := write_file("1,2\n" * 50_000)).open("r+b") as file:
            file.truncate(size)  # a sparse file, which takes no disk space
        with pytest.raises(UserError, match=message):
            read_dataset(path)
    path.unlink()

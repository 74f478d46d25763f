"""Input that exceeds a limit is refused with its cause, and leaves nothing in the cache."""

import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from embscale.data.stored import load_original_ids
from embscale.runtime.errors import UserError
from tests.data.support import ROWS, format_table, get_split_pairs


def build_repeated_id_file(length, rows, write=pyarrow.parquet.write_table, **options):
    ids, file = pa.DictionaryArray.from_arrays(np.zeros(rows, np.int32), ["x" * length]), pa.BufferOutputStream()
    write(pa.table({"user": ids, "item": ids}), file, compression="zstd", **options)
    return file.getvalue().to_pybytes()


def build_truncated_gzip(text):
    """Return a gzip of 40 GiB, truncated so that reading it all would fail for another reason."""
    return (gzip.compress(text * (2**24 // len(text))) * 2560)[:-9]


def build_oversized_zip(name, size):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
        archive.getinfo(name).file_size = size
    return content.getvalue()


ROW = '{"user": 1, "item": 2}\n'
CASES = {
    "zeros.csv.gz": (lambda: build_truncated_gzip(b"\0"), "zero bytes"),
    "line.csv.gz": (lambda: build_truncated_gzip(b"1,"), "limit of 16 MiB in a line"),
    "late.csv": (lambda: "1,2\n" * 10**6 + "1," + "x" * 2**24 + "\n1,2\n", "limit of 16 MiB in a line"),
    "long.parquet": (lambda: build_repeated_id_file(10**6, 10**4, store_schema=False), "limit of 1,000 times"),
    "long.feather": (
        lambda: build_repeated_id_file(10**6, 10**4, pyarrow.feather.write_feather),
        "limit of 1,000 times",
    ),
    "long.xlsx": (lambda: build_oversized_zip("xl/workbook.xml", 2**30), "limit of 1,000 times"),
    "long.zip": (lambda: build_oversized_zip("a.csv", 2**36), "limit of 32 GiB"),
    "late.jsonl": (lambda: ROW * 20_000 + ROW[:-2] + ', "x":' + "[" * 5000 + "]" * 5000 + "}", "nested too deeply"),
    "wide.csv": (lambda: "user,item" + ",c" * 200_000 + ("\n1,2" + ",0" * 200_000) * 2, "limit of 100,000 columns"),
    "deep.json": (lambda: "[" * 10**6 + "]" * 10**6, "nested too deeply"),
    "deep.jsonl": (lambda: '{"user":' + "[" * 400_000 + "]" * 400_000 + "}", "nested too deeply"),
}


@pytest.mark.parametrize("name", CASES)
def test_limits(read_dataset, write_file, tmp_path, monkeypatch, name):
    monkeypatch.setenv("EMBSCALE_CACHE", str(tmp_path / "cache"))
    content, message = CASES[name]
    with pytest.raises(UserError, match=message):
        read_dataset(write_file(content(), name))
    assert [path.name for path in (tmp_path / "cache").rglob("*")] == ["datasets"]


@pytest.mark.parametrize(
    "settings", [{"split": "time", "min_rating": 2}, {"k_core": 2, "min_rating": 2, "sample_users": 0.9}]
)
def test_64_bit_offsets_give_the_same_dataset(read_dataset, write_file, monkeypatch, settings):
    """Text above 2 GiB takes this path. A lower threshold reaches it with a small file."""
    content = format_table([(f"{u}.0", f" {i}", r, t.strftime("%d/%m/%Y %I:%M %p")) for u, i, r, t in ROWS])
    expected = read_dataset(write_file(content), **settings)
    monkeypatch.setattr("embscale.data.values.MAX_STRING_BYTES", 0)
    actual = read_dataset(write_file(content, "large.csv"), **settings)
    assert load_original_ids(actual, "user").type == pa.large_string()
    assert get_split_pairs(actual) == get_split_pairs(expected)
    assert actual.excluded.keys.tolist() == expected.excluded.keys.tolist()


def test_one_user_may_list_more_items_than_a_table_has_columns(read_dataset, write_file):
    path = write_file("".join(f"u{user} {' '.join(map(str, range(user, 120_000)))}\n" for user in range(2)))
    assert read_dataset(path, format="adjacency").n_items == 120_000

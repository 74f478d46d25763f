"""Binary formats, archives, directories of part files and predefined splits."""

import gzip
import io
import pickle
import tarfile
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from scipy import io as matrix_market
from scipy import sparse

from embscale.runtime.errors import UserError
from tests.data.support import (
    FRAME,
    HEADER,
    PAIRS,
    ROWS,
    build_workbook,
    build_zip,
    format_table,
    get_all_pairs,
    get_split_pairs,
)

TABLE = pa.table(FRAME)


def capture_bytes(write):
    write(content := io.BytesIO())
    return content.getvalue()


def build_parquet(columns=TABLE, **options):
    return capture_bytes(lambda file: pyarrow.parquet.write_table(pa.table(columns), file, **options))


def build_tar(mode, **members):
    def write_archive(file):
        with tarfile.open(fileobj=file, mode=f"w:{mode}") as archive:
            for name, text in members.items():
                (info := tarfile.TarInfo(name)).size = len(text)
                archive.addfile(info, io.BytesIO(text.encode()))

    return capture_bytes(write_archive)


FORMATS = {
    "feather": capture_bytes(FRAME.astype({"item": "category"}).assign(band=pd.Interval(0, 1)).to_feather),
    "parquet": build_parquet(use_dictionary=False, column_encoding={"user": "DELTA_BYTE_ARRAY"}, row_group_size=50),
    "binary.parquet": build_parquet(TABLE.set_column(0, "user.id", TABLE["user"].cast(pa.binary()))),
    "nested.parquet": build_parquet(TABLE.append_column("tags", pa.array([[1]] * len(ROWS)))),
    "csv.gz": gzip.compress(format_table(header=None, separator="\x01").encode()),
    "tgz": build_tar("gz", **{"./in/data.csv": format_table(), "./in/README": "hello"}),
    "tar.xz": build_tar("xz", **{"../data.csv": format_table()}),
    "xlsx": build_workbook(A=[HEADER, *ROWS]),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_formats_with_and_without_their_suffix(read_dataset, write_file, suffix):
    clean = get_split_pairs(read_dataset(write_file(format_table(), "clean.csv"), split="time"))
    for name in (f"data.{suffix}", "000000000000"):
        assert get_split_pairs(read_dataset(write_file(FORMATS[suffix], name), split="time")) == clean


def test_binary_ids(read_dataset, write_file):
    ids = [uuid.UUID(int=n * 7**44) for n in range(3)]
    columns = {
        "user": pa.array([identifier.bytes for identifier in ids], pa.binary(16)),
        "item": [b"\xff\x01", b"\0", None],
    }
    assert get_all_pairs(read_dataset(write_file(build_parquet(columns), "a.parquet"))) == {
        (str(ids[0]), "ff01"),
        (str(ids[1]), "00"),
    }
    assert read_dataset(pa.table(columns).to_pandas()).stats.interactions == 2


def test_matrices_keep_their_numbering(read_dataset, write_file):
    matrix = sparse.coo_array(([5.0, 0.0, np.nan, 2.0], ([0, 0, 1, 2], [1, 2, 0, 1])))
    mtx = gzip.compress(capture_bytes(lambda file: matrix_market.mmwrite(file, matrix)))
    assert get_all_pairs(read_dataset(write_file(mtx, "a.mtx.gz"))) == {("1", "2"), ("3", "2")}
    npz = write_file(capture_bytes(lambda file: sparse.save_npz(file, matrix.tocsr())), "a.npz")
    assert (get_all_pairs(read_dataset(npz)), get_all_pairs(read_dataset(npz, min_rating=3))) == (
        {("0", "1"), ("2", "1")},
        {("0", "1")},
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.pkl", pickle.dumps(ROWS), "a binary format that is not read"),
        ("a.npy", capture_bytes(lambda file: np.save(file, np.eye(2))), "a binary format that is not read"),
        ("a.npz", capture_bytes(lambda file: np.savez(file, np.eye(2))), "save_npz"),
        ("a.avro", b"Obj\x01\x04\x14avro.codec\x08null\0", "Save it as CSV or Parquet"),
    ],
    ids=["pickle", "npy", "npz", "avro"],
)
def test_other_formats_are_refused(read_dataset, write_file, name, content, message):
    with pytest.raises(UserError, match=message):
        read_dataset(write_file(content, name))


@pytest.mark.parametrize(
    "name",
    [
        "part-0000{n}-5f1c{n}-c000.csv",
        "clicks-00000000000{n}.csv",
        "20240101_120000_00012_abcde_{n}f3a-77",
        "00000{n}_0",
        "data/train-0000{n}-of-00004.csv",
        "out/day=2024-01-0{n}/part-00000.csv",
    ],
)
def test_part_files_are_one_table(read_dataset, write_file, tmp_path, name):
    files = {
        name.format(n=n): text
        for n, text in enumerate([format_table([]), format_table(ROWS[:1]), format_table(ROWS[1:]), ""])
    }
    files |= {"_SUCCESS": "", ".part-00000.crc": "x"}
    for file, text in files.items():
        write_file(text, f"folder/{file}")
    for path in (
        tmp_path / "folder",
        write_file(build_zip(**files), "a.zip"),
        write_file(build_tar("gz", **files), "a.tar.gz"),
    ):
        assert get_all_pairs(read_dataset(path)) == PAIRS


def test_a_partition_of_negatives_is_refused(read_dataset, write_file, tmp_path):
    for label, frame in enumerate([FRAME.assign(item="0"), FRAME]):
        write_file(frame.to_parquet(), f"label={label}/part-00000")
    with pytest.raises(UserError, match="negatives in label=0/"):
        read_dataset(tmp_path)
    assert get_all_pairs(read_dataset(tmp_path / "label=1")) == PAIRS


def test_part_files_that_cannot_be_joined(read_dataset, write_file, tmp_path):
    write_file(format_table(ROWS[:50]), "part-0.csv")
    write_file(format_table([(i, u) for u, i, *_ in ROWS[50:]], None), "part-1.csv")
    with pytest.raises(UserError, match="differ in their columns"):
        read_dataset(tmp_path)
    write_file(format_table([(i, u) for u, i, *_ in ROWS[50:]], ("item", "user")), "part-1.csv")
    assert get_all_pairs(read_dataset(tmp_path)) == PAIRS
    write_file("{}", "_delta_log/00000000000000000000.json")
    with pytest.raises(UserError, match="deleted rows"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "trainset.txt validset.txt testset.txt",
        "ratingsTrain.csv ratingsVal.csv ratingsTest.csv",
        "TRAINING.csv tune.csv TESTING.csv",
        "ua.base ua.valid ua.test",
        "run_0001_train.csv run_0001_val.csv run_0001_test.csv",
        "train1.csv dev1.csv test1.csv",
        "train/part-0.csv validation/part-0.csv test/part-0.csv",
        "split=train/part-0.csv split=val/part-0.csv split=test/part-0.csv",
        "train_test/a.train.inter train_test/a.valid.inter train_test/a.test.inter",
    ],
)
def test_split_directories(read_dataset, write_file, tmp_path, names):
    for item, name in enumerate(names.split()):
        write_file(f"user,item\na,{item}\n", name)
    assert get_split_pairs(read_dataset(tmp_path)) == [{("a", item)} for item in "012"]
    write_file("user,item\na,3\n", "more/holdout.csv")
    assert read_dataset(tmp_path).stats.notes[0].endswith("not read: more/holdout.csv")


def test_a_file_and_a_split_are_ambiguous(read_dataset, write_file, tmp_path):
    for item, name in enumerate(["all.csv", "cut/train.csv", "cut/test.csv"]):
        write_file(f"7,{item}\n", name)
    with pytest.raises(UserError, match=r"member=all.csv for the one, or 'dataset.member=cut/\*'"):
        read_dataset(tmp_path)
    assert [get_all_pairs(read_dataset(tmp_path, member=name)) for name in ("all.csv", "cut/*")] == [
        {("7", "0")},
        {("7", "1"), ("7", "2")},
    ]


@pytest.mark.parametrize("member", [None, "*.csv"])
def test_side_files_are_listed_and_never_joined(read_dataset, write_file, tmp_path, member):
    write_file(format_table(), "ratings.csv")
    for name in ("links", "movies", "tags"):
        write_file("user,item\n1,999\n", f"{name}.csv")
    data = read_dataset(tmp_path, member=member)
    assert get_all_pairs(data) == PAIRS
    assert data.stats.notes[0].endswith("not read: links.csv, movies.csv, tags.csv")


def test_tables_of_different_widths_are_not_joined(read_dataset, write_file, tmp_path):
    write_file(format_table(header=None), "a.dat")
    write_file("1,20\n2,30\n", "b.dat")
    with pytest.raises(UserError, match="or a pattern to read several"):
        read_dataset(tmp_path)
    with pytest.raises(UserError, match="differ in their columns"):
        read_dataset(tmp_path, member="*.dat")


def test_other_sheets_are_listed_or_joined(read_dataset, write_file):
    sheets = {"January": [HEADER, *ROWS[:50]], "Items": [("item", "title", "genre", "year"), (1, "Up", "x", 2009)]}
    assert read_dataset(write_file(build_workbook(**sheets), "a.xlsx")).stats.notes[-1].endswith("not read: Items")
    path = write_file(build_workbook(**sheets, February=[["Title"], HEADER, *ROWS[50:]]), "a.xlsx")
    data = read_dataset(path, member="*")
    assert (get_all_pairs(data), data.stats.rows) == (PAIRS, len(ROWS))


def test_folds_are_chosen_by_a_pattern(read_dataset, write_file, tmp_path):
    for item, name in enumerate(["u1.base", "u1.test", "u2.base", "u2.test"]):
        write_file(f"7,{item}\n", name)
    with pytest.raises(UserError, match=r"several train files.*dataset.member=u1\.\*"):
        read_dataset(tmp_path)
    assert get_split_pairs(read_dataset(tmp_path, member="u2.*")) == [{("7", "2")}, set(), {("7", "3")}]


@pytest.mark.parametrize("settings", [{"split": "cutoff"}, {"split": "time"}, {"split_seed": 1}])
def test_a_predefined_split_is_not_changed_without_resplit(read_dataset, write_file, tmp_path, settings):
    for n, part in enumerate(("train", "valid", "test")):
        write_file(format_table(ROWS[n::3]), f"in/{part}.csv")
    with pytest.raises(UserError, match=r"dataset\.resplit"):
        read_dataset(tmp_path / "in", **settings)
    assert get_split_pairs(read_dataset(tmp_path / "in", resplit=True, **settings)) == get_split_pairs(
        read_dataset(write_file(format_table()), **settings)
    )

"""The named datasets: real files where they are available, and downloads from a server on this machine."""

import gzip
import hashlib
import io
import json
import os
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from embscale.config.dataset import DatasetConfig
from embscale.config.defaults import load_option
from embscale.config.jobs import compose_jobs
from embscale.data.cache import load_dataset
from embscale.runtime.errors import UserError

RELEASED = {  # the published counts, and the fingerprint that version 0.2 gives
    "ml-100k/ml-100k.inter": (943, 1682, 100_000, 100_000, "2a9578b414a5d0ed"),
    "ml-100k-split": (943, 1682, 100_000, 100_000, "5520b7265188b752"),
    "amazon-baby-5core": (19_445, 7050, 160_792, 160_792, "667c2fa8d68158a0"),
    "amazon-beauty-selfrec": (52_204, 57_289, 394_908, 394_908, "9c3b0796e34463a0"),
    "amazon-books-kgat": (70_679, 24_915, 846_434, 846_434, "9da137c6a72a0988"),
    "pinterest-adj": (37_501, 9836, 1_025_709, 1_000_154, "2d48c6e38cf8e989"),
    "yelp-2019-5core": (30_431, 20_033, 316_354, 304_524, "ef7c59e684d8dfc9"),
}
NAMED = {
    "ml-100k": (943, 1682, 100_000, 100_000),
    "douban": (13_024, 22_347, 792_062, 792_062),
    "modcloth-marketbias": (44_784, 1020, 99_893, 99_893),
    "lastfm-hetrec": (1892, 17_632, 92_834, 92_834),
}


def load_config(name, **settings):
    return DatasetConfig.model_validate(load_option("dataset", name) | settings)


def get_counts(data):
    return data.stats.users, data.stats.items, data.stats.rows, data.stats.interactions


@pytest.mark.parametrize("path", RELEASED)
def test_real_files_keep_their_counts_and_fingerprints(read_dataset, fixtures, path):
    data = read_dataset(fixtures / "data" / path)
    assert (*get_counts(data), data.stats.fingerprint) == RELEASED[path]


@pytest.mark.parametrize(
    ("path", "fingerprint"), [("modcloth-marketbias", "64fc330682b25371"), ("deskdrop", "6fa54eb61f5a5858")]
)
def test_real_times_keep_their_fingerprints(read_dataset, fixtures, path, fingerprint):
    assert read_dataset(fixtures / "data" / path, split="cutoff").stats.fingerprint == fingerprint


@pytest.mark.parametrize("name", NAMED)
def test_real_files_by_name(fixtures, monkeypatch, name):
    monkeypatch.setenv("EMBSCALE_DATA", str(fixtures / "data"))
    config = load_config(name)
    assert get_counts(load_dataset(config)) == NAMED[name]
    for file in config.origin.files:
        digest = hashlib.sha256((fixtures / "data" / name / file.name).read_bytes()).hexdigest()
        assert file.archive or file.checksum == f"sha256:{digest}"


def test_the_description_includes_the_papers_counts_and_the_split(embscale, fixtures, monkeypatch):
    monkeypatch.setenv("EMBSCALE_DATA", str(fixtures / "data"))
    output = embscale("data", "dataset=douban")
    assert ["users", "13,024", "11,257"] in map(str.split, output.splitlines())
    assert ["scale", "Small", "Medium"] in map(str.split, output.splitlines())
    assert "the data has no time column" in " ".join(output.split())
    summary = json.loads(embscale("data", "dataset=ml-100k", "--json").partition("\n")[0])
    assert (summary["interactions"], summary["time_column"], summary["latest_time"]) == (100_000, "3", 893_286_638)


@pytest.mark.parametrize(
    ("name", "sample", "expected"),
    [
        ("ml-1m", "ratings.dat", (3, 190, 200, 200)),
        ("amazon-baby", "ratings_Electronics.csv", (200, 39, 200, 200)),
        ("amazon-beauty", "ratings_Electronics.csv", (200, 39, 200, 200)),
        ("amazon-books", "ratings_Electronics.csv", (200, 39, 200, 200)),
        ("gowalla", "loc-gowalla_totalCheckins.txt", (3, 157, 250, 157)),
        ("modcloth", "modcloth_final_data.json", (60, 2, 60, 60)),
        ("pinterest", "pinterest-20.test.rating", (200, 194, 200, 200)),
        ("yelp", "yelp_academic_dataset_review.json", (50, 50, 50, 50)),
    ],
)
def test_publishers_layouts(fixtures, tmp_path, monkeypatch, name, sample, expected):
    """Each sample is saved where the download would be, in its archive."""
    monkeypatch.setenv("EMBSCALE_DATA", str(tmp_path))
    (file,) = load_config(name).origin.files
    content = (fixtures / "data/format-samples" / sample).read_bytes()
    (target := tmp_path / name / (file.archive or file.name)).parent.mkdir()
    target.write_bytes(
        {".gz": gzip.compress, ".zip": lambda rows: build_archive(file.name, rows)}.get(target.suffix, bytes)(content)
    )
    assert get_counts(load_dataset(load_config(name))) == expected


def test_a_dataset_behind_a_login_names_the_expected_path(embscale, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBSCALE_DATA", str(tmp_path))
    message = embscale("data", "dataset=douban-movie", expect=2)
    assert "DMSC.csv" in message
    assert str(tmp_path / "douban-movie") in message
    (tmp_path / "douban-movie").mkdir()
    header = "ID,Movie_Name_EN,Movie_Name_CN,Crawl_Date,Number,Username,Date,Star,Comment,Like\n"
    rows = '0,Up,飞屋,2017-01-22,1,甲,2015-05-13,3,"好,\n看",2\n1,Up,飞屋,2017-01-22,2,乙,2015-05-14,4,行,0\n'
    (tmp_path / "douban-movie/DMSC.csv").write_text(header + rows)
    assert get_counts(load_dataset(load_config("douban-movie", split="time"))) == (2, 1, 2, 2)


def build_archive(name, content):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as file:
        for member, text in ((name, content), ("other.dat", "1,2")):
            file.writestr(zipfile.ZipInfo(f"folder/{member}"), text)
    return packed.getvalue()


BODY = build_archive("u.data", "".join(f"{n % 7}\t{n}\t5\t881250949\n" for n in range(50)))
SHA256 = f"sha256:{hashlib.sha256(BODY).hexdigest()}"


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("EMBSCALE_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("embscale.data.download.RETRY_DELAYS", (0, 0))

    class Publisher(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.requests += 1
            is_busy = self.path == "/busy" and self.server.requests < 3
            self.send_response(404 if self.path == "/gone" else 503 if is_busy else 200)
            self.send_header("Content-Length", str(len(BODY)))
            self.end_headers()
            self.wfile.write(BODY[:100] if self.path == "/broken" else BODY[::-1] if self.path == "/other" else BODY)

    with ThreadingHTTPServer(("127.0.0.1", 0), Publisher) as publisher:
        publisher.requests = 0
        threading.Thread(target=publisher.serve_forever, args=[0.01]).start()
        yield publisher
        publisher.shutdown()


def build_served_config(server, path, checksum, scheme="http", mirrors=()):
    url, *mirrors = (f"{scheme}://127.0.0.1:{server.server_port}/{name}" for name in (path, *mirrors))
    origin = load_option("dataset", "ml-100k")["origin"]
    file = origin["files"][0] | {"url": url, "mirrors": mirrors, "checksum": checksum}
    return load_config("ml-100k", origin=origin | {"files": [file]})


@pytest.mark.parametrize(
    ("path", "mirrors", "request_count"), [("busy", (), 3), ("gone", ("other", "file"), 3), ("broken", ("file",), 2)]
)
def test_a_download_retries_and_falls_back_to_mirrors(server, path, mirrors, request_count):
    assert load_dataset(build_served_config(server, path, SHA256, mirrors=mirrors)).n_items == 50
    assert server.requests == request_count


def test_a_mirror_can_be_given_as_an_override():
    config = compose_jobs(["dataset=ml-100k", "++dataset.origin.files.0.mirrors=['http://127.0.0.1/a.zip']"])[0].config
    assert config.dataset.origin.files[0].mirrors == ("http://127.0.0.1/a.zip",)


@pytest.mark.parametrize("checksum", [SHA256, "git:" + hashlib.sha1(b"blob %d\0" % len(BODY) + BODY).hexdigest()])
def test_many_jobs_download_once(server, checksum, capsys):
    with ThreadPoolExecutor(6) as jobs:
        assert [
            data.n_items for data in jobs.map(load_dataset, [build_served_config(server, "file", checksum)] * 6)
        ] == [50] * 6
    assert server.requests == 1
    assert "Terms: research use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("path", "checksum", "message"),
    [
        ("file", "sha256:00", "has the checksum"),
        ("broken", None, "could not be downloaded"),
        ("gone", SHA256, "404 Client Error: Not Found"),
    ],
)
def test_a_failed_download_leaves_no_file(server, tmp_path, path, checksum, message):
    with pytest.raises(UserError, match=message) as error:
        load_dataset(build_served_config(server, path, checksum))
    assert str(tmp_path / "ml-100k/ml-100k.zip") in str(error.value)
    assert {path.name for path in (tmp_path / "ml-100k").iterdir()} <= {".download.lock"}
    assert load_dataset(build_served_config(server, "file", SHA256)).n_users == 7


def test_a_connection_error_names_the_expected_path(server, tmp_path):
    config = build_served_config(server, "file", SHA256)
    server.shutdown()
    server.server_close()
    with pytest.raises(UserError, match=f"Connection refused.*save it as {tmp_path}/ml-100k/ml-100k.zip"):
        load_dataset(config)


def test_a_failed_handshake_gives_its_reason(server):
    with pytest.raises(UserError, match=r"SSLError: \[SSL(: \w+)?\] \w+"):
        load_dataset(build_served_config(server, "file", SHA256, "https"))


def test_others_can_read_a_download(server, tmp_path):
    before = os.umask(0o022)
    try:
        load_dataset(build_served_config(server, "file", SHA256))
    finally:
        os.umask(before)
    assert (tmp_path / "ml-100k/ml-100k.zip").stat().st_mode & 0o777 == 0o644

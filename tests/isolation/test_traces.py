"""The search finds what is planted, wherever it lies."""

import base64
import gzip
import subprocess
import sys

import duckdb
import pytest

from appliance.analytics.export import export
from appliance.isolation.traces import Search, Trace
from tests.support import bookkeeping

MARKER, SECRET, SALT = "mark-0f-the-prompt", bytes(range(200, 232)), "5a17" * 16


@pytest.fixture
def search():
    return Search({"the prompt": MARKER, "the secret": SECRET}, [SALT])


@pytest.mark.parametrize(
    ("planted", "what"),
    [
        (MARKER.encode(), "the prompt"),
        *((form, "the secret") for form in (SECRET, SECRET.hex().encode(), repr(SECRET).encode())),
        (base64.b64encode(SECRET), "the secret"),
        (b"abc" + SALT.encode() + b"def", "a salt"),
        (b"sk-tb-" + b"7" * 64, "an API key"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_is_found_across_the_seam_of_two_reads(search, tmp_path, planted, what):
    (tmp_path / "log").write_bytes(b" " * (2**20 - 9) + planted)
    (tmp_path / "clean").write_bytes(b"mark-0f " + b"e" * 200 + b" sk-tb-short")
    search.folder(tmp_path)
    assert search.traces == [Trace(what, str(tmp_path / "log"))]


def test_compression_hides_nothing_and_a_damaged_file_is_named(search, tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(MARKER.encode() * 9))
    rows = f"SELECT repeat('{MARKER[:9]}', 50) || '{MARKER}' AS text"
    duckdb.execute(f"COPY ({rows}) TO '{tmp_path}/b.parquet' (COMPRESSION gzip)")
    (tmp_path / "c.parquet").write_bytes(b"damaged")
    assert MARKER.encode() not in (tmp_path / "b.parquet").read_bytes()
    search.folder(tmp_path)
    assert [trace.where for trace in search.traces] == [f"{tmp_path}/a.gz", f"{tmp_path}/b.parquet"]
    assert search.unreadable == [f"{tmp_path}/c.parquet"]


def test_only_the_boxs_own_processes_are_searched(search, tmp_path):
    command = [sys.executable, "-S", "-c", "print(flush=True); input()", tmp_path / "home", MARKER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert search.processes(tmp_path / "ho") == 0
        assert search.processes(tmp_path / "home") == 1
        process.communicate(b"\n")
    assert search.traces == [Trace("the prompt", f"the arguments of process {process.pid}")]


def test_an_export_that_is_under_way_is_no_gap(search, home, store):
    moment = "2031-03-10T12:00:00Z"
    bookkeeping.open_tenant(store, moment)
    bookkeeping.top_up(store, moment, "1")
    export(home, store, bookkeeping.at(moment))
    scratch = [*(home.run / "export").iterdir()]
    assert scratch
    for file in scratch:
        file.write_bytes(b"PAR1")
    search.folder(home.root)
    assert search.unreadable == []

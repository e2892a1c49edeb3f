import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import chdir, closing

import duckdb
import polars
import pyarrow.parquet
import pytest

from appliance.analytics import duck, parquet_file, writing
from appliance.analytics.export import compact, export
from appliance.analytics.folder import UsageFolder
from appliance.analytics.keeper import UsageKeeper
from appliance.analytics.parquet_file import GRACE, ParquetFile
from appliance.analytics.pruning import prune
from appliance.analytics.tuning import UsageSettings
from appliance.analytics.views import open_usage
from appliance.billing.verification import verify_ledger
from appliance.clock import MINUTE
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.alerts.keeper import AlertKeeper
from appliance.observe.webhooks import WebhookTerms, set_webhook
from appliance.store.database import Store
from appliance.tenants.keys import KeyTerms, add_key
from tests.support.bookkeeping import COST, act, serve
from tests.support.shared_data import ROOT
from tests.support.usage_folder import DAYS, NOW, ask, keep_up, pack, serve_days

COUNTS = "SELECT count(*), count(DISTINCT request_id), coalesce(sum(cost_nano), 0) FROM usage"
CHARGED = "SELECT -sum(amount_nano) FROM ledger WHERE kind = 'usage'"
TODAY = DAYS[-1]


def versions(home):
    return {file: file.stat().st_mtime_ns for file in UsageFolder(home.usage).files()}


@pytest.mark.slow
def test_the_sum_equals_the_ledger_after_a_kill_at_each_step(home, store, tmp_path):
    serve_days(store, DAYS[:1])
    export(home, store, NOW)
    serve_days(store, [DAYS[0], TODAY])
    store.close()
    fatal = []
    while True:
        victim = Home(shutil.copytree(home.root, tmp_path / str(len(fatal))))
        command = [sys.executable, "-m", "tests.support.usage_folder", victim.root]
        run = subprocess.run([*command, str(len(fatal) + 1)], cwd=ROOT, capture_output=True)
        if run.returncode != -signal.SIGKILL:
            break
        fatal.append(run.stdout.decode().strip().split("/")[0])
        with closing(open_usage(victim.usage)) as db, Store(victim.store) as left:
            [(rows, distinct, cost)] = db.execute(COUNTS).fetchall()
            assert 2 <= rows == distinct == cost / COST, fatal
            assert verify_ledger(left).balanced, fatal
            keep_up(victim, left)
            assert db.execute(COUNTS).fetchall() == [(6, 6, 6 * COST)], fatal
            assert db.execute(CHARGED).fetchall() == [(6 * COST,)], fatal
            found = verify_ledger(left)
            assert (found.balanced, found.requests, found.archived_requests) == (True, 2, 4), fatal
    assert run.returncode == 0, run.stderr
    assert {"requests", "charges", "progress.json", "commit"} <= set(fatal)


@pytest.mark.slow
def test_readers_that_query_throughout_see_each_row_once(home, store, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "FILE_ROWS", 20)
    monkeypatch.setattr(writing, "_MERGE_AT", 4)
    # A glob as users type it, with no escapes.
    (tmp_path / "usage").symlink_to(home.usage)
    pattern, db = f"{tmp_path}/usage/requests/*/*.parquet", open_usage(home.usage)
    readers = {
        "views": lambda: db.execute("SELECT seq, cost_nano FROM usage").fetchall(),
        "glob": lambda: plain.execute(f"SELECT seq, cost_nano FROM '{pattern}'").fetchall(),
        "polars": lambda: polars.scan_parquet(pattern).select("seq", "cost_nano").collect().rows(),
    }
    plain, exported, faults, done = duckdb.connect(), [0], [], threading.Event()
    # A step of packing stands for a whole grace, so it waits for the queries under way.
    queries, ended = dict.fromkeys(readers, 0), threading.Condition()

    def read(name):
        while not done.is_set():
            least = exported[0]
            try:
                rows = sorted(readers[name]())
                assert rows == [(seq, COST) for seq in range(1, max(least, len(rows)) + 1)]
            except BaseException as error:
                faults.append((name, error))
            with ended:
                queries[name] += 1
                ended.notify()

    def let_a_grace_pass():
        with ended:
            before = dict(queries)
            assert ended.wait_for(lambda: all(queries[n] > before[n] + 1 for n in queries), 120)

    threads = [threading.Thread(target=read, args=[name]) for name in readers]
    for thread in threads:
        thread.start()
    try:
        for _ in range(10):
            serve_days(store, DAYS[:1], each=3)
            export(home, store, NOW)
            exported[0] += 3
        for rests in range(1, 4):
            let_a_grace_pass()
            compact(home, NOW + rests * GRACE)
        prune(home, store, UsageSettings(), NOW)
        let_a_grace_pass()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert faults == []
    assert store.value("SELECT count(*) FROM requests") == 1
    assert db.execute(COUNTS).fetchall() == [(30, 30, store.value("SELECT cost_nano FROM totals"))]


def stale_footers_hold(home, store):
    """Reads each version's data through the footer of the one before, as a slow reader would."""
    file = UsageFolder(home.usage).part("requests", TODAY, 1)
    steps = [lambda: (serve(store, TODAY), export(home, store, NOW))] * 5
    steps += [lambda n=n: compact(home, NOW + n * GRACE) for n in range(1, 5)]
    steps[0]()
    for step in steps:
        with file.open("rb") as opened:
            old = pyarrow.parquet.ParquetFile(opened)
            footer, rows = old.metadata, old.read()
        size = file.stat().st_size
        step()
        try:
            # Polars goes by the size that it saw when it listed the folder.
            cut = pyarrow.BufferReader(file.read_bytes()[:size])
            if pyarrow.parquet.ParquetFile(cut).read().slice(0, len(rows)) != rows:
                return False
            with file.open("rb") as opened:
                if pyarrow.parquet.ParquetFile(opened, metadata=footer).read() != rows:
                    return False
        except (OSError, pyarrow.ArrowException):
            return False
    return ParquetFile.read(file).is_packed


def test_a_file_replaced_after_its_footer_was_read_gives_the_same_rows(home, store, monkeypatch):
    monkeypatch.setattr(writing, "_MERGE_AT", 4)
    assert stale_footers_hold(home, store)


def test_that_rests_on_keeping_the_retired_bytes(home, store, monkeypatch):
    def afresh(old, keep, new, now, last_seq):
        return parquet_file.next_version(old if keep else None, keep, new, now, last_seq)

    monkeypatch.setattr(writing, "next_version", afresh)
    assert not stale_footers_hold(home, store)


def test_packing_leaves_one_row_group_and_no_spare_bytes(home, store):
    for _ in range(3):
        serve(store, TODAY)
        export(home, store, NOW)
    [file] = UsageFolder(home.usage).parts("requests", TODAY)
    loose = file.read_bytes()
    pack(home)
    packed = file.read_bytes()
    assert len(packed) == len(loose)
    assert len(packed.replace(b"\0", b"")) < len(loose.replace(b"\0", b"")) / 2
    assert [group.rows for group in ParquetFile.read(file).groups] == [3]
    assert UsageFolder(home.usage).read_progress().loose == {}


def test_an_idle_round_opens_no_database_and_writes_nothing(home, store, monkeypatch):
    serve_days(store)
    keep_up(home, store)
    before, changes = versions(home), store.connection.total_changes
    monkeypatch.setattr(duck, "connect", None)
    keep_up(home, store)
    assert (versions(home), store.connection.total_changes) == (before, changes)


@pytest.mark.parametrize("lost", ["progress.json", "."])
def test_what_is_deleted_is_exported_again_and_nothing_twice(home, store, lost):
    serve_days(store)
    export(home, store, NOW)
    shutil.rmtree(home.usage) if lost == "." else (home.usage / lost).unlink()
    export(home, store, NOW)
    assert ask(home, COUNTS) == [(6, 6, 6 * COST)]


def test_the_folder_of_another_store_is_set_aside(home, store, opened_home):
    serve_days(store)
    export(home, store, NOW)
    store.close()
    shutil.copy(opened_home.store, home.store)
    with Store(home.store) as earlier:
        only = serve(earlier, TODAY)
        export(home, earlier, NOW)
    assert ask(home, "SELECT request_id FROM usage") == [(only,)]
    assert len(list(home.root.glob("replaced-usage-*/requests/day=2031*"))) == 3


def test_a_damaged_file_raises_one_alert_and_the_export_resumes(home, store):
    keeper = UsageKeeper(home, UsageSettings())
    serve(store, TODAY)
    keeper.round(store, NOW)
    [file] = UsageFolder(home.usage).parts("requests", TODAY)
    whole = file.read_bytes()
    file.write_bytes(whole[:-20])
    serve(store, TODAY)
    keeper.round(store, NOW)
    keeper.round(store, NOW)
    [(alert,)] = store.execute("SELECT message FROM events WHERE severity = 'alert'").fetchall()
    assert f"{file} is damaged" in alert
    file.write_bytes(whole)
    keeper.round(store, NOW)
    assert ask(home, COUNTS) == [(2, 2, 2 * COST)]


def test_the_alert_fires_for_as_long_as_the_export_fails(home, store):
    keeper = UsageKeeper(home, UsageSettings())
    alerts = AlertKeeper(home, Settings(), lambda desk: False)
    serve(store, TODAY)
    keeper.round(store, NOW)
    [file] = UsageFolder(home.usage).parts("requests", TODAY)
    whole = file.read_bytes()
    file.write_bytes(whole[:-20])
    serve(store, TODAY)

    def resolved_after(minutes):
        for now in minutes:
            keeper.round(store, NOW + now * MINUTE)
            alerts.turn(store, NOW + now * MINUTE)
        query = "SELECT resolved_at IS NOT NULL FROM alerts WHERE name = 'usage_stalled'"
        return store.execute(query).fetchall()

    assert resolved_after(range(0, 40, 2)) == [(False,)]
    file.write_bytes(whole)
    assert resolved_after(range(40, 60, 2)) == [(True,)]


def test_the_group_can_read_it_and_finds_no_secret(home, store):
    add_key(store, act(TODAY), "acme", KeyTerms())
    set_webhook(store, act(TODAY), "shop", WebhookTerms(url="http://127.0.0.1:9/token-in-url"))
    serve_days(store)
    shutil.rmtree(home.usage)
    before = os.umask(0o077)
    try:
        export(home, store, NOW)
    finally:
        os.umask(before)
    for path in (home.usage, *home.usage.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o750 if path.is_dir() else 0o640), path
    files = [file for file in UsageFolder(home.usage).files() if file.suffix == ".parquet"]
    text = str([polars.read_parquet(file, glob=False).rows() for file in files])
    digest, secret = (
        store.value("SELECT sha256 FROM keys"),
        store.value("SELECT secret FROM webhooks"),
    )
    assert "acme" in text
    assert not [one for one in (digest.hex(), str(digest), secret, "token-in-url") if one in text]


def test_plain_duckdb_opens_a_copy_from_inside_or_by_its_path(home, store, tmp_path):
    serve_days(store)
    export(home, store, NOW)
    copy = shutil.copytree(home.usage, tmp_path / "copy")
    shutil.rmtree(home.usage)
    for folder, first in ((copy, ""), (tmp_path, f"CREATE MACRO usage_folder() AS '{copy}';")):
        with chdir(folder), duckdb.connect() as db:
            db.execute(first + (copy / "views.sql").read_text())
            assert db.cursor().execute(COUNTS).fetchall() == [(6, 6, 6 * COST)]

import gzip
import itertools
import json
import random
import shutil
import sqlite3
import stat
import unicodedata
import zlib
from contextlib import closing

import pytest

from appliance.billing.credit import TopUp, top_up
from appliance.errors import Conflict, Forbidden, Invalid, TokenboothError
from appliance.host.backup import swap
from appliance.host.backup.making import make_backup
from appliance.host.backup.restoring import check_backup, open_backup
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.store.database import Store
from appliance.tenants.keys import KeyTerms, add_key, list_keys, revoke_key
from appliance.tenants.operators import authenticate, rotate_token
from appliance.tenants.standing import Stop, suspend_tenant
from tests.support.accounts import ACT, charge, new_tenant
from tests.support.backups import PASSPHRASE, contents, members, repack, restore, rows

KEPT_TABLES = ["tenants", "keys", "accounts", "credits", "requests", "totals", "spend"]


def refused(home, file, error, words, passphrase=PASSPHRASE):
    before = contents(home.root)
    with pytest.raises(error, match=words):
        restore(home, file, passphrase)
    assert contents(home.root) == before


def store_after(file, sql):
    """The bytes of the backup's store, once changed."""
    path = file.with_name("changed.db")
    path.write_bytes(members(file)["control.db"])
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(sql)
    return path.read_bytes()


def test_another_home_gets_the_same_books_secrets_and_files(used, file, elsewhere):
    done = restore(elsewhere, file, unicodedata.normalize("NFD", PASSPHRASE))
    assert (done.replaces, done.kept_aside, done.undone, done.made_anew) == (False, None, None, [])
    unlike = {"control.db": b""}
    # The restore has exported its usage, which the old box never did.
    restored = {n: c for n, c in contents(elsewhere.root).items() if not n.startswith("usage/")}
    assert restored | unlike == contents(used.root) | unlike
    for name in restored:
        assert stat.S_IMODE((elsewhere.root / name).stat().st_mode) == 0o600
    for table in [*KEPT_TABLES, "operators", "webhooks"]:
        assert rows(elsewhere, table) == rows(used, table) != []
    assert rows(elsewhere, "audit")[-1]["action"] == "box.restore"


@pytest.mark.parametrize("sealed", [True, False])
def test_without_secrets_new_ones_are_made_and_named(used, file, elsewhere, sealed):
    if not sealed:
        make_backup(used, file, None, overwrite=True)
    done = restore(elsewhere, file, None)
    assert (done.made_anew, done.removed_webhooks) == (["master.secret", "admin.token"], ["shop"])
    assert elsewhere.master_secret.read_bytes() != used.master_secret.read_bytes()
    assert rows(elsewhere, "keys") == rows(used, "keys")
    assert rows(elsewhere, "webhooks") == []
    with Store(elsewhere.store) as store:
        assert authenticate(store, elsewhere.admin_token.read_text().strip()).name == "admin"


def test_an_admin_token_that_was_deleted_on_purpose_does_not_return(used, file, elsewhere):
    used.admin_token.unlink()
    make_backup(used, file, None, overwrite=True)
    assert restore(elsewhere, file).made_anew == ["master.secret"]
    assert not elsewhere.admin_token.exists()


def test_what_would_be_undone_is_counted_and_what_is_replaced_is_kept(used, file):
    with Store(used.store) as store, store.write():
        [key] = list_keys(store)
        for nano in (30, 12):
            top_up(store, ACT, "acme", TopUp(amount_nano=nano))
        charge(store, "acme", 9)
        revoke_key(store, ACT, key.id)
        add_key(store, ACT, "acme", KeyTerms())
        suspend_tenant(store, ACT, "acme", Stop())
        new_tenant(store, "later")
        rotate_token(store, ACT, "admin")
    (used.models / "later.toml").write_text("")
    (weights := used.models / "weights").mkdir()
    later = rows(used, "credits")
    checked = check_backup(used, open_backup(file, None))
    assert rows(used, "credits") == later
    done = restore(used, file)
    lost = done.undone
    assert lost == checked.undone
    assert (lost.top_ups, lost.top_ups_nano, lost.requests, lost.charges_nano) == (2, 42, 1, 9)
    assert (lost.revoked_keys, lost.revoked_operators) == ([key.id], ["admin"])
    assert (lost.stopped_tenants, lost.new_tenants, lost.new_keys) == (["acme"], 1, 1)
    assert not lost.another_box
    assert rows(used, "credits") == later[:1]
    aside = Home(used.root / done.kept_aside)
    assert rows(aside, "credits") == later
    assert (aside.models / "later.toml").exists()
    assert sorted(used.models.iterdir()) == [used.models / "mine é.toml", weights]


def test_a_store_that_cannot_be_read_is_replaced_and_its_losses_are_unknown(used, file):
    used.store.write_bytes(b"not a database" * 400)
    done = restore(used, file)
    assert (done.replaces, done.undone) == (True, None)
    assert (used.root / done.kept_aside / "control.db").read_bytes() == b"not a database" * 400


@pytest.mark.parametrize("lock", ["up", "controller", "admission"])
def test_it_refuses_while_any_part_of_a_box_runs(used, file, lock):
    with Lock.take(used.lock(lock)):
        refused(used, file, Conflict, "Stop it first")


def test_a_wrong_passphrase_or_an_altered_file_is_refused(used, file):
    refused(used, file, Forbidden, "passphrase is wrong", "not the right one")
    repack(file, {"settings.toml": b"[gateway]\nport = 1\n"}, reindex=True)
    refused(used, file, Forbidden, "has been altered")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"settings.toml": b"[gateway]\nport = 8124\n"}, "does not match its digest"),
        ({"settings.toml": None}, "settings.toml is missing"),
        ({"secrets.sealed": None}, "secrets are missing"),
        ({"secrets.sealed": b"\xff" * 99}, "secrets are damaged"),
        ({"models/extra.toml": b""}, "not as its index lists"),
        ({"backup.json": None}, "not a Tokenbooth backup"),
        ({"backup.json": b"{"}, "is damaged"),
        ({"backup.json": json.dumps({"format": 99, "release": "9.0"}).encode()}, "Upgrade"),
    ],
)
def test_members_are_held_to_the_index(used, file, changes, words):
    repack(file, changes)
    refused(used, file, TokenboothError, words)


@pytest.mark.parametrize("name", ["../../x.toml", "models/../../x.toml", "control.db-wal", "run/x"])
def test_a_name_that_has_no_place_in_a_home_is_refused(used, file, name):
    repack(file, {name: b"x"}, reindex=True)
    refused(used, file, Invalid, "has no place in a home", None)


def unpacked(content):
    try:
        return gzip.decompress(content)
    except (OSError, EOFError, zlib.error):
        return None


def test_any_cut_or_changed_byte_is_refused(used, file):
    whole, draw = file.read_bytes(), random.Random(1)
    # The first ten bytes are gzip's header, most of which means nothing.
    for place in [*draw.sample(range(10, len(whole)), 12), len(whole) - 6]:
        changed = whole[:place] + bytes([whole[place] ^ 0x55]) + whole[place + 1 :]
        # Within a run of equal bytes, a changed reference can still unpack to the same archive.
        is_harmless = unpacked(changed) == unpacked(whole)
        for content in (whole[:place], *[changed] * (not is_harmless)):
            file.write_bytes(content)
            refused(used, file, TokenboothError, "damaged|altered|not a Tokenbooth")


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("UPDATE accounts SET balance_nano = 1", "do not balance. Tenant 'acme'"),
        ("UPDATE box SET oldest_release = '99.0.0'", "needs Tokenbooth 99.0.0"),
        ("DROP TABLE box", "integrity check"),
        (
            """PRAGMA writable_schema = ON;
               UPDATE sqlite_master SET sql = 'CREATE INDEX audit_by_subject ON audit (action)'
               WHERE name = 'audit_by_subject'""",
            "integrity check",
        ),
    ],
)
def test_the_store_itself_is_verified(used, file, sql, words):
    repack(file, {"control.db": store_after(file, sql)}, reindex=True)
    refused(used, file, TokenboothError, words, None)


def test_books_that_do_not_balance_can_still_be_saved_and_restored(used, file, elsewhere):
    with Store(used.store) as store:
        store.execute("UPDATE accounts SET balance_nano = 1")
    assert not make_backup(used, file, None, overwrite=True).ledger.balanced
    assert restore(elsewhere, file, accept_mismatch=True).restored


def crashed_copy(used, folder):
    """A home as `kill -9` leaves it, with its last top-up only in the write-ahead log."""
    with Store(used.store) as store:
        top_up(store, ACT, "acme", TopUp(amount_nano=1))
        shutil.copytree(used.root, folder, ignore=shutil.ignore_patterns("run"))
    assert (folder / "control.db-wal").stat().st_size
    return Home(folder)


@pytest.mark.slow
def test_an_interruption_at_any_move_leaves_the_old_box_or_the_new(
    used, file, tmp_path, monkeypatch
):
    used.settings.write_text("# later\n")
    crashed, move = crashed_copy(used, tmp_path / "crashed"), shutil.move
    monkeypatch.setattr(swap, "sync", lambda _: None)
    for last in itertools.count():
        home = Home(shutil.copytree(crashed.root, tmp_path / f"try-{last}"))
        moves = itertools.count()

        def interrupted(source, target, moves=moves, last=last):
            if next(moves) == last:
                raise KeyboardInterrupt
            move(source, target)

        monkeypatch.setattr(shutil, "move", interrupted)
        try:
            restore(home, file)
            break
        except KeyboardInterrupt:
            swap.finish_restore(home)
        old = Home(next(home.root.glob("replaced-*"))) if last else home
        assert (len(rows(old, "credits")), old.settings.read_text()) == (2, "# later\n")
        if last:
            assert contents(home.root).keys() >= contents(used.root).keys()
            assert "8123" in home.settings.read_text()
            assert len(rows(home, "credits")) == 1
    assert last > 10


def test_a_log_whose_store_was_deleted_is_not_replayed_into_the_restored_one(used, file, tmp_path):
    home = crashed_copy(used, tmp_path / "crashed")
    home.store.unlink()
    log = (home.root / "control.db-wal").read_bytes()
    done = restore(home, file)
    assert (home.root / done.kept_aside / "control.db-wal").read_bytes() == log
    assert rows(home, "pragma_integrity_check") == [{"integrity_check": "ok"}]
    assert len(rows(home, "credits")) == 1

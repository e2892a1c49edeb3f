"""This code opens the home that each release left here, and offers all that the release offered."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from appliance import __version__
from appliance.analytics.export import export_all
from appliance.batches.file_keys import find_key
from appliance.billing.verification import verify_ledger
from appliance.host.home import Home
from appliance.store.database import Store
from appliance.store.migrations import migrate, migration_files
from appliance.tenants.tenants import get_tenant
from tests.support import public_names
from tests.support.box import Box, Tenant
from tests.support.fix_release import RELEASES
from tests.support.public_names import broken_promises
from tests.support.release_home import BATCH_INPUT, MASTER_SECRET, key_of, read_files

EVERY_RELEASE = sorted(listing.parent for listing in RELEASES.glob("*/public.txt"))


@pytest.fixture(params=EVERY_RELEASE, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def said(release):
    return json.loads((release / "said.json").read_text(encoding="utf-8"))


@pytest.fixture
def copy(release, tmp_path):
    home = Home(shutil.copytree(release / "home", tmp_path / "home"))
    # Git keeps no modes.
    for path in (home.root, home.store, home.master_secret, home.admin_token):
        path.chmod(0o700 if path.is_dir() else 0o600)
    return home


@pytest.fixture(scope="module")
def offered():
    return public_names.offered()


def as_far_as(earlier, later):
    """`later` without the keys that it has gained, and in its lists without the newer items."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        return {key: as_far_as(earlier[key], later[key]) for key in earlier if key in later}
    if isinstance(earlier, list) and isinstance(later, list):
        return [old for old in earlier if any(as_far_as(old, new) == old for new in later)]
    return later


def tables(path):
    with closing(sqlite3.connect(path)) as store:
        store.row_factory = sqlite3.Row
        names = store.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        return {n: [dict(row) for row in store.execute(f"SELECT * FROM {n}")] for (n,) in names}


def test_this_release_is_fixed():
    assert RELEASES / __version__ in EVERY_RELEASE, "Run scripts/fix-release."


def test_all_that_was_public_is_still_offered(release, offered):
    promised = public_names.from_text((release / "public.txt").read_text(encoding="utf-8"))
    assert len(promised) > 300
    assert broken_promises(promised, offered) == []


@pytest.mark.parametrize(
    ("name", "words", "broken"),
    [
        ("tokenbooth credit add", None, ["tokenbooth credit add is gone"]),
        ("tokenbooth credit add", "@1* @2* --home", ["tokenbooth credit add has lost --ref"]),
        ("tokenbooth credit add", "@1* @2* --ref --by*", ["tokenbooth credit add now needs --by"]),
        ("tokenbooth credit add", "@1* @2 @3 --ref --by", []),
        ("python usage", "model@1 tenant@2", ["python usage has lost tenant@1"]),
        ("python usage", "tenant@1 model@2 since", []),
        ("tokenbooth novelty", "@1*", []),
    ],
)
def test_an_addition_keeps_the_promises_and_a_removal_breaks_them(name, words, broken):
    promised = {"tokenbooth credit add": ["@1*", "@2*", "--ref"], "python usage": ["tenant@1"]}
    now = {key: each for key, each in promised.items() if key != name}
    if words:
        now[name] = words.split()
    assert broken_promises(promised, now) == broken


def test_a_flag_that_is_taken_out_of_the_code_is_missed(offered, monkeypatch):
    from appliance.cli.credit import credit

    add = credit.commands["add"]
    monkeypatch.setattr(add, "params", [each for each in add.params if "--ref" not in each.opts])
    broken = broken_promises(offered, public_names.offered())
    assert broken == ["tokenbooth credit add has lost --ref"]


def test_migrations_keep_every_row_and_the_books_balance(copy, said):
    before = tables(copy.store)
    migrate(copy.store)
    after = tables(copy.store)
    assert {row["name"] for row in after["_sqlite_migrations"]} == {
        file.stem for file in migration_files()
    }
    # A migration that adds rows raises these.
    del before["box"][0]["revision"], before["sqlite_sequence"]
    assert as_far_as(before, after) == before
    with Store(copy.store) as store:
        assert store.value("PRAGMA integrity_check") == "ok"
        assert store.value("PRAGMA foreign_key_check") is None
        assert verify_ledger(store).mismatch is None
        for tenant in said["admin"]["/tenants"]:
            assert get_tenant(store, tenant["name"]).balance_nano == tenant["balance_nano"]


def test_its_settings_manifests_and_usage_read_as_they_did(copy, said):
    expected = {part: said[part] for part in ("settings", "manifests", "views")}
    assert as_far_as(expected, read_files(copy)) == expected

    migrate(copy.store)
    export_all(copy)
    views = read_files(copy)["views"]
    with Store(copy.store) as store:
        charged = store.execute("SELECT id, cost_nano FROM requests").fetchall()
    assert len(charged) >= 6
    assert sorted((row["request_id"], row["cost_nano"]) for row in views["usage"]) == sorted(
        charged
    )


def test_its_stored_files_are_decrypted(copy):
    migrate(copy.store)
    with Store(copy.store) as store:
        inputs = store.rows(dict, "SELECT id, tenant_id FROM files WHERE purpose = 'batch'")
        assert len(inputs) == copy.batch_files.exists()
        for file in inputs:
            key = find_key(store, MASTER_SECRET, file["tenant_id"])
            assert b"".join(key.read(copy.batch_files / file["id"])) == BATCH_INPUT


@pytest.mark.slow
def test_a_box_starts_on_it_and_carries_on(copy, said, tmp_path):
    settings = copy.settings.read_text()
    with Box(tmp_path, "--simulate", 2, settings=settings) as box:
        answers = {path: box.admin("GET", path) for path in said["admin"]}
        assert as_far_as(said["admin"], answers) == said["admin"]

        holders = {n: Tenant(box, n, None, key_of(n)) for n in ("revoked", "suspended", "broke")}
        statuses = {name: holder.chat().status_code for name, holder in holders.items()}
        assert statuses == {"revoked": 401, "suspended": 403, "broke": 402}

        acme = Tenant(box, "acme", None, key_of("acme"))
        balance = acme.account()["balance_nano"]
        again = {"amount_nano": 50 * 10**9, "reference": "invoice-1"}
        box.admin("POST", "/tenants/acme/top-ups", again)
        answer = acme.chat(model="default")
        assert answer.status_code == 200
        usage = answer.json()["usage"]
        cost = 1400 * usage["prompt_tokens"] + 4400 * usage["completion_tokens"]
        assert acme.account()["balance_nano"] == balance - cost
        box.assert_books_balance()

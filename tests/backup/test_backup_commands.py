import json
import shutil
import subprocess

import pytest

from appliance.cli.passphrase import passphrase_source
from appliance.errors import Invalid
from appliance.host.backup import swap
from appliance.host.backup.making import make_backup
from appliance.store.database import Store
from tests.support.backups import PASSPHRASE, restore, rows
from tests.support.box import TOKENBOOTH, Box, Tenant, events
from tests.support.rollout_rig import Rig
from tests.support.steady_load import SteadyLoad
from tests.support.waiting import wait_for

FROM_INPUT = ("--passphrase-file", "-")


def run(home, *words, typed=PASSPHRASE):
    command = [*TOKENBOOTH, *map(str, words), "--home", home.root]
    return subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", timeout=120)


@pytest.mark.parametrize(("device", "words"), [("simulated", "up --simulate 3"), ("gpu", "up")])
def test_the_command_that_restore_prints_names_no_model(used, tmp_path, device, words):
    with Store(used.store) as store:
        Rig(used, store, gpus=3)
        for table in ("served_on", "pools"):
            store.execute(f"UPDATE {table} SET device = ?", [device])
    make_backup(used, file := tmp_path / "box.tar.gz", lambda: PASSPHRASE)
    done = run(used, "restore", file, "--yes", *FROM_INPUT)
    assert f"tokenbooth {words} --home " in done.stdout, done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_a_passphrase_file_is_read_as_editors_save_it(tmp_path, encoding, ending):
    (tmp_path / "p").write_bytes(f"{PASSPHRASE}{ending}".encode(encoding))
    assert passphrase_source(str(tmp_path / "p"), False, twice=False)() == PASSPHRASE


def test_a_passphrase_typed_in_place_of_its_file_is_not_shown():
    with pytest.raises(Invalid, match="Cannot read the passphrase file") as raised:
        passphrase_source(PASSPHRASE, False, twice=False)()
    assert PASSPHRASE not in str(raised.value)


@pytest.mark.slow
def test_nothing_is_left_out_or_replaced_without_a_choice(used, file):
    assert "--without-secrets" in run(used, "backup", file.parent).stderr
    asked = run(used, "restore", file, *FROM_INPUT)
    assert asked.returncode == 1
    assert "top-ups are lost" in asked.stderr
    assert "Pass --yes" in asked.stderr
    make_backup(used, file, None, overwrite=True)
    assert "no passphrase can vouch" in run(used, "restore", file, *FROM_INPUT, "--yes").stderr
    assert not list(used.root.glob("re*"))
    done = run(used, "restore", file, "--yes", "--json")
    assert "master secret is made anew" in done.stderr
    assert json.loads(done.stdout)["kept_aside"].startswith(f"{used.root}/replaced-")


@pytest.mark.slow
def test_up_finishes_an_interrupted_restore(used, file, tmp_path, monkeypatch):
    used.settings.write_text("not settings")
    monkeypatch.setattr(swap, "finish_restore", lambda _: None)
    restore(used, file)
    assert "is unfinished" in run(used, "backup", tmp_path, "--without-secrets").stderr
    with Box(tmp_path, "--simulate", 1) as box:
        assert "Finished a restore" in box.errors.read_text()
        assert rows(used, "audit WHERE action = 'box.restore'")


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_backup_under_traffic_serves_the_same_on_another_path(tmp_path):
    file, one_worker = tmp_path / "box.tar.gz", "[gateway]\nworkers = 1\n"
    with Box(tmp_path / "old", "--simulate", 1, settings=one_worker) as old:
        quiet, busy, lingering = old.tenant("7"), old.tenant(), old.tenant()
        revoked = quiet.another_key()
        old.admin("POST", f"/keys/{revoked.key_id}/revoke")
        assert quiet.chat().is_success
        account, history = quiet.account(), quiet.records()
        old.inject(tokens_per_second=10)
        with SteadyLoad(busy, 4, tokens=3) as load, lingering.stream(max_tokens=2000) as stream:
            load.wait_for_whole(4)
            open_id, arriving = stream.headers["x-request-id"], events(stream)
            next(arriving)
            progress = "SELECT 1 FROM open_requests WHERE id = ? AND completion_tokens > 0"
            wait_for(lambda: old.query(progress, open_id), "a checkpoint")
            before = busy.records()
            made = run(old.home, "backup", file, *FROM_INPUT, "--json")
            assert made.returncode == 0, made.stderr
            assert "Stop it first" in run(old.home, "restore", file, *FROM_INPUT, "--yes").stderr
        assert set(load.outcomes) == {"whole"}
    shutil.rmtree(tmp_path / "old")
    books = json.loads(made.stdout)["ledger"]

    new = Box(tmp_path / "new" / "deeper", "--simulate", 1)
    new.home.settings.unlink()
    done = run(new.home, "restore", file, *FROM_INPUT)
    assert done.returncode == 0, done.stderr
    assert new.home.settings.read_text().startswith(one_worker)
    with new:
        quiet.box = busy.box = lingering.box = new
        assert new.welcome["key"] is None
        assert (quiet.account(), quiet.records()) == (account, history)
        assert busy.records()[: len(before)] == before
        [settled] = lingering.records()
        assert (settled["id"], settled["outcome"]) == (open_id, "gateway_died")
        assert settled["completion_tokens"] > 0
        assert lingering.account()["balance_nano"] == 100 * 10**9 - settled["cost_nano"]
        assert (
            len(new.query("SELECT 1 FROM requests")) == books["requests"] + books["open_requests"]
        )
        charged = f"SELECT cost_nano FROM usage WHERE request_id = '{history[0]['id']}'"
        exported = wait_for(lambda: new.cli("sql", charged), "the export")
        assert exported == [{"cost_nano": history[0]["cost_nano"]}]
        assert quiet.chat().is_success
        assert Tenant(new, quiet.name, revoked.key_id, revoked.key).chat().status_code == 401
        new.assert_books_balance()
        assert new.cli("ledger", "verify")["balanced"]
        assert not new.query("SELECT * FROM engines WHERE state = 'failed'")

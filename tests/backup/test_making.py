import errno
import gzip
import shutil
import stat
import tarfile
import types
from pathlib import Path

import pytest

from appliance.errors import Conflict, Invalid, NotFound, Unavailable
from appliance.host.backup.making import make_backup
from appliance.observe.webhooks import WebhookTerms, remove_webhook, set_webhook
from appliance.store.database import Store
from tests.support.accounts import ACT, charge, new_tenant
from tests.support.backups import HOOK_URL, PASSPHRASE, members, restore, rows


def test_a_backup_is_one_private_file_and_names_what_it_leaves_out(used, tmp_path):
    (used.models / "my-weights").mkdir()
    (used.root / "notes.txt").write_text("mine")
    (folder := tmp_path / "out").mkdir()
    made = make_backup(used, folder, lambda: PASSPHRASE)
    assert list(folder.iterdir()) == [Path(made.file)]
    assert stat.S_IMODE(Path(made.file).stat().st_mode) == 0o600
    assert made.files == ["control.db", "models/mine é.toml", "settings.toml"]
    assert list(members(made.file)) == ["backup.json", "secrets.sealed", *made.files]
    assert made.left_out == ["models/my-weights", "notes.txt"]
    assert make_backup(used, folder, None).file != made.file


@pytest.mark.parametrize("passphrase", [lambda: PASSPHRASE, None])
def test_no_secret_past_or_present_is_in_the_file(used, tmp_path, passphrase):
    with Store(used.store) as store, store.write():
        store.execute("PRAGMA secure_delete = OFF")
        for number in range(12):
            set_webhook(store, ACT, f"h{number}", WebhookTerms(url=HOOK_URL + "x" * 150 * number))
        remove_webhook(store, ACT, "h11")
    plain = gzip.decompress(Path(make_backup(used, tmp_path, passphrase).file).read_bytes())
    assert b"acme" in plain
    for secret in (b"whsec_", b"token-in-the-url", b"tbop-", used.master_secret.read_bytes()):
        assert secret not in plain
    assert rows(used, "webhooks")[0]["url"] == HOOK_URL


def test_it_takes_no_write_lock_and_holds_exactly_what_was_committed(used, tmp_path, elsewhere):
    with Store(used.store) as desk:
        charge(desk, "acme", 11)
        with desk.write():
            new_tenant(desk, "uncommitted")
            made = make_backup(used, tmp_path, None)
    restore(elsewhere, Path(made.file))
    assert [account["balance_nano"] for account in rows(elsewhere, "accounts")] == [4289]


def test_a_full_disk_leaves_the_earlier_backup_and_no_part_of_the_new(used, file, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before, listing = file.read_bytes(), set(file.parent.iterdir())
    monkeypatch.setattr(tarfile.TarFile, "addfile", full)
    with pytest.raises(OSError, match="No space"):
        make_backup(used, file, None, overwrite=True)
    assert (file.read_bytes(), set(file.parent.iterdir())) == (before, listing)
    assert not (used.run / "backup").exists()


def test_it_does_not_fill_the_disk_under_the_live_store(used, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=2**25))
    with pytest.raises(Unavailable, match="Free some space"):
        make_backup(used, tmp_path, None)


def test_only_a_backup_is_overwritten_and_only_when_asked(used, file):
    with pytest.raises(Conflict, match="--overwrite"):
        make_backup(used, file, None)
    with pytest.raises(Conflict, match="is not a backup"):
        make_backup(used, used.store, None, overwrite=True)
    make_backup(used, file, None, overwrite=True)
    assert "secrets.sealed" not in members(file)


def test_mistakes_are_named(used, tmp_path, elsewhere):
    with pytest.raises(NotFound, match="no box in"):
        make_backup(elsewhere, tmp_path, None)
    with pytest.raises(NotFound, match="no folder"):
        make_backup(used, tmp_path / "absent" / "b.tar.gz", None)
    with pytest.raises(Invalid, match="too short"):
        make_backup(used, tmp_path, lambda: "short")


@pytest.mark.parametrize("name", ["models/planted.toml", "usage/tenants/all.parquet"])
def test_a_link_to_the_master_secret_is_never_packed(used, tmp_path, name):
    (link := used.root / name).parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(used.master_secret)
    with pytest.raises(Invalid, match="link to the master secret"):
        make_backup(used, tmp_path, None)

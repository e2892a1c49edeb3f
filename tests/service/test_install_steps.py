"""Steps of install, upgrade and uninstall, on a staged tree and with systemd left out."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from appliance.host.service import folders, uninstalling, upgrading
from appliance.host.service.layout import Layout
from appliance.store.database import Store
from appliance.store.migrations import migrate
from appliance.tenants.salts import make_master_secret
from tests.support.fleet_rig import serve_sim_chat


@pytest.fixture
def layout(tmp_path):
    layout = Layout(tmp_path)
    folders.make_folders(layout)
    make_master_secret(layout.home.master_secret)
    return layout


@pytest.mark.parametrize("device", ["gpu", "simulated"])
def test_an_upgrade_installs_the_engines_of_its_pins_before_it_takes_over(
    layout, monkeypatch, device
):
    migrate(layout.home.store)
    with Store(layout.home.store) as store:
        serve_sim_chat(layout.home, store, 1)
        store.execute("UPDATE pools SET device = ?", [device])
        version = store.value("SELECT json_extract(manifest, '$.engine_version') FROM models")
    done, new = [], layout.releases / "new"
    new.mkdir(parents=True)

    def install(version, device, _progress):
        done.append((version, device, layout.current.exists()))

    monkeypatch.setattr(upgrading, "as_service_user", contextlib.nullcontext)
    monkeypatch.setattr(folders, "make_users", lambda _: None)
    monkeypatch.setattr(upgrading, "ensure_environment", install)
    monkeypatch.setattr(upgrading, "restart_service", lambda *_: done.append("restart"))
    upgrading.activate(layout, new, lambda _: None)
    assert done == [(version, "gpu", False)] * (device == "gpu") + ["restart"]
    assert layout.current.resolve() == new


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_an_install_takes_over_what_root_restored_into_the_service_s_home(layout, monkeypatch):
    home, service = layout.home, 54321
    monkeypatch.setattr(Layout, "is_staged", False)
    monkeypatch.setattr(folders.pwd, "getpwnam", lambda _: SimpleNamespace(pw_uid=service))
    monkeypatch.setattr(folders.grp, "getgrnam", lambda _: SimpleNamespace(gr_gid=service))
    folders.make_folders(layout)
    assert home.root.stat().st_uid == service

    restored = [home.store, home.usage / "views.sql"]
    for path in restored:
        path.touch()
    folders.make_folders(layout)
    folders.seal(home)
    assert [path.stat().st_uid for path in restored] == [service, service]
    assert home.master_secret.stat().st_uid == 0


def test_a_purge_leaves_the_backups_and_the_passphrase_that_opens_them(layout):
    kept = {layout.backups / "nightly.tar", layout.etc / "backup.passphrase"}
    for path in (*kept, layout.etc / "tls" / "key.pem", layout.cache / "weights"):
        path.touch()
    for step in uninstalling.steps(layout, purge=True):
        step.do()
    assert {path for path in layout.root.rglob("*") if path.is_file()} == kept

"""Where the master secret comes from, and its rotation."""

import pytest

from appliance.batches.file_keys import ensure_key, find_key
from appliance.errors import Conflict, Invalid
from appliance.host.locks import Lock
from appliance.isolation import master_rotation
from appliance.isolation.master_rotation import rotate_master_secret
from appliance.observe.desks import desk_lock_name
from appliance.tenants.audit import Act
from appliance.tenants.salts import cache_salt, make_master_secret, read_master_secret
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.box import Box


@pytest.fixture
def old(home):
    make_master_secret(home.master_secret)
    return read_master_secret(home.master_secret)


@pytest.fixture
def opens(home, store, old):
    """Whether a secret opens what a tenant stored under the old one."""
    tenant = add_tenant(store, Act("ann", 1), NewTenant(name="acme"))
    sealed = ensure_key(store, old, tenant.id).seal("file", b"kept")

    def opens(secret):
        key = find_key(store, secret, tenant.id)
        return key is not None and key.unseal("file", sealed) == b"kept"

    return opens


def test_a_credential_wins_and_may_show_systemds_acl(home, old, tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert read_master_secret(home.master_secret) == old
    (handed := tmp_path / "master.secret").write_bytes(bytes(32))
    handed.chmod(0o440)
    home.master_secret.unlink()
    assert read_master_secret(home.master_secret) == bytes(32)
    handed.chmod(0o444)
    with pytest.raises(Invalid, match="Other users"):
        read_master_secret(home.master_secret)


def test_rotation_keeps_stored_files_and_shuts_the_old_secret_out(home, old, opens):
    assert rotate_master_secret(home, home.master_secret).file_keys == 1
    new = read_master_secret(home.master_secret)
    assert (opens(new), opens(old)) == (True, False)
    assert [path.name for path in home.root.glob("*master*")] == ["master.secret"]


@pytest.mark.parametrize(
    ("step", "call"),
    [("write_private", 1), ("rewrap", 1), ("write_private", 2), ("forget_wrappings", 1)],
)
def test_a_rotation_that_dies_at_any_step_loses_nothing(home, old, opens, monkeypatch, step, call):
    real, calls = getattr(master_rotation, step), []

    def dying(*arguments):
        calls.append(step)
        if len(calls) == call:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(master_rotation, step, dying)
    with pytest.raises(KeyboardInterrupt):
        rotate_master_secret(home, home.master_secret)
    assert opens(read_master_secret(home.master_secret))
    rotate_master_secret(home, home.master_secret)
    assert (opens(read_master_secret(home.master_secret)), opens(old)) == (True, False)


@pytest.mark.parametrize("lock", ["up", "admission", desk_lock_name("draining")])
def test_it_is_refused_under_a_gateway(home, old, lock):
    with Lock.wait(home.lock(lock)), pytest.raises(Conflict, match="Stop the box"):
        rotate_master_secret(home, home.master_secret)
    assert read_master_secret(home.master_secret) == old


@pytest.mark.slow
def test_after_a_rotation_the_same_key_works_under_a_new_salt(tmp_path):
    with Box(tmp_path, "sim-chat", "--simulate", 1) as box:
        tenant, before = box.tenant(), box.home.master_secret.read_bytes()
        assert "Stop the box" in box.run("isolation", "rotate-secret").stderr
        box.stop()
        box.cli("isolation", "rotate-secret")
        box.start().inject(record_requests=True)
        assert tenant.chat().is_success
        [row] = box.query("SELECT trust_group FROM keys WHERE id = ?", tenant.key_id)
        salts = [
            cache_salt(s, row["trust_group"], 1)
            for s in (box.home.master_secret.read_bytes(), before)
        ]
        assert box.received()[-1].body["cache_salt"] == salts[0] != salts[1]
        box.assert_books_balance()

"""What `up` serves, given what the store says."""

import shutil
from pathlib import Path

import pytest

from appliance import clock
from appliance.errors import Conflict, Invalid, Unavailable
from appliance.fleet.version_pools import close_pools, open_pools
from appliance.host.home import user_cache
from appliance.registry import versions
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.fleet_rig import ACT
from tests.support.small_models import model_files, write_model


def states(box):
    return box.query("SELECT state, id IN (SELECT model_id FROM offers) FROM models ORDER BY id")


def pools(box):
    return box.query("SELECT name, min_replicas FROM pools WHERE enabled ORDER BY id")


def overrides(box):
    entries = "SELECT after ->> 'reason' FROM audit WHERE action = 'model.override'"
    return [reason for (reason,) in box.query(entries)]


def challenger(box, version="v2"):
    added = box.cli("model", "add", "sim-chat", "--version", version)
    with box.store() as store:
        open_pools(store, ACT, added["id"], min_replicas=1, max_replicas=3)
        versions.go_live(store, ACT, added["id"])
    return added["id"]


def test_up_records_one_override_and_a_plain_up_then_serves_what_is_live_offline(hub, stopped):
    hub.publish("lab/a", model_files())
    hub.publish("lab/b", model_files(weight_bytes=99))
    box = stopped()
    assert box.up("lab/a") == ["lab/a"]
    assert box.up("lab/b") == ["lab/b"]
    assert "lab/a is live, but not served" in box.said[-1]
    hub.requests.clear()
    assert box.up() == box.up("lab/a", "lab/b") == ["lab/a", "lab/b"]
    assert (hub.requests, box.said) == ([], [])
    assert overrides(box) == ["named to `tokenbooth up`"] * 2


def test_a_changed_model_is_staged_with_a_warning_until_it_is_told_to_replace(stopped, tmp_path):
    box, folder = stopped(), write_model(tmp_path / "m")
    box.up(folder)
    box.query("UPDATE pools SET min_replicas = 0, sized_by_operator = 1")
    write_model(folder, "another template")
    assert box.up(folder) == ["m"]
    assert states(box) == [("live", 1), ("staging", 0)]
    assert "m has changed (tokenizer_config.json), and tenants still get" in box.said[0]
    assert box.query("SELECT message FROM events WHERE severity = 'warning'") == [(box.said[0],)]
    box.up(folder, replace=True)
    assert states(box) == [("retired", 0), ("live", 1)]
    assert (pools(box), overrides(box)[-1]) == ([("m", 0)], "named to `tokenbooth up` --replace")
    with pytest.raises(Invalid, match="needs the model"):
        box.up(replace=True)


def test_a_new_revision_that_cannot_be_fetched_does_not_keep_the_old_one_down(hub, stopped):
    box, commit = stopped(), hub.publish("lab/m", model_files())
    box.add("lab/m")
    box.up("lab/m")
    manifest = box.home.models / "lab--m.toml"
    manifest.write_text(manifest.read_text().replace(commit, "f" * 40))
    hub.status = 503
    assert box.up("lab/m") == ["lab/m"]
    assert "is served as before" in box.said[0]


@pytest.mark.parametrize("names", [(), ("sim-chat",)])
def test_a_restart_keeps_a_promotion_and_the_pools_of_every_version(stopped, names):
    box = stopped()
    box.up("sim-chat", simulate=4)
    promoted, closed = challenger(box), challenger(box, "v3")
    with box.store() as store:
        versions.make_champion(store, ACT, promoted)
        close_pools(store, ACT, closed)
    before = pools(box), states(box)
    assert before[0] == [("sim-chat@simulated", 2), ("sim-chat", 1)]
    assert box.up(*names, simulate=4) == ["sim-chat"]
    assert (pools(box), states(box)) == before
    assert overrides(box) == ["a simulated box, by `tokenbooth up --simulate`"]


def test_reservations_follow_the_champion_and_a_rollout_bars_retirement(stopped):
    box = stopped()
    box.up("sim-chat", simulate=4)
    second = challenger(box)
    with box.store() as store:
        tenant = add_tenant(store, ACT, NewTenant(name="acme"))
        store.insert("reservations", tenant_id=tenant.id, pool_id=1, slots=5)
        store.insert("splits", name="sim-chat", rollout_id=1, challenger_id=second, share=0.5)
        versions.deprecate(store, ACT, 1, ACT.at + 1)
        versions.retire_due(store, ACT.at + 1)
        for version in (1, second):
            with pytest.raises(Conflict, match="is in a rollout"):
                versions.retire(store, ACT, version)
        store.execute("DELETE FROM splits")
        versions.make_champion(store, ACT, second)
        versions.retire_due(store, ACT.at)
        assert states(box) == [("deprecated", 0), ("live", 1)]
        versions.retire_due(store, ACT.at + 1)
    assert states(box) == [("retired", 0), ("live", 1)]
    assert box.query("SELECT pool_id, slots FROM reservations") == [(2, 5)]


def test_up_brings_no_retired_version_back_and_puts_no_staging_one_live_unasked(stopped, tmp_path):
    box, folder = stopped(), write_model(tmp_path / "m")
    box.add(folder)
    assert (box.up(), states(box)) == ([], [("staging", 0)])
    box.up("m")
    box.cli("model", "retire", "m", "--force")
    assert box.up() == box.up("m") == []
    assert "is retired" in box.said[0]
    assert box.up("m", replace=True) == ["m"]
    assert pools(box) == [("m", 1)]


def test_a_limit_holds_from_before_a_model_is_live_until_after_it_is_replaced(stopped, tmp_path):
    box, folder = stopped(), write_model(tmp_path / "m")
    box.add(folder)
    box.cli("model", "limit", "m", "--tier", "reserved")
    box.cli("model", "alias", "fast", "m")
    assert box.cli("model", "show", "m")["champion"] is None
    box.up("m")
    box.cli("model", "retire", "m", "--force")
    box.up(write_model(folder, "another template"))
    shown = box.cli("model", "show", "fast")
    assert shown["champion"] == shown["versions"][1]["version"]
    assert shown["limited_to"] == {"tiers": ["reserved"], "tenants": []}
    with pytest.raises(Conflict, match="'fast' is an alias of m"):
        box.add(folder, "--name", "fast")


def test_on_another_box_the_weights_of_the_stored_revision_are_fetched_again(
    hub, stopped, tmp_path, monkeypatch
):
    hub.publish("lab/m", files := model_files())
    old, new = stopped(), stopped("restored")
    old.up("lab/m")
    hub.publish("lab/m", model_files(weight_bytes=99))
    shutil.copytree(old.home.root, new.home.root)
    shutil.rmtree(user_cache())
    monkeypatch.setenv("TOKENBOOTH_CACHE", str(tmp_path / "elsewhere"))
    assert new.up() == new.up("lab/m") == ["lab/m"]
    [(folder,)] = new.query("SELECT folder FROM models")
    assert Path(folder).is_relative_to(user_cache())
    assert {path.name: path.read_bytes() for path in Path(folder).iterdir()} == files


def test_one_models_lost_files_do_not_keep_another_down(hub, stopped, tmp_path):
    hub.publish("lab/m", model_files(weight_bytes=99))
    box, folder = stopped(), write_model(tmp_path / "mine")
    box.up(folder, "lab/m")
    for lost in (folder, user_cache()):
        shutil.rmtree(lost)
    box.up()
    assert len(box.said) == 1
    assert "cannot be started. There is no model folder" in box.said[0]


def test_a_box_that_lost_its_gpus_does_not_try_their_model_on_the_cpu(stopped, tmp_path):
    box = stopped()
    box.up(write_model(tmp_path / "large"))
    box.query("UPDATE models SET manifest = json_set(manifest, '$.min_gpu_gb', 40)")
    with pytest.raises(Unavailable, match="large needs a GPU"):
        box.up()
    box.up(write_model(tmp_path / "small"))
    assert box.up() == ["small"]
    assert box.said == ["large is live, but not served: it needs a GPU, and none was found."]


def test_a_sunset_must_be_ahead_and_of_a_version_with_tenants(stopped):
    box = stopped()
    box.up(simulate=1)
    box.cli("model", "add", "sim-chat", "--version", "v2")
    with pytest.raises(Conflict, match="is staging"):
        box.cli("model", "deprecate", "sim-chat@v2", "--sunset", "1d")
    with pytest.raises(Invalid, match="next ten years"):
        box.cli("model", "deprecate", "sim-chat", "--sunset", clock.day_of(clock.now()))
    box.cli("model", "deprecate", "sim-chat", "--sunset", "1d")
    assert box.cli("model", "deprecate", "sim-chat", "--cancel")["state"] == "live"


def test_a_demos_home_never_serves_real_models(stopped):
    box = stopped()
    box.up("sim-chat", simulate=1)
    box.home.demo_keys.write_text("{}")
    with pytest.raises(Conflict, match="invented books"):
        box.up()

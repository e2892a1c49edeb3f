import pytest

from appliance.errors import Conflict, Invalid
from appliance.fleet import maintenance
from appliance.fleet.gpus import discover_gpus
from appliance.fleet.maintenance import OffTerms, OnTerms
from appliance.tenants.audit import Act
from tests.support.box import Box, events
from tests.support.fleet_rig import serve_sim_chat
from tests.support.nvml_stand_in import StandIn
from tests.support.waiting import wait_for

ACT = Act("tester", 1)


def test_orders_may_be_repeated_and_reversed(home, store):
    def state():
        return maintenance.view(store, home).state

    maintenance.end(store, ACT, OffTerms())
    for _ in range(2):
        maintenance.begin(store, ACT, OnTerms("driver"))
    assert state() == "draining"
    maintenance.end(store, ACT, OffTerms())
    assert state() == "resuming"
    maintenance.begin(store, ACT, OnTerms())
    # As from a controller that had not seen the new order yet.
    maintenance.reopen(store, 2)
    assert state() == "draining"
    maintenance.end(store, ACT, OffTerms(at_once=True))
    maintenance.free_driver(store)
    assert (state(), store.value("SELECT release_until FROM gpu_source")) == ("off", 0)
    actions = [action for (action,) in store.execute("SELECT action FROM audit ORDER BY id")]
    assert actions == ["maintenance.on", "maintenance.off"] * 2


def test_it_is_refused_with_a_bad_reason_or_under_a_gate(home, store):
    with pytest.raises(Invalid, match="one line"):
        maintenance.begin(store, ACT, OnTerms("two\nlines"))
    serve_sim_chat(home, store, 1)
    run = {"settings": "{}", "note": "", "started_by": "tester", "started_at": 1}
    store.insert("gate_runs", model_id=1, state="running", **run)
    with pytest.raises(Conflict, match="gate is running"):
        maintenance.begin(store, ACT, OnTerms())
    assert not maintenance.is_closed(store)


def test_up_does_not_keep_hold_of_the_driver(home, tmp_path, tmp_path_factory, monkeypatch):
    driver = StandIn(tmp_path / "nvml", tmp_path_factory.getbasetemp(), monkeypatch)
    driver.plug(1)
    assert (len(discover_gpus(home)), driver.clients()) == (1, "0")


class ClosedBox(Box):
    def _has_its_minimum(self):
        return self.query("SELECT 1 FROM box WHERE maintenance_at") or super()._has_its_minimum()


@pytest.mark.slow
def test_a_stream_finishes_and_the_box_stays_closed_through_a_restart(tmp_path):
    with ClosedBox(tmp_path, "--simulate", 1, start_seconds=240) as box:
        tenant = box.tenant()
        box.inject(pause_after_tokens=2)
        with tenant.stream(max_tokens=10) as running:
            heard = events(running)
            next(heard)
            seen = box.cli("maintenance", "on", "--no-wait", "--reason", "driver update")
            assert (seen["state"], seen["open_requests"]) == ("draining", 1)
            wait_for(lambda: not box.is_ready(), "the gateway to close")
            refused = tenant.chat()
            assert (refused.status_code, refused.json()["error"]["code"]) == (503, "maintenance")
            assert int(refused.headers["retry-after"]) > 0
            box.inject(pause_after_tokens=None)
            assert list(heard)[-1] == "[DONE]"
        assert "the driver is free" in box.run("maintenance", "on").stdout
        assert box.admin("GET", "/gpus")["released_until"]
        made = box.query("SELECT id, state FROM engines")
        assert {engine["state"] for engine in made} == {"stopped"}

        box.stop()
        box.start()
        assert "maintenance  on, since" in box.run("status").stdout
        assert tenant.chat().status_code == 503
        assert box.query("SELECT id, state FROM engines") == made

        assert box.cli("maintenance", "off")["unserved"] == {}
        wait_for(box.is_ready, "the gateway to open")
        assert tenant.chat().status_code == 200
        assert (
            box.query("SELECT * FROM events WHERE severity != 'info' AND kind != 'disk_full'") == []
        )
        box.assert_books_balance()

"""An engine proves itself before it serves."""

from pathlib import Path

import pytest

from appliance.registry.gate.probe import Probe
from appliance.simulator import faults
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.fleet_rig import ACT, Rig
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def rig(home, store):
    rig = Rig(home, store).prepare(crash_loop_failures=1)
    yield rig
    rig.close()


def dedicate(rig):
    tenant = add_tenant(rig.store, ACT, NewTenant(name="acme", tier="dedicated"))
    rig.store.execute("UPDATE pools SET tenant_id = ?", [tenant.id])


def fate(rig, **start_faults):
    """What the first engine proved, and whether it was ever ready."""
    faults.set_start_faults(rig.folder, **start_faults)
    rig.start()
    wait_for(lambda: rig.engines("ready") or rig.engines("failed"), "the engine's start to end")
    return rig.store.execute("SELECT proof, ready_at IS NOT NULL FROM engines").fetchone()


def test_a_sound_engine_is_proved_on_both_routes(rig):
    assert fate(rig, record_requests=True) == ("proved", True)
    asked = faults.received(Path(rig.engines("ready")[0].socket))[-6:]
    assert [r.path for r in asked] == ["/v1/completions"] * 3 + ["/v1/chat/completions"] * 3


def test_an_engine_that_drops_the_salt_is_never_ready_even_when_dedicated(rig):
    dedicate(rig)
    assert fate(rig, ignore_salt=True) == ("leak", False)
    assert "it ignores the salt" in rig.engines("failed")[0].detail
    assert [event.severity for event in rig.events("engine_refused_isolation")] == ["alert"]


@pytest.mark.parametrize("dedicated", [False, True])
def test_an_engine_that_shows_no_hit_serves_only_a_dedicated_pool(rig, dedicated):
    if dedicated:
        dedicate(rig)
    assert fate(rig, never_cache=True) == ("inconclusive", dedicated)


@pytest.mark.parametrize(
    ("fault", "expected"), [("never_cache", ("no_cache", True)), ("ignore_salt", ("leak", False))]
)
def test_a_cache_that_is_said_to_be_off_is_tried_all_the_same(rig, monkeypatch, fault, expected):
    scrape = Probe.metrics

    async def cache_off(probe):
        return (await scrape(probe)).replace('caching="True"', 'caching="False"')

    monkeypatch.setattr(Probe, "metrics", cache_off)
    assert fate(rig, **{fault: True}) == expected

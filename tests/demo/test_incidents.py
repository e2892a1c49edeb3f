"""Each incident on one demo box: its alert fires, `explain` names its cause, and it resolves."""

import time

import pytest

from appliance.billing.verification import verify_ledger
from appliance.client import alerts, fleet, gpus, models, rollouts, slo
from appliance.client.explain import explain
from appliance.demo.live import live_demo
from appliance.errors import Conflict, NotFound
from appliance.observe.slo.views import ObjectiveTerms
from appliance.store.database import Store

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# A machine with other work to do is slow and short of disk, which is no incident of the demo's.
SETTINGS = """
[engines]
stall_seconds = 600
[alerts]
disk_free_percent = 0
"""
OBJECTIVES = ObjectiveTerms(first_token_seconds=3, per_token_seconds=1)
OF_OVERLOAD = ("first_token_burn", "availability_burn")


def until(condition, what, seconds=240):
    """As `wait_for`, but at a pace that does not load the controller."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return value


@pytest.fixture(scope="module")
def demo():
    with live_demo(incident_seconds=12, settings=SETTINGS) as demo:
        slo.set_objectives(demo.admin, OBJECTIVES)
        yield demo
        with Store(demo.box.home.store) as store:
            assert verify_ledger(store).mismatch is None


def all_alerts(demo):
    return alerts.list_alerts(demo.admin, resolved=True)


def play(demo, incident, names, urgency="page"):
    """Gives the incident's alert, and its first cause while it fires and once all is well."""
    earlier = {alert.id for alert in all_alerts(demo)}

    def raised():
        return [alert for alert in all_alerts(demo) if alert.id not in earlier]

    demo.incidents.start(incident)
    with pytest.raises(Conflict, match="under way"):
        demo.incidents.start("burst")
    alert, *_ = until(
        lambda: [a for a in raised() if a.name in names and a.urgency == urgency], f"one of {names}"
    )

    def first_cause():
        # Until enough of a surge has settled, only its symptom shows.
        causes = explain(demo.admin, alert.id).causes
        return causes and causes[0].cause != "queue" and causes[0]

    first = until(first_cause, "a cause behind the queue", 60)

    def has_healed():
        firing = [a for a in raised() if not a.resolved_at]
        # A slow rule's ticket lasts for minutes even in a drill.
        lasting = [a for a in firing if a.name.endswith("_burn") and a.urgency == "ticket"]
        pools = fleet.list_pools(demo.admin)
        return firing == lasting and all(pool.ready >= pool.min_replicas for pool in pools)

    until(lambda: not demo.incidents.is_under_way, "the incident to end by itself")
    until(has_healed, "its alerts to resolve")
    # Whichever of them the operator picks.
    pages = [a for a in raised() if a.urgency == "page" or a.id == alert.id]
    assert {explain(demo.admin, a.id).causes[0].cause for a in pages} == {first.cause}
    return alert, first


def test_the_usual_traffic_raises_no_alert(demo):
    def served():
        with Store(demo.box.home.store) as store:
            return store.execute(
                """SELECT tenant_id, model, outcome FROM requests WHERE tenant_id
                   AND admitted_at > (SELECT min(started_at) FROM desks)"""
            ).fetchall()

    # Enough for every rule to be past its guard against small samples.
    until(lambda: len(served()) >= 70, "the tenants' requests")
    tenants, names, outcomes = map(set, zip(*served(), strict=True))
    assert (len(tenants), len(names), outcomes) == (len(demo.box.keys), 3, {"completed"})
    assert all_alerts(demo) == []
    with pytest.raises(Conflict, match="No incident"):
        demo.incidents.end()
    with pytest.raises(NotFound, match="gpu-fault"):
        demo.incidents.start("flood")


def test_a_burst(demo):
    alert, first = play(demo, "burst", OF_OVERLOAD)
    assert (alert.pool, first.cause) == ("sim-chat", "demand")


def test_a_noisy_tenant(demo):
    alert, first = play(demo, "noisy-tenant", OF_OVERLOAD)
    assert (alert.pool, first.cause) == ("sim-chat", "tenant")
    assert "ponderworks" in first.text


def test_a_bad_rollout(demo):
    _, first = play(demo, "bad-rollout", ["rollout_rolled_back"], "ticket")
    assert first.cause == "rollout"
    assert "v3" in first.text
    assert rollouts.show_rollout(demo.admin, "sim-chat").state == "rolled_back"
    assert models.show_model(demo.admin, "sim-chat").champion == "v2"


def test_a_gpu_fault(demo):
    alert, first = play(demo, "gpu-fault", ["gpu_fault"])
    gpu = gpus.show_gpu(demo.admin, alert.subject.removeprefix("gpu "))
    assert first.cause == "gpu"
    assert f"GPU {gpu.index}" in first.text
    assert (gpu.health, gpu.causes) == ("ok", [])

"""Each incident on one demo box: its alert fires, `explain` names its cause, and it resolves.

These wait for each outcome. What `explain` says at each second is tested in tests/observe.
"""

import contextlib
import time

import pytest

from appliance.billing.verification import verify_ledger
from appliance.client import alerts, fleet, gpus, models, rollouts, slo
from appliance.client.explain import explain
from appliance.demo.live import live_demo
from appliance.errors import Conflict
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
OBJECTIVES = ObjectiveTerms(first_token_seconds=20, per_token_seconds=5)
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
    with live_demo(incident_seconds=900, settings=SETTINGS) as demo:
        slo.set_objectives(demo.admin, OBJECTIVES)
        yield demo
        with Store(demo.box.home.store) as store:
            assert verify_ledger(store).mismatch is None


def all_alerts(demo):
    return alerts.list_alerts(demo.admin, resolved=True)


def play(demo, incident, names, cause, text="", urgency="page"):
    """Lets the incident go on until its alert is put down to that cause, and gives the alert."""
    earlier = {alert.id for alert in all_alerts(demo)}

    def raised():
        new = [alert for alert in all_alerts(demo) if alert.id not in earlier]
        return [alert for alert in new if alert.name in names and alert.urgency == urgency]

    def is_explained(alert):
        causes = explain(demo.admin, alert.id).causes
        return causes and causes[0].cause == cause and text in causes[0].text

    def has_healed():
        pools = fleet.list_pools(demo.admin)
        is_quiet = all(alert.resolved_at for alert in raised())
        return is_quiet and all(pool.ready >= pool.min_replicas for pool in pools)

    demo.incidents.start(incident)
    try:
        alert = until(lambda: next(filter(is_explained, raised()), None), f"{names} for {cause}")
    finally:
        # A bad rollout ends by itself.
        with contextlib.suppress(Conflict):
            demo.incidents.end()
        until(lambda: not demo.incidents.is_under_way, "the incident to end")
    until(has_healed, "its alerts to resolve")
    return alert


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


def test_a_burst(demo):
    assert play(demo, "burst", OF_OVERLOAD, "demand").pool == "sim-chat"


def test_a_noisy_tenant(demo):
    assert play(demo, "noisy-tenant", OF_OVERLOAD, "tenant", "ponderworks").pool == "sim-chat"


def test_a_bad_rollout(demo):
    play(demo, "bad-rollout", ["rollout_rolled_back"], "rollout", "v3", urgency="ticket")
    assert rollouts.show_rollout(demo.admin, "sim-chat").state == "rolled_back"
    assert models.show_model(demo.admin, "sim-chat").champion == "v2"


def test_a_gpu_fault(demo):
    alert = play(demo, "gpu-fault", ["gpu_fault"], "gpu")
    gpu = gpus.show_gpu(demo.admin, alert.subject.removeprefix("gpu "))
    assert f"GPU {gpu.index}" in explain(demo.admin, alert.id).causes[0].text
    assert (gpu.health, gpu.causes) == ("ok", [])

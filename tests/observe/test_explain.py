"""Four incidents, each with a decoy: the right alert, the true cause first, and then its end."""

import pytest

from appliance.clock import SECOND
from appliance.errors import NotFound
from appliance.fleet.gpu_standing import Cause, Record, save_record
from appliance.fleet.pool_changes import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.fleet.pool_rows import enabled_pools
from appliance.observe import runbooks
from appliance.observe.explain import arrivals
from tests.support.slo_rig import FAILED, MODEL, SLOW, SloRig


@pytest.fixture(params=[1, 60], ids=["real", "drill"])
def rig(request, home, store):
    rig = SloRig(home, store, slo={"speed_up": request.param})
    rig.step = 60 if request.param == 1 else 2
    rig.run(70, lambda: calm(rig), rig.step, alerts=False)
    return rig


def calm(rig, **columns):
    """Tenant t0 is always by far the largest."""
    for tenant, requests in enumerate((12, 2, 2, 2)):
        rig.serve(requests, tenant, **columns)


def until_it_pages(rig, traffic):
    for _ in range(20):
        rig.run(1, traffic, rig.step)
        if pages := [alert for alert in rig.alerts() if alert.urgency == "page"]:
            rig.run(3, traffic, rig.step)
            return pages[-1]
    raise AssertionError("nothing paged")


def assert_it_resolves(rig, alert, cause):
    rig.run(35, lambda: calm(rig), rig.step)
    assert alert.id not in [firing.id for firing in rig.alerts()]
    assert rig.explain(alert.id).causes[0].cause == cause, "also in hindsight"


def break_gpu(rig, uuid):
    cause = Cause("xid", "Xid 79: it fell off the bus.", rig.now)
    save_record(rig.store, uuid, Record("evacuate", (cause,)))


def start_rollout(rig):
    rig.start()
    return next(pool.id for pool in enabled_pools(rig.store) if pool.version == "v2")


def test_a_burst_is_not_blamed_on_the_largest_tenant_or_a_sound_rollout(rig):
    challenger = start_rollout(rig)
    alert = until_it_pages(
        rig, lambda: ([calm(rig, **SLOW) for _ in range(3)], rig.serve(pool_id=challenger))
    )
    found = rig.explain()
    assert (alert.name, found.runbook) == ("first_token_burn", "adding-capacity")
    assert [finding.cause for finding in found.causes] == ["demand", "queue"]
    assert_it_resolves(rig, alert, "demand")


def test_a_noisy_tenant_is_named_and_not_a_fault_on_an_unused_gpu(rig):
    def noisy():
        calm(rig, **SLOW), rig.serve(10, 2, **SLOW), rig.refuse(40, tenant=2)

    alert = until_it_pages(rig, noisy)
    break_gpu(rig, "GPU-3"), rig.run(1, noisy, rig.step)
    first = rig.explain(alert.id).causes[0]
    assert alert.name in ("availability_burn", "first_token_burn")
    assert (first.cause, first.text.split()[:2]) == ("tenant", ["Tenant", "t2"])
    assert rig.explain(rig.refuse(1, tenant=1)).causes[0].cause == "tenant"
    assert_it_resolves(rig, alert, "tenant")


def test_a_tenant_that_crowds_the_others_out_of_a_full_pool_is_named(rig):
    until_it_pages(rig, lambda: [rig.serve(n, t, **SLOW) for t, n in enumerate((5, 1, 1, 11))])
    assert rig.explain().causes[0].text.startswith("Tenant t3")


def test_a_tenant_that_far_outgrows_the_others_is_named_though_they_grew_too(rig):
    until_it_pages(rig, lambda: (calm(rig, **SLOW), calm(rig, **SLOW), rig.serve(80, 2, **SLOW)))
    assert rig.explain().causes[0].text.startswith("Tenant t2")


def test_what_was_shed_earlier_in_the_minute_is_not_counted_against_a_tenant(rig):
    def wait(seconds):
        rig.run(seconds // 2, lambda: calm(rig), 2, alerts=False)

    wait(60 - rig.now // SECOND % 60 + 4)
    rig.refuse(500, tenant=1)
    wait(30)
    since = rig.now
    rig.refuse(100, tenant=2)
    wait(10)
    [pool] = enabled_pools(rig.store)
    asked = arrivals.asked(rig.store, pool.id, (since, rig.now), rig.now).tenants
    assert asked["t1"] == asked["t3"]
    assert asked["t2"].requests == pytest.approx(asked["t3"].requests + 10)


def test_an_old_fault_on_a_gpu_that_serves_on_is_not_blamed(rig):
    break_gpu(rig, "GPU-1")
    rig.run(30, lambda: calm(rig), rig.step)
    rig.run(12, lambda: [calm(rig, **SLOW) for _ in range(2)], rig.step)
    assert rig.explain("first_token_burn").causes[0].cause == "demand"


def test_a_second_incident_is_compared_with_the_calm_and_not_with_the_first(rig):
    def noisy():
        calm(rig, **SLOW), rig.serve(20, 2, **SLOW)

    rig.run(45, noisy, rig.step, alerts=False)
    rig.run(10, lambda: calm(rig), rig.step, alerts=False)
    rig.run(6, noisy, rig.step)
    assert rig.explain().causes[0].text.startswith("Tenant t2")


def test_a_gpu_fault_outranks_the_retries_that_it_causes(rig):
    def retrying():
        calm(rig, **SLOW), calm(rig, **SLOW)

    break_gpu(rig, "GPU-1")
    fault = until_it_pages(rig, retrying)
    rig.run(10, retrying, rig.step)
    assert (fault.name, rig.explain(fault.id).causes[0].cause) == ("gpu_fault", "gpu")
    burn = rig.explain("first_token_burn")
    assert [finding.cause for finding in burn.causes][:2] == ["gpu", "demand"]
    assert "Xid 79" in burn.causes[0].text
    save_record(rig.store, "GPU-1", Record())
    assert_it_resolves(rig, fault, "gpu")


@pytest.mark.parametrize(
    ("flaw", "name"),
    [(FAILED, "availability_burn"), ({"duration_us": 9 * SECOND}, "per_token_burn")],
)
def test_a_bad_rollout_outranks_the_load_that_it_moves_to_its_pool(rig, flaw, name):
    challenger = start_rollout(rig)
    alert = until_it_pages(rig, lambda: (calm(rig), rig.serve(5, pool_id=challenger, **flaw)))
    first = rig.explain().causes[0]
    assert (alert.name, alert.pool, first.cause) == (name, f"{MODEL}@v2", "rollout")
    assert "rollout abort sim-chat" in first.advice
    assert "demand" not in [finding.cause for finding in rig.explain().causes]
    closed = {"enabled": 0, "name": f"{alert.pool}~{challenger}"}
    rig.store.update("pools", challenger, **closed)
    assert_it_resolves(rig, alert, "rollout")
    assert {each.pool for each in rig.alerts(resolved=True)} == {alert.pool}, "and fires no other"


def test_a_change_just_before_is_a_cause_and_one_made_meanwhile_is_not(rig):
    change_pool(rig.store, rig.act, MODEL, PoolChange(min_replicas=1, max_replicas=1))
    until_it_pages(rig, lambda: calm(rig, **SLOW))
    change_pool(rig.store, rig.act, MODEL, PoolChange(max_replicas=3))
    found = rig.explain()
    assert [finding.cause for finding in found.causes] == ["change", "queue"]
    assert "max_replicas 4 → 1" in found.causes[0].text


def test_a_request_is_explained_in_the_runbooks_order_and_a_calm_pool_has_no_cause(rig):
    found = rig.explain(f"chatcmpl-{rig.serve()}")
    assert (found.causes, found.facts[-1]) == ([], "It met its objectives.")
    assert [step.verdict for step in found.steps] == [
        "clear",
        "unknown",
        "clear",
        "unknown",
        "clear",
    ]
    assert [step.title.split()[-1] for step in found.steps] == [
        *("change", "faults", "decode", "pressure", "changed")
    ]
    assert "missed the objective of 1.0 s" in rig.explain(rig.serve(**SLOW)).facts[-1]
    refused = rig.explain(rig.refuse(1, "rpm_limit", pool_id=0))
    assert (refused.causes[0].cause, refused.steps) == ("limit", [])
    for what, complaint in [
        (None, "No alert is firing"),
        ("99", "no alert 99"),
        ("gpu_fault", "No gpu_fault alert has fired"),
        ("sim-cat", "Did you mean 'sim-chat'"),
    ]:
        with pytest.raises(NotFound, match=complaint):
            rig.explain(what)


def test_every_runbook_is_written():
    assert [name for name in runbooks.RUNBOOKS if len(runbooks.text_of(name)) < 200] == []

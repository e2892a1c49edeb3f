"""The decisions behind rotation, the canary and the report, with no box."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.clock import MINUTE, SECOND
from appliance.errors import Conflict, Invalid
from appliance.fleet.pool_rows import as_json, enabled_pools
from appliance.gateway.canary import judge_salts
from appliance.gateway.canary_requests import tenants
from appliance.gateway.salting import Salts
from appliance.isolation import health, hits, timing
from appliance.isolation.evidence import describe_model
from appliance.isolation.hits import Hit
from appliance.isolation.rotation import RotationOrder, rotate
from appliance.isolation.runs import Measured, Series
from appliance.isolation.tuning import IsolationSettings
from appliance.observe.events import latest
from appliance.registry.gate.report import Capacity, Results, Workload
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.tenants import NewTenant, add_tenant
from tests.support.fleet_rig import serve_sim_chat

times = st.lists(st.integers(1, 9), min_size=1, max_size=20)


@given(times, times)
def test_the_auc_is_the_share_of_pairs_won(repeated, fresh):
    won = sum((r < f) + (r == f) / 2 for r in repeated for f in fresh)
    assert timing.auc(repeated, fresh) == pytest.approx(won / (len(repeated) * len(fresh)))


def measured(same_ms=10, cross_ms=50, cross_cached=0, same_cached=48, count=100, **more):
    noise = random.Random(1)

    def series(ms, cached):
        spread = [noise.gauss(ms, 3) for _ in range(count)]
        return Series(first_token_ms=spread, cached_tokens=[0] * (count - 1) + [cached])

    same, cross = series(same_ms, same_cached), series(cross_ms, cross_cached)
    return Measured(engine_id=1, fresh=series(50, 0), same=same, cross=cross, **more)


@pytest.mark.parametrize(
    ("samples", "outcome", "words"),
    [
        (measured(), "passed", "only within a group"),
        (measured(cross_cached=16), "failed", "1 requests hit"),
        (measured(cross_ms=45), "failed", "Timing tells"),
        (measured(trouble="it is no longer in rotation"), "failed", "no longer in rotation"),
        (measured(same_ms=49), "inconclusive", "barely"),
        (measured(same_cached=0), "inconclusive", "none hit its own"),
        (measured(count=20), "inconclusive", "needs 100 samples"),
    ],
)
def test_an_engine_passes_only_with_a_working_control(samples, outcome, words):
    found, summary = timing.judge(samples, "proved")
    assert (found, words in summary) == (outcome, True), summary


def test_a_leak_on_one_route_outweighs_a_doubt_on_another():
    miss, hit = Hit(64, 0), Hit(64, 48)
    assert hits.judge({"a": [miss] * 3, "b": [miss, hit, hit]})[0] == "leak"
    assert hits.judge({"a": [miss, hit, miss], "b": [miss] * 3})[0] == "inconclusive"


def test_the_sample_of_salts_notices_two_groups_with_one_salt():
    holders = tenants()
    assert judge_salts(holders * 2, Salts(bytes(32)).of_request)[0] == "passed"
    assert judge_salts(holders, lambda _, end_user: end_user.hex())[0] == "leak"


def test_staleness_counts_from_the_last_pass_and_a_leak_is_final(home, store):
    serve_sim_chat(home, store, 1)
    engine = store.insert("engines", pool_id=1, state="ready", created_at=0, ready_at=SECOND)

    def stale(seconds):
        [found] = health.engine_health(store, IsolationSettings(), seconds * SECOND)
        return found.stale

    assert (stale(301), stale(302)) == (False, True)
    health.record_result(store, engine, "passed", "", 400 * SECOND)
    health.record_result(store, engine, "inconclusive", "", 690 * SECOND)
    assert (stale(700), stale(701)) == (False, True)
    store.execute("UPDATE box SET maintenance_at = 1")
    assert not stale(701)
    for result in ("leak", "passed", "leak"):
        health.record_result(store, engine, result, "Seen.", 800 * SECOND)
    assert store.value("SELECT result FROM canary_results") == "leak"
    assert [event.kind for event in latest(store, 9)].count("canary_failed") == 1


def test_rotations_are_limited_by_the_hour_with_one_alert(store):
    for name in ("acme", "other"):
        add_tenant(store, Act("ann", 1), NewTenant(name=name))

    def at(minute, tenant="acme"):
        return rotate(store, Act("ann", minute * MINUTE), RotationOrder(tenant=tenant), 2)

    assert [isinstance(at(m), Conflict) for m in (0, 10, 20, 30)] == [False, False, True, True]
    assert "Try again in 15 minutes" in str(at(45))
    assert at(45, "other").generations == {"tenant-2": 2}
    assert at(60).generations == {"tenant-1": 4}
    assert [event.kind for event in latest(store, 9)] == ["rotation_abuse"]
    assert len(audit.entries(store, limit=9, action="salt.rotate", subject="tenant acme")) == 3
    with pytest.raises(Invalid, match="either"):
        rotate(store, Act("ann", 1), RotationOrder(), 2)


def test_capacity_is_the_gates_own_figure_or_unknown(home, store):
    serve_sim_chat(home, store, 1)
    [pool] = enabled_pools(store)
    assert describe_model(store, pool).capacity is None
    workload = Workload(first_token_ms=900, token_ms=40, prompt_tokens=500, output_tokens=60)
    found = Capacity(workload=workload, levels=(), measured=24, kv_tokens=1, formula=None)
    run = {"settings": "{}", "note": "", "started_by": "ann", "started_at": 1, "ended_at": 2}
    results = as_json(Results(capacity=found))
    store.insert("gate_runs", model_id=pool.model_id, state="passed", results=results, **run)
    store.insert("measured_limits", model_id=pool.model_id, gpu_class=pool.gpu_class, slots=24)
    capacity = describe_model(store, enabled_pools(store)[0]).capacity
    assert (capacity.concurrency, capacity.first_token_ms, capacity.prompt_tokens) == (24, 900, 500)
    store.execute("UPDATE pools SET gpu_class = 'another'")
    assert describe_model(store, enabled_pools(store)[0]).capacity is None

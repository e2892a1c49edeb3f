import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.clock import DAY, HOUR, MINUTE, SECOND
from appliance.errors import Invalid, NotFound, StoreUnavailable
from appliance.observe import bookmarks
from appliance.observe.slo import objectives, tallies
from appliance.observe.slo.follower import add_history, follow
from appliance.observe.slo.histogram import Histogram
from appliance.observe.slo.history import history
from appliance.observe.slo.tally import Record
from appliance.observe.slo.views import ObjectiveTerms
from tests.support.slo_rig import FAILED, MODEL, SLOW


def counts(slo):
    return slo.bad, slo.total


def test_burn_rates_equal_the_worked_example(rig):
    """100 requests a minute for an hour, of which 36 fail in each of the last 15 minutes."""
    rig.run(45, lambda: rig.serve(100), alerts=False)
    rig.run(15, lambda: (rig.serve(64), rig.serve(36, **FAILED)), alerts=False)
    burns, slo = rig.burns("availability"), rig.slo("availability")
    assert (burns["5m"], burns["30m"], burns["1h"], burns["3d"]) == (72, 36, 18, 18)
    assert (slo.attainment, slo.budget_left, slo.state) == (0.91, -17, "page")


def test_a_budget_of_half_a_percent_is_a_fifth_spent_by_one_failure_in_a_thousand(rig):
    rig.serve(999), rig.serve(**FAILED), rig.tick()
    assert (rig.slo("availability").budget_left, rig.slo("availability").state) == (0.8, "ok")


def test_what_counts_against_availability(rig):
    rig.serve(5)
    rig.serve(**FAILED)
    rig.serve(outcome="deadline", status=504, error_code="engine_stalled")
    rig.serve(outcome="refused", status=429, error_code="pool_busy", first_token_us=None)
    rig.refuse(2, "pool_busy")
    # Not ours, or not live traffic.
    rig.serve(3, outcome="client_left", status=499)
    rig.serve(outcome="client_left", status=504, error_code="deadline_exceeded")
    rig.serve(outcome="refused", status=400, error_code="engine_refused")
    rig.serve(**FAILED, batch_id="batch-1")
    rig.serve(**FAILED, tenant_id=0)
    rig.refuse(50, "rpm_limit")
    rig.refuse(4, "store_unavailable", pool_id=0)
    rig.tick()
    assert counts(rig.slo("availability")) == (5, 10)
    assert counts(rig.slo("availability", pool="(no pool)")) == (4, 4)
    [_, recent], [aborts] = rig.report().recent, rig.report().aborts
    assert (recent.indicators.shed_rate, recent.indicators.abort_rate) == (3 / 15, 4 / 15)
    assert (aborts.tenant, aborts.aborted) == ("t0", 4)


def test_a_long_uncached_prompt_gets_an_allowance_and_a_cached_one_does_not(rig):
    long = {"prompt_tokens": 10_000, "duration_us": 4 * SECOND}
    rig.serve(**long, first_token_us=3 * SECOND)
    rig.serve(**long, first_token_us=3 * SECOND + 1)
    rig.serve(**long, first_token_us=2 * SECOND, cached_tokens=9000)
    rig.tick()
    assert counts(rig.slo("first_token")) == (2, 3)


def test_a_client_that_gives_up_waiting_has_had_a_slow_first_token(rig):
    left = {"outcome": "client_left", "status": 499, "first_token_us": None}
    rig.serve(**left, duration_us=20 * SECOND), rig.serve(**left, duration_us=SECOND // 2)
    rig.tick()
    assert counts(rig.slo("first_token")) == (1, 1)


def test_goodput_needs_both_latencies(rig):
    rig.serve(6), rig.serve(**SLOW), rig.serve(duration_us=6 * SECOND), rig.serve(2, **FAILED)
    rig.tick()
    assert counts(rig.slo("per_token")) == (1, 8)
    assert rig.report().recent[0].indicators.goodput == 0.6


def test_a_small_tier_in_trouble_is_not_averaged_away(rig):
    rig.serve(1000), rig.serve(20, tier="reserved", **SLOW), rig.tick()
    assert [(a.name, a.subject) for a in rig.alerts()] == [
        ("first_token_burn", f"pool {MODEL}, tier reserved")
    ]


def test_histograms_are_added_up_before_a_percentile_is_taken(rig):
    rig.serve(995), rig.tick(60), rig.serve(5, **SLOW), rig.tick()
    [by_minute] = history(rig.store, None, None, 2 * MINUTE, MINUTE, rig.now)
    [together] = history(rig.store, MODEL, None, HOUR, HOUR, rig.now)
    assert [round(p.indicators.first_token.p99) for p in by_minute.points] == [0, 3]
    assert together.points[0].indicators.first_token.p99 == pytest.approx(0.1, rel=0.05)
    assert together.points[0].burn["first_token"] == 0.5


@given(st.lists(st.integers(1000, 3600 * SECOND), min_size=1, max_size=300))
def test_a_percentile_is_within_a_bucket_of_the_true_one(values):
    histogram = Histogram()
    for value in values:
        histogram.observe(value)
    true = sorted(values)[math.ceil(0.99 * len(values)) - 1] / SECOND
    assert histogram.percentiles().p99 == pytest.approx(true, rel=0.15)


def test_a_window_of_any_length_holds_exactly_its_requests(rig):
    rig.now += 17 * MINUTE + 35 * SECOND
    times = range(rig.now, rig.now - 40 * DAY, -(7 * MINUTE + 11 * SECOND))
    add_history(rig.store, (Record(at, rig.pool_id) for at in times), rig.now)
    for span, step in [(25 * MINUTE, 5 * SECOND), (3 * DAY, MINUTE), (28 * DAY, HOUR)]:
        [found] = tallies.counts_since(rig.store, rig.now - span, rig.now).values()
        assert found.served == sum(at >= tallies.floor(rig.now - span, step) for at in times)


def test_each_record_is_counted_once_though_rounds_fail_and_records_are_pruned(rig, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("The store is full.")

    for _ in range(200):
        rig.now += 20 * MINUTE
        rig.serve(), rig.refuse(2)
    rig.start_desk()
    assert follow(rig.store, rig.is_alive, rig.now), "a backlog takes several transactions"
    with monkeypatch.context() as patched, pytest.raises(StoreUnavailable):  # noqa: PT012
        patched.setattr(bookmarks, "save", fail)
        follow(rig.store, rig.is_alive, rig.now)
    rig.tick()
    rig.store.execute("DELETE FROM requests")
    rig.refuse(3), rig.serve(), rig.tick(), rig.tick(600)
    assert counts(rig.slo("availability")) == (403, 604)


@pytest.mark.parametrize("controller_was_there", [True, False])
def test_time_with_the_gateway_down_is_not_healthy(rig, controller_was_there):
    rig.run(10, lambda: rig.serve(60))
    rig.alive.clear()
    for _ in range(60):
        rig.now += 5 * SECOND
        if controller_was_there:
            rig.tick()
    rig.start_desk(), rig.tick()
    # Five minutes, less the two seconds for which a desk's last report vouches.
    assert rig.report().gateway_down_seconds == 298
    bad, total = counts(rig.slo("availability"))
    assert (bad, total - bad) == (pytest.approx(298, abs=1), 600)


def stop_the_box(rig, seconds):
    rig.alive.clear()
    rig.now += seconds * SECOND
    rig.start_desk(), rig.tick()


def test_a_short_stop_of_a_quiet_box_after_a_burst_pages_nobody(rig):
    rig.serve(), rig.tick(2 * 86_400)
    rig.serve(30), rig.tick(20)
    stop_the_box(rig, 120)
    # At 30 requests an hour.
    assert (rig.slo("availability").bad, rig.firing()) == (1, [])


def test_an_earlier_outage_does_not_pass_for_a_quiet_time(rig):
    rig.run(10, lambda: rig.serve(60))
    stop_the_box(rig, 2 * 3600)
    rig.run(5, lambda: rig.serve(60))
    before = rig.slo("availability").bad
    stop_the_box(rig, 300)
    assert rig.slo("availability").bad - before == pytest.approx(298, rel=0.2)


def test_time_with_only_the_controller_down_is_not_held_against_the_gateway(rig):
    rig.run(3, lambda: rig.serve(60))
    rig.now += HOUR
    rig.store.execute("UPDATE desks SET seen_at = ?", [rig.now])
    rig.start_desk(), rig.tick(1)
    assert (rig.report().gateway_down_seconds, rig.slo("availability").bad) == (0, 0)


def test_maintenance_spends_budget_and_wakes_nobody(rig):
    rig.run(10, lambda: rig.serve(60))
    rig.store.execute("UPDATE box SET maintenance_at = ?", [rig.now])
    rig.run(10, lambda: rig.refuse(60, "maintenance", pool_id=0))
    assert (counts(rig.slo("availability")), rig.firing()) == ((600, 1200), [])


def test_no_traffic_is_unknown_and_not_healthy(rig):
    rig.serve(), rig.tick(), rig.tick(4 * 86_400)
    slo = rig.slo("availability")
    assert (slo.state, {burn.rate for burn in slo.burns}) == ("unknown", {None})
    assert rig.report().engines[0].preemptions_per_minute is None


def test_an_idle_round_writes_nothing(rig):
    rig.serve(), rig.refuse(1), rig.tick()
    before = rig.store.connection.total_changes
    follow(rig.store, rig.is_alive, rig.now + 2 * SECOND)
    assert rig.store.connection.total_changes == before


def test_the_most_specific_objective_wins_term_by_term(rig):
    def change(**terms):
        objectives.set_objectives(rig.store, rig.act, ObjectiveTerms(**terms))

    change(first_token_seconds=4, latency_target=0.9)
    change(pool=MODEL, tier="reserved", first_token_seconds=0.05)
    rig.serve(**SLOW), rig.serve(tier="reserved"), rig.tick()
    shared, reserved = rig.slo("first_token"), rig.slo("first_token", "reserved")
    assert (shared.objective, shared.bad) == ("90% within 4 s", 0)
    assert (reserved.objective, reserved.bad) == ("90% within 0.05 s", 1)
    change(pool=MODEL, tier="reserved", reset=True)
    assert rig.slo("first_token", "reserved").objective == "90% within 4 s"
    assert rig.store.value("SELECT count(*) FROM audit WHERE action = 'slo.set'") == 3


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({}, "at least one"),
        ({"availability_target": 1}, "leaves no budget"),
        ({"first_token_seconds": math.nan}, "first-token time"),
        ({"tier": "reservd", "latency_target": 0.9}, "Did you mean 'reserved'"),
        ({"pool": "sim-cat", "latency_target": 0.9}, "Did you mean 'sim-chat'"),
    ],
)
def test_a_wrong_objective_is_refused(rig, terms, complaint):
    with pytest.raises((Invalid, NotFound), match=complaint):
        objectives.set_objectives(rig.store, rig.act, ObjectiveTerms(**terms))


def test_history_says_when_its_steps_are_no_longer_kept(rig):
    with pytest.raises(Invalid, match="whole hours"):
        history(rig.store, None, None, 10 * DAY, 30 * MINUTE, rig.now)

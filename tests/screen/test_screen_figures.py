"""What the controller works out for the screens, against worked examples."""

import pytest

from appliance import clock
from appliance.billing import journal, running
from appliance.billing.charges import Ending, charge_for
from appliance.errors import Conflict, NotFound
from appliance.host.settings import Settings
from appliance.observe.screens import traffic as traffic_module
from appliance.observe.screens.snapshots import Look
from appliance.observe.screens.traffic import Traffic
from appliance.tenants import audit
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.operators import Operator
from tests.support.bookkeeping import COST, act, admit, at, open_tenant, serve, top_up

NOON = "2031-03-14T12:00:"
OPERATOR = Operator(
    id=1, name="kim", role="admin", created_at=clock.to_datetime(0), removed_at=None
)


@pytest.fixture
def acme(store):
    tenant = open_tenant(store, "2031-01-01", rpm=50)
    top_up(store, "2031-01-01", "100")
    return tenant


def look(store, home, moment, traffic=None):
    return Look(store, home, Settings(), traffic or Traffic(), OPERATOR, at(moment))


def caught_up(store, moment, traffic=None):
    traffic = traffic or Traffic()
    traffic.catch_up(store, at(moment))
    return traffic


def finish(store, request, moment, first_token_us=0):
    duration_us = at(moment) - request.admitted_at
    ending = Ending("completed", 200, first_token_us=first_token_us, duration_us=duration_us)
    with store.write():
        charge = charge_for(request, "completed")
        journal.write_settlement(store.connection, request, ending, charge, at(moment))


def test_a_streams_tokens_are_spread_over_its_life_and_counted_once(store, acme):
    request = admit(store, NOON + "00")
    traffic = caught_up(store, NOON + "13")
    assert traffic.tokens_a_second(steps=3) == [0, 351 / 13, 351 / 13]
    finish(store, request, NOON + "15")
    for _ in range(2):
        caught_up(store, NOON + "21", traffic)
    assert traffic.tokens_a_second(steps=5) == [0, 23.4, 23.4, 23.4, 0]
    assert traffic.tokens_a_second(pool=2, steps=2) == [0, 0]
    use = traffic.last_minute()[acme.id]
    assert (use.requests, round(use.tokens)) == (1, 27_147 + 351)
    assert traffic.hit_rates() == ({1: 27_146 / 27_147},) * 2
    caught_up(store, "2031-03-14T12:01:16", traffic)
    assert traffic.last_minute() == {}


def test_latencies_are_percentiles_of_each_step_and_unknown_without_requests(store, acme):
    for first_token_us in [100_000] * 9 + [1_000_000]:
        finish(store, admit(store, NOON + "00"), NOON + "08", first_token_us)
    first_token, per_token = caught_up(store, NOON + "16").latencies(1)
    assert first_token.median[-3:] == [None, pytest.approx(0.1, rel=0.025), None]
    assert first_token.p99[-2] == pytest.approx(1, rel=0.025)
    assert per_token.median[-2] == pytest.approx(7.9 / 350, rel=0.025)


def test_what_was_too_far_back_to_read_is_unknown_and_not_zero(store, acme, monkeypatch):
    monkeypatch.setattr(traffic_module, "_MOST_RECORDS", 2)
    for second in (1, 6, 11, 16):
        finish(store, admit(store, f"{NOON}{second:02}"), f"{NOON}{second + 1:02}")
    assert caught_up(store, NOON + "21").tokens_a_second(steps=4) == [None, None, None, 70.2]


def test_a_tenants_line_has_its_limits_pace_and_refusals(store, home, acme):
    open_tenant(store, "2031-01-01", name="idle")
    for moment in ("2031-03-07T23:00", "2031-03-12T09:00", NOON + "00"):
        serve(store, moment)
    admit(store, NOON + "00")
    refusals = [
        ("10:00", "old", 1),
        ("11:30", "rare", 2),
        ("11:30", "often", 3),
        ("11:59", "often", 4),
    ]
    for time, code, count in refusals:
        minute = at(f"2031-03-14T{time}")
        store.insert(
            "refusals", minute_at=minute, tenant_id=acme.id, pool_id=0, code=code, count=count
        )
    snapshot = look(store, home, NOON + "06").tenants("acme")
    line, idle = snapshot.tenants
    assert (line.requests, line.limits.rpm, line.streams, line.refused) == (2, 50, 1, 9)
    assert line.today_nano == snapshot.pulse.revenue_today_nano == COST
    # Two requests of the last week, in the two and a half days since the first one's day began.
    assert line.days_left == pytest.approx((100e9 - 3 * COST) / (2 * COST) * 2.5, rel=1e-4)
    assert (idle.days_left, idle.limits.rpm) == (None, Settings().limits.of("shared").rpm)
    assert list(snapshot.detail.refusals.items()) == [("often", 7), ("rare", 2)]
    assert [t.name for t in look(store, home, NOON + "06").overview().tenants] == ["acme"]


def test_a_keys_last_use_is_a_time_while_its_record_is_kept_and_then_a_day(store, home, acme):
    old, recent, _ = (add_key(store, act(f"2031-01-0{n}"), "acme", KeyTerms()) for n in (1, 2, 3))
    serve(store, "2031-02-01T08:00", key_id=old.id)
    store.execute("DELETE FROM requests")
    serve(store, "2031-03-13T08:00", key_id=recent.id)
    keys = look(store, home, NOON + "00").tenants("acme").detail.keys
    assert [(key.last_used_day, key.last_used_at) for key in keys] == [
        ("2031-02-01", None),
        ("2031-03-13", clock.to_datetime(at("2031-03-13T08:00"))),
        (None, None),
    ]


def test_a_box_without_a_gateway_is_in_trouble_before_any_alert(store, home):
    store.execute("UPDATE box SET maintenance_at = 1")
    troubles = look(store, home, NOON + "00").pulse().pulse.troubles
    assert [(t.subject, t.grave) for t in troubles] == [
        ("gateway", True),
        ("box", False),
        ("pools", False),
    ]


def test_cancelling_is_audited_once_and_only_a_running_request_can_be(store, acme):
    ended, request, other = (
        serve(store, NOON + "00"),
        admit(store, NOON + "01"),
        admit(store, NOON + "02"),
    )
    for given in (f"chatcmpl-{request.id}", request.id):
        assert running.cancel_request(store, act(NOON + "03"), given).cancelled
    listed = running.list_running(store, "acme", 10)
    assert [(each.id, each.cancelled) for each in listed] == [(request.id, True), (other.id, False)]
    [entry] = audit.entries(store, limit=10, action="request.cancel")
    assert (entry.operator, entry.subject) == ("admin", f"request {request.id}")
    with pytest.raises(Conflict, match="has ended already"):
        running.cancel_request(store, act(NOON + "03"), ended)
    with pytest.raises(NotFound, match="request list"):
        running.cancel_request(store, act(NOON + "03"), "nonsense")

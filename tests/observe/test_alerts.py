import shutil

import pytest

from appliance.clock import MINUTE, SECOND
from appliance.errors import Invalid, NotFound
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_health import Sample, Telemetry
from appliance.fleet.pool_rows import as_json
from appliance.observe import events, webhooks
from appliance.observe.alerts import book, checks, routes
from appliance.observe.alerts.degraded import StoreWatch, degraded_alert
from appliance.observe.alerts.messages import Sender
from appliance.observe.alerts.views import RouteTerms, SilenceTerms
from tests.support.slo_rig import FAILED, MODEL, SLOW, SloRig


def add_route(rig, name="ops", **terms):
    # Nothing is posted from a rig.
    routes.set_route(rig.store, rig.act, name, RouteTerms(url="http://ops.invalid/", **terms))


def told(rig):
    return [(message["type"], message["data"]["name"]) for message in rig.queued()]


def raise_event(rig, kind, subject="box", message="Something happened."):
    events.record(rig.store, events.Event(rig.now, "alert", kind, subject, message))


def test_the_fast_rule_pages_and_resolves_once_across_restarts(rig):
    add_route(rig, pages_only=True)
    rig.run(30, lambda: rig.serve(300), seconds=720, alerts=False)
    for _ in range(12):
        rig.serve(25, **SLOW), rig.restart_controller(), rig.tick(60)
    assert rig.firing()[0] == ("first_token_burn", "page")
    rig.run(10, lambda: rig.serve(25))
    assert told(rig) == [
        ("alert.firing", "first_token_burn"),
        ("alert.resolved", "first_token_burn"),
    ]


def test_a_slow_burn_is_a_ticket_and_the_tail_of_a_page_is_none(rig):
    rig.run(5, lambda: rig.serve(10, **FAILED))
    rig.run(40, lambda: rig.serve(10))
    assert rig.slo("availability").state == "ticket"
    assert [(a.urgency, bool(a.resolved_at)) for a in rig.alerts(resolved=True)] == [("page", True)]
    rig.run(14, lambda: (rig.serve(99), rig.serve(**FAILED)), seconds=1800)
    assert rig.firing() == [("availability_burn", "ticket")]


def test_a_ticket_that_becomes_a_page_is_not_called_resolved(rig):
    add_route(rig, shape="slack")
    rig.run(14, lambda: (rig.serve(98), rig.serve(2, **FAILED)), seconds=1800)
    [ticket] = rig.alerts()
    rig.run(5, lambda: rig.serve(100, **FAILED))
    [page] = rig.alerts()
    texts = [message["text"] for message in rig.queued()]
    assert [text[2 : text.index("]")] for text in texts] == ["TICKET", "PAGE", "NOW A PAGE"]
    assert texts[-1].endswith(f"`tokenbooth explain {page.id}`")
    ended = rig.store.value("SELECT message FROM events WHERE kind = 'alert_resolved'")
    assert ended == f"Alert {ticket.id}, availability_burn, goes on as the page {page.id}."


def test_a_ticket_that_ends_with_its_page_is_resolved(home, store, monkeypatch):
    rig, free = SloRig(home, store, alerts={"disk_free_percent": 10}), [50, 0.5, 500, 500]
    add_route(rig, shape="slack")
    for gib in free:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, gib=gib: (2**43, 0, gib * 2**30))
        rig.tick(120)
    states = [message["text"].partition("]")[0] for message in rig.queued()]
    assert states == ["*[TICKET", "*[PAGE", "*[RESOLVED", "*[RESOLVED"]


@pytest.mark.parametrize(("good", "bad", "fires"), [(0, 19, False), (16, 4, False), (15, 5, True)])
def test_a_tiny_sample_fires_nothing(rig, good, bad, fires):
    rig.serve(good), rig.serve(bad, **FAILED), rig.tick()
    assert bool(rig.firing()) == fires


def test_a_trouble_that_comes_and_goes_is_one_alert(rig):
    rig.tick()
    for trouble in ["No driver.", None] * 5:
        rig.store.execute("UPDATE gpu_source SET trouble = ?", [trouble])
        rig.tick(20)
    assert [alert.resolved_at for alert in rig.alerts(resolved=True)] == [None]
    rig.tick(60)
    assert rig.firing() == []


def test_a_check_that_breaks_resolves_nothing_and_stops_no_other(rig, monkeypatch):
    rig.store.execute("UPDATE gpu_source SET trouble = 'No driver.'")
    rig.tick()
    monkeypatch.setattr(checks, "list_gpus", lambda *_: 1 / 0)
    rig.run(3, lambda: rig.serve(20, **FAILED))
    assert dict(rig.firing()).keys() == {"gpu_driver", "availability_burn"}


def test_a_silence_holds_an_alert_back_until_it_ends(rig):
    add_route(rig)
    book.silence(rig.store, rig.act, SilenceTerms(alert="gpu_driver", seconds=600))
    rig.store.execute("UPDATE gpu_source SET trouble = 'No driver.'")
    raise_event(rig, "backup_stale")
    rig.tick()
    assert told(rig) == [("alert.firing", "backup_stale")]
    assert [bool(alert.silenced_until) for alert in rig.alerts()] == [True, False]
    rig.tick(601)
    assert told(rig)[1:] == [("alert.firing", "gpu_driver")]


def test_an_alert_that_was_never_told_resolves_in_silence(rig):
    add_route(rig)
    book.silence(rig.store, rig.act, SilenceTerms(alert="all"))
    raise_event(rig, "backup_stale")
    rig.tick(), rig.tick(16 * 60)
    assert (rig.firing(), told(rig)) == ([], [])


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"alert": "gpu_falt"}, "Did you mean 'gpu_fault'"),
        ({"alert": "77"}, "no alert 77"),
        ({"alert": "all", "seconds": 0}, "1 second to 30 days"),
        ({"alert": "all", "seconds": 10**30}, "1 second to 30 days"),
    ],
)
def test_a_wrong_silence_is_refused(rig, terms, complaint):
    with pytest.raises((Invalid, NotFound), match=complaint):
        book.silence(rig.store, rig.act, SilenceTerms(**terms))


def test_preemption_must_last_ten_minutes(rig):
    totals = iter(range(10, 1000, 10))
    rig.tick(1)
    rig.run(9, lambda: rig.engine_reports(next(totals)))
    rig.run(1, lambda: rig.engine_reports(next(totals)))
    assert rig.firing() == []
    rig.run(1, lambda: rig.engine_reports(next(totals)))
    assert rig.firing() == [("preemption_thrash", "ticket")]
    assert rig.explain().causes[0].cause == "kv"
    rig.run(3, lambda: None)
    assert rig.firing() == []


def test_a_dead_gateway_pages_and_its_open_requests_become_settlement_lag(rig):
    columns = "id, tenant_id, key_id, tier, model, pool_id, endpoint, streamed, admitted_at, day, "
    columns += "price_id, input_nano, cached_nano, output_nano, completion_tokens"
    rig.serve()
    rig.store.execute(
        f"""INSERT INTO open_requests ({columns}, desk, hold_nano, counted_prompt_tokens)
            SELECT {columns}, ?, 0, 0 FROM requests""",
        [rig.alive.pop()],
    )
    rig.run(5, lambda: None)
    assert dict(rig.firing()).keys() == {"gateway_down"}
    rig.run(2, lambda: None)
    assert rig.report().settlement_lag_seconds == 420
    assert "settlement_lag" in dict(rig.firing())


def test_throttling_must_last_and_does_not_end_when_the_readings_do(rig):
    def read(**reading):
        sample = Sample("simulated", rig.now, rig.now + 20 * SECOND, Reading(**reading))
        telemetry = as_json(Telemetry(driver=sample))
        rig.store.execute("UPDATE gpus SET telemetry = ? WHERE uuid = 'GPU-1'", [telemetry])

    rig.run(1, lambda: read(throttles=("heat",)), seconds=10)
    assert rig.firing() == []
    rig.run(2, lambda: read(throttles=("heat",)), seconds=10)
    rig.run(5, lambda: None)
    assert rig.firing() == [("gpu_throttled", "ticket")]
    rig.run(8, lambda: read(throttles=("power cap",)), seconds=10)
    assert rig.firing() == []


@pytest.mark.parametrize(("apart", "fires"), [(0, False), (30, True)])
def test_engines_that_die_together_are_no_crash_loop(rig, apart, fires):
    for _ in range(3):
        times = {"created_at": rig.now - 5 * SECOND, "ended_at": rig.now}
        rig.store.insert("engines", pool_id=rig.pool_id, state="failed", detail="OOM", **times)
        rig.tick(apart)
    assert (("crash_loop", "page") in rig.firing()) == fires


def test_the_canary_pages_when_it_fails_and_is_a_ticket_when_stale(home, store):
    rig = SloRig(home, store, isolation={})
    rig.run(3, lambda: None, seconds=int(rig.settings.isolation.stale_after_seconds))
    raise_event(rig, "canary_failed", f"engine 1 ({MODEL})")
    rig.tick()
    assert rig.firing() == [("canary_failed", "page"), ("canary_stale", "ticket")]
    assert {alert.runbook for alert in rig.alerts()} == {"isolation-alarm"}
    assert rig.report().isolation_healthy is False


@pytest.mark.parametrize(
    ("free_gib", "urgencies"), [(500, []), (50, ["ticket"]), (0.5, ["page", "ticket"])]
)
def test_a_disk_that_is_nearly_full(home, store, monkeypatch, free_gib, urgencies):
    rig = SloRig(home, store, alerts={"disk_free_percent": 10})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (8000 * 2**30, 0, free_gib * 2**30))
    rig.tick()
    assert rig.firing() == [("disk_full", urgency) for urgency in urgencies]


def test_an_event_that_repeats_is_one_alert_and_none_is_missed_in_a_flood(rig):
    rig.tick()
    for number in [*range(30), 0, 0]:
        raise_event(rig, "adapter_failed", f"tenant {number}")
    rig.tick(5), rig.tick(5)
    assert len(rig.alerts()) == 30


def test_each_route_gets_its_shape(rig):
    for shape in ("plain", "slack", "alertmanager", "heartbeat"):
        add_route(rig, shape, shape=shape)
    raise_event(rig, "backup_stale", message="Tell <!channel> & co.")
    rig.tick(), rig.tick(16 * 60)
    plain, slack, manager, _, slack_end, manager_end = rig.queued()
    assert plain["data"]["runbook_url"].endswith("runbooks.md#store-trouble")
    assert "[TICKET] backup_stale" in slack["text"]
    assert "&lt;!channel&gt; &amp; co." in slack["text"]
    assert "[RESOLVED]" in slack_end["text"]
    [first], [last] = manager["alerts"], manager_end["alerts"]
    assert (manager["version"], first["status"], last["status"]) == ("4", "firing", "resolved")
    assert first["fingerprint"] == last["fingerprint"]
    assert first["endsAt"] < first["startsAt"] < last["endsAt"]


def test_a_receiver_that_was_away_hears_of_the_firing_before_the_end(rig):
    add_route(rig)
    raise_event(rig, "backup_stale")
    rig.tick(), rig.tick(16 * 60)
    [(to, [firing, resolved])] = webhooks.due_messages(rig.store, rig.now, 10)
    webhooks.note_attempt(rig.store, to, firing, rig.now, "it answered 500")
    assert webhooks.due_messages(rig.store, rig.now, 10) == []
    [(_, due)] = webhooks.due_messages(rig.store, rig.now + MINUTE, 10)
    assert [message.id for message in due] == [firing.id, resolved.id]


def test_a_degraded_store_is_told_once_and_then_written_down(rig):
    add_route(rig, "quick"), add_route(rig, "away")
    watch = StoreWatch(rig.home, 10, Sender("box", ""))
    watch.remember(rig.store, rig.now)
    assert watch.failed(rig.now, "It is full.") == []
    (quick, _), (away, message) = watch.failed(rig.now + 10 * SECOND, "It is full.")
    watch.sent(quick)
    assert watch.failed(rig.now + 15 * SECOND, "It is full.") == [(away, message)]
    assert degraded_alert(rig.home).name == "store_degraded"

    raise_event(rig, "store_failed", "store")
    rig.now += MINUTE
    watch.close_episode(rig.store, rig.now), rig.tick()
    assert [kind for kind, _ in told(rig)] == ["alert.resolved", "alert.firing", "alert.resolved"]
    assert (degraded_alert(rig.home), rig.firing()) == (None, [])


def test_removing_a_route_keeps_a_webhook_that_watches_funds(rig):
    add_route(rig, "both"), add_route(rig, "only")
    webhooks.set_webhook(rig.store, rig.act, "both", webhooks.WebhookTerms(low_balance_nano=5))
    for name in ("BOTH", "only"):
        routes.remove_route(rig.store, rig.act, name)
    assert routes.list_routes(rig.store) == []
    assert [hook.name for hook in webhooks.list_webhooks(rig.store)] == ["both"]

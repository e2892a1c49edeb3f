import json
from contextlib import closing
from decimal import Decimal

import msgspec
import pytest

from appliance.admission.load import PoolLoad
from appliance.analytics.costs import NewCost, list_costs, set_cost
from appliance.analytics.export import export
from appliance.analytics.folder import UsageFolder
from appliance.analytics.sampling import Sampler
from appliance.analytics.summaries import Selection, summary_query
from appliance.analytics.views import describe_views, open_usage
from appliance.billing import credit
from appliance.clock import MINUTE, SECOND, to_datetime
from appliance.errors import Invalid, NotFound
from appliance.fleet.gpu_facts import Gpu, Reading
from appliance.fleet.gpu_health import Sample, Telemetry
from tests.support.bookkeeping import COST, act, at, serve
from tests.support.controller import Command
from tests.support.usage_folder import NOW, ask, serve_days


@pytest.fixture
def pool(store):
    named = {"name": "chat", "created_at": 0}
    store.insert("models", version="1", manifest="{}", folder="", state="live", **named)
    sized = {"min_replicas": 0, "max_replicas": 2, "profile": "{}", "gpu_class": "H100"}
    return store.insert("pools", model_id=1, device="gpu", **sized, **named)


def test_every_column_of_every_view_is_described(home):
    with closing(open_usage(home.usage)) as db:
        names = db.execute("SELECT view_name FROM duckdb_views() WHERE NOT internal").fetchall()
        actual = {name: db.sql(f"FROM {name}").columns for (name,) in names}
        assert {view.name: list(view.columns) for view in describe_views()} == actual
        for name in actual:
            db.cursor().execute(f"FROM {name}").fetchall()


def test_a_range_of_days_gives_the_rows_that_the_view_gives(home, store):
    serve_days(store)
    export(home, store, NOW)
    chosen = ask(home, "FROM usage_between('2031-01-20', '2031-02-01') ORDER BY seq")
    assert len(chosen) == 4
    assert chosen == ask(home, "FROM usage WHERE day <= '2031-02-01' ORDER BY seq")
    assert ask(home, "SELECT cost FROM usage_between(DATE '2040-01-01', '2040-01-02')") == []


@pytest.mark.parametrize(
    ("chosen", "days"),
    [
        ({"since": "2031-02-10", "until": "2031-02-11"}, ["02-10"]),
        ({"since": "2031-02-10T09:00", "until": "2031-02-10T10:01"}, ["02-10"]),
        ({"since": "2030-01-01", "until": "2031-02-10"}, ["01-31", "02-01"]),
        ({"until": "2031-02-10"}, ["01-31", "02-01"]),
        ({"since": "2031-02-02"}, ["02-10", "02-11"]),
        ({"month": "2031-01"}, ["01-31"]),
    ],
)
def test_a_selection_opens_only_its_own_days(home, store, chosen, days):
    every = ["01-31", "02-01", "02-10", "02-11"]
    serve_days(store, [f"2031-{day}" for day in every])
    export(home, store, NOW)
    for day in {*every} - {*days}:
        [file] = UsageFolder(home.usage).parts("requests", f"2031-{day}")
        file.write_bytes(b"not to be opened")
    found = ask(home, summary_query(Selection(**chosen), ["day"]))
    assert [(f"{day:%m-%d}", requests) for day, requests, *_ in found] == [(d, 2) for d in days]


@pytest.mark.parametrize("since", [None, "2031-01-15"])
def test_a_request_that_was_booked_after_its_month_closed_is_found_by_its_time(home, store, since):
    store.execute("UPDATE box SET open_from = '2031-02-01'")
    serve(store, "2031-01-15T10:00")
    export(home, store, NOW)
    [(day, *_)] = ask(home, summary_query(Selection(since=since, until="2031-01-16"), ["day"]))
    assert str(day) == "2031-02-01"


def test_the_ledger_adds_up_to_the_balance(home, store):
    first, *_ = serve_days(store)
    credit.refund(store, act("2031-02-10"), credit.Refund(request_id=first, amount_nano=7))
    export(home, store, NOW)
    balance = Decimal(10**15 - 6 * COST + 7) / 10**9
    assert ask(home, "SELECT sum(amount) FROM ledger") == [(balance,)]
    assert ask(home, "SELECT tenant, balance FROM tenants") == [("acme", balance)]


@pytest.mark.parametrize("zone", ["Pacific/Kiritimati", "America/Los_Angeles"])
def test_days_and_months_do_not_depend_on_the_time_zone(home, store, zone, monkeypatch):
    for moment in ("2031-01-31T23:59:59.999999", "2031-02-01T00:00", "2031-02-01T00:00:01"):
        serve(store, moment)
    export(home, store, NOW)
    command = Command(home, TZ=zone)
    rows = command.json("usage", "--by", "month,day,hour", "--since", "2031-01-31T23:00")
    assert [(row["month"], row["day"], row["hour"], row["requests"]) for row in rows] == [
        ("2031-01", "2031-01-31", "2031-01-31T23:00:00Z", 1),
        ("2031-02", "2031-02-01", "2031-02-01T00:00:00Z", 2),
    ]
    later = "SELECT count(*) n FROM usage WHERE admitted_at >= TIMESTAMPTZ '2031-02-01 00:00:00+00'"
    assert command.json("sql", later) == [{"n": 2}]


def test_margin_follows_the_cost_in_force_and_shows_idle_time_apart(home, store, pool):
    gpu = {"gpu_index": 0, "gpu_class": "H100", "simulated": 0, "standing": "usable"}
    for uuid in ("a", "b"):
        for moment in ("2031-01-31T00:00", "2031-02-01T23:59"):
            store.insert("gpu_samples", minute_at=at(moment), uuid=uuid, memory_bytes=1, **gpu)
    ran = {"created_at": at("2031-01-31T18:00"), "ended_at": at("2031-02-01T18:00")}
    store.insert("engines", pool_id=pool, state="stopped", gpus=json.dumps(["a"]), **ran)
    serve(store, "2031-02-01")

    def margins():
        export(home, store, NOW)
        columns = "idle, gpu_hours, gpu_cost, margin_nano"
        return ask(home, f"SELECT {columns} FROM daily_margin ORDER BY day, idle")

    def cost(amount, start, gpu_class=None):
        new = NewCost(
            hour_nano=amount * 10**9, effective_at=to_datetime(at(start)), gpu_class=gpu_class
        )
        set_cost(store, act("2031-02-10"), new)

    assert [row[1:] for row in margins()] == [(hours, None, None) for hours in (6, 42, 18, 30)]
    cost(9, "2031-01-01")
    cost(2, "2031-01-01")
    cost(3, "2031-02-01T12:00", "H100")
    cost(100, "2031-02-01T13:00")
    assert margins() == [
        (False, 6, 12, -12 * 10**9),
        (True, 42, 84, -84 * 10**9),
        (False, 18, 12 * 2 + 6 * 3, COST - 42 * 10**9),
        (True, 30, 12 * 2 + 18 * 3, -78 * 10**9),
    ]
    assert len(list_costs(store)) == 3
    with pytest.raises(Invalid):
        cost(-1, "2031-01-01")
    with pytest.raises(NotFound, match="It has: H100"):
        cost(1, "2031-01-01", "H10")


def test_samples_are_means_of_a_minute_and_stale_readings_are_unknown(home, store, pool):
    store.insert("engines", pool_id=pool, state="ready", gpus='["a"]', created_at=0)
    desk = {"pid": 1, "gateway_pid": 1, "url": "", "started_at": 0, "applied_revision": 0}
    store.insert("desks", id="d", seen_at=NOW, **desk)
    read = Telemetry(driver=Sample("nvml", NOW, NOW + 9 * SECOND, Reading(busy_percent=80)))
    facts = Gpu(uuid="a", index=0, name="H100", memory_bytes=1)
    encoded = {"gpu": msgspec.json.encode(facts), "telemetry": msgspec.json.encode(read)}
    store.insert("gpus", uuid="a", simulated=0, **{k: v.decode() for k, v in encoded.items()})
    sampler = Sampler()
    for second, running, arrivals in ((0, 2, 500), (3, 6, 507)):
        rest = {"waiting": 0, "slots": 8, "shed": 0, "service_seconds": None, "kv_use": None}
        load = msgspec.json.encode(PoolLoad(running=running, arrivals=arrivals, **rest)).decode()
        store.execute("REPLACE INTO desk_pools VALUES ('d', ?, ?)", [pool, load])
        sampler.sample(store, NOW + second * SECOND)
    sampler.sample(store, NOW + MINUTE)
    sampler.flush(store)
    export(home, store, NOW)
    pools = (
        "SELECT utilisation, peak_running, arrivals, kv_use FROM pool_samples ORDER BY minute_at"
    )
    assert ask(home, pools) == [(0.5, 6, 7, None), (None, None, None, None)]
    gpus = "SELECT model, busy_percent, watts FROM gpu_samples ORDER BY minute_at"
    assert ask(home, gpus) == [("chat", 80, None), ("chat", None, None)]

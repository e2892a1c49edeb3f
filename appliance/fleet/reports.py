"""What `status`, `events` and `pool show|logs` answer. They need the store, not the controller."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from appliance import clock
from appliance.client.controller_process import controller_pid
from appliance.errors import NotFound
from appliance.fleet import engine_logs, maintenance
from appliance.fleet.engine_rows import State
from appliance.fleet.local_launcher import LocalLauncher
from appliance.fleet.maintenance import Maintenance
from appliance.fleet.overview import EngineView, PoolView, engine_views, pool_views
from appliance.fleet.pool_rows import pool_named
from appliance.host.home import Home
from appliance.observe.desks import live_desks
from appliance.observe.events import Severity
from appliance.store.database import Store
from appliance.tenants.dated_rows import dated_rows

Mode = Literal["gpu", "simulated", "cpu trial"]

_SEVERITIES = ("info", "warning", "alert")
_ALERTS_SHOWN = 5
_UNKNOWN_FIELDS = """SELECT name, count, last_at FROM unknown_fields WHERE last_at > ?
                     ORDER BY count DESC, name LIMIT 10"""
_UNKNOWN_FIELDS_DAYS = 7
_GONE = {"state": "failed", "detail": "its process has gone"} | dict.fromkeys(
    ("pid", "socket", "running", "waiting", "kv_use")
)


class EventView(Struct, frozen=True):
    id: int
    at: datetime
    severity: Severity
    kind: str
    subject: str
    message: str


class EventFilter(Struct, frozen=True, kw_only=True):
    limit: int = 30
    # This and worse.
    severity: Severity = "info"
    # A whole kind or its first part: `engine_failed`, `engine`.
    kind: str | None = None
    # Text that the subject holds.
    subject: str | None = None
    # With it, the oldest events after this one instead of the newest of all.
    after_id: int | None = None


class Process(Struct, frozen=True):
    # None when it is not running.
    pid: int | None


class UnknownField(Struct, frozen=True):
    name: str
    refusals: int
    last_at: datetime


class BoxStatus(Struct, frozen=True, kw_only=True):
    home: str
    url: str | None
    mode: Mode | None
    gateway: Process
    controller: Process
    pools: list[PoolView]
    engines: list[EngineView]
    # Of the last day, oldest first.
    alerts: list[EventView]
    # The request fields that were refused most, of those that were sent in the last week.
    unknown_fields: list[UnknownField] = []
    # None outside it.
    maintenance: Maintenance | None = None


class PoolReport(PoolView, frozen=True, kw_only=True):
    engines: list[EngineView]


class EngineLog(Struct, frozen=True):
    engine: int
    state: State
    path: str
    lines: list[str]


def box_status(store: Store, home: Home) -> BoxStatus:
    desk = next(reversed(live_desks(store, home)), None)
    pools, engines = _pools_and_engines(store, home)
    devices = {pool.device for pool in pools}
    modes: dict[str, Mode] = {"simulated": "simulated", "gpu": "gpu", "cpu": "cpu trial"}
    day_ago = clock.to_datetime(clock.now() - clock.DAY)
    alerts = events(store, EventFilter(limit=_ALERTS_SHOWN, severity="alert"))
    return BoxStatus(
        home=str(home.root),
        url=desk.url if desk else None,
        mode=next((mode for device, mode in modes.items() if device in devices), None),
        gateway=Process(desk.gateway_pid if desk else None),
        controller=Process(controller_pid(home)),
        pools=pools,
        engines=engines,
        alerts=[alert for alert in alerts if alert.at > day_ago],
        unknown_fields=_unknown_fields(store),
        maintenance=maintenance.view(store, home) if maintenance.is_closed(store) else None,
    )


def _unknown_fields(store: Store) -> list[UnknownField]:
    rows = store.execute(_UNKNOWN_FIELDS, [clock.now() - _UNKNOWN_FIELDS_DAYS * clock.DAY])
    return [UnknownField(name, count, clock.to_datetime(at)) for name, count, at in rows]


def pool_list(store: Store, home: Home) -> list[PoolView]:
    return _pools_and_engines(store, home)[0]


def pool_report(store: Store, home: Home, name: str) -> PoolReport:
    pool_named(store, name)
    pools, engines = _pools_and_engines(store, home)
    [view] = [view for view in pools if view.name == name]
    own = [engine for engine in engines if engine.pool == name]
    return PoolReport(**msgspec.structs.asdict(view), engines=own)


def pool_logs(
    store: Store, home: Home, name: str, engine_id: int | None, lines: int
) -> list[EngineLog]:
    """Of one engine, or else of the live ones and the last that ended."""
    pool = pool_named(store, name)
    chosen = (
        "id = :engine"
        if engine_id is not None
        else "(ended_at IS NULL OR id = (SELECT id FROM engines WHERE pool_id = :pool "
        "ORDER BY ended_at DESC LIMIT 1))"
    )
    query = f"SELECT id, state FROM engines WHERE pool_id = :pool AND {chosen} ORDER BY id"
    found = store.execute(query, {"pool": pool.id, "engine": engine_id}).fetchall()
    if engine_id is not None and not found:
        raise NotFound(f"Pool '{name}' has had no engine {engine_id}. See `tokenbooth events`.")
    paths: dict[int, Path] = {number: engine_logs.log_path(home, number) for number, _ in found}
    return [
        EngineLog(number, state, str(paths[number]), engine_logs.tail(paths[number], lines))
        for number, state in found
    ]


def events(store: Store, wanted: EventFilter) -> list[EventView]:
    """Oldest first."""
    severities = _SEVERITIES[_SEVERITIES.index(wanted.severity) :]
    tests = {
        f"severity IN ({', '.join(map(repr, severities))})": True,
        "instr(kind || '_', :kind || '_') = 1": wanted.kind,
        "instr(subject, :subject)": wanted.subject,
        "id > :after_id": wanted.after_id,
    }
    where = " AND ".join(test for test, value in tests.items() if value is not None)
    order = "DESC" if wanted.after_id is None else "ASC"
    query = f"SELECT * FROM events WHERE {where} ORDER BY id {order} LIMIT :limit"
    found = dated_rows(store, EventView, query, msgspec.structs.asdict(wanted))
    return sorted(found, key=lambda view: view.id)


def _pools_and_engines(store: Store, home: Home) -> tuple[list[PoolView], list[EngineView]]:
    """The rows lag behind the processes, and without a controller they never catch up."""
    with store.read():
        pools, engines = pool_views(store), engine_views(store)
    launcher = LocalLauncher(home)
    engines = [
        msgspec.structs.replace(engine, **_GONE)
        if engine.state == "ready"
        and engine.socket
        and not launcher.find(engine.socket).is_running()
        else engine
        for engine in engines
    ]
    ready = Counter(engine.pool for engine in engines if engine.state == "ready")
    return [msgspec.structs.replace(pool, ready=ready[pool.name]) for pool in pools], engines

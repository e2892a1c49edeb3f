"""Maintenance: the gateway refuses, the engines leave, and the controller lets go of the driver.

The gateway goes by `box.maintenance_at`. That stays set after `off` until engines are ready again,
so the last order in the audit log tells the way in from the way out.
"""

from datetime import UTC, datetime
from typing import Literal

from msgspec import Struct

from appliance.clock import SECOND, to_datetime
from appliance.errors import Conflict, Invalid
from appliance.fleet.engine_rows import live_engines
from appliance.fleet.overview import pool_views
from appliance.host.home import Home
from appliance.observe import events
from appliance.observe.desks import is_alive
from appliance.observe.events import Event
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act

Order = Literal["on", "off"]
State = Literal["off", "draining", "on", "resuming"]

UNTIL_IT_ENDS = int(datetime(9999, 1, 1, tzinfo=UTC).timestamp()) * SECOND
_LONGEST_REASON = 200
_LAST_ORDER = """SELECT action FROM audit WHERE action IN ('maintenance.on', 'maintenance.off')
                 ORDER BY id DESC LIMIT 1"""


class OnTerms(Struct, frozen=True, forbid_unknown_fields=True):
    reason: str | None = None


class OffTerms(Struct, frozen=True, forbid_unknown_fields=True):
    # Take requests before engines are ready.
    at_once: bool = False


class Maintenance(Struct, frozen=True, kw_only=True):
    # `on`: no engine is left, and the driver is free.
    state: State
    since: datetime | None
    open_requests: int
    engines: int
    # The pools that should have a ready engine and have none, each with its trouble if known.
    unserved: dict[str, str | None]


def is_closed(store: Store) -> bool:
    return store.value("SELECT maintenance_at FROM box") is not None


def standing_order(store: Store) -> Order | None:
    """None while the box is open."""
    with store.read():
        if not is_closed(store):
            return None
        return "off" if store.value(_LAST_ORDER) == "maintenance.off" else "on"


def open_requests(store: Store, home: Home) -> int:
    """Running or queued. What a dead desk left behind will never finish."""
    counts = store.execute("SELECT desk, count(*) FROM open_requests GROUP BY desk").fetchall()
    return sum(count for desk, count in counts if is_alive(home, desk))


def view(store: Store, home: Home) -> Maintenance:
    with store.read():
        order, engines = standing_order(store), len(live_engines(store))
        since = store.value("SELECT maintenance_at FROM box")
        free = store.value("SELECT released AND release_until = ? FROM gpu_source", [UNTIL_IT_ENDS])
        states: dict[Order | None, State] = {
            None: "off",
            "off": "resuming",
            "on": "on" if free and not engines else "draining",
        }
        lacking = [pool for pool in pool_views(store) if pool.min_replicas and not pool.ready]
        return Maintenance(
            state=states[order],
            since=None if since is None else to_datetime(since),
            open_requests=open_requests(store, home),
            engines=engines,
            unserved={} if order == "on" else {pool.name: pool.trouble for pool in lacking},
        )


def closed_note(store: Store) -> str | None:
    if standing_order(store) != "on":
        return None
    return "The box is in maintenance, and serves nothing until `tokenbooth maintenance off`."


def begin(store: Store, act: Act, terms: OnTerms) -> None:
    reason = (terms.reason or "").strip()
    if len(reason) > _LONGEST_REASON or not reason.isprintable():
        raise Invalid(f"A reason is one line of at most {_LONGEST_REASON} characters. Shorten it.")
    with store.write():
        if standing_order(store) == "on":
            return
        if store.value("SELECT 1 FROM gate_runs WHERE state = 'running'"):
            raise Conflict(
                "A model's gate is running, and would fail without its engine. "
                "Let it end, or run `tokenbooth model gate MODEL --cancel`."
            )
        store.execute("UPDATE box SET maintenance_at = coalesce(maintenance_at, ?)", [act.at])
        after = {"maintenance": True, "reason": reason or None}
        audit.record(store, act, "maintenance.on", "box", {"maintenance": False}, after)
        why = f": {reason.rstrip('.')}" if reason else ""
        _tell(store, act.at, "on", f"{act.operator} began maintenance{why}.")


def end(store: Store, act: Act, terms: OffTerms) -> None:
    with store.write():
        order = standing_order(store)
        if order == "on" or (order and terms.at_once):
            store.execute("UPDATE gpu_source SET release_until = 0")
            after = {"maintenance": False, "at_once": terms.at_once}
            audit.record(store, act, "maintenance.off", "box", {"maintenance": True}, after)
            _tell(store, act.at, "off", f"{act.operator} ended maintenance.")
        if terms.at_once:
            reopen(store, act.at)


def free_driver(store: Store) -> None:
    """Call it in a transaction, once no engine is left."""
    if standing_order(store) == "on":
        store.execute("UPDATE gpu_source SET release_until = ?", [UNTIL_IT_ENDS])


def reopen(store: Store, now: int) -> None:
    """Call it in a transaction."""
    if standing_order(store) == "off":
        store.execute("UPDATE box SET maintenance_at = NULL")
        _tell(store, now, "over", "The gateway takes requests again.")


def _tell(store: Store, now: int, kind: str, message: str) -> None:
    events.record(store, Event(now, "info", f"maintenance_{kind}", "box", message))

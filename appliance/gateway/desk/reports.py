"""What the desk writes besides money: that it lives, its load, its refusals and its events."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from appliance.billing.journal import sweep
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.pools import Pools
from appliance.gateway.desk.refusals import Refusals
from appliance.observe import events
from appliance.store.database import Store

log = logging.getLogger(__name__)

_LEVELS = {"info": logging.INFO, "warning": logging.WARNING, "alert": logging.ERROR}
_MOST_WAITING_EVENTS = 1000


@dataclass(frozen=True)
class Identity:
    id: str
    pid: int
    gateway_pid: int
    url: str


class Reports:
    def __init__(self, store: Store, me: Identity, is_alive: Callable[[str], bool]) -> None:
        self._store = store
        self._me = me
        self._is_alive = is_alive
        self.refusals = Refusals()
        self._events: deque[events.Event] = deque(maxlen=_MOST_WAITING_EVENTS)

    def event(
        self, now: Moment, severity: events.Severity, kind: str, subject: str, message: str
    ) -> None:
        log.log(_LEVELS[severity], "%s: %s", subject, message)
        self._events.append(events.Event(now.at, severity, kind, subject, message))

    def write(self, now: Moment, applied_revision: int, pools: Pools) -> None:
        """Inside a transaction. Counts and events stay pending until `committed`."""
        me, db = self._me, self._store.connection
        db.execute(
            """INSERT INTO desks (id, pid, gateway_pid, url, started_at, seen_at, applied_revision)
               VALUES (?1, ?2, ?3, ?4, ?5, ?5, ?6)
               ON CONFLICT DO UPDATE SET seen_at = ?5, applied_revision = ?6""",
            (me.id, me.pid, me.gateway_pid, me.url, now.at, applied_revision),
        )
        db.execute("DELETE FROM desk_engines WHERE desk = ?", (me.id,))
        db.executemany(
            "INSERT INTO desk_engines (desk, engine_id, open) VALUES (?, ?, ?)",
            [(me.id, *count) for count in pools.open_by_engine().items()],
        )
        db.executemany(
            "INSERT OR REPLACE INTO desk_pools (desk, pool_id, load) VALUES (?, ?, ?)",
            [
                (me.id, pool, msgspec.json.encode(load).decode())
                for pool, load in pools.loads(now).items()
            ],
        )
        self.refusals.write(db, now)
        for event in self._events:
            events.record(self._store, event)
        self._sweep_dead_desks(now)

    def committed(self) -> None:
        self.refusals.committed()
        self._events.clear()

    def _sweep_dead_desks(self, now: Moment) -> None:
        others = self._store.execute("SELECT id FROM desks WHERE id != ?", [self._me.id])
        for (desk,) in others.fetchall():
            if self._is_alive(desk):
                continue
            if count := sweep(self._store, desk, now.at):
                message = f"Settled {count} open requests of a dead desk at their last checkpoints."
                events.record(
                    self._store, events.Event(now.at, "warning", "desk_swept", "gateway", message)
                )
            self._store.execute("DELETE FROM desks WHERE id = ?", [desk])

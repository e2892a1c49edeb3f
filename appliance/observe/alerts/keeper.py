"""One round of alerting: look, then store each change together with the messages about it."""

import re
from operator import attrgetter

from appliance.clock import DAY, MINUTE, SECOND, Micros
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe import bookmarks, events
from appliance.observe.alerts import book, routes
from appliance.observe.alerts.checks import Look, find_troubles
from appliance.observe.alerts.states import Key, Trouble, Watcher
from appliance.observe.events import Event
from appliance.observe.slo.burn import scaled
from appliance.observe.slo.downtime import IsAlive
from appliance.store.database import Store

_READER = "alerts"
_KEPT = 90 * DAY
_EVENTS_A_ROUND = 20
# How long an alert that an event raised goes on firing, unless the event comes again.
_LAPSE = 15 * MINUTE
# Events whose trouble is watched, so that its alert can resolve when it really ends.
_WATCHED_EVENTS = ("alert_fired", "gpu_cordoned", "gpu_missing", "gpu_driver", "pool_failed")
# Alerts whose beginning is in the events already.
_HAS_OWN_EVENT = ("gpu_fault", "gpu_driver", "gpu_throttled", "crash_loop", "salts_leak")
_PAGING_EVENTS = ("canary_failed", "engine_refused_isolation", "engine_undead")
_POOL_OF_ENGINE = re.compile(r"engine \d+ \((.+)\)")


class AlertKeeper:
    def __init__(self, home: Home, settings: Settings, is_alive: IsAlive) -> None:
        self._home, self._settings, self._is_alive = home, settings, is_alive
        self._sender = routes.sender_of(settings.alerts)
        speed_up = settings.slo.speed_up
        self._lapse = scaled(_LAPSE, speed_up, least=30 * SECOND)
        self._watcher = Watcher(scaled(round(settings.alerts.resolve_seconds * SECOND), speed_up))

    def turn(self, store: Store, now: Micros) -> None:
        """It always writes, so it also finds out whether the store takes writes."""
        with store.read():
            look = Look(store, self._home, self._settings, self._is_alive, now)
            troubles = find_troubles(look)
            rows = store.execute(
                """SELECT name, subject, urgency, id FROM alerts
                   WHERE resolved_at IS NULL AND lapses_at IS NULL"""
            )
            firing = {Key(name, subject, urgency): id_ for name, subject, urgency, id_ in rows}
            seen_id, news = self._new_events(store, now)
        changes = self._watcher.look(now, troubles, firing, look.unseen)
        with store.write():
            for trouble in changes.fire:
                _fire(store, trouble, now)
            for event in news:
                self._raise_for(store, event, now)
            lapsed = "SELECT id FROM alerts WHERE resolved_at IS NULL AND lapses_at <= ?"
            # Pages first, so that a ticket is not said to go on as one that ends with it.
            ended = [firing[key] for key in sorted(changes.resolve, key=attrgetter("urgency"))]
            ended += [alert_id for (alert_id,) in store.execute(lapsed, [now])]
            self._tell_of_firing(store, now)
            for alert_id in ended:
                self._resolve(store, alert_id, now)
            # With the time, since SQLite skips a write that changes nothing.
            bookmarks.save(store, _READER, (seen_id, now))
            store.execute("DELETE FROM alerts WHERE resolved_at < ?", [now - _KEPT])
            store.execute("DELETE FROM silences WHERE ends_at < ?", [now - _KEPT])

    def _new_events(self, store: Store, now: Micros) -> tuple[int, list[Event]]:
        place = bookmarks.load(store, _READER, tuple[int, Micros])
        # A store's first round does not raise all of its history.
        seen_id, oldest = (place[0], 0) if place else (0, now - self._lapse)
        clause = f"""FROM events WHERE id > ? AND at >= ? AND severity = 'alert'
                     AND kind NOT IN {_WATCHED_EVENTS} ORDER BY id LIMIT {_EVENTS_A_ROUND}"""
        ids = [id_ for (id_,) in store.execute(f"SELECT id {clause}", [seen_id, oldest])]
        news = store.rows(Event, f"SELECT * {clause}", [seen_id, oldest])
        return ids[-1] if len(ids) == _EVENTS_A_ROUND else events.last_id(store), news

    def _raise_for(self, store: Store, event: Event, now: Micros) -> None:
        covered = "SELECT 1 FROM alerts WHERE name = 'store_degraded' AND resolved_at >= ?"
        if event.kind == "store_failed" and store.value(covered, [event.at]):
            return
        if (event.kind, event.subject) == ("canary_failed", "gateway"):
            return  # `salts_leak` watches that.
        of_engine = _POOL_OF_ENGINE.fullmatch(event.subject)
        store.execute(
            """INSERT INTO alerts (name, subject, urgency, pool, summary, fired_at, lapses_at)
               VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE SET lapses_at = ?7""",
            [
                event.kind,
                event.subject,
                "page" if event.kind in _PAGING_EVENTS else "ticket",
                of_engine and of_engine[1],
                event.message,
                event.at,
                now + self._lapse,
            ],
        )

    def _tell_of_firing(self, store: Store, now: Micros) -> None:
        for alert in book.select(store, now, "WHERE resolved_at IS NULL AND NOT told ORDER BY id"):
            if alert.silenced_until is None:
                routes.enqueue(store, alert, self._sender, now)
                store.update("alerts", alert.id, told=True)

    def _resolve(self, store: Store, alert_id: int, now: Micros) -> None:
        store.update("alerts", alert_id, resolved_at=now)
        alert = book.get_alert(store, alert_id, now)
        query = "SELECT told, lapses_at FROM alerts WHERE id = ?"
        [(told, lapses_at)] = store.execute(query, [alert_id]).fetchall()
        same = "WHERE resolved_at IS NULL AND urgency = 'page' AND name = ? AND subject = ?"
        page = next(iter(book.select(store, now, same, [alert.name, alert.subject])), None)
        # Whoever heard it fire hears it resolve, silence or not.
        if told:
            routes.enqueue(store, alert, self._sender, now, page)
        if lapses_at is None:
            ending = f"goes on as the page {page.id}" if page else "has resolved"
            message = f"Alert {alert.id}, {alert.name}, {ending}."
            events.record(store, Event(now, "info", "alert_resolved", alert.subject, message))


def _fire(store: Store, trouble: Trouble, now: Micros) -> None:
    key = trouble.key
    alert_id = store.insert(
        "alerts", **key._asdict(), pool=trouble.pool, summary=trouble.summary, fired_at=now
    )
    if key.name not in _HAS_OWN_EVENT:
        message = f"{key.name} ({key.urgency}): {trouble.summary} `tokenbooth explain {alert_id}`"
        events.record(store, Event(now, "alert", "alert_fired", key.subject, message))

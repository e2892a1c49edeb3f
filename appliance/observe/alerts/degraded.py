"""The one alert that cannot wait in the store: that the store takes no writes.

It is kept in memory and posted directly. An empty file, which even a full disk can hold, tells
the admin API and the next controller since when. Once the store is back it is written there.
"""

import contextlib
import os
from pathlib import Path

from appliance.clock import SECOND, Micros, from_datetime, to_datetime
from appliance.host.home import Home
from appliance.observe.alerts import book, routes
from appliance.observe.alerts.messages import Sender, message_for
from appliance.observe.alerts.routes import Destination
from appliance.observe.alerts.views import Alert, Silence
from appliance.observe.runbooks import runbook_of
from appliance.observe.webhooks import Message, enqueue_message
from appliance.store.database import Store

NAME, SUBJECT = "store_degraded", "store"

_SEQUEL = "Requests are admitted on grace, and then refused."


def degraded_alert(home: Home) -> Alert | None:
    try:
        since = _mark(home).stat().st_mtime_ns // 1000
    except OSError:
        return None
    return _alert(since, "The store takes no writes.")


class StoreWatch:
    def __init__(self, home: Home, patience_seconds: float, sender: Sender) -> None:
        self._home, self._sender = home, sender
        self._patience = round(patience_seconds * SECOND)
        self._failing_since: Micros | None = None
        self._alert = degraded_alert(home)
        self._unsent: dict[int, Message] = {}
        self._sent: set[int] = set()
        # As last read, since a damaged store cannot be read either.
        self.destinations: list[Destination] = []
        self._silences: list[Silence] = []

    def remember(self, store: Store, now: Micros) -> None:
        self.destinations = routes.destinations(store)
        self._silences = book.list_silences(store, now)

    def failed(self, now: Micros, cause: str) -> list[tuple[Destination, Message]]:
        """What to post now. A message keeps its id until `sent` says that it was taken."""
        self._failing_since = min(now, self._failing_since or now)
        if self._alert is None:
            if now - self._failing_since < self._patience:
                return []
            self._alert = _alert(now, cause)
            with contextlib.suppress(OSError):
                _mark(self._home).touch(mode=0o600)
                os.utime(_mark(self._home), ns=(now * 1000, now * 1000))
        if self._is_silenced(now):
            return []
        due = [to for to in self.destinations if to.wants(self._alert) and to.id not in self._sent]
        for to in due:
            self._unsent.setdefault(to.id, message_for(self._alert, to.shape, self._sender, now))
        return [(to, self._unsent[to.id]) for to in due]

    def sent(self, to: Destination) -> None:
        if self._unsent.pop(to.id, None):
            self._sent.add(to.id)

    def close_episode(self, store: Store, now: Micros) -> None:
        """Does nothing unless the alert fires, and raises while the store still takes no writes."""
        if self._alert is None:
            return
        with store.write():
            alert_id = store.insert(
                "alerts",
                name=NAME,
                subject=SUBJECT,
                urgency="page",
                summary=self._alert.summary,
                fired_at=from_datetime(self._alert.fired_at),
                resolved_at=now,
            )
            ended = book.get_alert(store, alert_id, now)
            for to in routes.destinations(store):
                if unsent := self._unsent.get(to.id):
                    enqueue_message(store, to.id, "alert.firing", now, unsent)
                if (
                    unsent
                    or to.id in self._sent
                    or (to.wants(ended) and not self._is_silenced(now))
                ):
                    message = message_for(ended, to.shape, self._sender, now)
                    enqueue_message(store, to.id, "alert.resolved", now, message)
        self._alert, self._unsent, self._sent = None, {}, set()
        _mark(self._home).unlink(missing_ok=True)

    def worked(self) -> None:
        self._failing_since = None

    def _is_silenced(self, now: Micros) -> bool:
        return any(
            each.name in (None, NAME)
            and each.subject in (None, SUBJECT)
            and from_datetime(each.ends_at) > now
            for each in self._silences
        )


def _mark(home: Home) -> Path:
    return home.run / "store-degraded"


def _alert(since: Micros, cause: str) -> Alert:
    return Alert(
        id=0,
        name=NAME,
        subject=SUBJECT,
        pool=None,
        urgency="page",
        summary=f"{cause} {_SEQUEL}",
        runbook=runbook_of(NAME),
        fired_at=to_datetime(since),
        resolved_at=None,
        silenced_until=None,
    )


def with_degraded(home: Home, stored: list[Alert]) -> list[Alert]:
    return [alert, *stored] if (alert := degraded_alert(home)) else stored

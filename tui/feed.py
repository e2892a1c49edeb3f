"""Fetches what a screen shows, off the thread that draws."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from appliance.client import alerts, slo
from appliance.client.connection import Connection
from appliance.client.shapes import History, SloReport, Snapshot, TokenboothError
from tui.concerns import Concern, find_concerns

Shown = TypeVar("Shown", bound=Snapshot)
Result = TypeVar("Result")

# Service levels move by the minute, and cost more to work out than a snapshot.
_SLOW_SECONDS = 10.0


class HistoryQuery(NamedTuple):
    pool: str
    tier: str
    minutes: int
    step_minutes: int


@dataclass(frozen=True)
class Wish(Generic[Shown]):
    snapshot: Callable[[Connection], Shown]
    slo: bool = False
    history: HistoryQuery | None = None


@dataclass(frozen=True)
class Frame(Generic[Shown]):
    """A part that was not wished for, or could not be had, is None."""

    wish: Wish[Shown]
    snapshot: Shown
    concerns: list[Concern]
    slo: SloReport | None
    history: History | None


class Feed:
    def __init__(self, box: Connection) -> None:
        self._box = box
        self._kept: dict[object, tuple[float, Any]] = {}

    def fetch(self, wish: Wish[Shown]) -> Frame[Shown]:
        snapshot, query = wish.snapshot(self._box), wish.history
        firing = _or_none(lambda: alerts.list_alerts(self._box))
        return Frame(
            wish,
            snapshot,
            find_concerns(snapshot.pulse, firing),
            self._slowly("report", lambda: slo.report(self._box)) if wish.slo else None,
            self._slowly(query, lambda: self._history(query)) if query else None,
        )

    def _history(self, query: HistoryQuery) -> History | None:
        pool, tier, minutes, step = query
        found = slo.history(self._box, pool, tier=tier, minutes=minutes, step_minutes=step)
        return next(iter(found), None)

    def _slowly(self, key: object, fetch: Callable[[], Result]) -> Result | None:
        now = time.monotonic()
        kept = {k: entry for k, entry in self._kept.items() if now - entry[0] < _SLOW_SECONDS}
        if key not in kept:
            kept[key] = now, _or_none(fetch)
        self._kept = kept
        result: Result | None = kept[key][1]
        return result


def _or_none(fetch: Callable[[], Result]) -> Result | None:
    try:
        return fetch()
    except TokenboothError:
        return None


async def off_loop(call: Callable[[], Result]) -> Result:
    """In a daemon thread, so that a frozen controller cannot keep the screen from quitting."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Result] = loop.create_future()

    def settle(how: Callable[[Any], None], outcome: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(lambda: None if future.done() else how(outcome))

    def run() -> None:
        try:
            settle(future.set_result, call())
        except Exception as error:
            settle(future.set_exception, error)

    threading.Thread(target=run, daemon=True).start()
    return await future

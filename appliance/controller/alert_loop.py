"""Raises and resolves alerts, and sends the heartbeat, for as long as the controller lives."""

import asyncio
import logging
import math
import time
from functools import partial
from typing import NoReturn

from appliance import clock
from appliance.controller.backend import Backend
from appliance.controller.kept_store import KeptStore
from appliance.controller.rounds import surviving
from appliance.errors import StoreUnavailable
from appliance.observe.alerts import messages, routes
from appliance.observe.alerts.checks import is_gateway_up
from appliance.observe.alerts.degraded import StoreWatch
from appliance.observe.alerts.keeper import AlertKeeper
from appliance.observe.alerts.routes import Destination
from appliance.observe.desks import is_alive
from appliance.observe.webhook_sender import send
from appliance.observe.webhooks import Message
from appliance.store.database import Store

log = logging.getLogger(__name__)

_ROUND_SECONDS, _DRILL_ROUND_SECONDS = 5.0, 2.0


class _Alerting:
    def __init__(self, backend: Backend) -> None:
        home, self._settings = backend.home, backend.settings.alerts
        self._is_alive = partial(is_alive, home)
        self._sender = routes.sender_of(self._settings)
        self._kept = KeptStore(home, "alerts")
        self._keeper = AlertKeeper(home, backend.settings, self._is_alive)
        self._watch = StoreWatch(home, self._settings.degraded_seconds, self._sender)
        self._beats: dict[int, float] = {}
        self._unheard: set[int] = set()

    async def one_round(self, tasks: asyncio.TaskGroup) -> None:
        try:
            serving = await self._kept.run(self._turn)
        except StoreUnavailable as error:
            due = self._watch.failed(clock.now(), str(error))
            await asyncio.gather(*(self._post_directly(to, message) for to, message in due))
            return
        for to in self._watch.destinations if serving else ():
            waited = time.monotonic() - self._beats.get(to.id, -math.inf)
            if to.shape == "heartbeat" and waited >= self._settings.heartbeat_seconds:
                self._beats[to.id] = time.monotonic()
                tasks.create_task(self._beat(to))

    def _turn(self, store: Store) -> bool:
        self._watch.remember(store, clock.now())
        self._watch.close_episode(store, clock.now())
        self._keeper.turn(store, clock.now())
        self._watch.worked()
        return is_gateway_up(store, self._is_alive)

    async def _post_directly(self, to: Destination, message: Message) -> None:
        if (await send(to, message)).delivered:
            self._watch.sent(to)

    async def _beat(self, to: Destination) -> None:
        """Never queued: a late heartbeat would vouch for a time that it knows nothing of."""
        attempt = await send(to, messages.heartbeat(self._sender, clock.now()))
        if attempt.delivered:
            self._unheard.discard(to.id)
        elif to.id not in self._unheard:
            self._unheard.add(to.id)
            log.warning("The heartbeat to %s is failing: %s.", to.name, attempt.trouble)


async def run_alerts(backend: Backend) -> NoReturn:
    alerting = _Alerting(backend)
    is_drill = backend.settings.slo.speed_up > 1
    async with asyncio.TaskGroup() as tasks:
        while True:
            with surviving("alerts"):
                await alerting.one_round(tasks)
            await asyncio.sleep(_DRILL_ROUND_SECONDS if is_drill else _ROUND_SECONDS)

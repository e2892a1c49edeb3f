"""One worker: what it knows, the way in for a request, and its one timer."""

import asyncio
import copy
import logging
import math
import os
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from appliance.gateway import messages
from appliance.gateway.access import Bars, Holder, authenticate
from appliance.gateway.bodies import BodyRoom
from appliance.gateway.catalog import Catalog, CatalogUpdate
from appliance.gateway.collector import calm_collector
from appliance.gateway.desk_client import DeskClient, Notice
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.engine_client import Engines
from appliance.gateway.errands import Errand, reply_to_nobody
from appliance.gateway.exchange import Exchange, Post
from appliance.gateway.gathering import Gatherer
from appliance.gateway.headers import ignored_header, limit_headers, version_headers
from appliance.gateway.listener import drop_stuck_clients
from appliance.gateway.order import Order, OrderTaker
from appliance.gateway.pacing import Pace
from appliance.gateway.reply import Reply
from appliance.gateway.resolving import Target
from appliance.gateway.tally import Line, Tally
from appliance.host.home import Home
from appliance.host.memory import keep_giving_back
from appliance.host.settings import Settings
from appliance.protocol.errors import (
    GATEWAY_RESTARTING,
    IN_MAINTENANCE,
    INTERNAL_ERROR,
    ApiError,
    Fault,
    api_error,
    as_early_refusal,
)
from appliance.protocol.requests import Request

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_TICKS_A_REPORT = 4
# With so many requests open, the pace is taken once a report. So many more are a burst.
_CROWD, _BURST = 256, 12
# Beyond the deadline for a slow client, in which it can still read why its answer ended.
_STUCK_CLIENT_SECONDS = 60.0
_MOST_SHADOWS = 256
# How long error events get to reach their clients once the desk is gone.
_LAST_WORDS_SECONDS = 2.0


class Worker:
    def __init__(
        self, home: Home, settings: Settings, master_secret: bytes, desk_socket: Path
    ) -> None:
        self.home = home
        self.settings = settings
        self.master_secret = master_secret
        self.catalog = Catalog(settings.limits)
        self.orders = OrderTaker(self.catalog, master_secret, settings.gateway.ignored_fields)
        # Filled by `parts.inference_route`, by path.
        self.shortcuts: dict[str, Callable[..., Awaitable[None]]] = {}
        # Set once this gateway takes no new work.
        self.retiring = asyncio.Event()
        self._desk_socket = desk_socket
        self._desk = DeskClient(self._notice, self._desk_lost)
        self._engines = Engines()
        self._bodies = BodyRoom(settings.gateway)
        self._tally = Tally(logs_requests=settings.logs.requests)
        self._gatherer = Gatherer(settings.gateway.window_ms / 1000)
        self._post = Post(
            self._desk, self._engines, self._gatherer, self._bodies, self._tally, settings
        )
        self._bars = Bars()
        self._exchanges: dict[str, Exchange] = {}
        self._burst_at = _BURST
        self._shadows: set[asyncio.Task[None]] = set()
        self._informed = asyncio.Event()

    @property
    def is_ready(self) -> bool:
        offer = self.catalog.offer.whole
        open_ = not (self._desk.lost or offer.in_maintenance)
        return open_ and any(pool.can_serve for pool in offer.pools)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self._desk.connect(self._desk_socket)
        await self._informed.wait()
        chores = [asyncio.create_task(chore) for chore in (self._tick(), keep_giving_back())]
        calm_collector()
        try:
            yield
        finally:
            for chore in chores:
                chore.cancel()
            self._tally.flush()

    async def serve(self, dialect: Dialect, reply: Reply) -> None:
        started, holder = time.monotonic(), None
        try:
            holder = authenticate(self.catalog, reply.sent_headers)
            holder.require("inference")
            if bar := self._bars.find(started, holder.key):
                reply.headers += limit_headers(bar.allowance)
                raise ApiError(bar.fault)
        except ApiError as error:
            await self._refuse(holder, dialect, reply, error.fault, counted=True)
        except Exception:
            log.exception("Request %s failed.", reply.request_id)
            await self._refuse(holder, dialect, reply, INTERNAL_ERROR, counted=True)
        else:
            await self.serve_as(holder, dialect, reply)

    async def serve_as(
        self, holder: Holder, dialect: Dialect, reply: Reply, errand: Errand | None = None
    ) -> None:
        """An errand's refusals are not counted, and cancelling it settles it."""
        started = time.monotonic()
        try:
            if self.catalog.offer.whole.in_maintenance:
                raise ApiError(IN_MAINTENANCE)
            total_seconds = min(self.settings.deadlines.total_seconds, _client_deadline(reply))
            order = await self._take_order(holder, dialect, reply, errand)
        except ApiError as error:
            await self._refuse(holder, dialect, reply, error.fault, counted=errand is None)
        except Exception:
            log.exception("Request %s failed.", reply.request_id)
            await self._refuse(holder, dialect, reply, INTERNAL_ERROR, counted=errand is None)
        else:
            reply.headers += version_headers(order.target) + ignored_header(order.request.dropped)
            shadow = None if errand or order.shadow is None else self._shadow_of(order)
            await self._exchange(
                Exchange(order, dialect, reply, self._post, started, total_seconds, errand, shadow)
            )
        finally:
            self._bodies.release(reply.request_id)

    async def count_tokens(self, dialect: Dialect, reply: Reply) -> int:
        """Of the prompt, free of charge. Raises `ApiError`."""
        holder = authenticate(self.catalog, reply.sent_headers)
        holder.require("inference")
        try:
            return await self.orders.count(holder, dialect, await self._body(holder, reply))
        finally:
            self._bodies.release(reply.request_id)

    def _body(self, holder: Holder, reply: Reply) -> Awaitable[bytes]:
        seconds = self.settings.deadlines.body_seconds
        return self._bodies.read(reply, holder.tenant.id, seconds)

    async def _take_order(
        self, holder: Holder, dialect: Dialect, reply: Reply, errand: Errand | None
    ) -> Order:
        body = await self._body(holder, reply)
        conversation_id = reply.sent_headers.get(b"x-conversation-id")
        target = errand.target if errand else None
        return await self.orders.take(holder, dialect, body, conversation_id, target)

    async def _refuse(
        self, holder: Holder | None, dialect: Dialect, reply: Reply, fault: Fault, *, counted: bool
    ) -> None:
        if holder is not None and holder.tenant.early_429:
            fault = as_early_refusal(fault)
        if counted:
            self._tally.refused(reply.request_id, holder.tenant.id if holder else 0, fault)
        self._tally.log(
            Line(
                request_id=reply.request_id,
                endpoint=dialect.path,
                status=fault.status,
                error_code=fault.code,
                tenant=holder.tenant.name if holder else None,
                key_id=holder.key.id if holder else None,
            )
        )
        await reply.let_proxy_finish(self.settings.gateway.max_body_bytes)
        await dialect.fail(reply, fault)

    def _shadow_of(self, order: Order) -> Callable[[], None]:
        """With a copy of the request, since the original forgets its prompt."""
        return partial(self._start_shadow, order, copy.copy(order.request))

    def _start_shadow(self, order: Order, request: Request) -> None:
        async def shadow(target: Target) -> None:
            started, total_seconds = time.monotonic(), self.settings.deadlines.total_seconds
            with suppress(ApiError):
                copied = await self.orders.refit(order, request, target)
                dialect, nobody = OpenAiDialect(request.endpoint), reply_to_nobody()
                await self._exchange(
                    Exchange(copied, dialect, nobody, self._post, started, total_seconds)
                )

        if order.shadow and len(self._shadows) < _MOST_SHADOWS:
            task = asyncio.create_task(shadow(order.shadow))
            self._shadows.add(task)
            task.add_done_callback(self._shadows.discard)

    async def _exchange(self, exchange: Exchange) -> None:
        self._exchanges[exchange.id] = exchange
        if self._burst_at < len(self._exchanges) < _CROWD:
            self._take_pace(time.monotonic(), in_burst=True)
        try:
            await exchange.run()
        finally:
            del self._exchanges[exchange.id]

    async def _tick(self) -> None:
        """One timer for every request's deadlines, so that a frame never has to reset one."""
        patience = self.settings.deadlines.slow_client_seconds + _STUCK_CLIENT_SECONDS
        listening = False
        while True:
            for tick in range(_TICKS_A_REPORT):
                await asyncio.sleep(_TICK_SECONDS - time.monotonic() % _TICK_SECONDS + 0.001)
                listening = listening or drop_stuck_clients(patience)
                now = time.monotonic()
                for exchange in self._exchanges.values():
                    if now >= exchange.check_at:
                        exchange.check_deadlines(now)
                if tick == _TICKS_A_REPORT - 1 or len(self._exchanges) < _CROWD:
                    self._take_pace(now, in_burst=False)
            self._engines.close_idle(now)
            self._report()

    def _take_pace(self, now: float, *, in_burst: bool) -> None:
        """A request keeps the interval that it was sent with, so a burst cannot wait for a tick."""
        pace, exchanges = Pace(), self._exchanges.values()
        for exchange in exchanges:
            exchange.add_to(pace, now, anew=not in_burst)
        (self._gatherer.foresee if in_burst else self._gatherer.follow)(pace)
        for exchange in exchanges:
            exchange.follow_window()
        self._burst_at = len(exchanges) + _BURST

    def _report(self) -> None:
        progress = [
            (request_id, counts)
            for request_id, exchange in self._exchanges.items()
            if (counts := exchange.progress())
        ]
        if progress:
            self._desk.send(messages.Report(progress))
        if refusals := self._tally.take_refusals():
            self._desk.send(refusals)
        self._tally.flush_soon()

    def _notice(self, notice: Notice) -> None:
        match notice:
            case CatalogUpdate():
                self.catalog.apply(notice)
                if notice.offer is not None:
                    self.orders.load_counters()
                    self._informed.set()
            case messages.Cut():
                if exchange := self._exchanges.get(notice.id):
                    exchange.interrupt(notice.fault)
            case messages.Barred():
                self._bars.add(time.monotonic(), notice)
            case messages.Unbarred():
                self._bars.lift(notice.tenant_id)
            case messages.Retiring():
                self.retiring.set()

    def _desk_lost(self) -> None:
        """Nothing more can be billed, so nothing more is served."""
        self.retiring.set()
        for exchange in self._exchanges.values():
            exchange.interrupt(GATEWAY_RESTARTING)
        asyncio.get_running_loop().call_later(_LAST_WORDS_SECONDS, os._exit, 1)
        os.kill(os.getpid(), signal.SIGTERM)


def _client_deadline(reply: Reply) -> float:
    if (sent := reply.sent_headers.get(b"x-request-timeout")) is None:
        return math.inf
    try:
        seconds = float(sent)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        message = "The header X-Request-Timeout must be a number of seconds above 0."
        raise api_error("invalid_value", message)
    return seconds

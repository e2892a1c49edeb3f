"""Stands between a worker's servers and its app: whose headers are believed, when it begins
to accept, and how it leaves.

SIGUSR1 retires a worker. It accepts no more and finishes what it has. A request that still comes,
on a connection that was kept alive, is passed to the newest gateway. It exits once it is quiet.
"""

import asyncio
import importlib
import ipaddress
import os
import signal
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from appliance.gateway.front.front import Front
from appliance.gateway.handover import url_file
from appliance.gateway.listener import stop_accepting
from appliance.gateway.reply import DIRECT, Receive, Send
from appliance.host.home import Home
from appliance.host.lingering import App, lingering

Scope = dict[str, Any]

# Closing a connection races with its next request, so not while its client is active.
_QUIET_SECONDS = 3.0
_PROXY_HEADERS = (b"x-forwarded-", b"forwarded", b"x-real-ip")


@dataclass(frozen=True)
class Cues:
    """Shared with the gateway's root. Each of the first two is an eventfd."""

    # A worker adds one when it could serve.
    ready: int
    # Readable once every worker could.
    go: int
    listener_inodes: frozenset[int]


class TrustedProxies:
    def __init__(self, networks: Sequence[str]) -> None:
        self._networks = [ipaddress.ip_network(each, strict=False) for each in networks]
        self._trusts = lru_cache(4096)(self._is_listed)

    def screen(self, scope: Scope) -> None:
        """Takes a proxy's headers off a request from anyone else."""
        if not self._trusts(scope["client"][0]):
            headers = scope["headers"]
            scope["headers"] = [pair for pair in headers if not pair[0].startswith(_PROXY_HEADERS)]

    def _is_listed(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            # What the front has passed on to Granian.
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in network for network in self._networks)


class Doorway:
    def __init__(
        self,
        app: App,
        home: Home,
        proxies: TrustedProxies,
        cues: Cues,
        retiring: asyncio.Event,
        front: Front | None,
    ) -> None:
        self._app = app
        self._front = front
        self._answer_and_linger = lingering(self._answer)
        self._home = home
        self._proxies = proxies
        self._cues = cues
        self._retiring = retiring
        self._replaced = False
        self._running = 0
        self._active_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        run = self._live if scope["type"] == "lifespan" else self._answer_and_linger
        await run(scope, receive, send)

    def _from_front(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        run = self._answer if scope[DIRECT].received else self._answer_and_linger
        return run(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._proxies.screen(scope)
        # HTTP/2 ends a connection without a race, so it need not be waited for.
        counts = scope["http_version"] != "2"
        self._running += counts
        try:
            await (self._pass_on if self._replaced else self._app)(scope, receive, send)
        finally:
            if counts:
                self._running -= 1
                self._active_at = time.monotonic()

    async def _pass_on(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Off the loop, since its HTTP client is slow to import and streams are running.
        module = await asyncio.to_thread(importlib.import_module, "appliance.gateway.forwarding")
        await module.forward(url_file(self._home).read_text(), scope, receive, send)

    async def _live(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def when_all_are_ready(message: dict[str, Any]) -> None:
            if message["type"] == "lifespan.startup.complete":
                await self._wait_for_go()
                if self._front and not self._retiring.is_set():
                    await self._front.open(self._from_front)
            await send(message)

        async def when_all_is_answered() -> Any:
            message = await receive()
            if self._front and message["type"] == "lifespan.shutdown":
                await self._front.close()
            return message

        asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, self._make_way)
        leaving = asyncio.create_task(self._leave())
        try:
            await self._app(scope, when_all_is_answered, when_all_are_ready)
        finally:
            leaving.cancel()

    async def _wait_for_go(self) -> None:
        loop, go = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._cues.go, go.set)
        os.eventfd_write(self._cues.ready, 1)
        cues = [asyncio.create_task(event.wait()) for event in (go, self._retiring)]
        await asyncio.wait(cues, return_when=asyncio.FIRST_COMPLETED)
        loop.remove_reader(self._cues.go)
        for cue in cues:
            cue.cancel()

    def _make_way(self) -> None:
        self._replaced, self._active_at = True, time.monotonic()
        self._retiring.set()

    async def _leave(self) -> None:
        await self._retiring.wait()
        if self._front:
            self._front.stop_accepting()
        stop_accepting(self._cues.listener_inodes)
        while not self._is_done():
            await asyncio.sleep(0.25)
            if self._front and not self._replaced:
                # A stop. Granian tells of it only once its own connections have ended.
                self._front.close_connections()
        os.kill(os.getpid(), signal.SIGTERM)

    def _is_done(self) -> bool:
        quiet = not self._running and time.monotonic() - self._active_at > _QUIET_SECONDS
        return self._replaced and quiet

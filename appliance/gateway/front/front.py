"""Accepts a worker's connections, bounds their number and their idle time, and ends them."""

import asyncio
import socket
import time

from appliance.gateway.front.connection import Connection
from appliance.host.lingering import App
from appliance.host.ports import BACKLOG

# Granian's own default of 1,024 is filled by idle keep-alive connections too.
CONNECTIONS_A_WORKER = 32_768
# For the whole head of a request, from the connection's start or from the last answer.
_WAIT_SECONDS = 30.0
_SWEEP_SECONDS = 1.0


class Front:
    app: App
    loop: asyncio.AbstractEventLoop

    def __init__(self, listener: socket.socket, http2_socket: str) -> None:
        self._listener = listener
        self.http2_socket = http2_socket
        self.server: tuple[str, int] = listener.getsockname()[:2]
        self.tasks: dict[object, asyncio.Task[None]] = {}
        self._server: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        # Since when, with the oldest first.
        self._waiting: dict[Connection, float] = {}
        self._none_left = asyncio.Event()

    async def open(self, app: App) -> None:
        self.app, self.loop = app, asyncio.get_running_loop()
        listener = self._listener.dup()
        self._server = await self.loop.create_server(
            lambda: Connection(self), sock=listener, backlog=BACKLOG
        )
        self._sweep()

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()

    async def close(self) -> None:
        """Returns when each request that had begun has been answered, and its answer sent."""
        self.stop_accepting()
        while self._connections or self.tasks:
            for connection in [*self._connections]:
                connection.close()
            if self.tasks:
                await asyncio.wait([*self.tasks.values()])
            else:
                self._none_left.clear()
                await self._none_left.wait()

    def joined(self, connection: Connection) -> None:
        self._connections.add(connection)
        self.waits(connection)
        if len(self._connections) > CONNECTIONS_A_WORKER:
            self._close_oldest()

    def waits(self, connection: Connection) -> None:
        self._waiting[connection] = time.monotonic()

    def works(self, connection: Connection) -> None:
        self._waiting.pop(connection, None)

    def left(self, connection: Connection) -> None:
        self._waiting.pop(connection, None)
        self._connections.discard(connection)
        if not self._connections:
            self._none_left.set()

    def _sweep(self) -> None:
        self.loop.call_later(_SWEEP_SECONDS, self._sweep)
        too_old = time.monotonic() - _WAIT_SECONDS
        while self._waiting and next(iter(self._waiting.values())) < too_old:
            self._close_oldest()

    def _close_oldest(self) -> None:
        connection = next(iter(self._waiting))
        del self._waiting[connection]
        connection.close()

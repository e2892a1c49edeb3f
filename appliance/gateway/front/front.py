"""Accepts a worker's connections, bounds their number and their idle time, and ends them."""

import asyncio
import socket
import time
from contextlib import suppress

from appliance.gateway.front.connection import Connection
from appliance.host.lingering import App
from appliance.host.ports import BACKLOG

# Granian's own default of 1,024 is filled by idle keep-alive connections too.
CONNECTIONS_A_WORKER = 32_768
# For the whole head of a request, from the connection's start or from the last answer.
_WAIT_SECONDS = 30.0
_SWEEP_SECONDS = 1.0
_ACCEPTS_A_TURN = 64


class Front:
    app: App
    loop: asyncio.AbstractEventLoop

    def __init__(self, listener: socket.socket, granian_socket: str) -> None:
        # A copy is made of it, which would otherwise block a predecessor's accepts as well.
        listener.setblocking(False)
        self._listener = listener
        self.granian_socket = granian_socket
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
        self._server = await self.loop.create_server(self._accepted, sock=listener, backlog=BACKLOG)
        self._sweep()

    def stop_accepting(self) -> None:
        if self._server is not None:
            self._server.close()

    def close_connections(self) -> None:
        """Each as soon as it has no request."""
        for connection in [*self._connections]:
            connection.close()

    async def close(self) -> None:
        """Returns when each request that had begun has been answered, and its answer sent."""
        self.stop_accepting()
        while self._connections or self.tasks:
            self.close_connections()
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

    def _accepted(self) -> Connection:
        """The event loop accepts one a turn, and a busy worker's turns are long."""
        with suppress(OSError):
            for _ in range(_ACCEPTS_A_TURN):
                waiting = self._listener.accept()[0]
                self.tasks[waiting] = self.loop.create_task(self._take_on(waiting))
        return Connection(self)

    async def _take_on(self, accepted: socket.socket) -> None:
        try:
            await self.loop.connect_accepted_socket(lambda: Connection(self), accepted)
        except OSError:
            accepted.close()
        finally:
            del self.tasks[accepted]

    def _sweep(self) -> None:
        self.loop.call_later(_SWEEP_SECONDS, self._sweep)
        too_old = time.monotonic() - _WAIT_SECONDS
        while self._waiting and next(iter(self._waiting.values())) < too_old:
            self._close_oldest()

    def _close_oldest(self) -> None:
        connection = next(iter(self._waiting))
        del self._waiting[connection]
        connection.close()

"""HTTP/1.1 to engines over their unix sockets, with as little as possible between the socket and
the relay. Closing a connection is how an engine is told to stop generating."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from typing import Protocol, cast

import httptools

from appliance.gateway.lanes import Lane, Reader

# vLLM closes an idle connection after 5 s. Staying well below keeps that from racing a request.
_IDLE_SECONDS = 2.0
# Past this the socket is left unread, so a slow client slows its engine and does not grow us.
_MOST_BUFFERED = 64 * 1024
_METRICS_SECONDS = 5.0
_PROGRESS = re.compile(rb"^vllm:(?:generation|prompt)_tokens_total\b.* (\S+)$", re.MULTILINE)


class ConnectionCut(Exception):
    """The connection ended before its answer did."""


class Shortcut(Reader, Protocol):
    """Gets each read in the place of the parser, from the end of a chunk that ends an event. It
    hands the first that it cannot take whole to the connection's `on_read`."""

    def resume(self) -> bool: ...
    def pause(self) -> None: ...


class EngineConnection(asyncio.Protocol):
    pattern = None

    def __init__(self, address: str) -> None:
        self.address = address
        self.status = 0
        self.complete = False
        self.closed = False
        # Set while it is read once a window, and not by the event loop.
        self.lane: Lane | None = None
        self._descriptor = -1
        # While a task waits on `change`, this gets the body of a 200. False wakes the task.
        self.listener: Callable[[bytes], bool] | None = None
        self.shortcut: Shortcut | None = None
        self._in_shortcut: Shortcut | None = None
        self.idle_since = 0.0
        self._loop = asyncio.get_running_loop()
        self._parser: httptools.HttpResponseParser | None = None
        self._body = b""
        self._paused = False
        self._waiter: asyncio.Future[None] | None = None

    def send(self, method: bytes, path: str, body: bytes = b"") -> None:
        self.status, self.complete, self._body = 0, False, b""
        self._transport.write(
            b"%b %b HTTP/1.1\r\nhost: engine\r\ncontent-type: application/json\r\n"
            b"content-length: %d\r\n\r\n%b" % (method, path.encode(), len(body), body)
        )

    def take(self) -> bytes:
        """What has arrived of the body, which may be nothing."""
        body, self._body = self._body, b""
        if self.closed:
            if not body and not self.complete:
                raise ConnectionCut
        elif self._paused:
            self._paused = False
            self._transport.resume_reading()
        return body

    def change(self) -> asyncio.Future[None]:
        """Done when more has arrived, when the connection has ended, or on `wake`."""
        self._waiter = self._loop.create_future()
        return self._waiter

    async def read_all(self) -> bytes:
        pieces = [self.take()]
        while not self.complete:
            if not self.closed:
                await self.change()
            pieces.append(self.take())
        return b"".join(pieces)

    def wake(self) -> None:
        self.leave_shortcut()
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)

    def gather_in(self, lane: Lane) -> None:
        if self.lane is None and not (self.closed or self.complete or self._paused):
            self._transport.pause_reading()
            self._descriptor = self._transport.get_extra_info("socket").fileno()
            lane.add(self._descriptor, self._in_shortcut or self)
            self.lane = lane

    def leave_lane(self) -> None:
        """Back to the event loop."""
        if self.lane is not None:
            self._forget_lane()
            self._transport.resume_reading()

    def _forget_lane(self) -> None:
        if self.lane is not None:
            self.lane.remove(self._descriptor)
            self.lane = None

    def _enter_shortcut(self) -> None:
        if self.shortcut is not None and not self.closed and self.shortcut.resume():
            self._in_shortcut = self.shortcut
            self.tell_lane()

    def leave_shortcut(self) -> None:
        shortcut, self._in_shortcut = self._in_shortcut, None
        if shortcut is not None:
            shortcut.pause()
            self.tell_lane()

    def tell_lane(self) -> None:
        """Who reads now, and by which pattern."""
        if self.lane is not None:
            self.lane.hand_to(self._descriptor, self._in_shortcut or self)

    def on_read(self, data: bytes, now: float) -> None:
        """Empty when the connection has ended."""
        self.leave_shortcut()
        if not data:
            self.close()
            return
        self._parse(data)
        if self.complete:
            self.leave_lane()

    def close(self) -> None:
        self._forget_lane()
        self.closed = True
        self._transport.abort()

    @property
    def reusable(self) -> bool:
        return self.complete and not (self.closed or self._paused)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def data_received(self, data: bytes) -> None:
        if writer := (self._in_shortcut or self).on_read(data, time.monotonic()):
            writer.write()

    def _parse(self, data: bytes) -> None:
        assert self._parser is not None
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.close()
        waiter = self._waiter
        is_awaited = waiter is not None and not (waiter.done() or self.complete)
        if self.listener and self._body and is_awaited and self.status == 200:
            body, self._body = self._body, b""
            if not self.listener(body):
                self.wake()
            elif body.endswith(b"}\n\n") and data.endswith(b"}\n\n\r\n"):
                self._enter_shortcut()
            return
        if len(self._body) > _MOST_BUFFERED and not (self._paused or self.closed):
            self._paused = True
            self._forget_lane()
            self._transport.pause_reading()
        if self._body or self.complete:
            self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        # The parser refers back to us: without it, no cycle is left for the collector.
        self.closed, self._parser = True, None
        self._forget_lane()
        self.wake()

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        self.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        assert self._parser is not None
        self.complete = True
        if not self._parser.should_keep_alive():
            self.close()


class Engines:
    """Keeps finished connections for the next request."""

    def __init__(self) -> None:
        self._idle: dict[str, list[EngineConnection]] = {}
        self._looks: dict[str, asyncio.Task[bool]] = {}

    async def connect(self, address: str) -> EngineConnection:
        idle = self._idle.get(address)
        while idle:
            connection = idle.pop()
            if not connection.closed and time.monotonic() - connection.idle_since < _IDLE_SECONDS:
                return connection
            connection.close()
        loop = asyncio.get_running_loop()
        _, made = await loop.create_unix_connection(lambda: EngineConnection(address), address)
        return made

    def release(self, connection: EngineConnection) -> None:
        connection.leave_shortcut()
        connection.listener = connection.shortcut = None
        if connection.reusable:
            connection.idle_since = time.monotonic()
            self._idle.setdefault(connection.address, []).append(connection)
        else:
            connection.close()

    def close_idle(self, now: float) -> None:
        for address, idle in [*self._idle.items()]:
            while idle and now - idle[0].idle_since >= _IDLE_SECONDS:
                idle.pop(0).close()
            if not idle:
                del self._idle[address]

    def is_progressing(self, address: str, seconds: float) -> asyncio.Task[bool]:
        """Whether the engine's token counters move within that time. Askers share one look."""
        if address not in self._looks:
            look = self._looks[address] = asyncio.create_task(self._watch(address, seconds))
            look.add_done_callback(lambda _: self._looks.pop(address))
        return self._looks[address]

    async def _watch(self, address: str, seconds: float) -> bool:
        with contextlib.suppress(OSError, ConnectionCut):
            before = await self._counters(address)
            await asyncio.sleep(seconds)
            return await self._counters(address) != before
        return False

    async def _counters(self, address: str) -> list[bytes]:
        async with asyncio.timeout(_METRICS_SECONDS):
            connection = await self.connect(address)
            try:
                connection.send(b"GET", "/metrics")
                return _PROGRESS.findall(await connection.read_all())
            finally:
                self.release(connection)

"""One client's connection: its requests are answered one at a time, in their order."""

import asyncio
import logging
import os
import resource
from collections.abc import Awaitable
from typing import Any, Protocol, cast

from appliance.gateway.front import heads, piping
from appliance.gateway.front.call import Call
from appliance.gateway.front.reader import NOT_HTTP, Reader, Unreadable
from appliance.gateway.headers import id_headers
from appliance.gateway.reply import DIRECT, SENT
from appliance.gateway.request_ids import new_request_id
from appliance.host.lingering import App
from appliance.protocol.errors import INTERNAL_ERROR, Fault

log = logging.getLogger(__name__)

_SCOPE = {
    "type": "http",
    "asgi": {"version": "3.0", "spec_version": "2.3"},
    "scheme": "http",
    "root_path": "",
}


class Keeper(Protocol):
    """What a connection needs of the front."""

    app: App
    granian_socket: str
    loop: asyncio.AbstractEventLoop
    server: tuple[str, int]
    tasks: dict[object, asyncio.Task[None]]

    def joined(self, connection: "Connection") -> None: ...
    def waits(self, connection: "Connection") -> None: ...
    def works(self, connection: "Connection") -> None: ...
    def left(self, connection: "Connection") -> None: ...


class Connection(asyncio.Protocol):
    __slots__ = (
        "__weakref__",
        "_call",
        "_has_room",
        "_head",
        "_is_last",
        "_keeper",
        "_reader",
        "_reads",
        "_transport",
        "_unreadable",
    )

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        # All that has come of the next request, until its head is whole. None: that is not known.
        self._head: bytearray | None = bytearray()
        self._call: Call | None = None
        # Set while the client is behind with its reading.
        self._has_room: asyncio.Event | None = None
        self._unreadable: tuple[int, Fault] | None = None
        self._reads, self._is_last = True, False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        # A client that has reset its connection already has no address.
        client = transport.get_extra_info("peername") or ("", 0)
        self._reader = Reader(self, {**_SCOPE, "client": client[:2], "server": self._keeper.server})
        self._keeper.joined(self)

    def data_received(self, data: bytes) -> None:
        if self._head is not None:
            self._head += data
        try:
            self._reader.feed(data)
        except Unreadable as error:
            if error.args == NOT_HTTP and self._head and not (self._reader.calls or self._has_room):
                # HTTP/2, or a spelling that llhttp is stricter about, such as UTF-8 in a query.
                self._hand_to_granian(bytes(self._head))
                return
            self._unreadable = error.args[0], Fault("invalid_value", error.args[1])
        if self._reader.calls:
            self._head = None
        self.move_on()

    def connection_lost(self, exc: Exception | None) -> None:
        call, self._call = self._call, None
        self._reader.close()
        self._keeper.left(self)
        if call is not None:
            call.leave()
        self._wake_writer()

    def pause_writing(self) -> None:
        self._has_room = asyncio.Event()

    def resume_writing(self) -> None:
        self._wake_writer()
        self.move_on()

    def write(self, data: bytes) -> Awaitable[None]:
        if not self._transport.is_closing():
            self._transport.write(data)
        return SENT if self._has_room is None else _Room(self._has_room)

    def copy_idle_socket(self) -> int | None:
        if self._transport.is_closing() or self._transport.get_write_buffer_size():
            return None
        try:
            copy = os.dup(self._transport.get_extra_info("socket").fileno())
        except OSError:
            return None
        # The lowest free number is given, and new connections need the rest more than we do.
        if copy > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2:
            os.close(copy)
            return None
        return copy

    def move_on(self) -> None:
        """To the next request, if the one before has been both read and answered."""
        if self._transport.is_closing():
            return
        call, calls = self._call, self._reader.calls
        if call is not None and call.answered and call.received:
            if self._is_last or not call.keeps_alive:
                self._transport.close()
                return
            call = self._call = None
            self._head = None if calls or self._reader.is_in_message else bytearray()
            self._keeper.waits(self)
        if call is None and calls and self._has_room is None:
            call = self._call = calls.popleft()
            self._keeper.works(self)
            self._keeper.tasks[call] = self._keeper.loop.create_task(self._answer(call))
        if self._unreadable and not (call.received if call else calls):
            self._give_up(*self._unreadable)
        else:
            self.read_if_wanted()

    def read_if_wanted(self) -> None:
        call = self._call
        wanted = not (self._reader.calls or self._unreadable or (call and call.is_full))
        if wanted != self._reads and not self._transport.is_closing():
            self._reads = wanted
            (self._transport.resume_reading if wanted else self._transport.pause_reading)()

    def close(self) -> None:
        """Once its request, if it has one, is answered and sent."""
        self._is_last = True
        if self._call is None:
            self._transport.close()
        else:
            self._call.keeps_alive = False

    async def _answer(self, call: Call) -> None:
        try:
            await self._keeper.app({**call.scope, DIRECT: call}, call.receive, call.send)
        except Exception:
            log.exception("A request failed.")
        finally:
            del self._keeper.tasks[call]
            if call is self._call:
                self._give_up(500, INTERNAL_ERROR)

    def _give_up(self, status: int, fault: Fault) -> None:
        """Says why, unless that would land in the midst of an answer."""
        call, self._call = self._call, None
        if call is None or not call.begun:
            body = fault.body(request_id := new_request_id())
            headers = [
                (b"content-type", b"application/json"),
                (b"content-length", b"%d" % len(body)),
                (b"connection", b"close"),
            ]
            self.write(heads.head(status, headers + id_headers(request_id, {})) + body)
        if call is not None:
            call.leave()
        self._transport.close()

    def _hand_to_granian(self, data: bytes) -> None:
        tasks, path = self._keeper.tasks, self._keeper.granian_socket
        self.connection_lost(None)
        task = tasks[self] = piping.pipe(self._transport, data, path)
        task.add_done_callback(lambda _: tasks.pop(self))

    def _wake_writer(self) -> None:
        has_room, self._has_room = self._has_room, None
        if has_room is not None:
            has_room.set()


class _Room:
    """Unlike a coroutine, it need not be awaited."""

    def __init__(self, event: asyncio.Event) -> None:
        self._event = event

    def __await__(self) -> Any:
        yield from self._event.wait().__await__()

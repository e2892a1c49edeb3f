"""One request and its answer, as an ASGI app receives and sends them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Protocol

from appliance.gateway.front import heads
from appliance.gateway.headers import Headers
from appliance.gateway.reply import SENT

# Past this the socket is left unread, until the app has taken what came.
_MOST_UNREAD = 64 * 1024
_CHUNKED, _CLOSE = (b"transfer-encoding", b"chunked"), (b"connection", b"close")
_KEEP_ALIVE = (b"connection", b"keep-alive")


class Wire(Protocol):
    """What a call needs of its connection."""

    def write(self, data: bytes) -> Awaitable[None]: ...
    def read_if_wanted(self) -> None: ...
    def move_on(self) -> None: ...
    def copy_idle_socket(self) -> int | None: ...


class Call:
    __slots__ = (
        "_changed",
        "_chunked",
        "_has_body",
        "_owed",
        "_pieces",
        "_start",
        "_told_end",
        "_unread",
        "_wire",
        "answered",
        "awaits_continue",
        "begun",
        "is_gone",
        "keeps_alive",
        "on_leave",
        "received",
        "scope",
    )

    def __init__(self, wire: Wire, scope: dict[str, Any], *, keeps_alive: bool) -> None:
        self._wire = wire
        self.scope = scope
        self.keeps_alive = keeps_alive
        self._pieces: list[bytes] = []
        self._unread = 0
        self._changed: asyncio.Event | None = None
        # Held back, so that it leaves with the first of the body.
        self._start: dict[str, Any] | None = None
        # Of a body whose length was stated.
        self._owed: int | None = None
        self._told_end = self._chunked = self._has_body = False
        self.awaits_continue = self.received = self.begun = self.answered = self.is_gone = False
        self.on_leave: Callable[[], None] | None = None

    @property
    def is_full(self) -> bool:
        return self._unread > _MOST_UNREAD and not self.received

    def add(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self._unread += len(piece)
        self.awaits_continue = False
        self._wake()

    def end_body(self) -> None:
        self.received, self.awaits_continue = True, False
        self._wake()

    def leave(self) -> None:
        self.is_gone = True
        self._wake()
        if self.on_leave is not None:
            self.on_leave()

    def whole_body(self) -> bytes | None:
        """In the place of `receive`, when all of it has come and none has been taken."""
        return self._take()["body"] if self.received and not self.is_gone else None

    def lend_socket(self) -> int | None:
        """A copy for the caller to close, if a chunk written to it would be the next to leave."""
        return self._wire.copy_idle_socket() if self._chunked else None

    def send_rest(self, rest: bytes) -> None:
        """What that socket did not take of a chunk. It must not be written to again."""
        self._wire.write(rest)

    async def receive(self) -> dict[str, Any]:
        if self.awaits_continue and not self.begun:
            self.awaits_continue = False
            self._wire.write(heads.CONTINUE)
        while not self.is_gone:
            if self._pieces or (self.received and not self._told_end):
                return self._take()
            if self.received and self.answered:
                break
            self._changed = self._changed or asyncio.Event()
            await self._changed.wait()
        return {"type": "http.disconnect"}

    def send(self, message: dict[str, Any]) -> Awaitable[None]:
        """Acts when it is called. Once the client has left, it does nothing."""
        if self.is_gone:
            return SENT
        if self.answered:
            raise RuntimeError("The answer has ended.")
        if message["type"] == "http.response.start":
            if self.begun or self._start:
                raise RuntimeError("The answer has begun.")
            self._start = message
            return SENT
        body, more = message.get("body", b""), message.get("more_body", False)
        head = b"" if self.begun else self._begin(None if more else len(body))
        if not self._has_body:
            body = b""
        elif self._chunked:
            body = b"%x\r\n%b\r\n" % (len(body), body) if body else b""
            body = body if more else body + b"0\r\n\r\n"
        elif self._owed is not None:
            self._owed -= len(body)
            if self._owed < 0 or (self._owed and not more):
                raise RuntimeError("The answer is not of the length that it stated.")
        sending = self._wire.write(head + body)
        if more:
            return sending
        self.answered, self._chunked = True, False
        self._wake()
        self._wire.move_on()
        return SENT

    def _take(self) -> dict[str, Any]:
        body, was_full = b"".join(self._pieces), self._unread > _MOST_UNREAD
        self._pieces, self._unread, self._told_end = [], 0, self.received
        if was_full:
            self._wire.read_if_wanted()
        return {"type": "http.request", "body": body, "more_body": not self.received}

    def _begin(self, length: int | None) -> bytes:
        if (start := self._start) is None:
            raise RuntimeError("The answer has no status.")
        status, self._start = start["status"], None
        headers: Headers = [*start.get("headers", ())]
        named, is_modern = dict(headers), self.scope["http_version"] == "1.1"
        self._has_body = status not in (204, 304) and self.scope["method"] != "HEAD"
        if stated := named.get(b"content-length"):
            self._owed = int(stated)
        elif self._has_body and length is not None:
            headers.append((b"content-length", b"%d" % length))
        elif self._has_body and is_modern:
            self._chunked = True
            headers.append(_CHUNKED)
        elif self._has_body:
            self.keeps_alive = False
        if named.get(b"connection") == b"close":
            self.keeps_alive = False
        # A client that was never asked for its body may or may not send it.
        elif self.awaits_continue or not self.keeps_alive:
            self.keeps_alive = False
            headers.append(_CLOSE)
        elif not is_modern or not headers:
            headers.append(_KEEP_ALIVE)
        head = heads.head(status, headers)
        self.begun = True
        return head

    def _wake(self) -> None:
        if (changed := self._changed) is not None:
            self._changed = None
            changed.set()

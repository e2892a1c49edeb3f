"""The client's side of one request on a raw ASGI route."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol

from appliance.gateway.headers import Headers, id_headers
from appliance.gateway.request_ids import new_request_id
from appliance.protocol.envelope import event
from appliance.protocol.errors import Fault

Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

# The key of a request's `Direct`, in the scopes that have one.
DIRECT = "tokenbooth.direct"

_PROXY_SECONDS = 5.0
_JSON = [(b"content-type", b"application/json")]
_EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    # Tells nginx to pass each frame on at once.
    (b"x-accel-buffering", b"no"),
]


class _Sent:
    def __await__(self) -> Any:
        return iter(())


SENT: Awaitable[None] = _Sent()


def is_sent(sending: Awaitable[None]) -> bool:
    """Both servers' `send` acts when it is called, and gives these when the client had room."""
    return sending is SENT or type(sending).__name__ == "PyEmptyAwaitable"


class Direct(Protocol):
    """What the front can do at less cost than through ASGI's messages."""

    is_gone: bool
    on_leave: Callable[[], None] | None

    def whole_body(self) -> bytes | None: ...
    def lend_socket(self) -> int | None: ...
    def send_rest(self, rest: bytes) -> None: ...


class Reply:
    __slots__ = (
        "_send",
        "_watching",
        "begun",
        "body_touched",
        "direct",
        "headers",
        "receive",
        "request_id",
        "sent_headers",
    )

    def __init__(
        self,
        sent_headers: Mapping[bytes, bytes],
        receive: Receive,
        send: Send,
        direct: Direct | None = None,
    ) -> None:
        self._send = send
        self._watching: asyncio.Task[None] | None = None
        self.direct = direct
        self.body_touched = False
        self.receive = receive
        self.sent_headers = sent_headers
        self.request_id = new_request_id()
        self.headers = id_headers(self.request_id, sent_headers)
        # Once the status line of a stream is out, an error can only be an event.
        self.begun = False

    async def let_proxy_finish(self, most_bytes: int) -> None:
        """A proxy that is cut off while it sends the body turns our refusal into its own 502."""
        if self.body_touched or b"x-forwarded-for" not in self.sent_headers:
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PROXY_SECONDS):
                while most_bytes > 0 and (message := await self.receive()).get("more_body"):
                    most_bytes -= len(message["body"])

    def watch(self, on_leave: Callable[[], None]) -> None:
        """Once the body is read. Neither server cancels a task or fails `send` when a client
        leaves."""
        if self.direct is None or self.direct.is_gone:
            self._watching = asyncio.create_task(self._wait_for_leave(on_leave))
        else:
            self.direct.on_leave = on_leave

    def stop_watching(self) -> None:
        watching, self._watching = self._watching, None
        if watching is not None:
            watching.cancel()
        elif self.direct is not None:
            self.direct.on_leave = None

    async def json(self, status: int, body: bytes) -> None:
        length = (b"content-length", b"%d" % len(body))
        await self._start(status, [*_JSON, length])
        await self._send({"type": "http.response.body", "body": body})

    def stream(self, frames: bytes, *, last: bool = False) -> Awaitable[None]:
        message = {"type": "http.response.body", "body": frames, "more_body": not last}
        if self.begun:
            return self._send(message)
        if self.direct is None:
            return self._begin_stream(message)
        self.begun = True
        self._start(200, _EVENT_STREAM)
        return self._send(message)

    async def fail(self, fault: Fault, *, partial: bool = False) -> None:
        if self.begun:
            await self.stream(event(fault.body(self.request_id, partial=partial)), last=True)
        else:
            self.headers += fault.headers()
            await self.json(fault.status, fault.body(self.request_id))

    async def _begin_stream(self, first: dict[str, object]) -> None:
        self.begun = True
        await self._start(200, _EVENT_STREAM)
        await self._send(first)

    async def _wait_for_leave(self, on_leave: Callable[[], None]) -> None:
        while (await self.receive())["type"] != "http.disconnect":
            pass
        on_leave()

    def _start(self, status: int, headers: Headers) -> Awaitable[None]:
        start = {"type": "http.response.start", "status": status, "headers": headers + self.headers}
        return self._send(start)

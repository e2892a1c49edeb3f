"""Discards what is left of a request's body, once the request has been answered.

A socket that is closed with unread bytes sends a reset. A client that is still sending then gets
that in place of its 401 or 429, and a long answer is cut off.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

Receive = Callable[[], Awaitable[Any]]
App = Callable[[Any, Any, Any], Awaitable[None]]

_MOST_SECONDS = 10.0
_MOST_BYTES = 256 * 2**20


class _Body:
    __slots__ = ("_receive", "_stated", "ended", "size")

    def __init__(self, receive: Receive, stated: int | None) -> None:
        self._receive = receive
        self._stated = stated
        self.size = 0
        self.ended = stated == 0

    def receive(self) -> Awaitable[Any]:
        return self._receive() if self.ended else self._next_piece()

    async def _next_piece(self) -> Any:
        message = await self._receive()
        self.size += len(message.get("body", b""))
        self.ended = self.size == self._stated or not message.get("more_body")
        return message

    async def discard(self) -> None:
        most = self.size + _MOST_BYTES
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MOST_SECONDS):
                while not self.ended and self.size < most:
                    await self._next_piece()


def _stated_length(scope: Any) -> int | None:
    """None for a body that comes in chunks."""
    length = 0
    for name, value in scope["headers"]:
        if name == b"transfer-encoding":
            return None
        if name == b"content-length" and value.isdigit():
            length = int(value)
    return length


def _waits_to_be_asked(scope: Any) -> bool:
    """Such a client sends no body after a refusal, so what comes next would be a request."""
    return any(name == b"expect" for name, _ in scope["headers"])


def lingering(app: App) -> App:
    async def answer(scope: Any, receive: Receive, send: Any) -> None:
        # HTTP/2 can refuse the rest of a body without ending the connection.
        if scope["type"] != "http" or scope["http_version"] == "2":
            await app(scope, receive, send)
            return
        body = _Body(receive, _stated_length(scope))
        await app(scope, body.receive, send)
        if not body.ended and (body.size or not _waits_to_be_asked(scope)):
            await body.discard()

    return answer

"""Requests that the gateway makes itself, and work that just one of its workers does."""

import asyncio
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from appliance.gateway.reply import Reply
from appliance.gateway.resolving import Target
from appliance.host.locks import Lock

log = logging.getLogger(__name__)

_ELECTION_SECONDS = 0.5
_AFTER_FAILURE_SECONDS = 5.0


class Errand(Struct, frozen=True, kw_only=True):
    """A line of a batch, or the canary's request to one engine."""

    batch_id: str | None = None
    # Both are set for the canary, which neither waits in a queue nor is billed.
    target: Target | None = None
    engine_id: int | None = None


class CapturedReply(Reply):
    """Keeps the answer, as a client would have got it. `leave` is the client going away."""

    def __init__(self, body: bytes, sent_headers: Mapping[bytes, bytes] | None = None) -> None:
        # Bound methods would make a cycle, which keeps each answer until the collector runs.
        me, kind = weakref.proxy(self), type(self)
        super().__init__(sent_headers or {}, partial(kind._receive, me), partial(kind._capture, me))
        self._unread: bytes | None = body
        self._left = asyncio.Event()
        self.status = 0
        self.body = bytearray()

    def leave(self) -> None:
        self._left.set()

    async def _receive(self) -> dict[str, Any]:
        if (body := self._unread) is not None:
            self._unread = None
            return {"type": "http.request", "body": body}
        await self._left.wait()
        return {"type": "http.disconnect"}

    async def _capture(self, message: dict[str, Any]) -> None:
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")


def reply_to_nobody() -> Reply:
    """For a request whose output is discarded."""

    async def discard(_: object) -> None:
        pass

    return Reply({}, asyncio.Event().wait, discard)


@asynccontextmanager
async def in_one_worker(
    lock: Path, retiring: asyncio.Event, work: Callable[[], Awaitable[object]]
) -> AsyncIterator[None]:
    """Keeps `work` running in whichever worker holds the lock, until that one dies or retires."""

    async def when_chosen() -> None:
        while (held := Lock.take(lock)) is None:  # noqa: ASYNC110
            await asyncio.sleep(_ELECTION_SECONDS)
        with held:
            while True:
                try:
                    await work()
                except Exception:
                    log.exception("The work under %s failed, and starts again.", lock.name)
                await asyncio.sleep(_AFTER_FAILURE_SECONDS)

    task, retired = asyncio.create_task(when_chosen()), asyncio.create_task(retiring.wait())
    retired.add_done_callback(lambda _: task.cancel())
    try:
        yield
    finally:
        retired.cancel()
        with suppress(asyncio.CancelledError):
            await task

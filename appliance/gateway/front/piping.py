"""Carries the rest of a connection to this worker's Granian, byte for byte."""

import asyncio
from contextlib import suppress
from typing import cast


class _End(asyncio.Protocol):
    """Writes what it reads to the other end, and reads no faster than that one takes it."""

    transport: asyncio.Transport

    def __init__(self) -> None:
        self.other: _End | None = None
        self.lost = asyncio.Event()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if other := self._open_other():
            other.write(data)

    def pause_writing(self) -> None:
        if other := self._open_other():
            other.pause_reading()

    def resume_writing(self) -> None:
        if other := self._open_other():
            other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if other := self._open_other():
            other.close()
        self.other = None
        self.lost.set()

    def _open_other(self) -> asyncio.Transport | None:
        other = getattr(self.other, "transport", None)
        return None if other is None or other.is_closing() else cast(asyncio.Transport, other)


def pipe(transport: asyncio.Transport, read: bytes, path: str) -> asyncio.Task[None]:
    """Done when the client's connection has ended."""
    client, granian = _End(), _End()
    client.other, granian.other = granian, client
    client.connection_made(transport)
    transport.set_protocol(client)
    transport.pause_reading()

    async def carry() -> None:
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            theirs, _ = await loop.create_unix_connection(lambda: granian, path)
            if not (transport.is_closing() or theirs.is_closing()):
                transport.resume_reading()
                theirs.write(read)
                await client.lost.wait()
            theirs.close()
        transport.close()

    return asyncio.create_task(carry())

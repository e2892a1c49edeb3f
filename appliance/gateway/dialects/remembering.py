"""Responses in memory. Each worker keeps those that it made, and asks the others for theirs."""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance.gateway.access import Holder
from appliance.host.response_tuning import ResponseSettings
from appliance.protocol.errors import api_error
from appliance.protocol.responses.ids import Address
from appliance.protocol.responses.memory import Memory

_SWEEP_SECONDS = 5.0
_ASK_SECONDS = 10.0

# For each address, its encoded steps, or None where it is not remembered.
Found = list[list[bytes] | None]


class _Question(Struct, array_like=True):
    tenant: int
    scope: bytes
    addresses: list[Address]


def scope_of(holder: Holder, end_user: bytes | None) -> bytes | None:
    """Whoever shares a prefix cache shares a memory. None: this request has none."""
    split = holder.tenant.split_cache
    if not holder.tenant.remember_responses or split == "request":
        return None
    if split == "user" and end_user is None:
        return None
    names = (holder.trust_group, end_user if split == "user" else None)
    return hashlib.sha256(msgspec.msgpack.encode(names)).digest()


class Memories:
    def __init__(self, sockets: Path, settings: ResponseSettings) -> None:
        self.worker = secrets.token_hex(4)
        self.own = Memory(
            settings.memory_bytes, settings.memory_bytes_a_tenant, settings.remember_seconds
        )
        self._sockets = sockets

    @asynccontextmanager
    async def serving(self, may_keep: Callable[[int], bool]) -> AsyncIterator[None]:
        socket = self._socket(self.worker)
        server = await asyncio.start_unix_server(self._answer, socket, backlog=1024)
        sweeping = asyncio.create_task(self._sweep(may_keep))
        try:
            yield
        finally:
            sweeping.cancel()
            server.close()
            socket.unlink(missing_ok=True)

    async def recall(
        self, tenant: int, scope: bytes, addresses: Iterable[Address]
    ) -> dict[Address, list[bytes]]:
        """Stops at the first worker that lacks one, since the request fails anyway."""
        by_worker = defaultdict(list)
        for address in dict.fromkeys(addresses):
            by_worker[address.worker].append(address)
        recalled: dict[Address, list[bytes]] = {}
        for worker, wanted in by_worker.items():
            question = _Question(tenant, scope, wanted)
            own = worker == self.worker
            found = self._look_up(question) if own else await self._ask(worker, question)
            recalled |= {a: steps for a, steps in zip(wanted, found, strict=True) if steps}
            if not all(found):
                break
        return recalled

    def _socket(self, worker: str) -> Path:
        return self._sockets / f"memory-{worker}"

    def _look_up(self, question: _Question) -> Found:
        now, tenant, scope = time.monotonic(), question.tenant, question.scope
        return [self.own.recall(now, tenant, scope, address) for address in question.addresses]

    async def _ask(self, worker: str, question: _Question) -> Found:
        try:
            async with asyncio.timeout(_ASK_SECONDS):
                reader, writer = await asyncio.open_unix_connection(self._socket(worker))
                with closing(writer):
                    writer.write(msgspec.msgpack.encode(question))
                    writer.write_eof()
                    return msgspec.msgpack.decode(await reader.read(), type=Found)
        except (FileNotFoundError, ConnectionError, msgspec.DecodeError):
            # That worker has ended, and what it knew with it.
            return [None] * len(question.addresses)
        except OSError:
            message = "The earlier response could not be read in time. Try again."
            raise api_error("store_unavailable", message) from None

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, msgspec.DecodeError):
            async with asyncio.timeout(_ASK_SECONDS):
                question = msgspec.msgpack.decode(await reader.read(), type=_Question)
                writer.write(msgspec.msgpack.encode(self._look_up(question)))
                await writer.drain()

    async def _sweep(self, may_keep: Callable[[int], bool]) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.own.sweep(time.monotonic(), may_keep)

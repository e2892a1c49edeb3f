"""A load generator on raw sockets, light enough to share two cores with what it measures.

It reaches loopback ports and unix sockets only.
"""

import asyncio
import re
import ssl
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, cast

import httptools
import msgspec

Address = int | Path


class TlsPort(int):
    """Of a server of our own, whose certificate is not checked."""


_TEXT = re.compile(rb'"(?:content|text)":"[^"]')
_PATIENCE_SECONDS = 120


@dataclass(slots=True)
class Answer:
    """Times are on the monotonic clock."""

    sent_at: float
    first_token_at: float | None = None
    ended_at: float = 0.0
    # 0 when no status line came.
    status: int = 0
    request_id: str = ""
    # From `X-Max-Tokens`.
    lowered_max_tokens: int | None = None
    body: bytearray = field(default_factory=bytearray)
    # The HTTP message had its end, and was not cut.
    complete: bool = False
    # When each piece of the body came, from the first token on. None: not kept.
    arrivals: list[float] | None = None

    @property
    def whole(self) -> bool:
        return self.complete and self.status == 200 and self.body.endswith(b"data: [DONE]\n\n")

    @property
    def wait(self) -> float:
        return float("inf") if self.first_token_at is None else self.first_token_at - self.sent_at

    def events(self) -> list[Any]:
        lines = self.body.splitlines()
        return [msgspec.json.decode(line[6:]) for line in lines if line.startswith(b"data: {")]


class Shot(NamedTuple):
    # Seconds from the start.
    at: float
    request: bytes


def post(path: str, key: str, body: object) -> bytes:
    content = msgspec.json.encode(body)
    head = (
        f"POST {path} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {key}\r\n"
        f"content-type: application/json\r\ncontent-length: {len(content)}\r\n\r\n"
    )
    return head.encode() + content


class _Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)

    def send(self, request: bytes, answer: Answer) -> asyncio.Future[None]:
        self._answer = answer
        self._ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._ended

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._ended = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._end()

    def on_header(self, name: bytes, value: bytes) -> None:
        if (name := name.lower()) == b"x-request-id":
            self._answer.request_id = value.decode()
        elif name == b"x-max-tokens":
            self._answer.lowered_max_tokens = int(value)

    def on_headers_complete(self) -> None:
        self._answer.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        answer = self._answer
        answer.body += body
        if answer.first_token_at is None and _TEXT.search(answer.body):
            answer.first_token_at = time.monotonic()
        if answer.arrivals is not None and answer.first_token_at is not None:
            answer.arrivals.append(time.monotonic())

    def on_message_complete(self) -> None:
        self._answer.complete = True
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._end()

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)


class Client:
    """Opens a connection whenever none is free. A failure shows in its answer."""

    def __init__(self, address: Address, *, keeps_arrivals: bool = False) -> None:
        self._address = address
        self._keeps_arrivals = keeps_arrivals
        self._free: list[_Connection] = []
        self._tls = (
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if isinstance(address, TlsPort) else None
        )
        if self._tls:
            self._tls.check_hostname, self._tls.verify_mode = False, ssl.CERT_NONE

    async def ask(self, request: bytes, patience: float = _PATIENCE_SECONDS) -> Answer:
        """After `patience` seconds it hangs up."""
        answer, connection = Answer(time.monotonic()), None
        answer.arrivals = [] if self._keeps_arrivals else None
        try:
            async with asyncio.timeout(patience):
                connection = await self._connect()
                await connection.send(request, answer)
            self._free.append(connection)
        except OSError:
            if connection is not None:
                connection.transport.abort()
        answer.ended_at = time.monotonic()
        return answer

    def close(self) -> None:
        while self._free:
            self._free.pop().transport.close()

    async def _connect(self) -> _Connection:
        while self._free:
            if not (connection := self._free.pop()).transport.is_closing():
                return connection
        loop = asyncio.get_running_loop()
        if isinstance(self._address, Path):
            return (await loop.create_unix_connection(_Connection, str(self._address)))[1]
        port = int(self._address)
        return (await loop.create_connection(_Connection, "127.0.0.1", port, ssl=self._tls))[1]


async def open_loop(address: Address, shots: Iterable[Shot], start: float) -> list[Answer]:
    """Sends each at its time after `start`, whatever has become of those before it."""
    client, asked = Client(address), []
    for shot in shots:
        await asyncio.sleep(start + shot.at - time.monotonic())
        asked.append(asyncio.create_task(client.ask(shot.request)))
    answers = await asyncio.gather(*asked)
    client.close()
    return answers


async def closed_loop(
    address: Address, request: bytes, count: int, at_once: int, *, keeps_arrivals: bool = False
) -> list[Answer]:
    client, tickets = Client(address, keeps_arrivals=keeps_arrivals), iter(range(count))

    async def user(number: int) -> list[Answer]:
        # Starts are spread, so that streams do not tick in step.
        await asyncio.sleep(number * 0.0025)
        return [await client.ask(request) for _ in tickets]

    each = await asyncio.gather(*map(user, range(at_once)))
    client.close()
    return [answer for answers in each for answer in answers]

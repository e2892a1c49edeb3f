"""Passes one request from a replaced worker to the newest gateway, and closes its connection."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx

from appliance.gateway.reply import Receive, Reply, Send
from appliance.protocol.errors import GATEWAY_RESTARTING

_OF_ONE_HOP = {b"connection", b"keep-alive", b"transfer-encoding", b"expect", b"te", b"upgrade"}
# Granian adds its own.
_NOT_RETURNED = {*_OF_ONE_HOP, b"date", b"server"}
_CLOSE = (b"connection", b"close")
# The URL is this machine's own, and the certificate is for its public name.
_TLS = httpx.create_ssl_context(verify=False)


class _ClientLeft(Exception):
    pass


async def forward(url: str, scope: dict[str, Any], receive: Receive, send: Send) -> None:
    read = asyncio.Event()

    async def body() -> AsyncIterator[bytes]:
        while not read.is_set():
            message = await receive()
            if message["type"] != "http.request":
                raise _ClientLeft
            if not message.get("more_body"):
                read.set()
            yield message.get("body", b"")

    async def until_client_leaves() -> None:
        await read.wait()
        while (await receive())["type"] != "http.disconnect":
            pass

    query = b"?" + scope["query_string"] if scope["query_string"] else b""
    request = httpx.Request(
        scope["method"],
        url,
        headers=[pair for pair in scope["headers"] if pair[0] not in _OF_ONE_HOP],
        content=body(),
        extensions={"target": scope["raw_path"] + query},
    )
    reply = Reply(dict(scope["headers"]), receive, send)
    relay = asyncio.create_task(_relay(request, reply, send))
    watch = asyncio.create_task(until_client_leaves())
    # Hanging up on the other gateway frees the engine and stops the bill.
    watch.add_done_callback(lambda _: relay.cancel())
    try:
        with contextlib.suppress(_ClientLeft, asyncio.CancelledError):
            await relay
    finally:
        watch.cancel()


async def _relay(request: httpx.Request, reply: Reply, send: Send) -> None:
    async with httpx.AsyncHTTPTransport(verify=_TLS) as transport:
        try:
            response = await transport.handle_async_request(request)
        except httpx.TransportError:
            reply.headers.append(_CLOSE)
            await reply.fail(GATEWAY_RESTARTING)
            return
        headers = [pair for pair in response.headers.raw if pair[0].lower() not in _NOT_RETURNED]
        status = response.status_code
        await send({"type": "http.response.start", "status": status, "headers": [*headers, _CLOSE]})
        try:
            async for piece in response.aiter_raw():
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except httpx.TransportError:
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                reply.request_id, reply.begun = response.headers.get("x-request-id", ""), True
                await reply.fail(GATEWAY_RESTARTING, partial=True)
                return
        await send({"type": "http.response.body", "body": b""})

"""Reads request bodies, within a bound on the memory that a worker gives to them."""

import asyncio
import codecs
import zlib
from collections import Counter

from appliance.gateway.reply import Reply
from appliance.host.settings import GatewaySettings
from appliance.protocol.errors import CLIENT_LEFT, ApiError, Fault, api_error

# The number of connections bounds bodies up to this size.
_UNCOUNTED_BYTES = 64 * 1024
# Anything else is taken for no coding: some libraries name their character set here.
_OTHER_CODINGS = (b"br", b"compress", b"deflate", b"zstd")
_TENANTS_TO_FILL = 4
_OVER_SHARE = Fault("large_bodies_limit", "This account has too many large bodies open. Try again.")
_FULL = Fault("pool_saturated", "The gateway has too many large bodies open. Try again.")


class BodyRoom:
    """A body counts from its first byte until its request's first token, or its end."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._largest = settings.max_body_bytes
        self._room = max(settings.max_bodies_bytes, self._largest)
        self._share = max(self._room // _TENANTS_TO_FILL, self._largest)
        self._counted_above = min(self._largest, _UNCOUNTED_BYTES)
        self._used = 0
        self._by_tenant: Counter[int] = Counter()
        self._by_request: dict[str, tuple[int, int]] = {}

    async def read(self, reply: Reply, tenant_id: int, seconds: float) -> bytes:
        """Inflated, and without a byte-order mark."""
        stated = reply.sent_headers.get(b"content-length", b"")
        length = int(stated) if stated.isdigit() else None
        if length is not None and length > self._largest:
            raise self._too_large()
        encoding = reply.sent_headers.get(b"content-encoding", b"").strip().lower()
        if encoding in _OTHER_CODINGS:
            raise api_error("invalid_value", "The only Content-Encoding that is taken is gzip.")
        reply.body_touched = True
        if reply.direct is None or (body := reply.direct.whole_body()) is None:
            try:
                async with asyncio.timeout(seconds):
                    body = await self._receive(reply, tenant_id, length)
            except TimeoutError:
                message = f"The body did not arrive within {seconds:g} s."
                raise api_error("body_timeout", message) from None
        elif len(body) > self._counted_above:
            self._hold(reply.request_id, tenant_id, len(body))
        if encoding.endswith(b"gzip"):
            body = await self._inflate(body, reply.request_id, tenant_id)
        return body.removeprefix(codecs.BOM_UTF8)

    def release(self, request_id: str) -> None:
        if held := self._by_request.pop(request_id, None):
            self._used -= held[1]
            self._by_tenant[held[0]] -= held[1]

    async def _receive(self, reply: Reply, tenant_id: int, length: int | None) -> bytes:
        """Asking for the end of a body that is whole would cost a trip to Granian's thread."""
        pieces, size, more = [], 0, True
        while more and size != length:
            message = await reply.receive()
            if message["type"] == "http.disconnect":
                raise ApiError(CLIENT_LEFT)
            pieces.append(message["body"])
            size += len(pieces[-1])
            if size > self._counted_above:
                self._hold(reply.request_id, tenant_id, size)
            more = message.get("more_body", False)
        return b"".join(pieces)

    async def _inflate(self, packed: bytes, request_id: str, tenant_id: int) -> bytes:
        """In steps, so that a bomb is stopped by the bounds before it has grown."""
        inflater, pieces, size = zlib.decompressobj(wbits=31), [], 0
        try:
            while not inflater.eof:
                piece = inflater.decompress(packed, 4 * _UNCOUNTED_BYTES)
                if not (piece or inflater.eof):
                    raise zlib.error
                pieces.append(piece)
                packed, size = inflater.unconsumed_tail, size + len(piece)
                self._hold(request_id, tenant_id, size)
                await asyncio.sleep(0)
            if inflater.unused_data:
                raise zlib.error
        except zlib.error:
            raise api_error("invalid_json", "The body is not one whole gzip stream.") from None
        return b"".join(pieces)

    def _hold(self, request_id: str, tenant_id: int, size: int) -> None:
        if size > self._largest:
            raise self._too_large()
        self.release(request_id)
        if self._by_tenant[tenant_id] + size > self._share:
            raise ApiError(_OVER_SHARE)
        if self._used + size > self._room:
            raise ApiError(_FULL)
        self._by_request[request_id] = tenant_id, size
        self._used += size
        self._by_tenant[tenant_id] += size

    def _too_large(self) -> ApiError:
        message = f"The body is larger than {self._largest} bytes. Send less."
        return api_error("body_too_large", message)

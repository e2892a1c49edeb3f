"""What the routes of files and of batches share."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Annotated, Literal, TypeVar

from msgspec import Meta, Struct

from appliance.batches.file_keys import find_key
from appliance.batches.files import Page
from appliance.batches.sealing import PIECE_BYTES, FileKey
from appliance.gateway.account_routes import pool_of
from appliance.gateway.responses import AnyRequest, holder_of, worker_of
from appliance.protocol.errors import CLIENT_LEFT, ApiError, api_error
from appliance.store.database import Store

Result = TypeVar("Result")


class ExpiresAfter(Struct, frozen=True, forbid_unknown_fields=True):
    anchor: Literal["created_at"]
    seconds: Annotated[int, Meta(ge=3600, le=2_592_000)]


class Call:
    """One call by a tenant who may use batches."""

    def __init__(self, request: AnyRequest) -> None:
        self.request = request
        self.worker = worker_of(request)
        self.rules = self.worker.settings.batches
        self.holder = holder_of(request)
        self.tenant_id = self.holder.tenant.id
        self._more_body = True

    def require_access(self) -> None:
        self.holder.require("inference")
        if not self.rules.enabled:
            message = "Files and batches are turned off here. Ask the provider to turn them on."
            raise api_error("batches_disabled", message)

    async def read(self, query: Callable[[Store, FileKey | None], Result]) -> Result:
        self.require_access()
        return await pool_of(self.request).read(
            self.tenant_id, lambda store: query(store, self.key(store))
        )

    async def write(self, change: Callable[[Store], Result]) -> Result:
        self.require_access()
        result, _ = await pool_of(self.request).write(self.tenant_id, change)
        return result

    def key(self, store: Store) -> FileKey | None:
        return find_key(store, self.worker.master_secret, self.tenant_id)

    def page(self, usual: int, most: int) -> Page:
        query = self.request.query_params
        limit, order = query.get("limit", str(usual)), query.get("order", "desc")
        if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= most):
            raise api_error("invalid_value", f"'limit' must be from 1 to {most}.", "limit")
        if order not in ("asc", "desc"):
            raise api_error("invalid_value", "'order' must be 'asc' or 'desc'.", "order")
        return Page(limit=int(limit), after=query.get("after") or None, oldest_first=order == "asc")

    async def body(self) -> AsyncIterator[bytes]:
        """Inflated, a piece at a time. The caller bounds its size and its time."""
        encoding = self.request.headers.get("content-encoding", "").strip().lower()
        if encoding not in ("", "identity", "gzip", "x-gzip"):
            raise api_error("invalid_value", "The only Content-Encoding that is taken is gzip.")
        inflater = zlib.decompressobj(wbits=31) if encoding.endswith("gzip") else None
        try:
            while self._more_body:
                piece = await self._receive()
                if inflater is None:
                    yield piece
                    continue
                while inflated := inflater.decompress(piece, PIECE_BYTES):
                    piece = inflater.unconsumed_tail
                    yield inflated
                if inflater.unused_data or not (self._more_body or inflater.eof):
                    raise zlib.error
        except zlib.error:
            raise api_error("invalid_value", "The body is not one whole gzip stream.") from None

    async def drain(self, most_bytes: int) -> None:
        """Most clients read no refusal until they have sent their whole body."""
        with suppress(TimeoutError, ApiError):
            async with asyncio.timeout(self.worker.settings.deadlines.body_seconds):
                while self._more_body and most_bytes > 0:
                    most_bytes -= len(await self._receive())

    async def _receive(self) -> bytes:
        message = await self.request.receive()
        if message["type"] != "http.request":
            self._more_body = False
            raise ApiError(CLIENT_LEFT)
        self._more_body = message.get("more_body", False)
        return message.get("body", b"")

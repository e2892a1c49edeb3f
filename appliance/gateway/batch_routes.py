"""`/v1/batches`, and how files and batches join a worker."""

import asyncio
import codecs
from functools import partial
from typing import Annotated

import msgspec
from litestar import Response, get, post
from litestar.params import FromPath
from msgspec import Meta, Struct

from appliance import clock
from appliance.batches import records
from appliance.batches.file_keys import ensure_key
from appliance.batches.sealing import FileKey
from appliance.gateway.batches import file_routes
from appliance.gateway.batches.calls import Call, ExpiresAfter
from appliance.gateway.batches.run import ENDPOINTS
from appliance.gateway.batches.runner import Runner
from appliance.gateway.batches.shapes import Body, batch_body, list_body
from appliance.gateway.errands import in_one_worker
from appliance.gateway.parts import Part
from appliance.gateway.responses import AnyRequest, respond
from appliance.gateway.worker import Worker
from appliance.protocol import json_text
from appliance.protocol.errors import api_error
from appliance.store.database import Store

_MOST_BODY_BYTES = 128 * 1024
_LONGEST_COMPLAINT = 160
_Metadata = dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]]


class BatchOrder(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    input_file_id: str
    endpoint: str
    completion_window: str
    metadata: Annotated[_Metadata, Meta(max_length=16)] | None = None
    output_expires_after: ExpiresAfter | None = None


_ORDER = msgspec.json.Decoder(BatchOrder)


@post("/v1/batches")
async def make_batch(request: AnyRequest) -> Response[bytes]:
    call = Call(request)
    call.require_access()
    order, batch_id = await _read_order(call), records.new_batch_id()

    def add(store: Store) -> Body:
        key = ensure_key(store, call.worker.master_secret, call.tenant_id)
        expiry, metadata = order.output_expires_after, msgspec.json.encode(order.metadata)
        new = records.NewBatch(
            id=batch_id,
            tenant_id=call.tenant_id,
            key_id=call.holder.key.id,
            endpoint=order.endpoint,
            input_file_id=order.input_file_id,
            output_seconds=expiry.seconds if expiry else None,
            sealed_metadata=key.seal(f"{batch_id}|metadata", metadata),
        )
        return batch_body(key, records.add_batch(store, call.rules, new, clock.now()))

    return respond(request, await call.write(add))


@get("/v1/batches")
async def list_batches(request: AnyRequest) -> Response[bytes]:
    call = Call(request)
    page = call.page(20, 100)

    def listed(store: Store, key: FileKey | None) -> Body:
        found = records.list_batches(store, call.tenant_id, page)
        return list_body(found, page.limit, partial(batch_body, key))

    return respond(request, await call.read(listed))


@get("/v1/batches/{batch_id:str}")
async def show_batch(request: AnyRequest, batch_id: FromPath[str]) -> Response[bytes]:
    call = Call(request)

    def shown(store: Store, key: FileKey | None) -> Body:
        return batch_body(key, records.get_batch(store, call.tenant_id, batch_id))

    return respond(request, await call.read(shown))


@post("/v1/batches/{batch_id:str}/cancel")
async def cancel_batch(request: AnyRequest, batch_id: FromPath[str]) -> Response[bytes]:
    call = Call(request)

    def cancel(store: Store) -> Body:
        batch = records.cancel_batch(store, call.tenant_id, batch_id, clock.now())
        return batch_body(call.key(store), batch)

    return respond(request, await call.write(cancel))


async def _read_order(call: Call) -> BatchOrder:
    body, seconds = b"", call.worker.settings.deadlines.body_seconds
    try:
        async with asyncio.timeout(seconds):
            async for piece in call.body():
                if len(body := body + piece) > _MOST_BODY_BYTES:
                    message = "The body is too large. Upload the requests to /v1/files."
                    raise api_error("body_too_large", message)
        body = body.removeprefix(codecs.BOM_UTF8)
        order = json_text.decode(_ORDER, body)
    except TimeoutError:
        raise api_error("body_timeout", f"The body did not arrive within {seconds:g} s.") from None
    except msgspec.ValidationError as error:
        raise api_error("invalid_value", f"{str(error)[:_LONGEST_COMPLAINT]}.") from None
    except json_text.NOT_JSON as error:
        raise json_text.not_json(body, error) from None
    if order.endpoint not in ENDPOINTS:
        message = f"'endpoint' must be one of {', '.join(ENDPOINTS)}."
        raise api_error("invalid_value", message, "endpoint")
    if order.completion_window != "24h":
        raise api_error("invalid_value", "'completion_window' must be '24h'.", "completion_window")
    return order


def part(worker: Worker) -> Part:
    # Also while batches are off, since the files from before must still expire.
    running = in_one_worker(worker.home.lock("batches"), worker.retiring, Runner(worker).run)
    routes = [*file_routes.ROUTES, make_batch, list_batches, show_batch, cancel_batch]
    return Part(routes, [running])

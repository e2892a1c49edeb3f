"""`/v1/files`."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial

from litestar import Response, delete, get, post
from litestar.params import FromPath
from litestar.response import Stream

from appliance import clock
from appliance.batches import files
from appliance.batches.sealing import FileKey, Unreadable
from appliance.gateway.batches.calls import Call
from appliance.gateway.batches.shapes import Body, file_body, list_body
from appliance.gateway.batches.uploads import take_upload
from appliance.gateway.headers import id_headers
from appliance.gateway.request_ids import new_request_id
from appliance.gateway.responses import AnyRequest, respond
from appliance.protocol.errors import api_error
from appliance.store.database import Store

_MOST_LISTED = 10_000


@post("/v1/files")
async def upload_file(request: AnyRequest) -> Response[bytes]:
    return respond(request, await take_upload(Call(request)))


@get("/v1/files")
async def list_files(request: AnyRequest) -> Response[bytes]:
    call = Call(request)
    page, purpose = call.page(_MOST_LISTED, _MOST_LISTED), request.query_params.get("purpose")

    def listed(store: Store, key: FileKey | None) -> Body:
        found = files.list_files(store, call.tenant_id, purpose, page, clock.now())
        return list_body(found, page.limit, partial(file_body, key))

    return respond(request, await call.read(listed))


@get("/v1/files/{file_id:str}")
async def show_file(request: AnyRequest, file_id: FromPath[str]) -> Response[bytes]:
    return respond(request, file_body(*await _find(Call(request), file_id)))


@get("/v1/files/{file_id:str}/content")
async def download_file(request: AnyRequest, file_id: FromPath[str]) -> Stream:
    call = Call(request)
    key, file = await _find(call, file_id)
    try:
        if key is None:
            raise Unreadable
        pieces = key.read(call.worker.home.batch_files / file.id)
        first = await asyncio.to_thread(lambda: next(pieces))
    except Unreadable:
        raise api_error("not_found", "The server can no longer read this file.") from None

    async def content() -> AsyncIterator[bytes]:
        # Damage further on cuts the answer short of its stated length, which a client notices.
        yield first
        while (piece := await asyncio.to_thread(lambda: next(pieces, None))) is not None:
            yield piece

    ids = id_headers(new_request_id(), dict(request.scope["headers"]))
    headers = {name.decode(): value.decode() for name, value in ids} | {
        "content-length": str(file.bytes),
        "cache-control": "no-store",
        "x-content-type-options": "nosniff",
        # Tells nginx not to spool it to its own disk.
        "x-accel-buffering": "no",
    }
    return Stream(content(), media_type="application/octet-stream", headers=headers)


@delete("/v1/files/{file_id:str}", status_code=200)
async def delete_file(request: AnyRequest, file_id: FromPath[str]) -> Response[bytes]:
    call = Call(request)
    await call.write(lambda store: files.delete_file(store, call.tenant_id, file_id, clock.now()))
    await asyncio.to_thread((call.worker.home.batch_files / file_id).unlink, missing_ok=True)
    return respond(request, {"id": file_id, "object": "file", "deleted": True})


async def _find(call: Call, file_id: str) -> tuple[FileKey | None, files.File]:
    return await call.read(
        lambda store, key: (key, files.get_file(store, call.tenant_id, file_id, clock.now()))
    )


ROUTES = [upload_file, list_files, show_file, download_file, delete_file]

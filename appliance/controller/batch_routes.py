"""Tenants' batches, without their content."""

from litestar import get, post
from litestar.params import FromPath, FromQuery

from appliance.batches import oversight
from appliance.batches.oversight import BatchSummary
from appliance.controller.access import ADMIN, READ, Caller, PageSize


@get("/batches", opt=READ)
async def list_batches(
    call: Caller,
    tenant: FromQuery[str | None] = None,
    unfinished: FromQuery[bool] = False,
    limit: PageSize = 100,
) -> list[BatchSummary]:
    return await call.read(lambda store: oversight.summaries(store, tenant, unfinished, limit))


@post("/batches/{batch_id:str}/cancel", opt=ADMIN, status_code=200)
async def cancel_batch(call: Caller, batch_id: FromPath[str]) -> BatchSummary:
    return await call.write(lambda store, act: oversight.cancel(store, act, batch_id))


ROUTES = [list_batches, cancel_batch]

"""Running requests."""

from litestar import get, post
from litestar.params import FromPath, FromQuery

from appliance.billing import running
from appliance.billing.running import RunningRequest
from appliance.controller.access import ADMIN, READ, Caller, PageSize


@get("/requests", opt=READ)
async def list_requests(
    call: Caller, tenant: FromQuery[str | None] = None, limit: PageSize = 100
) -> list[RunningRequest]:
    return await call.read(lambda store: running.list_running(store, tenant, limit))


@post("/requests/{request_id:str}/cancel", opt=ADMIN, status_code=200)
async def cancel_request(call: Caller, request_id: FromPath[str]) -> RunningRequest:
    return await call.write(lambda store, act: running.cancel_request(store, act, request_id))


ROUTES = [list_requests, cancel_request]

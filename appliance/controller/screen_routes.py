"""The snapshots of the operator's screen, and running requests."""

from collections.abc import Callable
from typing import Any, TypeVar

from litestar import Request, get, post
from litestar.params import FromPath, FromQuery

from appliance import clock
from appliance.billing import running
from appliance.billing.running import RunningRequest
from appliance.controller.access import ADMIN, READ, Call, Caller, PageSize
from appliance.observe.screens.shapes import (
    GpusSnapshot,
    OverviewSnapshot,
    PoolsSnapshot,
    Snapshot,
    TenantsSnapshot,
)
from appliance.observe.screens.snapshots import Look
from appliance.observe.screens.traffic import Traffic
from appliance.store.database import Store

Shape = TypeVar("Shape")
AnyRequest = Request[Any, Any, Any]


@get("/screens/pulse", opt=READ)
async def pulse(call: Caller, request: AnyRequest) -> Snapshot:
    return await _look(call, request, Look.pulse)


@get("/screens/overview", opt=READ)
async def overview(call: Caller, request: AnyRequest) -> OverviewSnapshot:
    return await _look(call, request, Look.overview)


@get("/screens/pools", opt=READ)
async def pools(
    call: Caller, request: AnyRequest, pool: FromQuery[str | None] = None
) -> PoolsSnapshot:
    return await _look(call, request, lambda look: look.pools(pool))


@get("/screens/tenants", opt=READ)
async def tenants(
    call: Caller, request: AnyRequest, tenant: FromQuery[str | None] = None
) -> TenantsSnapshot:
    return await _look(call, request, lambda look: look.tenants(tenant))


@get("/screens/gpus", opt=READ)
async def gpus(call: Caller, request: AnyRequest) -> GpusSnapshot:
    return await _look(call, request, Look.gpus)


@get("/requests", opt=READ)
async def list_requests(
    call: Caller, tenant: FromQuery[str | None] = None, limit: PageSize = 100
) -> list[RunningRequest]:
    return await call.read(lambda store: running.list_running(store, tenant, limit))


@post("/requests/{request_id:str}/cancel", opt=ADMIN, status_code=200)
async def cancel_request(call: Caller, request_id: FromPath[str]) -> RunningRequest:
    return await call.write(lambda store, act: running.cancel_request(store, act, request_id))


async def _look(call: Call, request: AnyRequest, take: Callable[[Look], Shape]) -> Shape:
    traffic: Traffic = request.app.state.setdefault("traffic", Traffic())

    def read(store: Store) -> Shape:
        # Before the first query, which fixes the moment: so the moments come in order.
        with traffic:
            return take(Look(store, call.home, call.settings, traffic, call.operator, clock.now()))

    return await call.read(read)


ROUTES = [pulse, overview, pools, tenants, gpus, list_requests, cancel_request]

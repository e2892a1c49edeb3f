"""The snapshots of the operator's screen."""

from collections.abc import Callable
from typing import Any, TypeVar

from litestar import Request, get
from litestar.params import FromQuery

from appliance import clock
from appliance.controller.access import READ, Call, Caller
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


async def _look(call: Call, request: AnyRequest, take: Callable[[Look], Shape]) -> Shape:
    traffic: Traffic = request.app.state.setdefault("traffic", Traffic())

    def read(store: Store) -> Shape:
        # Before the first query, which fixes the moment: so the moments come in order.
        with traffic:
            return take(Look(store, call.home, call.settings, traffic, call.operator, clock.now()))

    return await call.read(read)


ROUTES = [pulse, overview, pools, tenants, gpus]

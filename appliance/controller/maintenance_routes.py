"""Maintenance of the whole box."""

from litestar import get, post
from litestar.params import JSONBody

from appliance.controller.access import ADMIN, READ, Caller
from appliance.fleet import maintenance
from appliance.fleet.maintenance import Maintenance, OffTerms, OnTerms


@get("/maintenance", opt=READ)
async def show_maintenance(call: Caller) -> Maintenance:
    return await _view(call)


@post("/maintenance/on", opt=ADMIN, status_code=200)
async def begin_maintenance(call: Caller, data: JSONBody[OnTerms | None] = None) -> Maintenance:
    await call.write(lambda store, act: maintenance.begin(store, act, data or OnTerms()))
    return await _view(call)


@post("/maintenance/off", opt=ADMIN, status_code=200)
async def end_maintenance(call: Caller, data: JSONBody[OffTerms | None] = None) -> Maintenance:
    await call.write(lambda store, act: maintenance.end(store, act, data or OffTerms()))
    return await _view(call)


async def _view(call: Caller) -> Maintenance:
    return await call.read(lambda store: maintenance.view(store, call.home))


ROUTES = [show_maintenance, begin_maintenance, end_maintenance]

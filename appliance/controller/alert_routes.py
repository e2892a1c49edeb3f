"""Alerts, silences, and the routes that alerts take."""

import asyncio

from litestar import delete, get, post
from litestar.params import FromPath, FromQuery, JSONBody

from appliance import clock
from appliance.controller.access import ADMIN, READ, Caller, PageSize
from appliance.errors import NotFound
from appliance.observe import runbooks
from appliance.observe.alerts import book, messages, routes
from appliance.observe.alerts.degraded import with_degraded
from appliance.observe.alerts.routes import Destination
from appliance.observe.alerts.views import (
    Alert,
    Route,
    RouteTerms,
    RouteTrial,
    Silence,
    SilenceTerms,
)
from appliance.observe.webhook_sender import send


@get("/alerts", opt=READ)
async def list_alerts(
    call: Caller, resolved: FromQuery[bool] = False, limit: PageSize = 100
) -> list[Alert]:
    stored = await call.read(
        lambda store: book.list_alerts(store, clock.now(), resolved=resolved, limit=limit)
    )
    return with_degraded(call.home, stored)[:limit]


@post("/alerts/test", opt=ADMIN, status_code=200)
async def try_routes(call: Caller, route: FromQuery[str | None] = None) -> list[RouteTrial]:
    chosen = await call.read(routes.destinations)
    if route is not None:
        named = await call.read(lambda store: routes.get_route(store, route))
        chosen = [to for to in chosen if to.name == named.name]
    if not chosen:
        raise NotFound("Alerts go nowhere yet. Add a route with `tokenbooth alert route set`.")
    return await asyncio.gather(*(_try(call, to) for to in chosen))


@get("/silences", opt=READ)
async def list_silences(call: Caller) -> list[Silence]:
    return await call.read(lambda store: book.list_silences(store, clock.now()))


@post("/silences", opt=ADMIN)
async def silence(call: Caller, data: JSONBody[SilenceTerms]) -> Silence:
    return await call.write(lambda store, act: book.silence(store, act, data))


@delete("/silences/{silence_id:int}", opt=ADMIN, status_code=200)
async def unsilence(call: Caller, silence_id: FromPath[int]) -> Silence:
    return await call.write(lambda store, act: book.unsilence(store, act, silence_id))


@get("/alert-routes", opt=READ)
async def list_routes(call: Caller) -> list[Route]:
    return await call.read(routes.list_routes)


@post("/alert-routes/{name:str}", opt=ADMIN, status_code=200)
async def set_route(call: Caller, name: FromPath[str], data: JSONBody[RouteTerms]) -> Route:
    return await call.write(lambda store, act: routes.set_route(store, act, name, data))


@delete("/alert-routes/{name:str}", opt=ADMIN, status_code=200)
async def remove_route(call: Caller, name: FromPath[str]) -> Route:
    return await call.write(lambda store, act: routes.remove_route(store, act, name))


async def _try(call: Caller, to: Destination) -> RouteTrial:
    """It fires and resolves, so that no incident stays open at the receiver."""
    now, sender = clock.now(), routes.sender_of(call.settings.alerts)
    trouble = None
    for resolved_at in (None, clock.to_datetime(now)):
        alert = Alert(
            id=0,
            name=messages.TRIAL,
            subject="box",
            pool=None,
            urgency="page" if to.pages_only else "ticket",
            summary=f"{call.operator.name} is testing this route. Nothing is wrong.",
            runbook=runbooks.OTHER,
            fired_at=clock.to_datetime(now),
            resolved_at=resolved_at,
            silenced_until=None,
        )
        is_beat = to.shape == "heartbeat"
        message = (
            messages.heartbeat(sender, now)
            if is_beat
            else messages.message_for(alert, to.shape, sender, now)
        )
        if (trouble := (await send(to, message)).trouble) or is_beat:
            break
    return RouteTrial(route=to.name, delivered=trouble is None, trouble=trouble)


ROUTES = [
    *(list_alerts, try_routes, list_silences, silence, unsilence),
    *(list_routes, set_route, remove_route),
]

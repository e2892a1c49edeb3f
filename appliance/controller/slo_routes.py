"""Service levels."""

from functools import partial
from typing import Annotated

from litestar import get, post
from litestar.params import FromQuery, JSONBody, QueryParameter
from msgspec import structs

from appliance import clock
from appliance.controller.access import ADMIN, READ, Caller
from appliance.observe.desks import is_alive
from appliance.observe.explain.cases import Explainer
from appliance.observe.explain.views import Explanation
from appliance.observe.slo import objectives
from appliance.observe.slo.history import history
from appliance.observe.slo.report import report
from appliance.observe.slo.views import History, ObjectiveList, ObjectiveTerms, SloReport
from appliance.observe.telemetry.address import metrics_url

Minutes = Annotated[int, QueryParameter(ge=1, le=10**7)]


@get("/slo", opt=READ)
async def show_slos(call: Caller) -> SloReport:
    lives = partial(is_alive, call.home)
    found = await call.read(lambda store: report(store, call.settings, lives, clock.now()))
    return structs.replace(found, metrics_url=metrics_url(call.home))


@get("/slo/history", opt=READ)
async def show_history(
    call: Caller,
    pool: FromQuery[str | None] = None,
    tier: FromQuery[str | None] = None,
    minutes: Minutes = 60,
    step: Minutes = 1,
) -> list[History]:
    spans = minutes * clock.MINUTE, step * clock.MINUTE
    return await call.read(lambda store: history(store, pool, tier, *spans, clock.now()))


@get("/slo/objectives", opt=READ)
async def list_objectives(call: Caller) -> ObjectiveList:
    return await call.read(objectives.list_objectives)


@post("/slo/objectives", opt=ADMIN, status_code=200)
async def set_objectives(call: Caller, data: JSONBody[ObjectiveTerms]) -> ObjectiveList:
    return await call.write(lambda store, act: objectives.set_objectives(store, act, data))


@get("/explain", opt=READ)
async def explain(call: Caller, what: FromQuery[str | None] = None) -> Explanation:
    return await call.read(
        lambda store: Explainer(store, call.home, call.settings, clock.now()).explain(what)
    )


ROUTES = [show_slos, show_history, list_objectives, set_objectives, explain]

"""Read-only SQL on the usage folder, and the cost of GPUs."""

from functools import cache

from litestar import get, post
from litestar.params import JSONBody

from appliance.analytics import costs
from appliance.analytics.costs import GpuCost, NewCost
from appliance.analytics.remote import Query, QueryResult
from appliance.analytics.sandbox import Sandbox
from appliance.controller.access import BILLING, READ, Caller

# One for each box, however many listeners it has.
_sandbox = cache(Sandbox)


@post("/usage/sql", opt=READ, status_code=200)
async def run_query(call: Caller, data: JSONBody[Query]) -> QueryResult:
    return await _sandbox(call.home, call.settings.usage).run(data)


@get("/gpu-costs", opt=READ)
async def list_costs(call: Caller) -> list[GpuCost]:
    return await call.read(costs.list_costs)


@post("/gpu-costs", opt=BILLING, status_code=200)
async def set_cost(call: Caller, data: JSONBody[NewCost]) -> GpuCost:
    return await call.write(lambda store, act: costs.set_cost(store, act, data))


ROUTES = [run_query, list_costs, set_cost]

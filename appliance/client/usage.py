"""SQL on a box's usage, and the cost of its GPUs."""

from appliance.analytics.costs import GpuCost, NewCost
from appliance.analytics.remote import Params, Query, QueryResult
from appliance.client.connection import Connection


def run_query(connection: Connection, sql: str, params: Params | None = None) -> QueryResult:
    """One SELECT, in the box's sandbox. `.load(db)` makes the result a DuckDB relation."""
    return connection.post("/usage/sql", QueryResult, Query.of(sql, params))


def list_costs(connection: Connection) -> list[GpuCost]:
    return connection.get("/gpu-costs", list[GpuCost])


def set_cost(connection: Connection, cost: NewCost) -> GpuCost:
    return connection.post("/gpu-costs", GpuCost, cost)

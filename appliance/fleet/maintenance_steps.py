"""The fleet's part in maintenance: what it does in place of a plan, and when the box reopens."""

from collections.abc import Collection, Iterable

from appliance import clock
from appliance.fleet import maintenance
from appliance.fleet.engine import Engine, Surroundings
from appliance.fleet.gpu_book import release_until
from appliance.fleet.plan_types import BoxView, Plan, PoolPlan
from appliance.observe.desks import is_applied

_REASON = "the box is in maintenance"


async def wind_down(
    around: Surroundings, engines: Collection[Engine], pool_ids: Iterable[int]
) -> Plan:
    """Engines stay until the last request has ended, since a queued one still needs them."""
    store, home = around.store, around.home
    if not engines:
        if release_until(store) != maintenance.UNTIL_IT_ENDS:
            await around.writer.attempt(maintenance.free_driver)
    elif is_applied(store, home, store.revision()) and not maintenance.open_requests(store, home):
        for engine in engines:
            engine.leave(_REASON)
    nothing = PoolPlan(wanted=0, target=0, can_grow=False, why_not=_REASON)
    return Plan(starts=(), drains=(), decisions=(), pools=dict.fromkeys(pool_ids, nothing))


def is_driver_released(around: Surroundings) -> bool:
    return bool(around.store.value("SELECT released FROM gpu_source"))


async def reopen_when_served(around: Surroundings, view: BoxView, plan: Plan) -> None:
    """A pool that can get no engine does not keep the others closed."""
    served = {engine.pool_id for engine in view.engines if engine.state == "ready"}
    coming = (p for p in view.pools if plan.pools[p.id].target and not p.failed)
    if all(pool.id in served for pool in coming):
        await around.writer.attempt(lambda store: maintenance.reopen(store, clock.now()))

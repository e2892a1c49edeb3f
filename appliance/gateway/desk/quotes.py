"""Whether a request may be served, where, and how much must be held for it. It takes nothing."""

from msgspec import Struct

from appliance import clock
from appliance.billing.books import Books, SpendingTerms
from appliance.billing.charges import THE_BOX, OpenRequest
from appliance.billing.discounts import discounted
from appliance.billing.holds import Hold, Purse, Shortfall, plan_hold
from appliance.billing.price import Price
from appliance.errors import StoreUnavailable
from appliance.gateway.catalog import Catalog, KeyEntry, TenantEntry
from appliance.gateway.desk import faults
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.pools import Pools
from appliance.gateway.messages import Admit
from appliance.gateway.offer import PoolEntry
from appliance.protocol.errors import MODEL_DISABLED, ApiError, api_error

_NO_PRICE = Price(0, 0, 0, id=0, model="", tier=None, tenant_id=None, effective_at=0)


class Quote(Struct, frozen=True, gc=False):
    request: OpenRequest
    hold: Hold
    pool: PoolEntry


class Quoter:
    def __init__(
        self, desk_id: str, catalog: Catalog, books: Books, pools: Pools, batch_discount: int
    ) -> None:
        self._batch_discount = batch_discount
        self._desk_id = desk_id
        self._catalog = catalog
        self._books = books
        self._pools = pools

    def quote(self, now: Moment, tenant: TenantEntry, key: KeyEntry, asked: Admit) -> Quote:
        name, pool = self._place(now, tenant, asked)
        if not asked.is_billed:
            price, hold = _NO_PRICE, Hold(0, asked.max_tokens, None)
        elif in_force := self._catalog.offer.prices.in_force(name, tenant.tier, tenant.id, now.at):
            price = discounted(in_force, self._batch_discount) if asked.batch_id else in_force
            hold = self._plan_hold(now, tenant, key, price, asked)
        else:
            raise ApiError(faults.NO_PRICE)
        request = OpenRequest(
            id=asked.id,
            desk=self._desk_id,
            tenant_id=tenant.id if asked.is_billed else THE_BOX,
            key_id=key.id if asked.is_billed else "",
            tier=tenant.tier,
            model=name,
            model_id=asked.model_id,
            arm=asked.arm,
            rollout_id=asked.rollout_id,
            adapter_id=asked.adapter_id,
            pool_id=pool.id,
            endpoint=asked.endpoint,
            streamed=asked.streamed,
            admitted_at=now.at,
            day=clock.day_of(now.at),
            price_id=price.id,
            input_nano=price.input_nano,
            cached_nano=price.cached_nano,
            output_nano=price.output_nano,
            hold_nano=hold.amount_nano,
            counted_prompt_tokens=asked.prompt_tokens,
            batch_id=asked.batch_id,
            traceparent=asked.traceparent,
        )
        return Quote(request, hold, pool)

    def _place(self, now: Moment, tenant: TenantEntry, asked: Admit) -> tuple[str, PoolEntry]:
        """The worker chose the version from a catalog that may be a moment older than ours."""
        offer = self._catalog.offer
        if asked.engine_id is not None:
            if (engine := self._pools.ready.get(asked.engine_id)) is None:
                raise ApiError(faults.MODEL_GONE)
            pool = next(pool for pool in offer.whole.pools if pool.id == engine.pool_id)
            return offer.versions[pool.model_id].name, pool
        version = offer.versions.get(asked.model_id)
        model = offer.models.get(version.name) if version else None
        if model is None or not model.is_for(tenant.id, tenant.tier):
            raise ApiError(faults.MODEL_GONE)
        if model.disabled:
            raise ApiError(MODEL_DISABLED)
        reachable = offer.pools_of(model.name, tenant.id, tenant.tier)
        pools = [pool for pool in reachable if pool.model_id == asked.model_id]
        removed = asked.adapter_id and asked.adapter_id not in self._pools.holders_of_adapter
        if removed or not pools:
            raise ApiError(faults.MODEL_GONE)
        if asked.batch_id is not None:
            return model.name, min(pools, key=lambda pool: self._rank_for_line(now, pool))
        return model.name, self._pools.choose(now, pools, tenant.id)

    def _rank_for_line(self, now: Moment, pool: PoolEntry) -> tuple[bool, bool, float]:
        """Live requests overlook lines when they choose a pool. Lines must not."""
        load = self._pools.schedulers[pool.id].load(now.seconds)
        jobs = load.running + load.waiting + load.batch_running + load.batch_waiting
        return not pool.engines, not pool.can_serve, jobs / max(load.slots, 1)

    def _plan_hold(
        self, now: Moment, tenant: TenantEntry, key: KeyEntry, price: Price, asked: Admit
    ) -> Hold:
        terms = SpendingTerms(
            tenant.id,
            key.id,
            tenant.credit_line_nano,
            tenant.budget_nano,
            key.spend_limit_nano,
            key.spend_limit_monthly,
        )
        try:
            purses = self._books.purses(terms, clock.day_of(now.at)[:7])
        except StoreUnavailable:
            raise ApiError(faults.STORE_AWAY) from None
        if purses is None:
            raise ApiError(faults.IN_ARREARS)
        hold = plan_hold(price, purses, asked.prompt_tokens, asked.sequences, asked.max_tokens)
        if isinstance(hold, Shortfall):
            raise ApiError(faults.short_of_money(hold))
        if asked.batch_id is not None:
            _check_line(hold, purses)
        return hold


def _check_line(hold: Hold, purses: list[Purse]) -> None:
    """A line runs in full or not at all, and leaves half of the money for live requests to hold."""
    if hold.lowered_by is not None:
        fault = faults.short_of_money(Shortfall(hold.lowered_by, only_held=False))
        advice = "A batch never shortens an answer, so a line without max_tokens needs the most."
        raise api_error(fault.code, f"{fault.message} {advice}")
    for purse in purses:
        if hold.amount_nano and purse.held and purse.held + hold.amount_nano > purse.left // 2:
            raise ApiError(faults.short_of_money(Shortfall(purse.name, only_held=True)))

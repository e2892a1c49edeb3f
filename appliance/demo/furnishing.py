"""Fills a new home with the demo's models, tenants and history, by the box's own rules."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from appliance import clock
from appliance.analytics.costs import NewCost, set_cost
from appliance.analytics.history import load_history
from appliance.billing.credit import Refund, TopUp, refund, top_up
from appliance.billing.fees import FeeTerms, charge_due_fees, set_fee
from appliance.billing.money import NANO, parse_amount
from appliance.billing.price import PriceList, approved_prices
from appliance.billing.price_changes import NewPrice, seed_list_price, set_price
from appliance.billing.tuning import BillingSettings
from appliance.clock import DAY, HOUR, Micros
from appliance.demo import story
from appliance.demo.fleet_history import write_fleet
from appliance.demo.story import Company
from appliance.demo.traffic import Deployment, Month, generate
from appliance.fleet.pool_changes import change_pool
from appliance.fleet.pool_orders import PoolChange
from appliance.fleet.version_pools import close_pools, open_pools, pools_of
from appliance.host.home import Home
from appliance.host.preparation import ensure_store, prepare_box
from appliance.host.settings import load_settings
from appliance.observe.slo.follower import follow
from appliance.registry.catalog import register_model
from appliance.registry.simulated_versions import FIRST_VERSION, simulated_version
from appliance.registry.version_rows import version_by_id
from appliance.registry.versions import add_version, go_live, make_champion, mark_retired
from appliance.simulator.models import CHAT, EMBED, VISION
from appliance.store.database import Store
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, add_key
from appliance.tenants.tenants import NewTenant, add_tenant

_OPERATOR = "generated"
_REASON = "generated history"


def furnish(home: Home, seed: int, now: Micros) -> dict[str, str]:
    """Gives each tenant's key. Call it while holding the home's `up` lock."""
    start = now - now % DAY - story.DAYS * DAY
    ensure_store(home)
    with Store(home.store) as store:
        # A half-made demo is thrown away, so nothing needs to reach the disk in order.
        store.execute("PRAGMA synchronous = OFF")
        versions = _add_models(home, store, start)
        gpus = prepare_box(home, load_settings(home), [], story.GPUS, lambda _: None).gpus
        with store.write():
            month = generate(_deploy(home, store, versions, start, now), start, now, seed)
            keys = _write_books(store, month)
            write_fleet(store, month, gpus, seed)
            set_cost(store, Act(_OPERATOR, start), NewCost(hour_nano=story.GPU_HOUR_NANO))
        while follow(store, lambda _: False, now):
            pass
    return keys


def _add_models(home: Home, store: Store, start: Micros) -> list[int]:
    versions = []
    for name, label in ((CHAT, story.OLD_VERSION), (VISION, FIRST_VERSION), (EMBED, FIRST_VERSION)):
        new = simulated_version(home, name, label)
        versions.append(
            register_model(store, new.manifest, label, Path(new.folder), start, _REASON)
        )
        seed_list_price(store, new.manifest, start)
    cut = NewPrice(model=CHAT, input_nano=parse_amount("1.20"), output_nano=parse_amount("4.00"))
    set_price(store, Act(_OPERATOR, start + story.PRICE_CUT_DAY * DAY), cut, BillingSettings())
    return versions


def _deploy(
    home: Home, store: Store, versions: list[int], start: Micros, now: Micros
) -> list[Deployment]:
    def deployment(version_id: int, since: Micros, until: Micros) -> Deployment:
        version, [pool] = version_by_id(store, version_id), pools_of(store, version_id)
        return Deployment(version.name, version.version, version_id, pool.id, since, until)

    old, *others = versions
    act = Act(_OPERATOR, start + story.NEW_VERSION_DAY * DAY + 4 * HOUR)
    new = add_version(store, act, simulated_version(home, CHAT, story.NEW_VERSION)).id
    go_live(store, act, new, override_reason=_REASON)
    open_pools(store, act, new, min_replicas=2, max_replicas=6)
    make_champion(store, act, new)
    deployments = [deployment(old, start, act.at), deployment(new, act.at, now)]
    mark_retired(store, act, version_by_id(store, old))
    close_pools(store, act, old)
    # Closing marks a name as given up, which nothing here will ask for again.
    store.update("pools", deployments[0].pool_id, name=f"{CHAT}@{story.OLD_VERSION}")
    for name in (VISION, EMBED):
        change_pool(store, Act(_OPERATOR, start), name, PoolChange(min_replicas=1, max_replicas=2))
    return [*deployments, *(deployment(version, start, now) for version in others)]


def _write_books(store: Store, month: Month) -> dict[str, str]:
    prices, by_tenant = PriceList(approved_prices(store)), defaultdict(list)
    for request in month.requests:
        by_tenant[request.pop("tenant")].append(request)
    keys, ids = {}, {}
    for company in story.COMPANIES:
        name, act = company.name, Act(_OPERATOR, month.start + company.joins_on_day * DAY)
        tenant = add_tenant(store, act, NewTenant(name=name, tier=company.tier, rpm=company.rpm))
        issued = add_key(store, act, name, KeyTerms(name="production"))
        keys[name], ids[name] = issued.key, tenant.id
        charges = []
        for request in by_tenant[name]:
            price = prices.in_force(request["model"], None, None, request["admitted_at"])
            assert price is not None
            request |= {"tenant_id": tenant.id, "key_id": issued.id, "price_id": price.id}
            charges.append((request["admitted_at"], price.cost(*_counts(request))))
        _fund(store, company, act, charges, month.now)
    load_history(store, month.requests)
    fault = month.fault
    for request in month.requests:
        if request.get("outcome") == "engine_failed" and request["admitted_at"] in fault:
            order = Refund(request_id=request["id"], reason="Cut short by an overheating GPU")
            refund(store, Act(_OPERATOR, fault.stop + 2 * HOUR), order)
    store.connection.executemany(
        "INSERT INTO refusals (minute_at, tenant_id, pool_id, code, count) VALUES (?, ?, ?, ?, ?)",
        [
            (minute, ids[name], pool_id, code, count)
            for (minute, name, pool_id, code), count in sorted(month.refusals.items())
        ],
    )
    return keys


def _counts(request: dict[str, Any]) -> tuple[int, int, int]:
    return request["prompt_tokens"], request.get("cached_tokens", 0), request["completion_tokens"]


def _fund(
    store: Store, company: Company, joined: Act, charges: list[tuple[Micros, int]], now: Micros
) -> None:
    def pay(at: Micros, amount_nano: int) -> int:
        top_up(store, Act(_OPERATOR, at), company.name, TopUp(amount_nano=amount_nano))
        return amount_nano

    if company.top_up is None:
        last_days = sum(cost for at, cost in charges if at > now - 2 * DAY)
        pay(joined.at, round(sum(cost for _, cost in charges) + last_days, -8))
        return
    amount = company.top_up * NANO
    balance = pay(joined.at, amount)
    if fee := company.monthly_fee * NANO:
        set_fee(store, joined, company.name, FeeTerms(amount_nano=fee))
        for day in range(joined.at + DAY, now, DAY):
            if clock.day_of(day).endswith("-01"):
                charge_due_fees(store, day)
                charges.append((day, fee))
        balance -= fee
    for at, cost in sorted(charges):
        if (balance := balance - cost) < amount * 0.8:
            balance += pay(at, amount)

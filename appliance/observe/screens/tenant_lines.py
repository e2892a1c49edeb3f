"""Tenants' live use, money and refusals. A few queries serve any number of tenants."""

from collections.abc import Mapping
from datetime import date, datetime
from functools import cache

from appliance.admission.limits import Limits
from appliance.billing.running import list_running
from appliance.clock import DAY, HOUR, Micros, day_of, to_datetime
from appliance.host.settings import TierSettings, with_defaults
from appliance.observe.screens.shapes import KeyLine, TenantDetail, TenantLine, TenantUse
from appliance.observe.screens.traffic import MinuteUse, Traffic
from appliance.store.database import Store
from appliance.tenants.keys import Key, list_keys
from appliance.tenants.overview import spent_this_month
from appliance.tenants.tenants import find_tenant

_PACE_DAYS = 7
_MOST_REQUESTS = 500
_IDLE = MinuteUse()

# CROSS JOIN fixes the order, so that `totals`, which is kept for ever, is read by its key.
_TODAY = """
    SELECT t.id, sum(cost_nano) FROM tenants t CROSS JOIN totals ON tenant_id = t.id
    WHERE day = ? GROUP BY t.id"""
_WEEK = """
    SELECT t.id, sum(cost_nano), min(day), sum(iif(day = ?2, cost_nano, 0))
    FROM tenants t CROSS JOIN totals ON tenant_id = t.id WHERE day >= ?1 GROUP BY t.id"""
_TENANTS = """
    SELECT id, name, state, tier, rpm, tpm, streams, created_at, balance_nano, credit_line_nano,
        arrears_nano
    FROM tenants JOIN accounts ON tenant_id = id ORDER BY name"""
_STREAMS = "SELECT tenant_id, count(*) FROM open_requests GROUP BY 1"
_REFUSED = "SELECT tenant_id, sum(count) FROM refusals WHERE minute_at > ? GROUP BY 1"
_CAUSES = """
    SELECT code, sum(count) FROM refusals WHERE minute_at > ? AND tenant_id = ?
    GROUP BY 1 ORDER BY 2 DESC, 1"""
_LAST_DAYS = "SELECT key_id, max(day) FROM totals WHERE tenant_id = ? GROUP BY 1"


def spent_today(store: Store, now: Micros) -> dict[int, int]:
    return dict(store.execute(_TODAY, [day_of(now)]))


def busiest(
    store: Store, traffic: Traffic, today: Mapping[int, int], limit: int
) -> list[TenantUse]:
    uses, streams = traffic.last_minute(), dict(store.execute(_STREAMS))
    ranked = sorted(
        {*uses, *streams, *today} - {0},
        key=lambda tenant: (-uses.get(tenant, _IDLE).tokens, -today.get(tenant, 0), tenant),
    )
    return [
        TenantUse(
            name=store.value("SELECT name FROM tenants WHERE id = ?", [tenant]),
            requests=uses.get(tenant, _IDLE).requests,
            tokens=round(uses.get(tenant, _IDLE).tokens),
            streams=streams.get(tenant, 0),
            today_nano=today.get(tenant, 0),
        )
        for tenant in ranked[:limit]
    ]


def tenant_lines(
    store: Store, traffic: Traffic, tiers: TierSettings, now: Micros
) -> list[TenantLine]:
    @cache
    def in_force(tier: str, rpm: int | None, tpm: int | None, streams: int | None) -> Limits:
        return with_defaults(Limits(rpm=rpm, tpm=tpm, streams=streams), tiers.of(tier))

    uses, streams = traffic.last_minute(), dict(store.execute(_STREAMS))
    refused = dict(store.execute(_REFUSED, [now - HOUR]))
    days = [day_of(now - (_PACE_DAYS - 1) * DAY), day_of(now)]
    week = {tenant: rest for tenant, *rest in store.execute(_WEEK, days)}
    lines = []
    for row in store.execute(_TENANTS).fetchall():
        tenant, name, state, tier, *caps, created_at, balance, credit_line, arrears = row
        spent, first_day, today = week.get(tenant, (0, days[1], 0))
        since = max(created_at, _start_of(first_day))
        use = uses.get(tenant, _IDLE)
        lines.append(
            TenantLine(
                name=name,
                requests=use.requests,
                tokens=round(use.tokens),
                streams=streams.get(tenant, 0),
                today_nano=today,
                state=state,
                tier=tier,
                limits=in_force(tier, *caps),
                balance_nano=balance,
                arrears_nano=arrears,
                days_left=days_left(0 if arrears else balance + credit_line, spent, now - since),
                refused=refused.get(tenant, 0),
            )
        )
    return lines


def days_left(funds_nano: int, spent_nano: int, over: Micros) -> float | None:
    """A pace is taken over an hour at least, so that a first request forecasts no ruin."""
    if spent_nano <= 0:
        return None
    return round(max(0, funds_nano) / spent_nano * max(over, HOUR) / DAY, 2)


def tenant_detail(store: Store, traffic: Traffic, name: str, now: Micros) -> TenantDetail | None:
    if (tenant := find_tenant(store, name)) is None:
        return None
    last_days = dict(store.execute(_LAST_DAYS, [tenant.id]))
    return TenantDetail(
        name=tenant.name,
        held_nano=tenant.held_nano,
        credit_line_nano=tenant.credit_line_nano,
        budget_nano=tenant.budget_nano,
        month_spent_nano=spent_this_month(store, tenant.id, now),
        refusals=dict(store.execute(_CAUSES, [now - HOUR, tenant.id])),
        keys=[
            _key_line(key, traffic.key_used_at(key.id), last_days.get(key.id), to_datetime(now))
            for key in list_keys(store, name)
        ],
        requests=list_running(store, name, _MOST_REQUESTS),
    )


def _key_line(key: Key, used_at: Micros | None, last_day: str | None, now: datetime) -> KeyLine:
    return KeyLine(
        id=key.id,
        name=key.name,
        scopes=key.scopes,
        state=key.state_at(now),
        last_used_day=last_day if used_at is None else day_of(used_at),
        last_used_at=None if used_at is None else to_datetime(used_at),
    )


def _start_of(day: str) -> Micros:
    return (date.fromisoformat(day) - date(1970, 1, 1)).days * DAY

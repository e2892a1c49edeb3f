"""All that an operator sees of one tenant."""

from msgspec import structs

from appliance.admission.limits import Limits
from appliance.billing.months import month_of
from appliance.clock import Micros
from appliance.host.settings import TierSettings, with_defaults
from appliance.store.database import Store
from appliance.tenants.checks import LIMIT_NAMES
from appliance.tenants.tenants import Tenant, get_tenant, reserved_slots


class TenantOverview(Tenant, frozen=True, kw_only=True):
    # Balance + credit line - holds; 0 while arrears are owed.
    available_nano: int
    month: str
    month_spent_nano: int
    open_requests: int
    limits_in_force: Limits
    reservations: dict[str, int]
    dedicated_pools: list[str]


def tenant_overview(store: Store, name: str, tiers: TierSettings, now: Micros) -> TenantOverview:
    with store.read():
        tenant = get_tenant(store, name)
        running = store.value("SELECT count(*) FROM open_requests WHERE tenant_id = ?", [tenant.id])
        pools = store.execute("SELECT name FROM pools WHERE tenant_id = ? AND enabled", [tenant.id])
        own_limits = Limits(**{limit: getattr(tenant, limit) for limit in LIMIT_NAMES})
        funds = tenant.balance_nano + tenant.credit_line_nano - tenant.held_nano
        return TenantOverview(
            **structs.asdict(tenant),
            available_nano=0 if tenant.arrears_nano else max(0, funds),
            month=month_of(now),
            month_spent_nano=spent_this_month(store, tenant.id, now),
            open_requests=running,
            limits_in_force=with_defaults(own_limits, tiers.of(tenant.tier)),
            reservations=reserved_slots(store, tenant.id),
            dedicated_pools=[pool for (pool,) in pools],
        )


def spent_this_month(store: Store, tenant_id: int, now: Micros) -> int:
    sql = "SELECT spent_nano FROM spend WHERE tenant_id = ? AND key_id = '' AND month = ?"
    return int(store.value(sql, [tenant_id, month_of(now)]) or 0)

"""A tenant's month, read only from entries that never change once the month is closed."""

from msgspec import Struct

from appliance.billing.credit_entries import Funding, Kind
from appliance.billing.discounts import percent_sql, price_id_sql, rate_sql
from appliance.billing.months import check_month, month_after, month_of, open_from
from appliance.clock import Micros
from appliance.errors import Invalid
from appliance.store.database import Store
from appliance.tenants.tenants import get_tenant


class UsageLine(Struct, frozen=True, kw_only=True):
    """The cost is the sum of the requests' own, each of which was rounded once."""

    model: str
    key_id: str
    price_id: int
    # Set for the lines of batches, whose rates below have it taken off.
    batch_discount_percent: int | None = None
    input_nano: int | None
    cached_nano: int | None
    output_nano: int | None
    requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano: int

    @property
    def description(self) -> str:
        percent = self.batch_discount_percent
        return self.model if percent is None else f"{self.model} (batch, {percent}% off)"


class FeeLine(Struct, frozen=True, kw_only=True):
    day: str
    name: str
    month: str
    reference: str
    amount_nano: int


class CreditLine(Struct, frozen=True, kw_only=True):
    id: int
    day: str
    kind: Kind
    funding: Funding | None
    amount_nano: int
    reference: str | None
    charge: str | None
    reason: str | None


class Statement(Struct, frozen=True, kw_only=True):
    """Balance less arrears moves by the four kinds of credit, less usage and fees."""

    tenant: str
    contact: str | None
    external_id: str | None
    month: str
    closed: bool
    currency: str
    opening_balance_nano: int
    opening_arrears_nano: int
    paid_credit_nano: int
    promotional_credit_nano: int
    refunds_nano: int
    write_offs_nano: int
    usage_nano: int
    fees_nano: int
    closing_balance_nano: int
    closing_arrears_nano: int
    requests: int
    usage: list[UsageLine]
    fees: list[FeeLine]
    credits: list[CreditLine]


_IN_MONTH = "x.tenant_id = :tenant AND day >= :start AND day < :end"
_RATES = ", ".join(
    f"{rate_sql(rate, 'x.price_id')} AS {rate}"
    for rate in ("input_nano", "cached_nano", "output_nano")
)
_USAGE = f"""
    SELECT x.model, key_id, {price_id_sql("x.price_id")} AS price_id,
        {percent_sql("x.price_id")} AS batch_discount_percent, {_RATES},
        sum(requests) AS requests, sum(prompt_tokens) AS prompt_tokens,
        sum(cached_tokens) AS cached_tokens, sum(completion_tokens) AS completion_tokens,
        sum(cost_nano) AS cost_nano
    FROM totals x LEFT JOIN prices ON prices.id = {price_id_sql("x.price_id")}
    WHERE {_IN_MONTH} GROUP BY 1, 2, 3, 4 ORDER BY 1, 2, 3, 4"""
_FEES = f"SELECT * FROM fee_charges x WHERE {_IN_MONTH} ORDER BY day, rowid"
_CREDITS = f"SELECT * FROM credits x WHERE {_IN_MONTH} ORDER BY day, id"
_FORMER_ADDRESSEE = """
    SELECT name, contact, external_id FROM former_addressees
    WHERE tenant_id = :tenant AND until >= :end ORDER BY until LIMIT 1"""


def statement(store: Store, tenant_name: str, month: str | None, now: Micros) -> Statement:
    """Without a month, the present one so far."""
    month = month_of(now) if month is None else month
    check_month(month)
    start, end = f"{month}-01", f"{month_after(month)}-01"
    with store.read():
        tenant = get_tenant(store, tenant_name)
        span = {"tenant": tenant.id, "start": start, "end": end}
        usage = store.rows(UsageLine, _USAGE, span)
        fees = store.rows(FeeLine, _FEES, span)
        entries = store.rows(CreditLine, _CREDITS, span)
        if month > max(month_of(now), open_from(store)[:7]) and not (usage or fees or entries):
            raise Invalid(f"{month} has not begun. Give {month_of(now)} or an earlier month.")
        former = store.execute(_FORMER_ADDRESSEE, span).fetchall()
        [(name, contact, external_id)] = former or [
            (tenant.name, tenant.contact, tenant.external_id)
        ]
        opening, closing = (_standing(store, tenant.id, day) for day in (start, end))
        return Statement(
            tenant=name,
            contact=contact,
            external_id=external_id,
            month=month,
            closed=end <= open_from(store),
            currency=tenant.currency,
            opening_balance_nano=opening[0],
            opening_arrears_nano=opening[1],
            paid_credit_nano=_credited(entries, "paid"),
            promotional_credit_nano=_credited(entries, "promotional"),
            refunds_nano=_credited(entries, "refund"),
            write_offs_nano=_credited(entries, "write_off"),
            usage_nano=sum(line.cost_nano for line in usage),
            fees_nano=sum(line.amount_nano for line in fees),
            closing_balance_nano=closing[0],
            closing_arrears_nano=closing[1],
            requests=sum(line.requests for line in usage),
            usage=usage,
            fees=fees,
            credits=entries,
        )


def _credited(entries: list[CreditLine], group: str) -> int:
    return sum(entry.amount_nano for entry in entries if (entry.funding or entry.kind) == group)


def _standing(store: Store, tenant_id: int, day: str) -> tuple[int, int]:
    """The balance and the arrears as that day began."""

    def before(table: str, column: str = "amount_nano") -> int:
        sql = f"SELECT sum({column}) FROM {table} WHERE tenant_id = ? AND day < ?"
        return int(store.value(sql, [tenant_id, day]) or 0)

    arrears = before("arrears_moves")
    net = before("credits") - before("totals", "cost_nano") - before("fee_charges")
    return net + arrears, arrears

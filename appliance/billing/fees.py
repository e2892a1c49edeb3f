"""Recurring fees. Each is charged in advance, in full, once for every UTC month."""

from datetime import datetime

from msgspec import Struct

from appliance.billing.books_clock import refuse_doubted_clock
from appliance.billing.credit_entries import audit_account, move_account
from appliance.billing.money import NANO, take
from appliance.billing.months import check_month, month_after, month_of, open_from
from appliance.clock import Micros, day_of
from appliance.errors import Conflict, Invalid, NotFound
from appliance.store.database import Params, Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text
from appliance.tenants.dated_rows import dated_rows
from appliance.tenants.tenants import Tenant, get_tenant, refuse_closed

DEFAULT_NAME = "capacity"
# Years of such fees still add up within 64 bits.
_LARGEST_FEE = 10**7 * NANO


class FeeName(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = DEFAULT_NAME


class FeeTerms(FeeName, frozen=True, kw_only=True):
    amount_nano: int
    # None: this month.
    first_month: str | None = None


class Fee(Struct, frozen=True, kw_only=True):
    id: int
    tenant: str
    name: str
    amount_nano: int
    currency: str
    last_charged_month: str | None
    next_month: str
    ended_at: datetime | None


def list_fees(store: Store, tenant: str | None = None) -> list[Fee]:
    if tenant is None:
        return _select(store, "TRUE", [])
    return _select(store, "tenant_id = ?", [get_tenant(store, tenant).id])


def set_fee(store: Store, act: Act, tenant_name: str, terms: FeeTerms) -> Fee:
    """A new amount applies from the first month that has not been charged."""
    check_text("fee's name", terms.name, 100)
    if not 0 < terms.amount_nano <= _LARGEST_FEE:
        raise Invalid(
            f"A fee must be above 0 and at most {_LARGEST_FEE // NANO:,}. "
            "To stop one, use `tokenbooth fee end`."
        )
    if terms.first_month is not None:
        check_month(terms.first_month)
    with store.write():
        tenant = get_tenant(store, tenant_name)
        refuse_closed(tenant)
        before = _caught_up(store, act.at, tenant, terms.name)
        store.execute(
            """INSERT INTO fees (tenant_id, name, amount_nano, next_month) VALUES (?, ?, ?, ?)
               ON CONFLICT DO UPDATE SET amount_nano = excluded.amount_nano,
                   next_month = excluded.next_month, ended_at = NULL""",
            [tenant.id, terms.name, terms.amount_nano, _next_month(before, terms, act.at)],
        )
        [after] = _named(store, tenant, terms.name)
        audit.record(store, act, "fee.set", tenant.subject, before, after)
        return _charge_up_to(store, act.at, after)


def end_fee(store: Store, act: Act, tenant_name: str, which: FeeName) -> Fee:
    """Months that have begun stay charged."""
    check_text("fee's name", which.name, 100)
    with store.write():
        tenant = get_tenant(store, tenant_name)
        fee = _caught_up(store, act.at, tenant, which.name)
        if fee is None:
            raise NotFound(
                f"Tenant '{tenant.name}' has no fee '{which.name}'. See `tokenbooth fee list`."
            )
        return _end(store, act, fee)


def end_all_fees(store: Store, act: Act, tenant: Tenant) -> None:
    for fee in list_fees(store, tenant.name):
        if fee.ended_at is None:
            end_fee(store, act, tenant.name, FeeName(name=fee.name))


def charge_due_fees(store: Store, now: Micros) -> None:
    """One short transaction for each fee. `now` must be a time that the books believe."""
    for due in _select(store, "ended_at IS NULL AND next_month <= ?", [month_of(now)]):
        with store.write():
            _charge_up_to(store, now, _get(store, due.id))


def _next_month(before: Fee | None, terms: FeeTerms, now: Micros) -> str:
    asked, charged = terms.first_month or month_of(now), before and before.last_charged_month
    if before and before.ended_at is None and charged:
        if asked > before.next_month:
            raise Conflict(
                f"That fee is running, so a new amount applies from {before.next_month}. "
                "Leave out the first month, or end the fee first to pause it."
            )
        return before.next_month
    if asked < month_of(now):
        raise Invalid(
            "A fee cannot begin in a past month. Use `tokenbooth credit adjust` for that."
        )
    if before and before.ended_at is None and terms.first_month is None:
        return before.next_month
    return max(asked, month_after(charged)) if charged else asked


def _caught_up(store: Store, now: Micros, tenant: Tenant, name: str) -> Fee | None:
    """What fell due before a change is charged on the old terms."""
    refuse_doubted_clock(store, now)
    found = _named(store, tenant, name)
    return _charge_up_to(store, now, found[0]) if found else None


def _charge_up_to(store: Store, now: Micros, fee: Fee) -> Fee:
    while fee.ended_at is None and fee.next_month <= month_of(now):
        _charge(store, now, fee)
        fee = _get(store, fee.id)
    return fee


def _charge(store: Store, now: Micros, fee: Fee) -> None:
    tenant, month = get_tenant(store, fee.tenant), fee.next_month
    reference = f"fee-{fee.id}-{month}"
    day = max(day_of(now) if month == month_of(now) else f"{month}-01", open_from(store))
    common = {"tenant_id": tenant.id, "at": now}
    details = {"reference": reference, "name": fee.name, "month": month}
    store.insert(
        "fee_charges", fee_id=fee.id, day=day, amount_nano=fee.amount_nano, **common, **details
    )
    store.update("fees", fee.id, next_month=month_after(month))
    covered, owed = take(tenant.balance_nano, tenant.credit_line_nano, fee.amount_nano)
    if owed:
        store.insert("arrears", charge=reference, amount_nano=owed, owed_nano=owed, **common)
        # They are as old as the charge, which after downtime is older than `now`.
        store.execute(
            "UPDATE arrears_moves SET day = ? WHERE rowid = (SELECT max(rowid) FROM arrears_moves)",
            [day],
        )
    after = move_account(store, tenant, -covered, owed)
    charged = {**details, "amount_nano": fee.amount_nano}
    audit_account(store, Act(audit.BOX, now), "fee.charge", tenant, after, charged)


def _end(store: Store, act: Act, before: Fee) -> Fee:
    if before.ended_at is None:
        store.update("fees", before.id, ended_at=act.at)
    after = _get(store, before.id)
    audit.record(store, act, "fee.end", f"tenant {before.tenant}", before, after)
    return after


def _get(store: Store, fee_id: int) -> Fee:
    return _select(store, "fees.id = ?", [fee_id])[0]


def _named(store: Store, tenant: Tenant, name: str) -> list[Fee]:
    return _select(store, "tenant_id = ? AND fees.name = ?", [tenant.id, name])


def _select(store: Store, where: str, params: Params) -> list[Fee]:
    sql = f"""
        SELECT fees.*, tenants.name AS tenant, currency,
            (SELECT max(month) FROM fee_charges WHERE fee_id = fees.id) AS last_charged_month
        FROM fees JOIN tenants ON tenants.id = tenant_id, box WHERE {where} ORDER BY fees.id"""
    return dated_rows(store, Fee, sql, params)

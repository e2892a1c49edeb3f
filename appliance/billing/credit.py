"""Top-ups, refunds, adjustments and write-offs."""

from msgspec import Struct, structs

from appliance.analytics.archive import settled_table
from appliance.billing.credit_entries import (
    Draft,
    Funding,
    Receipt,
    audit_account,
    book,
    booking_day,
    entry_by_reference,
    move_account,
    receipt,
)
from appliance.billing.money import LARGEST_AMOUNT, NANO, format_amount
from appliance.billing.request_records import bare_request_id
from appliance.errors import Conflict, Invalid, NotFound
from appliance.store.database import Store
from appliance.tenants.audit import Act
from appliance.tenants.checks import check_text
from appliance.tenants.tenants import Tenant, get_tenant, refuse_closed


class _Order(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class TopUp(_Order, frozen=True, kw_only=True):
    amount_nano: int
    funding: Funding = "paid"
    reference: str | None = None
    reason: str | None = None


class Refund(_Order, frozen=True, kw_only=True):
    request_id: str
    # None: all that is left of the charge.
    amount_nano: int | None = None
    reference: str | None = None
    reason: str | None = None


class Adjustment(_Order, frozen=True, kw_only=True):
    amount_nano: int
    reason: str
    funding: Funding = "promotional"
    reference: str | None = None


class WriteOff(_Order, frozen=True, kw_only=True):
    reason: str
    # None: all that is owed.
    charge: str | None = None


class WrittenOff(Struct, frozen=True, kw_only=True):
    tenant: str
    amount_nano: int
    charges: int
    currency: str
    balance_nano: int
    arrears_nano: int


class SettledCharge(Struct, frozen=True):
    tenant: str
    cost_nano: int


def top_up(store: Store, act: Act, tenant_name: str, order: TopUp) -> Receipt:
    _check_order(order.amount_nano, order.reference, order.reason)
    draft = Draft(
        kind="top_up",
        amount_nano=order.amount_nano,
        funding=order.funding,
        reference=order.reference,
        reason=order.reason,
    )
    with store.write():
        tenant = get_tenant(store, tenant_name)
        if earlier := _repeated(store, tenant, draft):
            return earlier
        refuse_closed(tenant)
        return book(store, act, tenant, draft)


def refund(store: Store, act: Act, order: Refund, charge: SettledCharge | None = None) -> Receipt:
    """Refunds and write-offs of a request never add up to more than it cost.

    A caller that is in a write gets `charge` beforehand, from `find_charge`.
    """
    _check_order(order.amount_nano, order.reference, order.reason)
    order = structs.replace(order, request_id=bare_request_id(order.request_id))
    charge = charge or find_charge(store, order.request_id)
    returned = "SELECT coalesce(sum(amount_nano), 0) FROM credits WHERE charge = ?"
    with store.write():
        tenant = get_tenant(store, charge.tenant)
        left = charge.cost_nano - store.value(returned, [order.request_id])
        draft = Draft(
            kind="refund",
            amount_nano=order.amount_nano or left,
            reference=order.reference,
            charge=order.request_id,
            reason=order.reason,
        )
        if earlier := _repeated(store, tenant, draft, any_amount=order.amount_nano is None):
            return earlier
        if not 0 < draft.amount_nano <= left:
            raise Conflict(
                f"Request {order.request_id} cost {format_amount(charge.cost_nano)}, of which "
                f"{format_amount(left)} is left to refund. To give more, use "
                "`tokenbooth credit adjust`."
            )
        return book(store, act, tenant, draft)


def adjust(store: Store, act: Act, tenant_name: str, order: Adjustment) -> Receipt:
    if order.amount_nano == 0:
        raise Invalid("An adjustment of 0 changes nothing. Give an amount above or below 0.")
    _check_order(abs(order.amount_nano), order.reference, order.reason)
    draft = Draft(
        kind="adjustment",
        amount_nano=order.amount_nano,
        funding=order.funding,
        reference=order.reference,
        reason=order.reason,
    )
    with store.write():
        tenant = get_tenant(store, tenant_name)
        if earlier := _repeated(store, tenant, draft):
            return earlier
        above_floor = tenant.balance_nano + tenant.credit_line_nano
        if -order.amount_nano > above_floor:
            raise Conflict(
                f"That would take the balance of '{tenant.name}' below "
                f"{format_amount(-tenant.credit_line_nano)}. Take at most "
                f"{format_amount(above_floor)}, or raise its credit line."
            )
        return book(store, act, tenant, draft)


def write_off(store: Store, act: Act, tenant_name: str, order: WriteOff) -> WrittenOff:
    """Forgives arrears, with one entry for each charge. The balance stays as it is."""
    _check_order(None, None, order.reason)
    check_text("request id", order.charge)
    owed = "tenant_id = :tenant_id AND state = 'owed' AND (:charge IS NULL OR charge = :charge)"
    with store.write():
        tenant = get_tenant(store, tenant_name)
        chosen = {"tenant_id": tenant.id, "charge": order.charge and bare_request_id(order.charge)}
        sql = f"SELECT count(*), sum(owed_nano) FROM arrears WHERE {owed}"
        [(charges, amount)] = store.execute(sql, chosen)
        if not charges:
            which = f" for {order.charge}" if order.charge else ""
            raise Conflict(
                f"Tenant '{tenant.name}' owes no arrears{which}. See `tokenbooth credit arrears`."
            )
        booked = {"at": act.at, "day": booking_day(store, act), "operator": act.operator}
        store.execute(
            f"""INSERT INTO credits
                    (tenant_id, at, day, kind, amount_nano, charge, reason, operator)
                SELECT tenant_id, :at, :day, 'write_off', owed_nano, charge, :reason, :operator
                FROM arrears WHERE {owed} ORDER BY id""",
            {**chosen, **booked, "reason": order.reason},
        )
        sql = f"UPDATE arrears SET owed_nano = 0, state = 'written_off' WHERE {owed}"
        store.execute(sql, chosen)
        after = move_account(store, tenant, 0, -amount)
        details = {"amount_nano": amount, "charges": charges, "reason": order.reason}
        audit_account(store, act, "credit.write_off", tenant, after, details)
        return WrittenOff(
            tenant=after.name,
            amount_nano=amount,
            charges=charges,
            currency=after.currency,
            balance_nano=after.balance_nano,
            arrears_nano=after.arrears_nano,
        )


def _check_order(amount: int | None, reference: str | None, reason: str | None) -> None:
    if amount is not None and amount <= 0:
        raise Invalid("The amount must be above 0. To take credit away, use `credit adjust`.")
    if amount is not None and amount > LARGEST_AMOUNT:
        raise Invalid(f"The amount is too large. It is at most {LARGEST_AMOUNT // NANO:,}.")
    check_text("reference", reference)
    check_text("reason", reason, 500)


def _repeated(
    store: Store, tenant: Tenant, draft: Draft, *, any_amount: bool = False
) -> Receipt | None:
    earlier = entry_by_reference(store, draft.reference)
    if earlier is None:
        return None
    agrees = {
        "tenant": earlier.tenant == tenant.name,
        "kind of entry": earlier.kind == draft.kind,
        "request": earlier.charge == draft.charge,
        "amount": any_amount or earlier.amount_nano == draft.amount_nano,
        "funding": earlier.funding == draft.funding,
    }
    for what, same in agrees.items():
        if not same:
            raise Conflict(
                f"The reference '{draft.reference}' is already on entry {earlier.id}, with another "
                f"{what}. Nothing was booked. Give a new reference for a new entry."
            )
    return receipt(earlier, tenant, repeated=True)


def find_charge(store: Store, given_id: str) -> SettledCharge:
    """Slow for an old request, which is looked up in the usage folder."""
    check_text("request id", given_id)
    request_id = bare_request_id(given_id)
    with store.read():
        sql = f"""SELECT name AS tenant, cost_nano FROM {settled_table(store, request_id)} r
                  JOIN tenants ON tenants.id = tenant_id WHERE r.id = ?"""
        if charge := store.row(SettledCharge, sql, [request_id]):
            return charge
    if store.value("SELECT 1 FROM open_requests WHERE id = ?", [request_id]):
        raise Conflict(f"Request {request_id} is still running. Refund it when it has ended.")
    raise NotFound(f"There is no request '{given_id}'. Give its answer's id or X-Request-Id.")

"""Credit entries, and the one way in which each moves an account."""

from datetime import datetime
from typing import Literal

from msgspec import Struct, structs

from appliance.billing.money import LARGEST_AMOUNT, NANO
from appliance.billing.months import open_from
from appliance.clock import day_of
from appliance.errors import Conflict
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.dated_rows import dated_row, dated_rows
from appliance.tenants.tenants import Tenant, get_tenant

Kind = Literal["top_up", "refund", "adjustment", "write_off"]
Funding = Literal["paid", "promotional"]

# With the largest credit line on top, any sum over one tenant's books still fits in 64 bits.
LIFETIME_CREDIT = 8 * LARGEST_AMOUNT


class Draft(Struct, frozen=True, kw_only=True):
    kind: Kind
    amount_nano: int
    funding: Funding | None = None
    reference: str | None = None
    # The request that is refunded, or the charge that is written off.
    charge: str | None = None
    reason: str | None = None


class CreditEntry(Draft, frozen=True, kw_only=True):
    id: int
    tenant: str
    at: datetime
    day: str
    operator: str


class Receipt(CreditEntry, frozen=True, kw_only=True):
    """An entry, and the account as it stands now."""

    # The reference was known, so this is the earlier entry and nothing was added.
    repeated: bool
    currency: str
    balance_nano: int
    arrears_nano: int


class Arrear(Struct, frozen=True):
    id: int
    charge: str
    at: datetime
    amount_nano: int
    owed_nano: int


_SELECT = """
    SELECT credits.*, tenants.name AS tenant FROM credits JOIN tenants ON tenants.id = tenant_id
"""

# `ahead` is what older arrears take of the payment before it reaches this one.
_PAY_ARREARS = """
    UPDATE arrears SET
        owed_nano = max(0, owed_nano - (:payment - ahead)),
        state = iif(owed_nano <= :payment - ahead, 'paid', 'owed')
    FROM (
        SELECT id, sum(owed_nano) OVER (ORDER BY charge IS :first DESC, id) - owed_nano AS ahead
        FROM arrears WHERE tenant_id = :tenant_id AND state = 'owed'
    ) AS queue
    WHERE arrears.id = queue.id AND ahead < :payment
"""


def list_entries(
    store: Store, tenant: str, limit: int, before_id: int | None = None
) -> list[CreditEntry]:
    """Newest first."""
    sql = f"""{_SELECT} WHERE tenant_id = :tenant_id AND (:before IS NULL OR credits.id < :before)
              ORDER BY credits.id DESC LIMIT :limit"""
    chosen = {"tenant_id": get_tenant(store, tenant).id, "before": before_id, "limit": limit}
    return dated_rows(store, CreditEntry, sql, chosen)


def owed_arrears(store: Store, tenant: str) -> list[Arrear]:
    """Oldest first."""
    sql = "SELECT * FROM arrears WHERE tenant_id = ? AND state = 'owed' ORDER BY id"
    return dated_rows(store, Arrear, sql, [get_tenant(store, tenant).id])


def entry_by_reference(store: Store, reference: str | None) -> CreditEntry | None:
    return dated_row(store, CreditEntry, f"{_SELECT} WHERE reference = ?", [reference])


def booking_day(store: Store, act: Act) -> str:
    """Never in a closed month, even if the clock has stepped back."""
    return max(day_of(act.at), open_from(store))


def receipt(entry: CreditEntry, tenant: Tenant, *, repeated: bool) -> Receipt:
    return Receipt(
        **structs.asdict(entry),
        repeated=repeated,
        currency=tenant.currency,
        balance_nano=tenant.balance_nano,
        arrears_nano=tenant.arrears_nano,
    )


def book(store: Store, act: Act, tenant: Tenant, draft: Draft) -> Receipt:
    """Credit pays arrears first: the entry's own charge, then the oldest.

    Call it in the transaction that read `tenant`.
    """
    _refuse_overflow(store, tenant, draft.amount_nano)
    entry_id = store.insert(
        "credits",
        tenant_id=tenant.id,
        at=act.at,
        day=booking_day(store, act),
        operator=act.operator,
        **structs.asdict(draft),
    )
    payment = max(0, min(draft.amount_nano, tenant.arrears_nano))
    if payment:
        paying = {"tenant_id": tenant.id, "payment": payment, "first": draft.charge}
        store.execute(_PAY_ARREARS, paying)
    after = move_account(store, tenant, draft.amount_nano - payment, -payment)
    details = {name: value for name, value in structs.asdict(draft).items() if value is not None}
    action = f"credit.{draft.kind}"
    audit_account(store, act, action, tenant, after, {"entry": entry_id, **details})
    [entry] = dated_rows(store, CreditEntry, f"{_SELECT} WHERE credits.id = ?", [entry_id])
    return receipt(entry, after, repeated=False)


def move_account(store: Store, tenant: Tenant, balance_by: int, arrears_by: int) -> Tenant:
    store.execute(
        """UPDATE accounts SET balance_nano = balance_nano + ?, arrears_nano = arrears_nano + ?
           WHERE tenant_id = ?""",
        [balance_by, arrears_by, tenant.id],
    )
    return get_tenant(store, tenant.name)


def audit_account(
    store: Store, act: Act, action: str, before: Tenant, after: Tenant, details: dict[str, object]
) -> None:
    old, new = (
        {"balance_nano": side.balance_nano, "arrears_nano": side.arrears_nano}
        for side in (before, after)
    )
    audit.record(store, act, action, before.subject, old, new | details)


def _refuse_overflow(store: Store, tenant: Tenant, amount: int) -> None:
    sql = "SELECT sum(amount_nano) FROM credits WHERE tenant_id = ? AND amount_nano > 0"
    if amount > 0 and (store.value(sql, [tenant.id]) or 0) + amount > LIFETIME_CREDIT:
        raise Conflict(
            f"Tenant '{tenant.name}' would have been credited over {LIFETIME_CREDIT // NANO:,} "
            "in all, which is the most that its books hold. Check the amount, or open a new tenant."
        )

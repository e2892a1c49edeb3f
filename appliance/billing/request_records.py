"""All that the books know of one request, to answer a dispute with."""

from datetime import datetime

from msgspec import Struct, convert

from appliance.analytics.archive import settled_table
from appliance.billing.credit_entries import CreditEntry
from appliance.billing.discounts import split_price_id
from appliance.errors import NotFound
from appliance.protocol.responses.ids import response_address
from appliance.store.database import Store
from appliance.tenants.checks import refuse_secret
from appliance.tenants.dated_rows import dated_row, dated_rows


class PriceOrigin(Struct, frozen=True, kw_only=True):
    # `list`, `tier` or `tenant`.
    audience: str
    effective_at: datetime
    proposed_by: str
    approved_by: str | None


class RequestRecord(Struct, frozen=True, kw_only=True):
    """A running request has its hold and its last checkpoint, and no cost yet."""

    id: str
    running: bool
    tenant: str
    key_id: str
    key_name: str | None
    tier: str
    model: str
    pool: str | None
    engine_id: int | None
    endpoint: str
    streamed: bool
    admitted_at: datetime
    settled_at: datetime | None = None
    day: str
    month_closed: bool
    currency: str
    price_id: int
    price: PriceOrigin | None
    # Set for a line of a batch, whose rates below have the discount taken off.
    batch_id: str | None = None
    batch_discount_percent: int | None = None
    input_nano: int
    cached_nano: int
    output_nano: int
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int
    estimated: bool | None = None
    hold_nano: int = 0
    cost_nano: int | None = None
    outcome: str | None = None
    status: int | None = None
    error_code: str | None = None
    finish_reason: str | None = None
    queue_us: int | None
    first_token_us: int | None = None
    duration_us: int | None = None
    # What the balance did not cover, and how much of that is still owed.
    arrears_nano: int
    owed_nano: int
    # Its refunds and write-offs.
    credits: list[CreditEntry]


_SELECT = """
    SELECT r.*, t.name AS tenant, k.name AS key_name, p.name AS pool, currency,
        r.day < open_from AS month_closed,
        coalesce(a.amount_nano, 0) AS arrears_nano, coalesce(a.owed_nano, 0) AS owed_nano
    FROM {table} r, box JOIN tenants t ON t.id = r.tenant_id
    LEFT JOIN keys k ON k.id = key_id LEFT JOIN pools p ON p.id = pool_id
    LEFT JOIN arrears a ON a.tenant_id = r.tenant_id AND a.charge = r.id
    WHERE r.id = ?"""
_PRICE = """
    SELECT *, iif(tenant_id IS NOT NULL, 'tenant', iif(tier IS NULL, 'list', 'tier')) AS audience
    FROM prices WHERE id = ?"""
_CREDITS = """
    SELECT c.*, name AS tenant FROM credits c JOIN tenants t ON t.id = tenant_id
    WHERE charge = ? ORDER BY c.id"""


def bare_request_id(given: str) -> str:
    """An answer's `id`, on every route, holds the id of its request."""
    typed = given.strip().lower()
    if address := response_address(typed):
        return address.request_id
    return typed.removeprefix("chatcmpl-").removeprefix("cmpl-").removeprefix("msg_")


def request_record(store: Store, given_id: str) -> RequestRecord:
    refuse_secret("request id", given_id)
    request_id = bare_request_id(given_id)
    with store.read():
        for table in (settled_table(store, request_id), "open_requests"):
            if row := dated_row(store, dict, _SELECT.format(table=table), [request_id]):
                row["running"] = table == "open_requests"
                row["price_id"], row["batch_discount_percent"] = split_price_id(row["price_id"])
                row["price"] = dated_row(store, dict, _PRICE, [row["price_id"]])
                row["credits"] = dated_rows(store, dict, _CREDITS, [request_id])
                return convert(row, RequestRecord, strict=False)
    raise NotFound(
        f"There is no request '{given_id}'. Give its answer's id or X-Request-Id. "
        "A request that was refused at the door has no record, and cost nothing."
    )

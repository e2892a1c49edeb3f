"""Requests that are admitted and not yet settled, and an operator's way to end one."""

from datetime import datetime

from msgspec import Struct

from appliance.billing.request_records import bare_request_id
from appliance.errors import Conflict, NotFound
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.checks import refuse_secret
from appliance.tenants.dated_rows import dated_row, dated_rows
from appliance.tenants.tenants import get_tenant


class RunningRequest(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    key_id: str
    model: str
    pool: str | None
    # None while it waits in the queue.
    engine_id: int | None
    endpoint: str
    batch_id: str | None
    admitted_at: datetime
    prompt_tokens: int
    # At its last checkpoint.
    completion_tokens: int
    hold_nano: int
    # An operator has cancelled it, and the gateway has yet to settle it.
    cancelled: bool


_SELECT = """
    SELECT r.id, t.name AS tenant, key_id, r.model, p.name AS pool, engine_id, endpoint, batch_id,
        admitted_at, coalesce(prompt_tokens, counted_prompt_tokens) AS prompt_tokens,
        completion_tokens, hold_nano, cancelled
    FROM open_requests r JOIN tenants t ON t.id = r.tenant_id LEFT JOIN pools p ON p.id = pool_id"""


def list_running(store: Store, tenant: str | None, limit: int) -> list[RunningRequest]:
    """Oldest first."""
    tenant_id = None if tenant is None else get_tenant(store, tenant).id
    sql = f"{_SELECT} WHERE t.id = coalesce(?, t.id) ORDER BY admitted_at LIMIT ?"
    return dated_rows(store, RunningRequest, sql, [tenant_id, limit])


def cancel_request(store: Store, act: Act, given_id: str) -> RunningRequest:
    """The gateway ends it with `request_cancelled`. Cancelling twice does nothing more."""
    refuse_secret("request id", given_id)
    with store.write():
        request = _running(store, bare_request_id(given_id))
        if not request.cancelled:
            store.execute("UPDATE open_requests SET cancelled = 1 WHERE id = ?", [request.id])
            change = {"tenant": request.tenant, "cancelled": True}
            audit.record(store, act, "request.cancel", f"request {request.id}", None, change)
        return _running(store, request.id)


def _running(store: Store, request_id: str) -> RunningRequest:
    if request := dated_row(store, RunningRequest, f"{_SELECT} WHERE r.id = ?", [request_id]):
        return request
    if store.value("SELECT 1 FROM requests WHERE id = ?", [request_id]):
        raise Conflict(
            f"Request {request_id} has ended already. See `tokenbooth explain {request_id}`."
        )
    raise NotFound(f"No request '{request_id}' is running. See `tokenbooth request list`.")

"""What an operator sees of batches, which is no content, and how one is cancelled."""

from datetime import datetime

from msgspec import Struct

from appliance.batches.records import CANCELLED, begin_cancelling, find_batch
from appliance.errors import Conflict, NotFound
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.checks import refuse_secret
from appliance.tenants.dated_rows import dated_rows
from appliance.tenants.tenants import get_tenant

_BY_PROVIDER = CANCELLED._replace(message="The provider cancelled the batch.")
_SELECT = """
    SELECT b.*, t.name AS tenant, currency FROM batches b, box JOIN tenants t ON t.id = tenant_id"""


class BatchSummary(Struct, frozen=True, kw_only=True):
    id: str
    tenant: str
    key_id: str
    endpoint: str
    model: str | None
    status: str
    stop_code: str | None
    # 0 until its file has been checked.
    total: int
    completed: int
    failed: int
    prompt_tokens: int
    completion_tokens: int
    cost_nano: int
    currency: str
    created_at: datetime
    expires_at: datetime
    ended_at: datetime | None


def summaries(store: Store, tenant: str | None, unfinished: bool, limit: int) -> list[BatchSummary]:
    """Newest first."""
    return dated_rows(
        store,
        BatchSummary,
        f"""{_SELECT} WHERE tenant_id = coalesce(?, tenant_id) AND (ended_at IS NULL OR NOT ?)
            ORDER BY seq DESC LIMIT ?""",
        [None if tenant is None else get_tenant(store, tenant).id, unfinished, limit],
    )


def cancel(store: Store, act: audit.Act, batch_id: str) -> BatchSummary:
    refuse_secret("batch id", batch_id)
    with store.write():
        if (batch := find_batch(store, batch_id)) is None:
            raise NotFound(f"There is no batch '{batch_id}'. See `tokenbooth batch list`.")
        if not begin_cancelling(store, batch, _BY_PROVIDER, act.at):
            raise Conflict(f"Batch {batch_id} is {batch.status}, so there is nothing to cancel.")
        [after] = dated_rows(store, BatchSummary, f"{_SELECT} WHERE b.id = ?", [batch_id])
        states = ({"id": batch_id, "status": status} for status in (batch.status, after.status))
        audit.record(store, act, "batch.cancel", f"tenant {after.tenant}", *states)
        return after

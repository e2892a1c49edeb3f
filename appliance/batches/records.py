"""The rows of batches, as tenants make, read and cancel them."""

import secrets
from typing import NamedTuple

from msgspec import Struct

from appliance import clock
from appliance.batches.files import Page, count_results, get_file, over_quota, used_bytes
from appliance.batches.tuning import BatchSettings
from appliance.clock import Micros
from appliance.protocol.errors import api_error, quoted
from appliance.store.database import Store

WINDOW = clock.DAY

# A row holds metadata and errors, which no quota counts. A few at a time keep the write short.
_FORGET_OLDEST = """
    DELETE FROM batches WHERE seq IN (
        SELECT seq FROM batches WHERE tenant_id = :tenant AND ended_at IS NOT NULL AND seq <= (
            SELECT seq FROM batches WHERE tenant_id = :tenant ORDER BY seq DESC LIMIT 1 OFFSET :most
        ) ORDER BY seq LIMIT 10
    )"""


class Stop(NamedTuple):
    """Why a batch ends before each of its lines has had its turn."""

    code: str
    message: str


EXPIRED = Stop("batch_expired", "The batch did not finish within its 24 hours.")
CANCELLED = Stop("batch_cancelled", "The batch was cancelled.")


class Progress(Struct, kw_only=True):
    completed: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cost_nano: int = 0
    answer_bytes: int = 0


class Batch(Progress, kw_only=True):
    id: str
    tenant_id: int
    key_id: str
    endpoint: str
    model: str | None
    input_file_id: str
    output_file_id: str | None
    error_file_id: str | None
    output_seconds: int | None
    status: str
    stop_code: str | None
    stop_message: str | None
    sealed_metadata: bytes | None
    sealed_errors: bytes | None
    total: int
    created_at: Micros
    expires_at: Micros
    in_progress_at: Micros | None
    finalizing_at: Micros | None
    cancelling_at: Micros | None
    ended_at: Micros | None

    @property
    def stop(self) -> Stop | None:
        return Stop(self.stop_code, self.stop_message or "") if self.stop_code else None


class NewBatch(Struct, frozen=True, kw_only=True):
    id: str
    tenant_id: int
    key_id: str
    endpoint: str
    input_file_id: str
    output_seconds: int | None
    sealed_metadata: bytes | None


def new_batch_id() -> str:
    return f"batch_{secrets.token_hex(12)}"


def result_file_ids(batch_id: str) -> tuple[str, str]:
    """Of its output and its errors. They are fixed, so an ending can be done again."""
    token = batch_id.removeprefix("batch_")
    return f"file-{token}-output", f"file-{token}-errors"


def add_batch(store: Store, rules: BatchSettings, new: NewBatch, now: Micros) -> Batch:
    if get_file(store, new.tenant_id, new.input_file_id, now).purpose != "batch":
        message = "'input_file_id' must name a file that was uploaded with the purpose 'batch'."
        raise api_error("invalid_value", message, "input_file_id")
    unfinished = "SELECT count(*) FROM batches WHERE ended_at IS NULL AND tenant_id = ?"
    if store.value(unfinished, [new.tenant_id]) >= rules.max_unfinished:
        message = (
            f"This account may have {rules.max_unfinished} unfinished batches. "
            "Wait for one to end, or cancel one."
        )
        raise api_error("wrong_state", message)
    if used_bytes(store, new.tenant_id, now) >= rules.quota_bytes:
        raise over_quota(rules)
    # An output and an error file for each file that may be uploaded.
    if count_results(store, new.tenant_id, now) >= (most := 2 * rules.max_files):
        message = f"This account may keep {most:,} result files. Delete some."
        raise api_error("storage_quota_exceeded", message)
    columns = {name: getattr(new, name) for name in new.__struct_fields__}
    store.insert("batches", created_at=now, expires_at=now + WINDOW, **columns)
    store.execute(_FORGET_OLDEST, {"tenant": new.tenant_id, "most": rules.max_records})
    return get_batch(store, new.tenant_id, new.id)


def find_batch(store: Store, batch_id: str) -> Batch | None:
    return store.row(Batch, "SELECT * FROM batches WHERE id = ?", [batch_id])


def get_batch(store: Store, tenant_id: int, batch_id: str) -> Batch:
    if (batch := find_batch(store, batch_id)) is None or batch.tenant_id != tenant_id:
        raise api_error("not_found", f"There is no batch {quoted(batch_id)}.")
    return batch


def list_batches(store: Store, tenant_id: int, page: Page) -> list[Batch]:
    clause = page.clause(store, "batches", tenant_id)
    return store.rows(Batch, f"SELECT * FROM batches WHERE tenant_id = ? {clause}", [tenant_id])


def begin_cancelling(store: Store, batch: Batch, stop: Stop, now: Micros) -> bool:
    """False when it is too late. Cancelling twice is no fault."""
    if batch.status in ("validating", "in_progress"):
        changes = {"cancelling_at": now, "stop_code": stop.code, "stop_message": stop.message}
        store.update("batches", batch.id, status="cancelling", **changes)
        return True
    return batch.cancelling_at is not None


def cancel_batch(store: Store, tenant_id: int, batch_id: str, now: Micros) -> Batch:
    batch = get_batch(store, tenant_id, batch_id)
    if not begin_cancelling(store, batch, CANCELLED, now):
        raise api_error("wrong_state", f"This batch is {batch.status}, so it cannot be cancelled.")
    return get_batch(store, tenant_id, batch_id)

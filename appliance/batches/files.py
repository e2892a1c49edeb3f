"""The rows of tenants' files, and their quota. Another tenant's file does not exist."""

import secrets
import shutil
from pathlib import Path

from msgspec import Struct

from appliance import clock
from appliance.batches.tuning import BatchSettings
from appliance.clock import Micros
from appliance.protocol.errors import ApiError, api_error, quoted
from appliance.store.database import Store

# Past its own deadline, an upload is taken to have died with its worker.
_UPLOAD_GRACE = clock.MINUTE
_CURSOR_KEPT = 60 * clock.MINUTE

_COUNTED = "tenant_id = :tenant AND state != 'deleted' AND expires_at > :now"
_VISIBLE = "tenant_id = :tenant AND state = 'stored' AND expires_at > :now"
_USED = f"""
    SELECT (SELECT coalesce(sum(bytes), 0) FROM files WHERE {_COUNTED})
         + (SELECT coalesce(sum(answer_bytes), 0) FROM batches
            WHERE ended_at IS NULL AND tenant_id = :tenant)"""


class File(Struct, frozen=True, kw_only=True):
    id: str
    purpose: str
    sealed_name: bytes | None
    bytes: int
    created_at: Micros
    expires_at: Micros


class Page(Struct, frozen=True, kw_only=True):
    limit: int
    after: str | None = None
    oldest_first: bool = False

    def clause(self, store: Store, table: str, tenant_id: int) -> str:
        """What follows a query's conditions. It asks for one row more than the page holds."""
        sign, order = (">", "ASC") if self.oldest_first else ("<", "DESC")
        past = ""
        if self.after is not None:
            cursor = f"SELECT seq FROM {table} WHERE id = ? AND tenant_id = ?"
            if (seq := store.value(cursor, [self.after, tenant_id])) is None:
                raise api_error("invalid_value", "'after' must be an id from this list.", "after")
            past = f"AND seq {sign} {seq:d}"
        return f"{past} ORDER BY seq {order} LIMIT {self.limit + 1:d}"


def used_bytes(store: Store, tenant_id: int, now: Micros) -> int:
    return int(store.value(_USED, {"tenant": tenant_id, "now": now}))


def count_results(store: Store, tenant_id: int, now: Micros) -> int:
    results = f"SELECT count(*) FROM files WHERE {_COUNTED} AND purpose != 'batch'"
    return int(store.value(results, {"tenant": tenant_id, "now": now}))


def disk_has_room(folder: Path, rules: BatchSettings, wanted: int = 0) -> bool:
    return shutil.disk_usage(folder).free - wanted >= rules.min_free_bytes


def over_quota(rules: BatchSettings) -> ApiError:
    message = (
        f"This account may store {rules.quota_bytes:,} bytes of files and answers, "
        "and that is used up. Delete files that you no longer need."
    )
    return api_error("storage_quota_exceeded", message)


def expiry(rules: BatchSettings, now: Micros, seconds: int | None) -> Micros:
    longest = round(rules.keep_days * clock.DAY)
    return now + (longest if seconds is None else min(longest, seconds * clock.SECOND))


def begin_upload(
    store: Store, rules: BatchSettings, tenant_id: int, most_bytes: int, now: Micros
) -> tuple[str, int]:
    """Reserves what it can of `most_bytes`, so that uploads at once cannot pass the quota."""
    about = {"tenant": tenant_id, "now": now}
    if store.value(f"SELECT count(*) FROM files WHERE {_COUNTED}", about) >= rules.max_files:
        message = f"This account may keep {rules.max_files:,} files. Delete some."
        raise api_error("storage_quota_exceeded", message)
    if (room := rules.quota_bytes - used_bytes(store, tenant_id, now)) <= 0:
        raise over_quota(rules)
    file_id, reserved = f"file-{secrets.token_hex(12)}", min(most_bytes, room)
    store.insert(
        "files",
        id=file_id,
        tenant_id=tenant_id,
        state="uploading",
        purpose="batch",
        bytes=reserved,
        created_at=now,
        expires_at=now + round(rules.upload_seconds * clock.SECOND) + _UPLOAD_GRACE,
    )
    return file_id, reserved


def keep_file(store: Store, tenant_id: int, file: File) -> None:
    store.execute("DELETE FROM files WHERE id = ?", [file.id])
    columns = {name: getattr(file, name) for name in file.__struct_fields__}
    store.insert("files", tenant_id=tenant_id, state="stored", **columns)


def abandon_upload(store: Store, file_id: str) -> None:
    store.execute("DELETE FROM files WHERE id = ?", [file_id])


def get_file(store: Store, tenant_id: int, file_id: str, now: Micros) -> File:
    about = {"tenant": tenant_id, "now": now, "id": file_id}
    if file := store.row(File, f"SELECT * FROM files WHERE id = :id AND {_VISIBLE}", about):
        return file
    message = f"There is no file {quoted(file_id)}. It may have expired or been deleted."
    raise api_error("not_found", message)


def list_files(
    store: Store, tenant_id: int, purpose: str | None, page: Page, now: Micros
) -> list[File]:
    return store.rows(
        File,
        f"""SELECT * FROM files WHERE {_VISIBLE} AND purpose = coalesce(:purpose, purpose)
            {page.clause(store, "files", tenant_id)}""",
        {"tenant": tenant_id, "now": now, "purpose": purpose},
    )


def delete_file(store: Store, tenant_id: int, file_id: str, now: Micros) -> None:
    get_file(store, tenant_id, file_id, now)
    reader = "SELECT id FROM batches WHERE ended_at IS NULL AND tenant_id = ? AND input_file_id = ?"
    if batch_id := store.value(reader, [tenant_id, file_id]):
        message = f"Batch {batch_id} is reading this file. Cancel it, or wait until it has ended."
        raise api_error("wrong_state", message)
    store.update("files", file_id, state="deleted", sealed_name=None, expires_at=now + _CURSOR_KEPT)

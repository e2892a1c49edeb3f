"""Removes what has expired, and whatever lies in the folder with no row to answer for it."""

import shutil
from pathlib import Path

from appliance import clock
from appliance.batches.records import result_file_ids
from appliance.batches.tuning import BatchSettings
from appliance.clock import Micros
from appliance.store.database import Store

_ROWS_A_WRITE = 200
_CLOSED = "tenant_id IN (SELECT id FROM tenants WHERE state = 'closed')"
_UNFINISHED = "FROM batches WHERE ended_at IS NULL"
_DUE = {
    "files": f"""(expires_at <= :now OR {_CLOSED})
                 AND id NOT IN (SELECT input_file_id {_UNFINISHED})""",
    "batches": f"ended_at <= :oldest OR (ended_at IS NOT NULL AND {_CLOSED})",
    "file_keys": f"{_CLOSED} AND tenant_id NOT IN (SELECT tenant_id {_UNFINISHED})",
}
_RESTORED = "The provider restored this server from a backup, which holds no files."


def tidy(store: Store, folder: Path, rules: BatchSettings, now: Micros) -> None:
    times = {"now": now, "oldest": now - round(rules.keep_days * clock.DAY)}
    for table, due in _DUE.items():
        key = "tenant_id" if table == "file_keys" else "seq"
        some = f"SELECT {key} FROM {table} WHERE {due} LIMIT {_ROWS_A_WRITE}"
        while store.value(some, times) is not None:
            with store.write():
                store.execute(f"DELETE FROM {table} WHERE {key} IN ({some})", times)
    # Listed first: a row is always written before its file is.
    found = [*folder.glob("file-*"), *folder.glob("batch_*")]
    with store.read():
        kept = {name for (name,) in store.execute("SELECT id FROM files WHERE state != 'deleted'")}
        for (batch_id,) in store.execute(f"SELECT id {_UNFINISHED}"):
            kept |= {batch_id, *result_file_ids(batch_id)}
    for path in found:
        if path.name in kept:
            continue
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def forget_after_restore(store: Store, now: Micros) -> None:
    """A restored ledger knows nothing of later lines, so no batch may go on under it."""
    if not store.value("SELECT 1 FROM sqlite_master WHERE name = 'batches'"):
        return
    store.execute("DELETE FROM files")
    store.execute("DELETE FROM file_keys")
    store.execute(
        """UPDATE batches SET output_file_id = NULL, error_file_id = NULL,
               sealed_metadata = NULL, sealed_errors = NULL"""
    )
    store.execute(
        """UPDATE batches SET status = 'failed', ended_at = ?, stop_code = 'server_restored',
               stop_message = ? WHERE ended_at IS NULL""",
        [now, _RESTORED],
    )

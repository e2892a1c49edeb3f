"""Tenants' batches."""

from appliance.batches.oversight import BatchSummary
from appliance.client.connection import Connection, segment


def list_batches(
    connection: Connection, tenant: str | None = None, *, unfinished: bool = False, limit: int = 100
) -> list[BatchSummary]:
    return connection.get(
        "/batches", list[BatchSummary], tenant=tenant, unfinished=unfinished, limit=limit
    )


def cancel_batch(connection: Connection, batch_id: str) -> BatchSummary:
    return connection.post(f"/batches/{segment(batch_id)}/cancel", BatchSummary)

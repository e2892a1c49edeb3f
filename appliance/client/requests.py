"""Running requests."""

from appliance.billing.running import RunningRequest
from appliance.client.connection import Connection, segment


def list_running(
    box: Connection, tenant: str | None = None, limit: int = 100
) -> list[RunningRequest]:
    """Oldest first."""
    return box.get("/requests", list[RunningRequest], tenant=tenant, limit=limit)


def cancel_request(box: Connection, request_id: str) -> RunningRequest:
    return box.post(f"/requests/{segment(request_id)}/cancel", RunningRequest)

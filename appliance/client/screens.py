"""One snapshot for each of the operator's screens."""

from appliance.client.connection import Connection
from appliance.observe.screens.shapes import (
    GpusSnapshot,
    OverviewSnapshot,
    PoolsSnapshot,
    Snapshot,
    TenantsSnapshot,
)


def pulse(box: Connection) -> Snapshot:
    return box.get("/screens/pulse", Snapshot)


def overview(box: Connection) -> OverviewSnapshot:
    return box.get("/screens/overview", OverviewSnapshot)


def pools(box: Connection, pool: str | None = None) -> PoolsSnapshot:
    """With the detail of that pool, or else of the first."""
    return box.get("/screens/pools", PoolsSnapshot, pool=pool)


def tenants(box: Connection, tenant: str | None = None) -> TenantsSnapshot:
    """With the detail of that tenant."""
    return box.get("/screens/tenants", TenantsSnapshot, tenant=tenant)


def gpus(box: Connection) -> GpusSnapshot:
    return box.get("/screens/gpus", GpusSnapshot)

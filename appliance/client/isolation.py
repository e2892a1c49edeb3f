"""The canary's findings, the rotation of salts, and the measurement behind `prove`."""

from appliance.client.connection import Connection
from appliance.isolation.health import Health
from appliance.isolation.rotation import Rotation, RotationOrder
from appliance.isolation.runs import Order, Run


def show_health(box: Connection) -> Health:
    return box.get("/isolation", Health)


def rotate_salt(box: Connection, *, tenant: str | None = None, key: str | None = None) -> Rotation:
    """Of every group of a tenant, or of the group that the key with this id uses."""
    return box.post("/isolation/rotations", Rotation, RotationOrder(tenant=tenant, key=key))


def start_measurement(box: Connection, order: Order) -> Run:
    return box.post("/isolation/measurements", Run, order)


def show_measurement(box: Connection, run_id: int) -> Run:
    return box.get(f"/isolation/measurements/{run_id}", Run)


def cancel_measurement(box: Connection, run_id: int) -> None:
    box.post(f"/isolation/measurements/{run_id}/cancel", object)

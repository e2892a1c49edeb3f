"""The one view of a pool's load that shedding and the autoscaler share."""

from msgspec import Struct


class PoolLoad(Struct, frozen=True, kw_only=True):
    # Requests dispatched and not finished, and those in the gateway's queue.
    running: int
    waiting: int
    # Of the ready engines.
    slots: int
    # Totals since the desk started. Arrivals include those that were then shed.
    arrivals: int
    shed: int
    # How long a request has lately kept its slot. None until one has finished.
    service_seconds: float | None
    # The mean over ready engines, from 0 to 1. None when no reading is fresh.
    kv_use: float | None
    # Lines of batches. They are in none of the figures above.
    batch_running: int = 0
    batch_waiting: int = 0
    # Whether the engines' own figures may include such lines.
    batch_in_readings: bool = False

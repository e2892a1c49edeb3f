"""The `[alerts]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(gt=0, le=86_400)]


class AlertSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # A burn alert needs this many requests in its long window, and this many bad ones.
    fewest_requests: Annotated[int, Meta(ge=1)] = 20
    fewest_bad: Annotated[int, Meta(ge=1)] = 5
    # How long a trouble must have been gone before its alert resolves.
    resolve_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 60.0
    # In a pool, and in each of ten minutes.
    preemptions_per_minute: Annotated[float, Meta(gt=0)] = 3.0
    settlement_lag_seconds: Seconds = 300.0
    disk_free_percent: Annotated[float, Meta(ge=0, le=100)] = 10.0
    # How long the store must refuse writes.
    degraded_seconds: Seconds = 10.0
    heartbeat_seconds: Seconds = 60.0
    # Where your copy of the runbooks is. Empty: the file that ships with Tokenbooth.
    runbook_url: str = ""

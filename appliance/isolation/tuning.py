"""The `[isolation]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct


class IsolationSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # From the start of one check of an engine to the start of the next.
    canary_seconds: Annotated[float, Meta(ge=0.1, le=86_400)] = 60.0
    # An engine that has passed no canary for this long is stale. At least two periods are allowed.
    canary_stale_seconds: Annotated[float, Meta(ge=1, le=864_000)] = 300.0
    # For each tenant. One more is refused, and raises an alert.
    rotations_per_hour: Annotated[int, Meta(gt=0, le=10_000)] = 10

    @property
    def stale_after_seconds(self) -> float:
        return max(self.canary_stale_seconds, 2 * self.canary_seconds)

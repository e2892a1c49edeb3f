"""The `[slo]` section of the settings. The objectives themselves are set with `slo set`."""

from typing import Annotated

from msgspec import Meta, Struct


class SloSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Of attainment and the error budget.
    period_days: Annotated[int, Meta(ge=1, le=90)] = 28
    # For drills: every window and wait of the alerts is divided by it. All output says so.
    speed_up: Annotated[float, Meta(ge=1, le=720)] = 1.0

"""The `[usage]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct


class UsageSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # Whole days, besides today, that a request's row stays in the store.
    store_days: Annotated[int, Meta(ge=1, le=10_000)] = 3
    # The same for the usage folder. 0 is for ever.
    history_days: Annotated[int, Meta(ge=0, le=10_000)] = 0
    # Bounds on each query that comes through the admin API, and on how many run at once.
    query_seconds: Annotated[float, Meta(gt=0, le=3600)] = 30.0
    query_memory_mib: Annotated[int, Meta(ge=64, le=2**20)] = 1024
    query_threads: Annotated[int, Meta(ge=1, le=256)] = 2
    query_result_mib: Annotated[int, Meta(ge=1, le=1024)] = 32
    queries_at_once: Annotated[int, Meta(ge=1, le=64)] = 2

    def __post_init__(self) -> None:
        if 0 < self.history_days < self.store_days:
            raise ValueError("history_days must be 0, for ever, or at least store_days")

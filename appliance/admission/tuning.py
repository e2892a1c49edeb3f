"""The `[queue]` section of the settings."""

from typing import Annotated

from msgspec import Meta, Struct

Seconds = Annotated[float, Meta(gt=0)]


class QueueSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    # The longest that a request may wait for a slot.
    wait_seconds: Seconds = 30.0
    # The most requests that may wait in one pool. Shadow copies have as many places again.
    max_waiting: Annotated[int, Meta(gt=0)] = 4096
    # A queue that has not emptied for this long is an overload, and no longer a burst.
    burst_seconds: Seconds = 5.0
    # In an overload that the pool cannot grow out of, the queue is kept about this short.
    overload_wait_seconds: Seconds = 0.5
    # An engine gets no more work while its KV cache is fuller than this.
    kv_limit: Annotated[float, Meta(gt=0, le=1)] = 0.9
    # Routing passes over an engine whose load is more than this many times the mean.
    load_bound: Annotated[float, Meta(ge=1)] = 1.5
    # How fast an engine that serves live work is given the prompts of batches.
    batch_prompt_tokens_per_second: Annotated[int, Meta(gt=0)] = 4000
    # Retries that reach an engine, as a share of first attempts.
    retry_share: Annotated[float, Meta(ge=0, le=1)] = 0.1
    # How long a request that kills engines is refused.
    quarantine_seconds: Seconds = 3600.0

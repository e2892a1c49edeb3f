"""Keeps Python's cycle collector from pausing every stream."""

import gc

_ALLOCATIONS_BETWEEN_RUNS = 20_000


def calm_collector() -> None:
    """Call it once started: what is loaded by then lives for good, and need never be walked."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_RUNS)

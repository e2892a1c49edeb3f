"""Returns the memory that a long-lived process has freed to the system."""

import asyncio
import ctypes
import gc

_M_ARENA_MAX = -8


def use_one_heap() -> None:
    """Before any thread starts. glibc would give each its own, whose end it does not trim."""
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_M_ARENA_MAX, 1)


async def keep_giving_back(every_seconds: float = 20.0) -> None:
    """glibc keeps what has been freed: a past rollout's tokenizer, or a pruning's rows."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    while True:
        await asyncio.sleep(every_seconds)
        # Libraries leave cycles too slowly to set the collector off within the hour. Only the
        # young are walked, since all of 10,000 streams would take long.
        gc.collect(1)
        if trim is not None:
            await asyncio.to_thread(trim, ctypes.c_size_t(0))

"""A process's memory: collected without pausing every stream, and given back once it is free."""

import asyncio
import ctypes
import gc

_ALLOCATIONS_BETWEEN_RUNS = 20_000


def calm_collector() -> None:
    """Call it once started: what is loaded by then lives for good, and need never be walked."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_BETWEEN_RUNS)


async def keep_giving_back(every_seconds: float = 20.0) -> None:
    """glibc keeps what each thread has freed, such as the tokenizer of every past rollout."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        while True:
            await asyncio.sleep(every_seconds)
            await asyncio.to_thread(trim, ctypes.c_size_t(0))

"""A connection that a loop keeps open, on a thread of its own.

Opening the store parses its whole schema, which would be most of what a quick round costs.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.store.database import Store, store_faults

Result = TypeVar("Result")


class KeptStore:
    def __init__(self, home: Home, name: str) -> None:
        self._home = home
        self._thread = ThreadPoolExecutor(1, name)
        self._store: Store | None = None

    async def run(self, work: Callable[[Store], Result]) -> Result:
        return await asyncio.wrap_future(self._thread.submit(self._run, work))

    def _run(self, work: Callable[[Store], Result]) -> Result:
        if self._store is None:
            if not self._home.store.exists():
                raise StoreUnavailable("The store's file has gone; restore a backup.")
            self._store = Store(self._home.store)
            # No money is written here. Without the wait for the disk, the desk gets the write
            # lock back sooner, and a power cut only has a round done again.
            self._store.execute("PRAGMA synchronous = NORMAL")
        try:
            with store_faults():
                return work(self._store)
        except StoreUnavailable:
            self._store.close()
            self._store = None
            raise

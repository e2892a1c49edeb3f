"""Connections that stay open, each on a thread of its own.

Opening the store parses its whole schema, which would be most of what a quick round costs.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.store.database import Store, store_faults

Result = TypeVar("Result")


class KeptStore:
    def __init__(self, home: Home, name: str, *, threads: int = 1, synced: bool = False) -> None:
        """Unless `synced`, a commit does not wait for the disk: the desk gets the write lock back
        sooner, and a power cut only has a round done again. Money must be synced."""
        self._home = home
        self._threads = ThreadPoolExecutor(threads, name)
        self._synced = synced
        self._own = threading.local()

    async def run(self, work: Callable[[Store], Result]) -> Result:
        return await asyncio.wrap_future(self._threads.submit(self._run, work))

    def _run(self, work: Callable[[Store], Result]) -> Result:
        store: Store | None = getattr(self._own, "store", None)
        try:
            if not self._home.store.exists():
                raise StoreUnavailable("The store's file has gone; restore a backup.")
            if store is None:
                store = self._own.store = Store(self._home.store)
                if not self._synced:
                    store.execute("PRAGMA synchronous = NORMAL")
            with store_faults():
                return work(store)
        except BaseException:
            # An abandoned cursor would otherwise pin this connection to an old moment.
            self._own.store = None
            if store is not None:
                store.close()
            raise

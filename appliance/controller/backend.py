"""Runs services on the store in threads, so that a locked store never stalls the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance.controller.kept_store import KeptStore
from appliance.errors import StoreUnavailable
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.desks import is_applied
from appliance.store.database import Store

Result = TypeVar("Result")

_LOCK_WAIT_SECONDS = 5.0
_APPLY_WAIT_SECONDS = 1.0


class Backend:
    def __init__(self, home: Home, settings: Settings) -> None:
        self.home = home
        self.settings = settings
        # Apart, so that writers who wait for the lock never hold up a reader.
        self._readers = KeptStore(home, "store-read", threads=4, synced=True)
        # One, so that admin calls never compete with each other for the lock that the desk needs.
        self._writer = ThreadPoolExecutor(1, "store-write")

    async def read(self, query: Callable[[Store], Result]) -> Result:
        def run(store: Store) -> Result:
            with store.read():
                return query(store)

        return await self._readers.run(run)

    async def write(self, change: Callable[[Store], Result]) -> tuple[Result, bool]:
        """One transaction. Also tells whether every live gateway has picked it up."""
        # From arrival, so that calls queued behind a locked store fail together and not in turn.
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS

        def run() -> tuple[Result, int | None]:
            wait = max(0.05, deadline - time.monotonic())
            with Store(self.home.store, wait=wait) as store, store.write():
                before = store.revision()
                result = change(store)
                after = store.revision()
            return result, (after if after > before else None)

        result, revision = await asyncio.wrap_future(self._writer.submit(run))
        return result, revision is None or await self._applied(revision)

    async def _applied(self, revision: int) -> bool:
        deadline = time.monotonic() + _APPLY_WAIT_SECONDS
        try:
            while not await self.read(lambda store: is_applied(store, self.home, revision)):
                if time.monotonic() > deadline:
                    return False
                await asyncio.sleep(0.02)
        except StoreUnavailable:
            # The change is committed, so its caller must not be told that it failed.
            return False
        return True

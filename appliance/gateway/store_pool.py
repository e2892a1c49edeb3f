"""How a worker reaches the store for tenants' own routes: in a few threads, never on its loop."""

import asyncio
import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from appliance.analytics.archive import load_reader
from appliance.errors import (
    Conflict,
    Forbidden,
    Invalid,
    NotFound,
    TokenboothError,
    Unavailable,
)
from appliance.gateway.turns import Turns
from appliance.host.home import Home
from appliance.observe.desks import is_applied
from appliance.protocol.errors import ApiError, Fault, api_error
from appliance.store.database import Store

Result = TypeVar("Result")

_READERS = 2
_CALL_SECONDS = 5.0
_QUERY_SECONDS = 2.0
_APPLY_SECONDS = 2.0
_STEPS_BETWEEN_CHECKS = 50_000

_CODES = {
    Invalid: "invalid_value",
    NotFound: "not_found",
    Forbidden: "key_not_allowed",
    Conflict: "too_many_keys",
}
_STORE_AWAY = Fault("store_unavailable", "Account data is unavailable for now. Try again.")
_BUSY = Fault("account_calls_limit", "This account has too many such calls open. Try again.")


class StorePool:
    def __init__(self, home: Home) -> None:
        self._home = home
        # Apart, so that a writer that waits for the lock never holds up a reader.
        self._readers = ThreadPoolExecutor(_READERS, "store-read")
        self._writer = ThreadPoolExecutor(1, "store-write")
        self._turns = Turns(_CALL_SECONDS, _BUSY)
        load_reader()

    async def read(self, tenant_id: int, query: Callable[[Store], Result]) -> Result:
        """`query` sees one moment of the store."""

        def on_snapshot(store: Store) -> Result:
            with store.read():
                return query(store)

        return await self._call(self._readers, tenant_id, on_snapshot)

    async def write(self, tenant_id: int, change: Callable[[Store], Result]) -> tuple[Result, bool]:
        """Also tells whether every desk has picked the change up, which it waits for."""

        def with_revision(store: Store) -> tuple[Result, int]:
            with store.write():
                return change(store), store.revision()

        result, revision = await self._call(self._writer, tenant_id, with_revision)
        return result, await self._applied(revision)

    async def _call(
        self, threads: ThreadPoolExecutor, tenant_id: int, work: Callable[[Store], Result]
    ) -> Result:
        deadline = time.monotonic() + _CALL_SECONDS
        async with self._turns.take(tenant_id) as worked:

            def timed(store: Store) -> Result:
                began = time.thread_time()
                try:
                    return work(store)
                finally:
                    worked.append(time.thread_time() - began)

            return await asyncio.wrap_future(threads.submit(self._run, timed, deadline))

    def _run(self, work: Callable[[Store], Result], deadline: float) -> Result:
        """A change is never abandoned once begun, so an error means that nothing was changed."""
        if (began := time.monotonic()) > deadline:
            raise ApiError(_STORE_AWAY)
        try:
            store = Store(self._home.store, wait=_QUERY_SECONDS / 2)
        except TokenboothError:
            raise ApiError(_STORE_AWAY) from None
        with store:
            store.connection.set_progress_handler(
                lambda: time.monotonic() > began + _QUERY_SECONDS, _STEPS_BETWEEN_CHECKS
            )
            try:
                return work(store)
            except (Invalid, NotFound, Forbidden, Conflict) as error:
                raise api_error(_CODES[type(error)], str(error)) from None
            except (Unavailable, sqlite3.OperationalError):
                raise ApiError(_STORE_AWAY) from None

    async def _applied(self, revision: int) -> bool:
        deadline = time.monotonic() + _APPLY_SECONDS

        def check() -> bool:
            return self._run(lambda store: is_applied(store, self._home, revision), deadline)

        try:
            while True:
                await asyncio.sleep(0.03)
                if await asyncio.wrap_future(self._readers.submit(check)):
                    return True
        except ApiError:
            # The change is committed, so its caller must not be told that it failed.
            return False

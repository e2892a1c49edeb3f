"""One batch's thread, which does all its work on disk, in order."""

import asyncio
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Self, TypeVar, TypeVarTuple

from appliance.store.database import Store

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_END = object()


class Scribe:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "batch")
        self._changes: list[Callable[[], None]] = []
        self._next_commit: asyncio.Future[None] | None = None
        self._last_commit: asyncio.Future[None] | None = None
        # Closed in the thread, after all else.
        self.resources = ExitStack()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        """Nothing is written after this, so another worker may take the batch up."""
        try:
            if self._last_commit is not None:
                await asyncio.wait([self._last_commit])
        finally:
            closed = self._thread.submit(self.resources.close)
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    async def call(self, work: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        return await asyncio.wrap_future(self._thread.submit(work, *arguments))

    async def work_through(self, steps: Iterator[Any]) -> None:
        """A step at a time, so that a stopping gateway need not wait for the rest."""
        if isinstance(steps, Generator):
            self.resources.callback(steps.close)
        while await self.call(lambda: next(steps, _END)) is not _END:
            pass

    async def commit(self, store: Store, change: Callable[[], None]) -> None:
        """Changes that gather during one commit share the next. After a failure, all fail."""
        self._changes.append(change)
        if self._next_commit is None:
            commit = asyncio.ensure_future(self._commit_after(self._last_commit, store))
            self._next_commit = self._last_commit = commit
        await asyncio.shield(self._next_commit)

    def raise_if_broken(self) -> None:
        if self._last_commit is not None and self._last_commit.done():
            self._last_commit.result()

    async def _commit_after(self, earlier: asyncio.Future[None] | None, store: Store) -> None:
        if earlier is not None:
            await earlier
        changes, self._changes, self._next_commit = self._changes, [], None

        def write() -> None:
            with store.write():
                for change in changes:
                    change()

        await self.call(write)

"""Takes one batch from wherever it stands to its end."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from appliance.batches.course import Course, end_unreadable
from appliance.batches.file_keys import find_key
from appliance.batches.records import Stop, find_batch
from appliance.batches.sealing import Unreadable
from appliance.errors import StoreUnavailable
from appliance.gateway.batches.feeder import Feeder
from appliance.gateway.batches.scribe import Scribe
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.dialects.openai import OpenAiDialect
from appliance.gateway.dialects.remembering import Memories
from appliance.gateway.dialects.responses import ResponsesDialect
from appliance.gateway.worker import Worker
from appliance.protocol.field_policy import Endpoint
from appliance.store.database import Store

ENDPOINTS = (*(endpoint.value for endpoint in Endpoint), ResponsesDialect.path)

_TURNED_OFF = Stop("batches_disabled", "The provider has turned batches off.")
_TICK_SECONDS = 0.5
# Lines that wait at the desk, ready for the next free slot, beyond one for each slot.
_LINES_IN_HAND = 16


class BatchRun:
    def __init__(self, worker: Worker, batch_id: str, most_open: Callable[[], int]) -> None:
        self._worker = worker
        self._batch_id = batch_id
        self._most_open = most_open
        self._rules = worker.settings.batches
        self._longest = worker.settings.gateway.max_body_bytes
        self._scribe = Scribe()

    async def run(self) -> None:
        async with self._scribe as scribe:
            store = await scribe.call(self._open_store)
            try:
                if course := await scribe.call(self._open, store):
                    await self._follow(course)
            except Unreadable:
                await scribe.call(end_unreadable, store, self._batch_id)

    def _open_store(self) -> Store:
        return self._scribe.resources.enter_context(Store(self._worker.home.store))

    def _open(self, store: Store) -> Course | None:
        batch = find_batch(store, self._batch_id)
        if batch is None or batch.ended_at is not None:
            return None
        if (key := find_key(store, self._worker.master_secret, batch.tenant_id)) is None:
            raise Unreadable
        course = Course(store, self._worker.home.batch_files, key, batch, self._rules)
        self._scribe.resources.enter_context(course.answers.store)
        return course

    async def _follow(self, course: Course) -> None:
        scribe = self._scribe
        if course.batch.in_progress_at is None:
            models = set(self._worker.catalog.offer.models)
            await scribe.work_through(course.check(self._longest, models))
        if not self._rules.enabled:
            await scribe.call(course.stop, _TURNED_OFF)
        await self._resolve_doubts(course)
        await scribe.call(course.publish)
        if course.batch.stop is None:
            await self._feed(course)
            await self._resolve_doubts(course)
        await scribe.work_through(course.end(self._longest))

    async def _resolve_doubts(self, course: Course) -> None:
        while not await self._scribe.call(course.resolve_doubts):  # noqa: ASYNC110
            await asyncio.sleep(_TICK_SECONDS)

    async def _feed(self, course: Course) -> None:
        batch = course.batch
        feeder = Feeder(self._worker, self._scribe, course.answers, batch, self._dialect(course))
        async with asyncio.TaskGroup() as group:
            steering = group.create_task(self._steer(course, feeder))
            await feeder.feed(course.lines_to_run(self._longest))
            steering.cancel()
        if feeder.stop is not None:
            await self._scribe.call(course.stop, feeder.stop)

    async def _steer(self, course: Course, feeder: Feeder) -> None:
        while True:
            with suppress(StoreUnavailable):
                disk_has_room = await self._scribe.call(course.publish)
                batch = course.batch
                feeder.allow(self._window(batch.model) if disk_has_room else 0)
                if batch.stop is not None:
                    # Out of room, what runs is still worth its money. Otherwise nobody waits.
                    feeder.wind_down(batch.stop, abort=batch.stop_code != "storage_quota_exceeded")
            await asyncio.sleep(_TICK_SECONDS)

    def _window(self, model: str | None) -> int:
        offer = self._worker.catalog.offer
        pools = [p for p in offer.whole.pools if model in (None, offer.versions[p.model_id].name)]
        slots = sum(engine.slots for pool in pools for engine in pool.engines)
        return min(slots + _LINES_IN_HAND, self._most_open())

    def _dialect(self, course: Course) -> Callable[[], Dialect]:
        if (endpoint := course.batch.endpoint) != ResponsesDialect.path:
            return partial(OpenAiDialect, Endpoint(endpoint))
        unused = Memories(self._worker.home.sockets, self._worker.settings.responses)
        return partial(ResponsesDialect, unused, self._longest)

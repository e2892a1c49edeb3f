"""Keeps each engine's adapters in step with the store, after every start and every change."""

import asyncio
import contextlib
import time
from typing import NoReturn

from msgspec import Struct, structs

from appliance import clock
from appliance.controller.backend import Backend
from appliance.errors import StoreUnavailable
from appliance.fleet.engine_client import EngineClient, NoAnswer
from appliance.observe import events
from appliance.registry.adapters import files
from appliance.registry.adapters.names import engine_name
from appliance.store.database import Store

_LOOK_SECONDS = 0.25
_RETRY_SECONDS = 30.0

# An engine that is still warming gets them too, so that it seldom is ready without them.
# A tenant with a pool of its own never reaches a shared one, so its adapters stay out of those.
_TO_LOAD = """
    SELECT engines.id AS engine_id, address, adapters.id AS adapter_id, digest, trouble,
        FALSE AS removed
    FROM adapters
    JOIN models base ON base.id = adapters.model_id
    JOIN pools ON pools.model_id = base.id AND pools.tenant_id IS (
        SELECT own.tenant_id FROM pools own JOIN models ON models.id = own.model_id
        WHERE own.enabled AND own.tenant_id = adapters.tenant_id AND models.name = base.name
    )
    JOIN engines ON pool_id = pools.id AND engines.generation = pools.generation
    WHERE adapters.removed_at IS NULL AND engines.state IN ('warming', 'ready')
        AND NOT EXISTS (
            SELECT 1 FROM engine_adapters WHERE engine_id = engines.id AND adapter_id = adapters.id
        )"""
_TO_UNLOAD = """
    SELECT engine_id, address, adapter_id, digest, trouble, TRUE AS removed
    FROM engines JOIN engine_adapters ON engine_id = engines.id
    JOIN adapters ON adapters.id = adapter_id
    WHERE removed_at IS NOT NULL AND state IN ('warming', 'ready')
        AND NOT EXISTS (SELECT 1 FROM open_requests o WHERE o.adapter_id = adapters.id)"""
_UNUSED_FILES = """
    SELECT id, digest FROM adapters a WHERE removed_at IS NOT NULL AND NOT files_deleted
        AND NOT EXISTS (SELECT 1 FROM open_requests WHERE adapter_id = a.id)"""


class _Job(Struct, frozen=True):
    engine_id: int
    address: str
    adapter_id: int
    digest: str
    trouble: str | None
    removed: bool


class _Loader:
    def __init__(self, backend: Backend, store: Store) -> None:
        self._backend = backend
        self._store = store
        # One at a time on each engine, so that a hung one holds up no other.
        self._busy: dict[int, asyncio.Task[None]] = {}
        self._failed_at: dict[_Job, float] = {}

    async def look(self, tasks: asyncio.TaskGroup) -> None:
        now = time.monotonic()
        self._failed_at = {j: at for j, at in self._failed_at.items() if now - at < _RETRY_SECONDS}
        for job in self._store.rows(_Job, f"{_TO_UNLOAD} UNION ALL {_TO_LOAD}"):
            if job.engine_id not in self._busy and job not in self._failed_at:
                self._busy[job.engine_id] = tasks.create_task(self._do(job))
        for adapter_id, digest in self._store.execute(_UNUSED_FILES).fetchall():
            await self._delete_files(adapter_id, digest)

    async def _do(self, job: _Job) -> None:
        client = EngineClient(job.address, "")
        try:
            with contextlib.suppress(StoreUnavailable):
                trouble = await (self._unload if job.removed else self._load)(client, job)
                await self._backend.write(lambda store: _record(store, job, trouble))
                if trouble:
                    self._failed_at[structs.replace(job, trouble=trouble)] = time.monotonic()
        finally:
            del self._busy[job.engine_id]
            await client.close()

    async def _load(self, client: EngineClient, job: _Job) -> str | None:
        home = self._backend.home
        if not await asyncio.to_thread(files.is_intact, home, job.digest):
            return "its files are missing or have changed; add it again"
        try:
            await client.load_adapter(
                engine_name(job.adapter_id), files.kept_folder(home, job.digest)
            )
        except NoAnswer as error:
            return f"an engine did not load it: {error}"
        return None

    async def _unload(self, client: EngineClient, job: _Job) -> None:
        # No request can name it any more, so one that stays behind only takes up room.
        with contextlib.suppress(NoAnswer):
            await client.unload_adapter(engine_name(job.adapter_id))

    async def _delete_files(self, adapter_id: int, digest: str) -> None:
        in_use = "SELECT 1 FROM adapters WHERE digest = ? AND id != ? AND NOT files_deleted"
        if not self._store.value(in_use, [digest, adapter_id]):
            await asyncio.to_thread(files.discard, self._backend.home, digest)
        await self._backend.write(lambda s: s.update("adapters", adapter_id, files_deleted=True))


def _record(store: Store, job: _Job, trouble: str | None) -> None:
    pair = [job.engine_id, job.adapter_id]
    if job.removed:
        store.execute("DELETE FROM engine_adapters WHERE engine_id = ? AND adapter_id = ?", pair)
        return
    if trouble is None:
        store.execute("INSERT OR IGNORE INTO engine_adapters VALUES (?, ?)", pair)
    if trouble != store.value("SELECT trouble FROM adapters WHERE id = ?", [job.adapter_id]):
        store.update("adapters", job.adapter_id, trouble=trouble)
        if trouble:
            subject, message = f"adapter {job.adapter_id}", f"On engine {job.engine_id}, {trouble}."
            events.record(
                store, events.Event(clock.now(), "alert", "adapter_failed", subject, message)
            )


async def run_adapters(backend: Backend) -> NoReturn:
    with Store(backend.home.store) as store:
        loader = _Loader(backend, store)
        async with asyncio.TaskGroup() as tasks:
            while True:
                with contextlib.suppress(StoreUnavailable):
                    await loader.look(tasks)
                await asyncio.sleep(clock.seconds_to_beat(_LOOK_SECONDS))

"""Keeps watch on the GPUs, and answers the fleet's questions about them without ever blocking.

Each GPU, the inventory, the Xid queue and the store have a task with at most one thread. A call
that hangs stalls only its own task, and what that task last learnt goes stale.
"""

import asyncio
import contextlib
import functools
import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from appliance import clock
from appliance.errors import StoreUnavailable, Unavailable
from appliance.fleet.dcgm import scrape
from appliance.fleet.gpu_book import Batch, BookWriter, GpuBook, Snapshot, load_known, release_until
from appliance.fleet.gpu_keeper import GpuKeeper
from appliance.fleet.gpu_standing import Standing, load_records
from appliance.fleet.gpus import Gpu, driver_hangs, in_background, open_source
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.store.database import Store

Result = TypeVar("Result")
log = logging.getLogger(__name__)


class GpuWatch:
    def __init__(self, home: Home, store: Store, settings: Settings) -> None:
        """`store` is only read, and only here. The watch writes through a connection of its own."""
        self._settings = settings.gpus
        self._source = open_source(home)
        self._simulated = self._source.name == "simulated"
        self._book = GpuBook(load_records(store))
        known = load_known(store, simulated=self._simulated)
        self._keeper = GpuKeeper(self._settings, self._book, known, clock.now())
        self._ready = asyncio.Event()
        self._readers: dict[str, asyncio.Event] = {}
        self._save_now = asyncio.Event()
        self._list_now = asyncio.Event()
        self._release_until = release_until(store)
        self._saved: tuple[clock.Micros, object] = (0, None)
        self._writer = BookWriter(home.store)
        self._store_is_away = False

    def gpus(self) -> list[Gpu]:
        return self._keeper.gpus()

    def standing(self, uuid: str) -> Standing:
        return self._keeper.standing(uuid)

    def is_free(self, uuid: str) -> bool:
        """By a fresh reading that was begun after its last engine went."""
        return self._keeper.is_free(uuid, clock.now())

    def set_engine_processes(self, groups: Mapping[str, int]) -> None:
        """The process group of the engine on each GPU that has one."""
        for uuid in self._keeper.set_engines(groups):
            if uuid in self._readers:
                self._readers[uuid].set()

    def take_restarts(self) -> list[tuple[str, str, bool]]:
        """GPUs whose engine must end now: the UUID, why, and whether the GPU is to blame."""
        return self._keeper.take_restarts()

    def prove(self, uuid: str) -> bool:
        """Call it once an engine's warm-up has passed. True when the GPU may take tenants."""
        self._save_now.set()
        return self._keeper.prove(uuid, clock.now())

    def set_aside(self, uuid: str, reason: str) -> None:
        self._keeper.set_aside(uuid, reason, clock.now())
        self._save_now.set()

    async def ready(self) -> None:
        """Returns when every GPU has been read once, or the driver has missed its deadline."""
        await self._ready.wait()

    async def run(self) -> None:
        """Until cancelled."""
        pace = self._settings
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_inventory(tasks))
                await self._ready.wait()
                tasks.create_task(_repeat(self._save, pace.poll_seconds, self._save_now))
                tasks.create_task(_repeat(self._take_xids, pace.poll_seconds))
                if pace.dcgm_url and not self._simulated:
                    tasks.create_task(_repeat(self._scrape, pace.dcgm_seconds))
        finally:
            in_background(self._source.let_go)
            self._writer.close(self._batch() if self._book.has_news else None)

    async def _follow_inventory(self, tasks: asyncio.TaskGroup) -> None:
        pace = self._settings
        while True:
            if clock.now() < self._release_until:
                await _off_loop(self._source.let_go)
                self._keeper.released = True
            else:
                await self._take_inventory(tasks)
            if first_reads := self._start_readers(tasks):
                await asyncio.wait(first_reads, timeout=pace.stale_seconds)
            self._ready.set()
            self._save_now.set()
            waiting = self._keeper.trouble or self._keeper.released
            seconds = 2 * pace.poll_seconds if waiting else pace.inventory_seconds
            await _pause(seconds, self._list_now)

    async def _take_inventory(self, tasks: asyncio.TaskGroup) -> None:
        deadline = self._settings.stale_seconds

        def go_on_without() -> None:
            self._keeper.take_driver_trouble(str(driver_hangs(deadline)), clock.now())
            self._start_readers(tasks)
            self._ready.set()

        overdue = asyncio.get_running_loop().call_later(deadline, go_on_without)
        try:
            self._keeper.take_inventory(await _off_loop(self._source.inventory), clock.now())
        except Unavailable as error:
            self._keeper.take_driver_trouble(str(error), clock.now())
        finally:
            overdue.cancel()

    def _start_readers(self, tasks: asyncio.TaskGroup) -> list[asyncio.Task[None]]:
        """Returns the first read of each GPU that had no reader."""
        first_reads = []
        for uuid in sorted(self._keeper.health.keys() - self._readers.keys()):
            self._readers[uuid] = asyncio.Event()
            first_reads.append(tasks.create_task(self._read(uuid)))
            tasks.create_task(self._follow_gpu(uuid, first_reads[-1]))
        return first_reads

    async def _follow_gpu(self, uuid: str, first_read: Awaitable[None]) -> None:
        await first_read
        while True:
            await _pause(self._settings.poll_seconds, self._readers[uuid])
            await self._read(uuid)

    async def _read(self, uuid: str) -> None:
        if not self._keeper.is_present(uuid):
            return
        health = self._keeper.health[uuid]
        at, engine = clock.now(), health.engine
        with contextlib.suppress(Unavailable):  # The last reading goes stale, which is told.
            reading = await _off_loop(functools.partial(self._source.read, uuid, engine))
            health.take_reading(self._source.name, reading, at, engine)
            self._judge(uuid)

    async def _take_xids(self) -> None:
        with contextlib.suppress(Unavailable):
            for uuid, xid in await _off_loop(self._source.take_xids):
                self._keeper.take_xid(uuid, xid, clock.now())
                self._save_now.set()

    async def _scrape(self) -> None:
        # The exporter has to be stopped too for a reset or a new driver.
        if self._keeper.released or not self._keeper.gpus():
            return
        at = clock.now()
        try:
            self._keeper.take_scrape(await scrape(self._settings.dcgm_url), at)
        except Unavailable as error:
            self._keeper.take_failed_scrape(str(error), clock.now())
        for uuid in self._keeper.health:
            self._judge(uuid)

    def _judge(self, uuid: str) -> None:
        self._keeper.judge(uuid, clock.now())
        if self._book.has_news:
            self._save_now.set()

    async def _save(self) -> None:
        """Also learns of operators' changes, and notices GPUs whose reader is stuck."""
        for uuid in self._readers:
            self._keeper.judge(uuid, clock.now())
        now, gist = clock.now(), self._keeper.gist(clock.now())
        saved_at, saved_gist = self._saved
        recent = 0 <= now - saved_at < self._settings.stale_seconds * clock.SECOND / 4
        unchanged = recent and gist == saved_gist and not self._book.has_news
        batch = self._book.batch(None) if unchanged else self._batch()
        try:
            records, until = await _off_loop(functools.partial(self._writer.write, batch))
        except StoreUnavailable as error:
            if not self._store_is_away:
                log.warning("%s GPU faults are still acted on, and will be written later.", error)
            self._store_is_away = True
            self._book.not_written()
            await asyncio.sleep(self._settings.poll_seconds)
            return
        self._store_is_away = False
        self._book.written(batch, records)
        if until != self._release_until:
            self._release_until = until
            self._list_now.set()
        if not unchanged:
            self._saved = (now, gist)

    def _batch(self) -> Batch:
        keeper = self._keeper
        snapshot = Snapshot(self._source.name, keeper.trouble, keeper.released, keeper.known())
        return self._book.batch(snapshot)


async def _off_loop(call: Callable[[], Result]) -> Result:
    return await asyncio.wrap_future(in_background(call))


async def _repeat(
    step: Callable[[], Awaitable[None]], seconds: float, wake: asyncio.Event | None = None
) -> None:
    while True:
        await step()
        await (_pause(seconds, wake) if wake else asyncio.sleep(seconds))


async def _pause(seconds: float, wake: asyncio.Event) -> None:
    timer = asyncio.get_running_loop().call_later(seconds, wake.set)
    try:
        await wake.wait()
    finally:
        timer.cancel()
    wake.clear()

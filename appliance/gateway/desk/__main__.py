"""The desk's process. The gateway's root starts it, and it ends when its standard input does.

SIGUSR2 says that the workers accept: it admits as soon as no other desk does, and until then their
requests wait. SIGUSR1 says that another gateway has taken over. SIGTERM starts the time that
running requests get to finish, and a second one ends that time.
"""

import asyncio
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from appliance import clock
from appliance.gateway.collector import calm_collector
from appliance.gateway.desk.desk import Desk, Joined, Left
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.reports import Identity
from appliance.gateway.link import Link
from appliance.gateway.messages import ToDesk
from appliance.host.home import Home
from appliance.host.locks import Lock, is_held
from appliance.host.processes import notify_systemd
from appliance.host.running import retiring_seconds, starting_settings
from appliance.host.settings import Settings
from appliance.observe.desks import desk_lock_name, is_alive
from appliance.observe.logs import log_to_stderr, set_level
from appliance.store.database import Store

log = logging.getLogger("appliance.gateway.desk")

_TICK_SECONDS = 0.025
# How long a locked store is waited for before it counts as an outage.
_LOCK_WAIT_SECONDS = 1.0
_LAST_COMMIT_SECONDS = 10.0
# For requests that old workers had just begun, before the next desk admits.
_HANDOVER_SECONDS = 0.25
_WATCHDOG_SECONDS = 5.0
_decode = msgspec.msgpack.Decoder(list[ToDesk]).decode


class _Server:
    def __init__(self, desk: Desk, settings: Settings, admission: Path) -> None:
        self._desk = desk
        self._drain_seconds = settings.gateway.drain_seconds
        self._retiring_seconds = retiring_seconds(settings)
        self._admission = admission
        self._admitting: Lock | None = None
        self._standing_by, self._called = True, False
        self._loop = asyncio.get_running_loop()
        self._links: dict[int, Link[ToDesk]] = {}
        self._numbers = itertools.count(1)
        self._inbox: list[tuple[int, ToDesk | Joined | Left]] = []

    async def serve(self, socket: Path) -> None:
        orphaned = asyncio.Event()
        self._loop.set_exception_handler(_die)
        self._loop.add_signal_handler(signal.SIGTERM, self._drain)
        self._loop.add_signal_handler(signal.SIGUSR1, self._hand_over)
        self._loop.add_signal_handler(signal.SIGUSR2, self._call)
        self._loop.add_reader(sys.stdin.fileno(), orphaned.set)
        self._step()
        server = await self._loop.create_unix_server(self._connect, str(socket))
        calm_collector()
        print("ready", flush=True)
        while not orphaned.is_set():
            await asyncio.sleep(_TICK_SECONDS)
            self._step()
        self._loop.remove_reader(sys.stdin.fileno())
        server.close()
        await self._settle_the_rest()

    async def _settle_the_rest(self) -> None:
        self._called = False
        links, self._links = self._links, {}
        self._inbox += [(worker, Left()) for worker in links]
        self._step()
        deadline = time.monotonic() + _LAST_COMMIT_SECONDS
        while self._desk.pending_settlements and time.monotonic() < deadline:
            await asyncio.sleep(_TICK_SECONDS)
            self._step()
        if lost := self._desk.pending_settlements:
            log.error("Stopping while the store fails: %d settlements were not written.", lost)

    def _call(self) -> None:
        self._called = True

    def _begin_if_free(self) -> None:
        if self._called and (lock := Lock.take(self._admission)):
            self._admitting, self._standing_by = lock, False
            self._loop.call_soon(self._show_life, "READY=1")

    def _show_life(self, *news: str) -> None:
        notify_systemd(*news, "WATCHDOG=1")
        self._loop.call_later(_WATCHDOG_SECONDS, self._show_life)

    def _hand_over(self) -> None:
        self._desk.retire()
        self._loop.call_later(_HANDOVER_SECONDS, self._let_next_desk_admit)
        self._loop.call_later(self._retiring_seconds, self._desk.cut_everything)

    def _let_next_desk_admit(self) -> None:
        if self._standing_by:
            # Replaced before its own turn came, with requests that still wait for it.
            self._loop.call_later(_HANDOVER_SECONDS, self._let_next_desk_admit)
        elif self._admitting:
            self._admitting.release()
            self._admitting = None

    def _drain(self) -> None:
        self._desk.retire()
        self._loop.call_later(self._drain_seconds, self._desk.cut_everything)
        self._drain_seconds = 0

    def _connect(self) -> Link[ToDesk]:
        worker = next(self._numbers)

        def made() -> None:
            self._links[worker] = link
            self._post(worker, [Joined()])

        def lost() -> None:
            self._post(worker, [Left()])
            self._links.pop(worker, None)

        link: Link[ToDesk] = Link(_decode, partial(self._post, worker), lost, made)
        return link

    def _post(self, worker: int, batch: Sequence[ToDesk | Joined | Left]) -> None:
        if worker in self._links:
            if not self._inbox:
                self._loop.call_soon(self._step)
            self._inbox += [(worker, message) for message in batch]

    def _step(self) -> None:
        inbox, self._inbox = self._inbox, []
        now = Moment(clock.now(), time.monotonic())
        if self._standing_by:
            self._begin_if_free()
        if self._standing_by:
            self._inbox = [each for each in inbox if not isinstance(each[1], Joined)]
            outbox = self._desk.stand_by(now, [w for w, said in inbox if isinstance(said, Joined)])
        else:
            outbox = self._desk.step(now, inbox)
        if outbox.to_all:
            for link in self._links.values():
                link.send(outbox.to_all)
        for worker, batch in outbox.to_worker.items():
            if worker in self._links:
                self._links[worker].send(batch)


def _die(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """After an error the desk's memory cannot be trusted. The store can, so start from it."""
    log.critical("The desk stopped on an error.", exc_info=context.get("exception"))
    os._exit(1)


def main(root: str, desk_id: str, socket: str, url: str) -> None:
    log_to_stderr("desk")
    home = Home(Path(root))
    settings = starting_settings(home)
    set_level(settings.logs.level)
    me = Identity(desk_id, os.getpid(), os.getppid(), url)
    own_lock = home.lock(desk_lock_name(desk_id))

    async def serve(desk: Desk) -> None:
        await _Server(desk, settings, home.lock("admission")).serve(Path(socket))

    with Lock.wait(own_lock), Store(home.store, wait=_LOCK_WAIT_SECONDS) as store:
        for lock in home.run.glob(home.lock(desk_lock_name("*")).name):
            if not is_held(lock):
                lock.unlink(missing_ok=True)
        uvloop.run(serve(Desk(store, settings, me, partial(is_alive, home))))


if __name__ == "__main__":
    main(*sys.argv[1:])

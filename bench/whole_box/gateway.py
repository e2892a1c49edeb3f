"""One life of the gateway: the production desk, and simulated workers that talk to it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from appliance.gateway import messages
from appliance.gateway.access import Bars, Holder
from appliance.gateway.catalog import Catalog, CatalogUpdate
from appliance.gateway.desk.desk import Desk, Joined, Left
from appliance.gateway.desk.moment import Moment
from appliance.gateway.desk.reports import Identity
from appliance.gateway.resolving import resolve
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.desks import desk_lock_name, is_alive
from appliance.protocol.errors import ApiError, api_error
from appliance.store.database import Store
from bench.whole_box.calls import Call
from bench.whole_box.disk import Disk
from bench.whole_box.exchange import Exchange
from bench.whole_box.fleet_checks import FleetChecker
from bench.whole_box.ledger_checks import LedgerChecker
from bench.whole_box.machine import Machine, Process
from bench.whole_box.world import World

WORKERS = 2
# The real desk also looks every 25 ms. This one is woken when there is something to see.
_TICK_SECONDS, _NOTICE_SECONDS = 0.5, 0.025
_RESTART_SECONDS, _HANDOVER_SECONDS = 0.5, 0.25

Said = messages.ToDesk | Joined | Left


@dataclass(frozen=True)
class Site:
    """What outlives any process."""

    world: World
    home: Home
    settings: Settings
    disk: Disk
    machine: Machine
    ledger: LedgerChecker
    fleet: FleetChecker
    held_locks: set[Path]


class _Wire:
    """Late, and in order."""

    def __init__(self, world: World) -> None:
        self._world, self._last = world, 0.0

    def carry(self, deliver: Callable[[], None]) -> None:
        world = self._world
        self._last = max(self._last, world.now + world.dice.random() ** 4 / 10)
        world.at(self._last, deliver)


class Worker:
    def __init__(self, gateway: "Gateway", number: int) -> None:
        site = self._site = gateway.site
        self.world, self.machine = site.world, site.machine
        self.number, self.is_alive = number, True
        self.exchanges: dict[str, Exchange] = {}
        self.catalog = Catalog(site.settings.limits)
        self.from_desk = _Wire(site.world)
        self._gateway, self._to_desk, self._bars = gateway, _Wire(site.world), Bars()
        self.send(Joined())

    def send(self, message: Said) -> None:
        self._to_desk.carry(partial(self._gateway.post, self.number, message))

    def take(self, call: Call) -> None:
        catalog, world = self.catalog, self.world
        key = catalog.keys.get(call.key_id)
        try:
            if key is None:
                raise api_error("invalid_api_key", "This worker has not heard of the key yet.")
            if fault := catalog.why_barred(key, world.wall()):
                raise ApiError(fault)
            if not call.is_batch and (bar := self._bars.find(world.monotonic(), key)):
                raise ApiError(bar.fault)
            holder = Holder(key, catalog.tenants[key.tenant_id])
            found = resolve(catalog.offer, holder, call.model, lambda: call.conversation)
        except ApiError as error:
            turn_away(world, call, error.fault.code)
            return
        if found.shadow and not call.is_batch:
            shadow = replace(call, id=f"{call.id}-shadow", is_shadow=True, checkpoints=[])
            self._site.ledger.calls[shadow.id] = shadow
            world.note("request: shadowed", call.id)
            Exchange(self, shadow, found.shadow)
        Exchange(self, call, found.targets[0])

    def reached(self, call: Call, engine: Process) -> None:
        self._site.fleet.reached(call, engine)

    def hear(self, batch: list[messages.ToWorker]) -> None:
        for message in batch if self.is_alive else ():
            if isinstance(message, CatalogUpdate):
                self.catalog.apply(message)
            elif isinstance(message, messages.Barred):
                self._bars.add(self.world.monotonic(), message)
            elif isinstance(message, messages.Unbarred):
                self._bars.lift(message.tenant_id)
            elif not isinstance(message, messages.Retiring) and message.id in self.exchanges:
                self.exchanges[message.id].hear(message)

    def report(self) -> None:
        counts = [(each.call.id, each.progress()) for each in self.exchanges.values()]
        if progress := [(call_id, changed) for call_id, changed in counts if changed]:
            self.send(messages.Report(progress))

    def die(self) -> None:
        self.is_alive = False
        for exchange in [*self.exchanges.values()]:
            exchange.call.orphaned_at = self.world.now
            exchange.close("connection lost")
        self.send(Left())


class Gateway:
    def __init__(self, site: Site, name: str, *, takes_over: bool = False) -> None:
        """Raises `StoreUnavailable`, as the desk's process would."""
        self.site, self.name = site, name
        self._world, self._lock = site.world, site.home.lock(desk_lock_name(name))
        me, alive = Identity(name, 0, 0, ""), partial(is_alive, site.home)
        self._desk = Desk(Store(site.home.store), site.settings, me, alive)
        self._lock.touch()
        site.held_locks.add(self._lock)
        self.is_alive = True
        # It dies once its next batch is committed, before any answer has gone out.
        self.is_doomed = False
        self.frozen_until = 0.0
        self._inbox: list[tuple[int, Said]] = []
        self._numbers = itertools.count(1)
        self._joined: dict[int, Worker] = {}
        self._informed_at = 0.0
        self._admits_from = site.world.now + _HANDOVER_SECONDS * takes_over
        site.world.at(self._admits_from, self.wake)
        self._is_woken = self._is_retiring = False
        self.workers: list[Worker] = []
        for _ in range(WORKERS):
            self._add_worker()
        self._tick(0)

    @property
    def can_hand_over(self) -> bool:
        """The right to admit, which a frozen desk keeps."""
        return self._world.now > max(self.frozen_until, self._admits_from)

    def post(self, worker: int, message: Said) -> None:
        self._inbox.append((worker, message))
        self.wake()

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            self._world.after(self._world.dice.random() * _NOTICE_SECONDS, self._step)

    def kill_worker(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.die()
        self._world.after(_RESTART_SECONDS, self._add_worker)

    def retire(self) -> None:
        """Another gateway takes new requests. This one ends when its own have."""
        self._is_retiring = self.site.ledger.had_handover = True
        self._desk.retire()
        self._world.after(self.site.settings.gateway.drain_seconds, self._desk.cut_everything)

    def die(self) -> None:
        if self.is_alive:
            self.is_alive = False
            self.site.held_locks.remove(self._lock)
            self.site.ledger.dead_desks[self.name] = self._world.now
            while self.workers:
                self.workers.pop().die()

    def _add_worker(self) -> None:
        if self.is_alive:
            self.workers.append(Worker(self, next(self._numbers)))

    def _tick(self, count: int) -> None:
        if not self.is_alive:
            return
        self._world.after(_TICK_SECONDS, partial(self._tick, count + 1))
        for worker in self.workers if count % 2 else ():
            worker.report()
        self.wake()

    def _step(self) -> None:
        world, ledger = self._world, self.site.ledger
        if world.now < self.frozen_until:
            world.at(self.frozen_until, self._step)
            return
        self._is_woken = False
        if not self.is_alive:
            return
        inbox, self._inbox = self._inbox, []
        if self.site.disk.outage != "unreadable":
            self._informed_at = world.now
        if standing_by := world.now < self._admits_from:
            self._inbox = [each for each in inbox if not isinstance(each[1], Joined)]
            inbox = [each for each in inbox if isinstance(each[1], Joined)]
        for number, message in inbox:
            if isinstance(message, Joined):
                self._joined |= {w.number: w for w in self.workers if w.number == number}
            ledger.desk_hears(self.name, message, self._informed_at)
        now = Moment(world.wall(), world.monotonic())
        if standing_by:
            outbox = self._desk.stand_by(now, [number for number, _ in inbox])
        else:
            outbox = self._desk.step(now, inbox)
        if self.is_doomed and any(outbox.to_worker.values()):
            world.note("fault: desk killed between a commit and its answers")
            self.die()
            return
        for number, worker in self._joined.items():
            own = outbox.to_worker.get(number, [])
            for answer in own:
                ledger.desk_says(answer)
            if worker.is_alive and (batch := [*outbox.to_all, *own]):
                worker.from_desk.carry(partial(worker.hear, batch))
        is_busy = self._desk.pending_settlements or any(w.exchanges for w in self.workers)
        if self._is_retiring and not is_busy:
            self.die()


def turn_away(world: World, call: Call, code: str) -> None:
    call.ending = f"refused, {code}"
    world.note(f"ending: {call.ending}", call.id)

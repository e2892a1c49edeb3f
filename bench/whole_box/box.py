"""The box's processes, which start again when they die, as under systemd."""

import contextlib
import itertools

from appliance.controller.fleet_loop import run_fleet
from appliance.errors import StoreUnavailable
from appliance.registry.rollouts.conductor import Conductor
from appliance.store.database import Store
from bench.whole_box.calls import Call
from bench.whole_box.gateway import Gateway, Site, turn_away
from bench.whole_box.loop import SimulatedLoop


class Controller:
    """The fleet's loop (reconciler, scaler, placement, engines, GPU watch) and the conductor."""

    def __init__(self, site: Site, grain: float) -> None:
        self._site = site
        self._store = Store(site.home.store)
        self._conductor = Conductor(site.settings.scaling.slot_share)
        self.is_alive = True
        self.loop = SimulatedLoop(site.world, grain)
        self.loop.create_task(run_fleet(site.home, site.settings, site.machine))

    def conduct(self) -> None:
        world = self._site.world
        if self.is_alive and world.now >= self.loop.frozen_until:
            with contextlib.suppress(StoreUnavailable):
                self._conductor.one_round(self._store, world.wall())

    def die(self) -> None:
        self.is_alive = False
        self.loop.kill()


class Box:
    def __init__(self, site: Site) -> None:
        self._site, self._world = site, site.world
        self._names = (f"desk{number}" for number in itertools.count(1))
        self._grain = site.world.dice.choice([0.1, 0.25, *[0.5] * 4, *[1.0] * 10])
        self._revision = 0
        self.gateways = [Gateway(site, next(self._names))]
        self.controller = Controller(site, self._grain)
        # The controller dies after this many more commits that change the catalog.
        self.commits_to_live: int | None = None
        site.disk.after_commit.append(self._committed)
        site.world.every(1, self._supervise)

    @property
    def gateway(self) -> Gateway:
        """The one that takes new requests."""
        return self.gateways[-1]

    def take(self, call: Call) -> None:
        self._site.ledger.calls[call.id] = call
        if workers := [worker for worker in self.gateway.workers if worker.catalog.revision]:
            self._world.dice.choice(workers).take(call)
        else:
            turn_away(self._world, call, "gateway down")

    def hang_up(self, call: Call) -> None:
        for gateway in self.gateways:
            for worker in gateway.workers:
                if exchange := worker.exchanges.get(call.id):
                    exchange.finish("client_left")

    def start_gateway(self) -> None:
        with contextlib.suppress(StoreUnavailable):
            new = Gateway(self._site, next(self._names), takes_over=self.gateway.is_alive)
            if self.gateway.is_alive:
                self.gateway.retire()
            self.gateways = [*(each for each in self.gateways if each.is_alive), new]

    def _supervise(self) -> None:
        self.controller.conduct()
        if not self.gateway.is_alive:
            self.start_gateway()
        if not self.controller.is_alive and self._world.chance(0.5):
            with contextlib.suppress(StoreUnavailable):
                self.controller = Controller(self._site, self._grain)

    def _committed(self) -> None:
        site = self._site
        site.ledger.look()
        [(revision,)] = site.disk.raw.execute("SELECT revision FROM box")
        if revision == self._revision:
            return
        self._revision = revision
        site.fleet.look()
        for gateway in self.gateways:
            gateway.wake()
        if self.commits_to_live is not None:
            self.commits_to_live -= 1
            if not self.commits_to_live:
                self.commits_to_live = None
                self._world.note("fault: controller killed right after a commit")
                self._world.after(0, self.controller.die)

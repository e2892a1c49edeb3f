"""What goes wrong."""

from collections.abc import Callable
from functools import partial

from bench.whole_box.box import Box
from bench.whole_box.disk import Outage
from bench.whole_box.gateway import Site
from bench.whole_box.machine import Card, Process

# No action; restart the engine; drain it; end it and reset the GPU.
_XIDS = (63, 13, 74, 48)


class Faults:
    def __init__(self, site: Site, box: Box) -> None:
        self._box, self._disk, self._machine = box, site.disk, site.machine
        self._world, self._dice, self._fleet = site.world, site.world.dice, site.fleet
        self.kinds: dict[Callable[[], object], float] = {
            self.kill_worker: 2,
            self.kill_desk: 2,
            self.freeze_desk: 1,
            self.restart_gateway: 1,
            self.kill_controller: 2,
            self.freeze_controller: 0.7,
            partial(self.fail_store, "locked"): 1.2,
            partial(self.fail_store, "full"): 1.2,
            partial(self.fail_store, "unreadable"): 1.2,
            self.kill_engine: 2,
            self.freeze_engine: 1.5,
            self.raise_xid: 1.5,
            self.break_gpu: 2,
        }

    def stop(self) -> None:
        self._disk.mend()
        self._machine.repair()
        self._box.commits_to_live = None
        for gateway in self._box.gateways:
            gateway.is_doomed = False

    def kill_worker(self) -> None:
        gateway = self._dice.choice(self._box.gateways)
        if gateway.workers:
            self._world.note("fault: worker killed")
            gateway.kill_worker(self._dice.choice(gateway.workers))

    def kill_desk(self) -> None:
        gateway = self._dice.choice(self._box.gateways)
        if self._world.chance(0.5):
            gateway.is_doomed = True
        elif gateway.is_alive:
            self._world.note("fault: desk killed", gateway.name)
            gateway.die()

    def freeze_desk(self) -> None:
        self._world.note("fault: desk frozen")
        self._box.gateway.frozen_until = self._world.now + self._dice.uniform(0.2, 4)

    def restart_gateway(self) -> None:
        if self._box.gateway.can_hand_over:
            self._world.note("order: restart gateway")
            self._box.start_gateway()

    def kill_controller(self) -> None:
        if self._world.chance(0.5):
            self._box.commits_to_live = self._dice.randint(1, 3)
        elif self._box.controller.is_alive:
            self._world.note("fault: controller killed")
            self._box.controller.die()

    def freeze_controller(self) -> None:
        self._world.note("fault: controller frozen")
        until = max(self._fleet.controller_frozen_until, self._world.now + self._dice.uniform(1, 6))
        self._box.controller.loop.frozen_until = self._fleet.controller_frozen_until = until

    def fail_store(self, outage: Outage) -> None:
        self._world.note(f"fault: store {outage}")
        self._disk.fail(outage)
        self._world.after(self._dice.choice([0.1, 1, 3, 8]) * self._dice.random(), self._mend_store)

    def kill_engine(self) -> None:
        if engine := self._some_engine("killed"):
            engine.die()

    def freeze_engine(self) -> None:
        if engine := self._some_engine("frozen"):
            engine.freeze()
            if self._world.chance(0.5):
                self._world.after(self._dice.uniform(0.5, 5), partial(engine.freeze, False))

    def raise_xid(self) -> None:
        xid = self._dice.choice(_XIDS)
        self._machine.raise_xid(self._some_card(f"Xid {xid}"), xid)

    def break_gpu(self) -> None:
        fault = self._dice.choice(["lost", "leaks", "silent", "garbles", "hangs"])
        card = self._some_card(fault)
        setattr(card, fault, True)
        for engine in self._machine.on(card):
            if fault == "lost":
                engine.die(1)
            elif fault == "hangs":
                engine.freeze()

    def _mend_store(self) -> None:
        if self._disk.outage:
            self._world.note("store: back")
            self._disk.mend()

    def _some_engine(self, fate: str) -> Process | None:
        engine = self._dice.choice([*self._machine.alive()] or [None])
        if engine:
            self._world.note(f"fault: engine {fate}", engine.address)
        return engine

    def _some_card(self, fault: str) -> Card:
        card = self._dice.choice([*self._machine.cards.values()])
        self._world.note(f"fault: GPU {fault}", card.gpu.uuid)
        card.is_suspect = True
        return card

"""One seed's run: a storm of traffic, orders and faults, then a calm in which the box must mend."""

import itertools
import traceback
from collections.abc import Callable
from contextlib import closing
from decimal import Decimal
from functools import partial

from appliance.admission.tuning import QueueSettings
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.scaling_tuning import ScalingSettings
from appliance.fleet.tuning import EngineSettings
from appliance.host.home import Home
from appliance.host.settings import GatewaySettings, OutageSettings, Settings
from appliance.registry.rollouts.tuning import RolloutSettings
from bench.whole_box.box import Box
from bench.whole_box.calls import Call
from bench.whole_box.disk import Disk
from bench.whole_box.faults import Faults
from bench.whole_box.fleet_checks import FleetChecker
from bench.whole_box.gateway import Site
from bench.whole_box.layouts import CHAT, LAYOUTS, MODELS, SIDE, Layout, layout
from bench.whole_box.ledger_checks import LedgerChecker
from bench.whole_box.machine import Machine
from bench.whole_box.orders import Operator
from bench.whole_box.seams import fleet_seams, joined, store_seams
from bench.whole_box.world import World

# The product's own rules, with minutes shrunk to seconds so that a short run meets their ends.
SETTINGS = Settings(
    gateway=GatewaySettings(drain_seconds=4),
    queue=QueueSettings(wait_seconds=5, burst_seconds=2),
    outage=OutageSettings(grace_seconds=4, grace_budget=Decimal("0.004")),
    engines=EngineSettings(
        start_seconds=15,
        drain_seconds=8,
        stall_seconds=3,
        gpu_release_seconds=6,
        crash_loop_failures=3,
        stable_seconds=4,
    ),
    scaling=ScalingSettings(
        average_seconds=4,
        burst_seconds=2,
        backlog_seconds=8,
        step_seconds=2,
        scale_down_seconds=6,
        idle_seconds=4,
        trade_seconds=8,
    ),
    gpus=GpuSettings(poll_seconds=2, stale_seconds=20, dcgm_url=""),
    rollouts=RolloutSettings(hold_seconds=2, samples=20, warm_seconds=3, replace_seconds=10),
)
_BOOT_SECONDS = 2
_STORM_SECONDS, _LONG_STORM_SECONDS, _LONG_ONE_IN = 12, 120, 97
_RECOVERY_SECONDS = 120


def simulate(seed: int, home: Home) -> World:
    """The world as the run left it. Its `violation` is None if the seed passed."""
    world, start = World(seed), layout(seed % LAYOUTS)
    disk, machine = Disk(world, start.image), Machine(world, start.gpus)
    ledger = LedgerChecker(world, disk, start, SETTINGS)
    fleet = machine.checker = FleetChecker(world, disk, machine, start, SETTINGS)
    site = Site(world, home, SETTINGS, disk, machine, ledger, fleet, set())
    seams = store_seams(world, disk) + fleet_seams(machine, site.held_locks)
    with joined(seams), closing(disk.raw):
        run = _Run(site, start)
        try:
            run.storm(_LONG_STORM_SECONDS if seed % _LONG_ONE_IN == 1 else _STORM_SECONDS)
            run.calm()
        except Exception:
            world.require(False, "the product must not raise", traceback.format_exc())
        finally:
            run.box.controller.die()
        _tell_events(world, disk)
    return world


class _Run:
    def __init__(self, site: Site, start: Layout) -> None:
        self._site, self._layout = site, start
        self._world, self._dice = site.world, site.world.dice
        self.box = Box(site)
        self._operator, self._faults = Operator(site, start), Faults(site, self.box)
        self._numbers = itertools.count(1)

    def storm(self, seconds: float) -> None:
        dice, operator = self._dice, self._operator
        for customer in self._layout.customers:
            operator.top_up(customer, dice.choice([3, 10, 100]) * round(seconds / _STORM_SECONDS))
        ends = _BOOT_SECONDS + seconds
        for moment in self._moments(dice.choice([1, 2, 4]), _BOOT_SECONDS, ends):
            self._world.at(moment, self._send)
        for moment in self._moments(0.05, _BOOT_SECONDS, ends):
            for _ in range(12):
                self._world.at(moment + dice.random() / 5, self._send)
        self._draw(operator.orders, dice.choice([0.2, 0.6]), ends, operator.give)
        self._draw(self._faults.kinds, dice.choice([0.1, 0.3, 0.7]), ends, lambda fault: fault())
        self._wait(lambda: "the storm", ends + 1)

    def calm(self) -> None:
        site, world, operator = self._site, self._world, self._operator
        self._faults.stop()
        world.note("calm")
        world.every(2, operator.answer_alerts)
        customer = self._layout.customers[0]
        operator.top_up(customer, 1000)
        operator.issue_key(customer)
        probes: dict[str, Call] = {}

        def unfinished() -> str | None:
            if why := site.fleet.unfinished():
                return why
            for model in MODELS:
                last = probes.get(model)
                if last is None or last.ending not in (None, "completed"):
                    name, key = f"probe{next(self._numbers)}", operator.keys[customer.id]
                    probes[model] = Call(name, customer, key, model, 10, 1)
                    self.box.take(probes[model])
            unserved = [model for model, probe in probes.items() if probe.ending != "completed"]
            return f"{unserved} do not answer" if unserved else site.ledger.unfinished()

        why = self._wait(unfinished, world.now + _RECOVERY_SECONDS)
        world.require(why is None, "the box recovers once the faults stop", why)
        site.ledger.conclude()

    def _wait(self, unfinished: Callable[[], str | None], deadline: float) -> str | None:
        world, why = self._world, None
        while world.violation is None and (why := unfinished()) and world.now < deadline:
            world.run(world.now + 1)
        return why

    def _moments(self, rate: float, begins: float, ends: float) -> list[float]:
        gaps = iter(partial(self._dice.expovariate, rate), None)
        moments = itertools.accumulate(gaps, initial=begins)
        return [*itertools.takewhile(lambda moment: moment < ends, moments)][1:]

    def _draw(
        self,
        kinds: dict[Callable[[], object], float],
        rate: float,
        ends: float,
        do: Callable[[Callable[[], object]], object],
    ) -> None:
        """Each run leaves out about half of the kinds, so that the rest meet each other often."""
        kept = {kind: weight for kind, weight in kinds.items() if self._world.chance(0.5)} or kinds
        for moment in self._moments(rate, 0.5, ends):
            [kind] = self._dice.choices([*kept], [*kept.values()])
            self._world.at(moment, partial(do, kind))

    def _send(self) -> None:
        world, dice = self._world, self._dice
        customer = dice.choice(self._layout.customers)
        call = Call(
            id=f"r{next(self._numbers)}",
            customer=customer,
            key_id=self._operator.keys[customer.id],
            model=SIDE if world.chance(0.15) else CHAT,
            prompt=dice.randint(1, 400),
            max_tokens=dice.choice([1, 30, 100, 100, 300]),
            sequences=2 if world.chance(0.05) else 1,
            is_batch=world.chance(0.08),
            is_poison=world.chance(0.004),
            conversation=dice.randrange(40).to_bytes(8),
        )
        self.box.take(call)
        if world.chance(0.15):
            world.after(
                dice.choice([0.05, 0.5, 3]) * dice.random(), partial(self.box.hang_up, call)
            )


def _tell_events(world: World, disk: Disk) -> None:
    world.tally["simulated seconds"] = round(world.now)
    for at, kind, subject, message in disk.raw.execute(
        "SELECT at, kind, subject, message FROM events"
    ):
        world.tally[f"event: {kind}"] += 1
        world.tell(at, f"event: {kind} {subject}: {message}")

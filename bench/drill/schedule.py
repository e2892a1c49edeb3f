"""When the faults come. Lanes run side by side, so that faults of different kinds meet."""

import time
from collections.abc import Callable, Iterator
from itertools import cycle
from random import Random
from typing import NamedTuple

from appliance.simulator.models import CHAT
from bench.drill.books import FaultNote
from bench.drill.faults import Faults
from bench.drill.stage import Stage

FULL_SECONDS = 30 * 60

Fault = Callable[[Faults], str]


class Lane(NamedTuple):
    faults: tuple[Fault, ...]
    # The mean rest after each, in a full drill.
    rest_seconds: float
    is_shuffled: bool = True


LANES = (
    # One lane, since a desk that dies during an outage is allowed to lose what it held.
    Lane(
        (
            *(Faults.kill_desk, Faults.kill_gateway_root, Faults.restart_gateway),
            *(Faults.lock_store, Faults.fill_disk),
        ),
        20,
    ),
    Lane((Faults.kill_worker, Faults.kill_controller), 30),
    Lane((Faults.kill_engine, Faults.freeze_engine), 30),
    Lane((Faults.step_clock, Faults.revoke_key, Faults.rotate_salt), 15),
    Lane((*[Faults.roll_out, Faults.roll_back] * 2, Faults.roll_out), 15, is_shuffled=False),
)
KINDS = sorted({fault.__name__ for lane in LANES for fault in lane.faults})
# These would give a leaking process a fresh start.
_RENEWING = {
    *(Faults.kill_desk, Faults.kill_gateway_root, Faults.restart_gateway),
    *(Faults.kill_worker, Faults.kill_controller),
}


class Timetable(NamedTuple):
    """On the monotonic clock."""

    start: float
    seconds: float

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.start

    @property
    def last_renewal(self) -> float:
        """Seconds in. From then on only engines of one model are ended."""
        return 0.3 * self.seconds

    @property
    def long_lives(self) -> float:
        """Seconds in. By then the last renewed process is up."""
        return self.last_renewal + min(30, 0.12 * self.seconds)


def run_lane(stage: Stage, lane: Lane, times: Timetable, seed: int) -> None:
    """Blocks until the time is up. A short drill is denser in faults."""
    random = Random(f"{seed}/{LANES.index(lane)}")
    faults, density = Faults(stage, random), min(max(times.seconds / FULL_SECONDS, 0.25), 1)
    for fault in _order(lane, random):
        if stage.stopping.wait(density * lane.rest_seconds * random.uniform(0.5, 1.5)):
            return
        if (at := times.elapsed) > times.seconds - 5:
            return
        if at > times.last_renewal:
            faults.models = CHAT
            if fault in _RENEWING:
                continue
        try:
            note = FaultNote(at, fault.__name__, True, fault(faults))
        except Exception as error:
            note = FaultNote(at, fault.__name__, False, f"{type(error).__name__}: {error}")
        stage.books.faults.append(note)


def top_up_the_poor(stage: Stage, times: Timetable) -> None:
    for tenant in cycle([tenant for tenant in stage.tenants if tenant.is_poor]):
        if stage.stopping.wait(5) or times.elapsed > times.seconds:
            return
        stage.top_up(tenant, "0.004")


def _order(lane: Lane, random: Random) -> Iterator[Fault]:
    while True:
        yield from random.sample(lane.faults, len(lane.faults)) if lane.is_shuffled else lane.faults

"""Things that go wrong on the demo box. They cause the trouble, and leave the alerts to the box."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import NamedTuple, Self

from appliance.client import fleet, gates, gpus, models, rollouts
from appliance.client.connection import Connection
from appliance.demo.live_traffic import FLOWS, RUNAWAY, Flow, LiveTraffic
from appliance.errors import Conflict, NotFound, TokenboothError
from appliance.registry.rollouts.orders import Abort, Start
from appliance.registry.simulated_versions import simulated_version
from appliance.simulator import gpus as simulated
from appliance.simulator.faults import set_start_faults
from appliance.simulator.models import CHAT

# Of the chat model's engines. They are few, so that a laptop can overload the pool.
SLOTS = 4
BAD_VERSION = "v3"
_BURST, _RUNAWAY = 9, 60
_FALLEN_OFF_THE_BUS = 79
# More than a warm-up asks for, and less than tenants do.
_BREAKS_AFTER_TOKENS = 36
# For the box to notice a fault or a repair, or to judge a rollout.
_PATIENCE_SECONDS = 180.0


class _Stage(NamedTuple):
    box: Connection
    traffic: LiveTraffic
    seconds: float
    # Set when the incident is to end early, and when the demo is.
    cut_short: threading.Event
    closing: threading.Event


class _Begun(NamedTuple):
    news: str
    # Returns when it has run its course.
    last: Callable[[], object]


def _poll(condition: Callable[[], bool], unless: threading.Event) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        # The controller may be restarting, or refuse until it has seen what has changed.
        with contextlib.suppress(TokenboothError):
            if condition():
                return
        if unless.wait(1):
            return


@contextlib.contextmanager
def _surge(stage: _Stage, surges: Mapping[Flow, float], news: str) -> Iterator[_Begun]:
    stage.traffic.surges = surges
    try:
        yield _Begun(
            f"{news} for {stage.seconds:g} s.", lambda: stage.cut_short.wait(stage.seconds)
        )
    finally:
        stage.traffic.surges = {}


def _burst(stage: _Stage) -> AbstractContextManager[_Begun]:
    surges = {flow: _BURST for flow in FLOWS if flow.model == CHAT}
    return _surge(stage, surges, f"Every tenant of {CHAT} sends {_BURST} times as much")


def _noisy_tenant(stage: _Stage) -> AbstractContextManager[_Begun]:
    return _surge(stage, {RUNAWAY: _RUNAWAY}, f"{RUNAWAY.tenant} sends {_RUNAWAY} times as much")


@contextlib.contextmanager
def _gpu_fault(stage: _Stage) -> Iterator[_Begun]:
    box = stage.box
    ready = [e for e in fleet.status(box).engines if e.pool == CHAT and e.state == "ready"]
    if not ready:
        raise Conflict(f"No engine of {CHAT} is ready, so it has no GPU to lose. Try again soon.")
    engine = max(ready, key=lambda each: each.running or 0)
    uuid = engine.gpus[0]

    def last() -> None:
        _poll(lambda: bool(gpus.show_gpu(box, uuid).causes), stage.closing)
        stage.cut_short.wait(stage.seconds)

    simulated.inject_faults(box.home, uuid, lost=True)
    try:
        simulated.inject_xid(box.home, uuid, _FALLEN_OFF_THE_BUS)
        what = f"GPU {engine.gpu_indexes[0]} falls off the bus under engine {engine.id}."
        yield _Begun(f"{what} It is repaired in {stage.seconds:g} s.", last)
    finally:
        # As a technician would: the box never ends a cordon by itself.
        simulated.clear_faults(box.home, uuid)
        _poll(lambda: not gpus.uncordon_gpu(box, uuid).causes, stage.closing)


@contextlib.contextmanager
def _bad_rollout(stage: _Stage) -> Iterator[_Begun]:
    box, label = stage.box, f"{CHAT}@{BAD_VERSION}"
    if all(each.version != BAD_VERSION for each in models.show_model(box, CHAT).versions):
        new = simulated_version(box.home, CHAT, BAD_VERSION, {"max_sequences": SLOTS})
        set_start_faults(Path(new.folder), error_after_tokens=_BREAKS_AFTER_TOKENS)
        models.add(box, new)
        gates.override(box, label, "the demo's bad rollout")

    def has_ended() -> bool:
        return rollouts.show_rollout(box, CHAT).state not in ("running", "promoted")

    rollouts.start(box, Start(model=label, steps=(50,)))
    try:
        what = f"{label}, which breaks off its answers, gets half of the traffic"
        yield _Begun(f"{what} until it is rolled back.", lambda: _poll(has_ended, stage.cut_short))
    finally:
        order = Abort(model=CHAT, reason="the demo's incident is over")
        _poll(lambda: has_ended() or bool(rollouts.abort(box, order)), stage.closing)


class Kind(NamedTuple):
    label: str
    happen: Callable[[_Stage], AbstractContextManager[_Begun]]


KINDS = {
    "burst": Kind("A burst: every tenant at once", _burst),
    "noisy-tenant": Kind("A noisy tenant: one floods the pool", _noisy_tenant),
    "gpu-fault": Kind("A GPU fault: one falls off the bus", _gpu_fault),
    "bad-rollout": Kind("A bad rollout: the new version fails", _bad_rollout),
}


class Incidents:
    """One at a time, so that each has one true cause. The end of a `with` block ends it."""

    def __init__(self, box: Connection, traffic: LiveTraffic, seconds: float) -> None:
        self._stage = _Stage(box, traffic, seconds, threading.Event(), threading.Event())
        self._turn = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stage.closing.set()
        self._stage.cut_short.set()
        # Kept, so that none starts from now on.
        self._turn.acquire()

    @property
    def is_under_way(self) -> bool:
        return self._turn.locked()

    def start(self, name: str) -> str:
        """Returns once it has begun, and says what is happening."""
        if name not in KINDS:
            raise NotFound(f"There is no incident '{name}'. Choose from: {', '.join(KINDS)}.")
        if not self._turn.acquire(blocking=False):
            raise Conflict("An incident is under way. Wait for it to end, or end it now.")
        with ExitStack() as ending:
            ending.callback(self._turn.release)
            self._stage.cut_short.clear()
            if self._stage.closing.is_set():
                raise Conflict("The demo is stopping.")
            begun = ending.enter_context(KINDS[name].happen(self._stage))
            threading.Thread(target=_run, args=(begun, ending.pop_all()), daemon=True).start()
        return begun.news

    def end(self) -> str:
        if not self.is_under_way:
            raise Conflict("No incident is under way.")
        self._stage.cut_short.set()
        return "The incident is ending. Its alerts resolve once the box has recovered."


def _run(begun: _Begun, ending: ExitStack) -> None:
    with ending:
        begun.last()

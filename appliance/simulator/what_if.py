"""A box in simulated time: the production planner, queue and router over modelled engines."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec import Struct, structs

from appliance.admission.tuning import QueueSettings
from appliance.clock import SECOND
from appliance.fleet.plan_types import (
    BoxView,
    EngineFacts,
    EngineReading,
    GpuFacts,
    LiveState,
    PoolFacts,
    Start,
)
from appliance.fleet.planner import Planner
from appliance.simulator.virtual.engine import EngineModel
from appliance.simulator.virtual.pool import VirtualPool
from appliance.simulator.virtual.timeline import Timeline
from appliance.simulator.virtual.traffic import Outcome, Request
from appliance.simulator.what_if_report import PoolTally, Report, TimedDecision, make_report

_PROGRESS_SECONDS = 60.0


class Workload(Struct, frozen=True, kw_only=True):
    name: str
    # In order of time. Read one at a time, so a long day need not fit in memory.
    requests: Iterable[Request]
    min_replicas: int
    max_replicas: int
    # Ready when the run begins. They are no cold starts.
    first_replicas: int


class Scenario(Struct, frozen=True, kw_only=True):
    # Alike, and all joined by NVLink.
    gpus: int = 8
    gpus_per_engine: int = 1
    cold_start_seconds: float = 150.0
    # A request attains the SLO when its first token comes within this long.
    slo_seconds: float = 1.0
    engine: EngineModel = EngineModel()
    queue: QueueSettings = QueueSettings()
    # The gateway reports once a second. Longer steps run faster, and make the scaler slower.
    plan_seconds: float = 1.0


class _Pool:
    def __init__(self, number: int, timeline: Timeline, scenario: Scenario, load: Workload) -> None:
        self.facts = PoolFacts(
            id=number,
            name=load.name,
            min_replicas=load.min_replicas,
            max_replicas=load.max_replicas,
            slots=scenario.engine.slots,
            gpus_per_engine=scenario.gpus_per_engine,
            cold_start_seconds=scenario.cold_start_seconds,
        )
        self.tally = PoolTally(load.name, scenario.slo_seconds)
        self.virtual = VirtualPool(
            timeline, scenario.engine, scenario.queue, on_outcome=self._ended
        )
        self._kv_tokens = scenario.engine.kv_tokens
        self._unended = 0
        self._all_sent = False
        self.virtual.offer(self._admitted(load.requests))

    @property
    def is_done(self) -> bool:
        return self._all_sent and not self._unended

    def _admitted(self, requests: Iterable[Request]) -> Iterator[Request]:
        for request in requests:
            if request.prompt_tokens + request.output_tokens > self._kv_tokens:
                self.tally.count_refusal("too_long")
            else:
                self._unended += 1
                yield request
        self._all_sent = True

    def _ended(self, outcome: Outcome) -> None:
        self._unended -= 1
        if outcome.first_token_seconds is None:
            self.tally.count_refusal(outcome.result)
        else:
            self.tally.count_answer(outcome.first_token_seconds)


class _Engine(Struct):
    pool: _Pool
    gpus: tuple[str, ...]
    state: LiveState = "starting"
    # Its id in the virtual pool, once it has been ready.
    virtual_id: int = 0


class WhatIf:
    def __init__(self, scenario: Scenario, workloads: Sequence[Workload], planner: Planner) -> None:
        self._scenario, self._planner = scenario, planner
        self._timeline = Timeline()
        self._gpus = tuple(
            GpuFacts(uuid=str(index), index=index, gpu_class="simulated", memory_bytes=0, domain=0)
            for index in range(scenario.gpus)
        )
        self._pools = [
            _Pool(number, self._timeline, scenario, load) for number, load in enumerate(workloads)
        ]
        self._engines: dict[int, _Engine] = {}
        self._launched = 0
        self._decisions: list[TimedDecision] = []
        vacant = iter(self._gpus)
        for pool, load in zip(self._pools, workloads, strict=True):
            for _ in range(load.first_replicas):
                gpus = tuple(next(vacant).uuid for _ in range(scenario.gpus_per_engine))
                self._make_ready(self._launch(pool, gpus))

    def run(self, progress: Callable[[float], None] = lambda seconds: None) -> Report:
        """Until the last request has ended. `progress` is told the simulated time now and then."""
        timeline, step = self._timeline, self._scenario.plan_seconds
        # The gateway learns that its pools can grow before their first request comes.
        self._plan()
        while not all(pool.is_done for pool in self._pools):
            for engine in self._engines.values():
                engine.pool.tally.gpu_seconds += len(engine.gpus) * step
            timeline.run(until=timeline.now + step)
            self._plan()
            if timeline.now % _PROGRESS_SECONDS == 0:
                progress(timeline.now)
        tallies = [pool.tally for pool in self._pools]
        return make_report(timeline.now, self._scenario.slo_seconds, tallies, self._decisions)

    def _plan(self) -> None:
        now = self._timeline.now
        self._engines = {
            number: engine
            for number, engine in self._engines.items()
            if engine.state != "draining" or engine.virtual_id in engine.pool.virtual.engines
        }
        view = BoxView(
            at=round(now * SECOND),
            gpus=self._gpus,
            pools=tuple(
                structs.replace(pool.facts, loads={"desk": pool.virtual.load()})
                for pool in self._pools
            ),
            engines=tuple(_facts(number, engine) for number, engine in self._engines.items()),
        )
        plan = self._planner.plan(now, view)
        self._decisions += (TimedDecision(now, decision.message) for decision in plan.decisions)
        for start in plan.starts:
            self._start(start)
        for drain in plan.drains:
            engine = self._engines[drain.engine_id]
            engine.state = "draining"
            engine.pool.virtual.drain_engine(engine.virtual_id)
        live = Counter(e.pool.facts.id for e in self._engines.values() if e.state != "draining")
        for pool in self._pools:
            pool.tally.most_replicas = max(pool.tally.most_replicas, live[pool.facts.id])
            can_grow = plan.pools[pool.facts.id].can_grow
            pool.virtual.set_growth(can_grow, self._scenario.cold_start_seconds)

    def _start(self, start: Start) -> None:
        pool = self._pools[start.pool_id]
        pool.tally.cold_starts += 1
        engine = self._launch(pool, start.gpus)
        self._timeline.after(self._scenario.cold_start_seconds, lambda: self._make_ready(engine))

    def _launch(self, pool: _Pool, gpus: tuple[str, ...]) -> _Engine:
        self._launched += 1
        engine = self._engines[self._launched] = _Engine(pool, gpus)
        return engine

    def _make_ready(self, engine: _Engine) -> None:
        if engine.state == "starting":
            engine.state, engine.virtual_id = "ready", engine.pool.virtual.add_engine()


def _facts(number: int, engine: _Engine) -> EngineFacts:
    reading = None
    if virtual := engine.pool.virtual.engines.get(engine.virtual_id):
        running, waiting, kv_use = virtual.figures()
        reading = EngineReading(
            running=running, waiting=waiting, kv_use=kv_use, preemptions=virtual.preemptions
        )
    return EngineFacts(
        id=number,
        pool_id=engine.pool.facts.id,
        state=engine.state,
        gpus=engine.gpus,
        reading=reading,
    )

"""Live first tokens beside a batch, in virtual time: the desk's scheduler and the simulated
engine's own batcher, with no processes and so no noise from the machine."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import NamedTuple

from appliance.admission.scheduler import Abort, Dispatch, EngineInfo, Job, PoolScheduler
from appliance.admission.tuning import QueueSettings
from appliance.simulator.engine.batcher import Batcher, Sequence
from appliance.simulator.faults import Faults

SLOTS = 64
_KV_TOKENS = 400_000
_STEP_TOKENS = 2048
_DESK_SECONDS = 0.025
_WARM_SECONDS = 15.0


class Work(NamedTuple):
    """Sizes are drawn evenly from half to one and a half times these."""

    live_rate: float = 3.0
    live_prompt: int = 800
    live_output: int = 100
    line_prompt: int = 300
    line_output: int = 300


class Outcome(NamedTuple):
    first_tokens: list[float]
    slots_used: float
    aborted: int


def around(random: Random, size: int) -> int:
    return random.randint(size // 2 + 1, size * 3 // 2)


def live_arrivals(work: Work, engines: int, seconds: float) -> Iterator[tuple[float, int, int]]:
    """When each comes, with its prompt and output tokens."""
    random, at = Random(1), 0.0
    while (at := at + random.expovariate(work.live_rate * engines)) < seconds:
        yield at, around(random, work.live_prompt), around(random, work.live_output)


class Model:
    def __init__(self, work: Work, engines: int, *, gives_way: bool = True) -> None:
        """Without `gives_way`, lines have only the engine's own lower priority."""
        self._work, self._gives_way = work, gives_way
        self._scheduler = PoolScheduler(QueueSettings())
        infos = [EngineInfo(number, SLOTS, _KV_TOKENS) for number in range(engines)]
        self._scheduler.configure(0.0, infos, {}, False, None)
        self._engines = [Batcher(SLOTS, _KV_TOKENS, _STEP_TOKENS) for _ in infos]
        self._stepping: set[Batcher] = set()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._random, self._faults = itertools.count(), Random(2), Faults()
        self._jobs: dict[str, tuple[Job, float]] = {}
        self._running: dict[str, tuple[Batcher, Sequence]] = {}
        self._first_tokens: list[float] = []
        self._used: list[int] = []
        self._now, self._aborted = 0.0, 0

    def run(self, seconds: float, *, with_batch: bool) -> Outcome:
        for at, prompt, output in live_arrivals(self._work, len(self._engines), seconds):
            self._at(at, partial(self._submit, prompt, output, is_line=False))
        for _ in range(with_batch * (SLOTS * len(self._engines) + 16)):
            self._add_line()
        self._tick()
        while self._now < seconds:
            self._now, _, happen = heapq.heappop(self._events)
            happen()
            self._decide()
        used = sum(self._used) / len(self._used) / (SLOTS * len(self._engines))
        return Outcome(self._first_tokens, used, self._aborted)

    def _at(self, moment: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), happen))

    def _tick(self) -> None:
        self._used.append(len(self._running))
        self._at(self._now + _DESK_SECONDS, self._tick)

    def _add_line(self) -> None:
        sizes = self._work.line_prompt, self._work.line_output
        self._submit(*(around(self._random, size) for size in sizes), is_line=True)

    def _submit(self, prompt: int, output: int, *, is_line: bool) -> None:
        name = str(next(self._order))
        job = Job(
            id=name,
            tenant_id=is_line,
            tier="batch" if is_line else "shared",
            weight=1,
            trust_group=str(is_line),
            prompt_tokens=prompt,
            output_tokens=output,
            sequences=1,
            prefix=b"",
            fingerprint=name.encode(),
            deadline=self._now + 3600,
            gives_way=is_line and self._gives_way,
        )
        self._jobs[name] = job, self._now
        self._scheduler.submit(self._now, job)

    def _decide(self) -> None:
        for decision in self._scheduler.decide(self._now):
            if isinstance(decision, Abort):
                self._aborted += 1
                self._end(decision.job_id)
                continue
            assert isinstance(decision, Dispatch), "the live load alone is too much for the pool"
            (job, _), engine = self._jobs[decision.job_id], self._engines[decision.engine_id]
            tokens = [1] * job.prompt_tokens, [1] * job.output_tokens
            sequence = Sequence(*tokens, job.id, decision.priority, self._now)
            self._running[job.id] = engine, sequence
            engine.add(sequence)
            if engine not in self._stepping:
                self._step(engine, [])

    def _step(self, engine: Batcher, advanced: list[Sequence]) -> None:
        for sequence in advanced:
            if (name := sequence.salt or "") not in self._running:
                continue
            job, came_at = self._jobs[name]
            if sequence.generated == 1:
                self._scheduler.progress(self._now, name, 1)
                if job.tier != "batch" and came_at > _WARM_SECONDS:
                    self._first_tokens.append(self._now - came_at)
            if sequence.generated == job.output_tokens:
                self._end(name)
        self._stepping.discard(engine)
        if (step := engine.step(self._now, self._faults)).cost:
            self._stepping.add(engine)
            ends = self._now + step.cost / self._faults.tokens_per_second
            self._at(ends, partial(self._step, engine, step.advanced))

    def _end(self, name: str) -> None:
        (engine, sequence), (job, _) = self._running.pop(name), self._jobs.pop(name)
        engine.remove(sequence)
        self._scheduler.finish(self._now, name, sequence.generated)
        if job.tier == "batch":
            self._add_line()

"""A pool's demand: the gateway's and the engines' figures joined, and their recent past."""

import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from appliance.fleet.plan_types import EngineFacts, PoolFacts

_SAMPLE_SECONDS = 0.9
_SOURCES_REMEMBERED = 64
_ROOM_SAMPLES = 3
_ROOM_KEPT_SECONDS = 3600.0


class Observation(Struct, frozen=True, kw_only=True):
    """One pool at one moment."""

    # Of one engine.
    slots: int
    minimum: int
    maximum: int
    ready: int
    # Starting or warming.
    starting: int = 0
    running: int = 0
    # In the gateway and in the engines.
    waiting: int = 0
    # Totals that never fall. Arrivals include those that were refused.
    arrivals: int = 0
    refused: int = 0
    preemptions: int = 0
    service_seconds: float | None = None
    kv_use: float | None = None
    # False while the gateway is down.
    demand_known: bool = True
    # Lines of batches run or wait. They are in none of the other figures.
    has_batch_work: bool = False


class _Total:
    """The sum of counters that come, go and start again from zero."""

    def __init__(self) -> None:
        self._last: dict[object, int] | None = None
        self._total = 0

    def add(self, counters: Mapping[str, int] | Mapping[int, int]) -> int:
        if self._last is None:
            self._last = dict(counters.items())
        for source, count in counters.items():
            last = self._last.pop(source, None)
            if last is None:
                # Its count may be days old, so it says nothing of the rate. One wakes a cold pool.
                self._total += min(count, 1)
            else:
                self._total += count - last if count >= last else count
            self._last[source] = count
        while len(self._last) > len(counters) + _SOURCES_REMEMBERED:
            del self._last[next(iter(self._last))]
        return self._total


class Observer:
    """Makes one pool's observations."""

    def __init__(self) -> None:
        self._arrivals = _Total()
        self._refused = _Total()
        self._preemptions = _Total()
        self._all_preemptions = self._live_preemptions = 0
        # A restarted desk does not know it yet, and the last value is the best guess.
        self._service_seconds: float | None = None

    def observe(self, pool: PoolFacts, engines: Sequence[EngineFacts], minimum: int) -> Observation:
        loads = pool.loads.values()
        # A warming engine runs only our own prompts.
        serving = {
            e.id: e.reading for e in engines if e.reading and e.state in ("ready", "draining")
        }
        preemptions = self._preemptions.add({e: r.preemptions for e, r in serving.items()})
        # An engine cannot tell a batch's lines from live work. The gateway can.
        if mixed := any(load.batch_in_readings for load in loads):
            serving = {}
        else:
            self._live_preemptions += preemptions - self._all_preemptions
        self._all_preemptions = preemptions
        held = sum(reading.waiting for reading in serving.values())
        # What waits inside an engine is running as far as the gateway knows: count it once.
        dispatched = max(
            sum(load.running for load in loads),
            sum(reading.running for reading in serving.values()) + held,
        )
        ready = [engine for engine in engines if engine.state == "ready"]
        kv_uses = [engine.reading.kv_use for engine in ready if engine.reading and not mixed] or [
            load.kv_use for load in loads if load.kv_use is not None
        ]
        if times := [load.service_seconds for load in loads if load.service_seconds]:
            self._service_seconds = sum(times) / len(times)
        return Observation(
            slots=pool.slots,
            minimum=minimum,
            maximum=pool.max_replicas,
            ready=len(ready),
            starting=sum(engine.state in ("starting", "warming") for engine in engines),
            running=dispatched - held,
            waiting=held + sum(load.waiting for load in loads),
            arrivals=self._arrivals.add({d: load.arrivals for d, load in pool.loads.items()}),
            refused=self._refused.add({d: load.shed for d, load in pool.loads.items()}),
            preemptions=self._live_preemptions,
            service_seconds=self._service_seconds,
            kv_use=sum(kv_uses) / len(kv_uses) if kv_uses else None,
            demand_known=bool(loads),
            has_batch_work=any(load.batch_running or load.batch_waiting for load in loads),
        )


class Sample(NamedTuple):
    at: float
    seen: Observation
    # The integral over time of the concurrency that was counted as demand.
    area: float


class History:
    """About one sample a second, however often it is fed."""

    def __init__(self) -> None:
        self._samples: list[Sample] = []

    def add(self, now: float, seen: Observation, counted: float, keep_seconds: float) -> None:
        if not self._samples:
            self._samples.append(Sample(now, seen, 0.0))
        elif now - (last := self._samples[-1]).at >= _SAMPLE_SECONDS:
            self._samples.append(Sample(now, seen, last.area + counted * (now - last.at)))
            del self._samples[: self._index(now - keep_seconds)]

    def clear(self) -> None:
        self._samples.clear()

    def since(self, at: float) -> list[Sample]:
        """From the last sample at or before that moment, or from the oldest."""
        return self._samples[self._index(at) :]

    def arrival_rate(self, now: float, seen: Observation, seconds: float) -> float:
        """A shorter past counts as quiet before it began, so that a clump is no high rate."""
        if not self._samples:
            return 0.0
        first = self._samples[self._index(now - seconds)]
        return (seen.arrivals - first.seen.arrivals) / max(seconds, now - first.at)

    def mean_concurrency(self, now: float, seconds: float) -> float | None:
        if len(self._samples) < 2:
            return None
        first, last = self._samples[self._index(now - seconds)], self._samples[-1]
        return (last.area - first.area) / (last.at - first.at) if last is not first else None

    def _index(self, at: float) -> int:
        return max(0, bisect_right(self._samples, at, key=lambda sample: sample.at) - 1)


class EngineRoom:
    """How many requests one engine really holds.

    Long prompts use up its KV cache or its prefill time before its slots. A pool that is
    overloaded with slots to spare shows this, and is then sized by what it held.
    """

    def __init__(self) -> None:
        self._requests = 0.0
        self._until = -math.inf

    def requests(self, now: float, slots: int) -> float:
        return min(slots, self._requests) if now < self._until else slots

    def learn(self, now: float, recent: Sequence[Observation]) -> None:
        """From a few seconds in which the same engines were ready."""
        # A request or so waits in any engine that is reading a prompt.
        full = [seen.running / seen.ready for seen in recent if seen.waiting > 2 * seen.ready]
        overloaded = len(full) == len(recent) or recent[-1].refused > recent[0].refused
        if overloaded and len(full) >= _ROOM_SAMPLES:
            self._requests = max(1.0, sum(full) / len(full))
            self._until = now + _ROOM_KEPT_SECONDS
        elif not full and all(seen.running / seen.ready > 1.25 * self._requests for seen in recent):
            # They hold far more with ease, so the prompts have changed.
            self._until = now

"""How many replicas one pool wants. GPU utilisation plays no part: it is near 100% at any load.

Each signal is a number of replicas, and the largest wins. A pool grows on averaged demand and is
held up by the peaks, so the gap between growing and shrinking is as wide as its traffic is noisy.
"""

import math
from typing import NamedTuple, Protocol

from msgspec import Struct

from appliance.fleet.scaling_demand import EngineRoom, History, Observation
from appliance.fleet.scaling_tuning import ScalingSettings

__all__ = ["Autoscaler", "Law", "Need", "Observation", "Want", "replicas_for", "spell_seconds"]

# A queue is standing when the requests in the pool vary by no more than this share.
_STANDING_SHARE = 0.05
_LONGEST_SERVICE_SECONDS = 600.0


class Want(Struct, frozen=True):
    replicas: int
    reason: str
    # The averaged demand in replicas, before rounding and before any bound.
    demand: float = 0.0


class Need(NamedTuple):
    """How much a pool needs one of its replicas, or one that it lacks."""

    # Since the averaged demand last asked for it, and how long it has now done so.
    unneeded_seconds: float
    needed_seconds: float
    # Since the pool would last have been overloaded without it, and how long that has now lasted.
    spare_seconds: float
    vital_seconds: float


class Law(Protocol):
    """What the planner asks of a pool's scaler. Benchmarks put other laws in our place."""

    def want(self, now: float, seen: Observation) -> Want: ...

    def need(self, now: float, replica: int) -> Need: ...

    def give_up(self, keep: int) -> None: ...


class _Signal(NamedTuple):
    replicas: float
    reason: str


def replicas_for(concurrent: float, per_replica: float) -> int:
    return _whole(concurrent / per_replica)


def spell_seconds(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"


def _whole(replicas: float) -> int:
    """Rounds up, but not for the last bit of a float."""
    return math.ceil(replicas - 1e-9)


class _Levels:
    """By replica number, from 1: when a signal last reached it, and since when without a break."""

    def __init__(self) -> None:
        self.at: dict[int, float] = {}
        self.since: dict[int, float] = {}

    def mark(self, now: float, replicas: int) -> None:
        self.since = {n: self.since.get(n, now) for n in range(1, replicas + 1)}
        self.at.update(dict.fromkeys(self.since, now))


class Autoscaler:
    def __init__(self, settings: ScalingSettings) -> None:
        self._settings = settings
        # Averaging over longer than the scale-down window would outlast that window.
        self._average_seconds = max(1.0, min(settings.average_seconds, settings.scale_down_seconds))
        self._burst_seconds = min(settings.burst_seconds, self._average_seconds)
        self._history = History()
        self._room = EngineRoom()
        self._last: Observation | None = None
        self._began = 0.0
        self._replicas = 0
        # What the pool would be overloaded without, what the average asks for, and what peaks do.
        self._vital, self._needed, self._held = _Levels(), _Levels(), _Levels()
        self._service_seconds = self._service_at = 0.0
        self._step_began, self._step_from = -math.inf, 0
        self._grew_at = self._preempted_at = -math.inf
        self._pressed_since: float | None = None

    def want(self, now: float, seen: Observation) -> Want:
        if self._last is None:
            # The past is unknown, as after a restart of the controller: assume that it needed all.
            self._began, self._last = now, seen
            self._replicas = seen.ready + seen.starting
            self._mark(now, self._replicas, self._replicas, self._replicas)
        if seen.ready > self._last.ready:
            self._grew_at = now
        growth, peak = self._signals(now, seen, self._last)
        self._last = seen

        ceiling = self._step_bounds(now)[1]
        needed = min(_whole(growth.replicas), ceiling, seen.maximum)
        vital = min(needed, _whole(growth.replicas * self._settings.slot_share))
        self._mark(now, vital, needed, max(needed, min(_whole(peak), self._replicas)))
        reason = growth.reason
        if seen.has_batch_work:
            # Held, and not needed: one engine at most, which any live demand may take.
            self._held.at[1] = now
            reason = reason if needed else "a batch has work for it"
        replicas = self._highest_need(now)
        if replicas < self._replicas:
            window = spell_seconds(self._settings.scale_down_seconds)
            reason = f"at most {replicas} needed in the last {window}"
            reason = reason if replicas else f"no request in the last {window}"
            replicas = max(replicas, min(self._replicas, self._step_bounds(now)[0]))
        replicas = self._step_to(now, min(replicas, seen.maximum))

        if replicas < (minimum := min(seen.minimum, seen.maximum)):
            return Want(minimum, f"its minimum is {minimum}", growth.replicas)
        return Want(replicas, reason, growth.replicas)

    def need(self, now: float, replica: int) -> Need:
        never = self._began - self._settings.idle_seconds
        return Need(
            now - self._needed.at.get(replica, never),
            now - self._needed.since.get(replica, now),
            now - self._vital.at.get(replica, never),
            now - self._vital.since.get(replica, now),
        )

    def give_up(self, keep: int) -> None:
        """Idle replicas went to another pool, so past peaks must not ask for them again."""
        self._held.at = {replica: at for replica, at in self._held.at.items() if replica <= keep}
        self._replicas = min(self._replicas, keep)

    def _signals(self, now: float, seen: Observation, last: Observation) -> tuple[_Signal, float]:
        """What the pool should grow to, and the peak below which it should not shrink."""
        if not seen.demand_known:
            self._history.clear()
            return _Signal(self._replicas, "demand is unknown while the gateway is down"), 0.0
        asked = bool(seen.running or seen.waiting or seen.arrivals > last.arrivals)
        if seen.ready == 0:
            # However many wait, one engine is started: the rest is decided once it serves. The
            # start is seen through, since those who were told to retry will be back.
            self._history.clear()
            self._history.add(now, seen, 0.0, 0.0)
            keep = max(1, self._replicas) if asked else min(seen.starting, self._replicas)
            return _Signal(keep, "a request woke it"), 0.0
        growth, peak = self._traffic(now, seen)
        signals = [growth, self._memory_pressure(now, seen, last)]
        if asked:
            signals.append(_Signal(1e-6, "requests are arriving"))
        # Without this, a pool that grew for KV would shrink for lack of requests, and grow again.
        kv_replicas = seen.ready * (seen.kv_use or 0.0) / self._settings.kv_limit
        strongest = max(signals, key=lambda signal: signal.replicas)
        return strongest, max(peak, kv_replicas / self._settings.slot_share if asked else 0.0)

    def _traffic(self, now: float, seen: Observation) -> tuple[_Signal, float]:
        service = self._smooth_service(now, seen)
        recent = [*(sample.seen for sample in self._history.since(now - self._burst_seconds)), seen]
        refused = seen.refused - recent[0].refused
        if all(past.ready == seen.ready for past in recent):
            self._room.learn(now, recent)
        per_replica = self._room.requests(now, seen.slots) * self._settings.slot_share

        # Little's law, over no less than a request lasts. It sees what a full pool turns away.
        burst_rate, average_rate = (
            self._history.arrival_rate(now, seen, max(seconds, service))
            for seconds in (self._burst_seconds, self._average_seconds)
        )
        backlog = seen.waiting * min(1.0, service / self._settings.backlog_seconds)
        burst = burst_rate * service + backlog
        counted = self._counted_concurrency(now, recent, burst)
        self._history.add(now, seen, counted, max(self._average_seconds, service))

        queued = all(past.waiting for past in recent)
        overloaded = queued or refused > 0 or seen.waiting >= per_replica
        rate = max(burst_rate, average_rate) if overloaded else average_rate
        mean = self._history.mean_concurrency(now, self._average_seconds)
        concurrent = counted if mean is None else mean
        if queued:
            concurrent = max(concurrent, min(counted, *(p.running + p.waiting for p in recent)))

        offered = rate * service + backlog
        facts = [f"{seen.waiting} waiting"] if overloaded and seen.waiting else []
        facts += [f"{refused} refused"] if refused else []
        if offered > concurrent:
            facts.append(f"{rate:.3g} requests a second" if rate < 100 else f"{rate:.0f} a second")
        reason = ", ".join(facts) or f"{concurrent:.0f} running"
        growth = _Signal(max(offered, concurrent) / per_replica, reason)
        return growth, max(burst, counted) / per_replica

    def _smooth_service(self, now: float, seen: Observation) -> float:
        """The gateway's figure follows few requests, and would pass its noise on to the rate."""
        latest = min(seen.service_seconds or 0.0, _LONGEST_SERVICE_SECONDS)
        kept = math.exp(min(0.0, self._service_at - now) / self._average_seconds)
        if not self._service_seconds:
            kept = 0.0
        self._service_seconds = latest + kept * (self._service_seconds - latest)
        self._service_at = now
        return self._service_seconds

    def _counted_concurrency(self, now: float, recent: list[Observation], offered: float) -> float:
        """Running plus waiting, less the part of a queue that is only a debt of the past.

        A standing queue is clients who each wait for an answer before they ask again. They hold
        the arrival rate down, so they count in full. A queue that grows, shrinks or overflows is
        the sum of an earlier shortfall; sizing a pool for it starts engines that find it gone.
        """
        first, seen = recent[0], recent[-1]
        concurrent = seen.running + seen.waiting
        if not any(past.waiting for past in recent):
            return concurrent
        if now - self._grew_at < self._settings.pressure_seconds:
            # New engines are working the queue off with every slot full, which tells nothing new.
            known = self._history.mean_concurrency(now, self._average_seconds)
            return min(concurrent, max(offered, known or 0.0))
        sizes = [past.running + past.waiting for past in recent]
        standing = max(sizes) - min(sizes) <= max(2.0, _STANDING_SHARE * concurrent)
        if seen.service_seconds is None or (standing and seen.refused == first.refused):
            return concurrent
        shrinking = seen.waiting < first.waiting
        return min(concurrent, offered if shrinking else max(offered, seen.running))

    def _memory_pressure(self, now: float, seen: Observation, last: Observation) -> _Signal:
        settings = self._settings
        if seen.preemptions > last.preemptions:
            self._preempted_at = now
        kv_full = seen.kv_use is not None and seen.kv_use > settings.kv_limit
        preempting = now - self._preempted_at <= settings.pressure_seconds / 2
        if not (kv_full or preempting) or seen.ready > last.ready:
            self._pressed_since = None
        elif self._pressed_since is None:
            self._pressed_since = now
        elif now - self._pressed_since >= settings.pressure_seconds:
            what = f"KV use {seen.kv_use:.2f}" if kv_full else "preemptions"
            # One more than is ready, so an engine that is already starting satisfies it.
            return _Signal(seen.ready + 1, f"{what} for {spell_seconds(now - self._pressed_since)}")
        return _Signal(0.0, "")

    def _mark(self, now: float, vital: int, needed: int, held: int) -> None:
        self._vital.mark(now, vital)
        self._needed.mark(now, needed)
        self._held.mark(now, held)

    def _highest_need(self, now: float) -> int:
        since = now - self._settings.scale_down_seconds
        return max((replica for replica, at in self._held.at.items() if at >= since), default=0)

    def _step_bounds(self, now: float) -> tuple[int, int]:
        in_step = now - self._step_began < self._settings.step_seconds
        size = self._step_from if in_step else self._replicas
        minimum = self._last.minimum if self._last else 0
        least = self._settings.step_replicas
        base = max(size, minimum)
        return size - max(least, size // 2), base + max(least, base)

    def _step_to(self, now: float, replicas: int) -> int:
        if replicas != self._replicas and now - self._step_began >= self._settings.step_seconds:
            self._step_began, self._step_from = now, self._replicas
        self._replicas = replicas
        return replicas

"""A pool's engines, and which of them a job may be given to."""

from collections.abc import Sequence

from appliance.admission.engines import Engine
from appliance.admission.jobs import EngineInfo, Ticket
from appliance.admission.routing import Router
from appliance.admission.tuning import QueueSettings


class Rotation:
    def __init__(self, settings: QueueSettings) -> None:
        self._kv_limit = settings.kv_limit
        self._router = Router(settings.load_bound)
        self.ready: list[Engine] = []
        # The ready engines, and those that have left with jobs still open.
        self.engines: dict[int, Engine] = {}
        self.slots = 0
        self.kv_tokens = 0

    def configure(self, infos: Sequence[EngineInfo]) -> None:
        self.ready = []
        for info in infos:
            engine = self.engines.get(info.id) or Engine(info)
            engine.resize(info)
            self.engines[info.id] = engine
            self.ready.append(engine)
        self.slots = sum(info.slots for info in infos)
        self.kv_tokens = sum(info.kv_tokens for info in infos)
        self._router.configure(self.ready)

    def is_gone(self, now: float, engine: Engine) -> bool:
        """Whether it is down or has left, with nothing open. One that has left is forgotten."""
        if engine.tickets:
            return False
        if engine in self.ready:
            return engine.is_down(now)
        del self.engines[engine.id]
        return True

    def open_engines(self, now: float) -> list[Engine]:
        return [engine for engine in self.ready if engine.is_open(now, self._kv_limit)]

    def has_other(self, now: float, ticket: Ticket) -> bool:
        only = ticket.job.engines
        return any(
            e.id not in ticket.tried and not e.is_down(now) and (only is None or e.id in only)
            for e in self.ready
        )

    def is_kv_full(self, now: float) -> bool:
        for engine in self.ready:
            if engine.kv_use <= self._kv_limit and not engine.is_down(now):
                return False
        return any(engine.kv_use > self._kv_limit for engine in self.ready)

    def live_kv_use(self, now: float) -> float | None:
        fresh = [use for e in self.ready if (use := e.live_kv_use(now)) is not None]
        return sum(fresh) / len(fresh) if fresh else None

    def slots_in_use(self) -> int:
        return self.slots - sum([e.free_slots for e in self.ready if e.free_slots > 0])

    def start(self, now: float, ticket: Ticket, candidates: list[Engine]) -> Engine:
        mean_load = 0.0
        if len(candidates) > 1:
            slots, kv_tokens = ticket.job.sequences, ticket.kv_tokens
            candidates = [
                engine
                for engine in candidates
                if slots <= engine.free_slots
                and kv_tokens <= (1 - engine.kv_use) * engine.info.kv_tokens
            ] or candidates
            loads = [engine.load for engine in self.ready if not engine.is_down(now)]
            mean_load = sum(loads) / len(loads)
        engine, cached_tokens = self._router.route(ticket.job, candidates, mean_load)
        engine.start(now, ticket, cached_tokens)
        return engine

    def end(self, engine: Engine, ticket: Ticket) -> None:
        engine.end(ticket)
        self._router.end(ticket.job)

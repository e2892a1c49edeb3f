"""A scheduler for each pool, kept in step with the catalog and with the engines' own figures."""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from appliance import clock
from appliance.admission.load import PoolLoad
from appliance.admission.scheduler import EngineInfo, PoolScheduler
from appliance.admission.tuning import QueueSettings
from appliance.gateway.desk.moment import Moment
from appliance.gateway.offer import EngineEntry, Offer, PoolEntry
from appliance.store.database import Store

_FRESH = 3 * clock.SECOND


class _Reading(Struct):
    engine_id: int
    seen_at: clock.Micros
    running: int
    waiting: int
    kv_use: float


class Pools:
    def __init__(self, settings: QueueSettings) -> None:
        self._settings = settings
        self._last_reading: dict[int, clock.Micros] = {}
        self.schedulers: dict[int, PoolScheduler] = {}
        self.ready: dict[int, EngineEntry] = {}
        # Changed in place, since waiting jobs refer to these sets.
        self.holders_of_adapter: dict[int, set[int]] = {}

    def configure(self, now: Moment, offer: Offer) -> None:
        pools = offer.pools
        # A pool that is gone keeps its scheduler, with no engines, for what is still running.
        for pool_id in self.schedulers.keys() - {pool.id for pool in pools}:
            self.schedulers[pool_id].configure(now.seconds, [], {}, False, None)
        for pool in pools:
            if pool.id not in self.schedulers:
                self.schedulers[pool.id] = PoolScheduler(self._settings)
            engines = [EngineInfo(e.id, e.slots, e.kv_tokens) for e in pool.engines]
            self.schedulers[pool.id].configure(
                now.seconds, engines, pool.reservations, pool.can_grow, pool.cold_start_seconds
            )
        self.ready = {engine.id: engine for pool in pools for engine in pool.engines}
        before = self.holders_of_adapter
        for holders in before.values():
            holders.clear()
        self.holders_of_adapter = {a.id: before.get(a.id, set()) for a in offer.adapters}
        for adapter in offer.adapters:
            self.holders_of_adapter[adapter.id].update(adapter.engines)

    def choose(self, now: Moment, pools: list[PoolEntry], tenant_id: int) -> PoolEntry:
        """A model has a pool for each class of GPU: the tenant's reserved one, or the emptiest."""
        if len(pools) == 1:
            return pools[0]

        def rank(pool: PoolEntry) -> tuple[bool, bool, bool, float]:
            load = self.schedulers[pool.id].load(now.seconds)
            use = (load.running + load.waiting) / max(load.slots, 1)
            return not pool.engines, not pool.can_serve, tenant_id not in pool.reservations, use

        return min(pools, key=rank)

    def observe(self, now: Moment, store: Store) -> None:
        readings = store.rows(
            _Reading, "SELECT * FROM engine_load WHERE seen_at > ?", [now.at - _FRESH]
        )
        for reading in readings:
            engine = self.ready.get(reading.engine_id)
            if engine and self._last_reading.get(engine.id) != reading.seen_at:
                self.schedulers[engine.pool_id].observe(
                    now.seconds, engine.id, reading.running, reading.waiting, reading.kv_use
                )
        self._last_reading = {reading.engine_id: reading.seen_at for reading in readings}

    def count_elsewhere(self, open_by_engine: Mapping[int, int]) -> None:
        for scheduler in self.schedulers.values():
            scheduler.count_elsewhere(open_by_engine)

    def loads(self, now: Moment) -> dict[int, PoolLoad]:
        return {pool_id: each.load(now.seconds) for pool_id, each in self.schedulers.items()}

    def open_by_engine(self) -> Counter[int]:
        counts: Counter[int] = Counter()
        for scheduler in self.schedulers.values():
            counts.update(scheduler.open_by_engine())
        return +counts

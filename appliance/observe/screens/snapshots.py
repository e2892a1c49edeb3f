"""Puts each screen's snapshot together, from one moment of the store."""

from collections import Counter
from statistics import fmean

from appliance.billing.currency import box_currency
from appliance.clock import SECOND, Micros, to_datetime
from appliance.fleet import gpu_views, maintenance, reports
from appliance.fleet.overview import PoolView
from appliance.fleet.reports import EventView
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.observe.desks import live_desks
from appliance.observe.screens import tenant_lines
from appliance.observe.screens.shapes import (
    EngineLine,
    GpusSnapshot,
    OverviewSnapshot,
    PoolDetail,
    PoolLine,
    PoolsSnapshot,
    Pulse,
    Snapshot,
    TenantsSnapshot,
)
from appliance.observe.screens.traffic import STEP, Traffic
from appliance.observe.screens.troubles import find_troubles
from appliance.registry.rollouts import views as rollouts
from appliance.store.database import Store
from appliance.tenants.dated_rows import dated_rows
from appliance.tenants.operators import Operator

_EVENTS_SHOWN, _EVENTS_SEARCHED = 50, 5000
_TENANTS_SHOWN = 20
_OPEN = """
    SELECT pool_id, engine_id IS NOT NULL, count(*) FROM open_requests WHERE tenant_id != 0
    GROUP BY 1, 2"""
_ABOUT_POOL = """
    subject = 'pool ' || ?1 OR (subject LIKE 'engine %' AND instr(subject, ' (' || ?1 || ')'))"""


class Look:
    """One look at the box. `traffic` must be held for as long as this is used."""

    def __init__(
        self,
        store: Store,
        home: Home,
        settings: Settings,
        traffic: Traffic,
        operator: Operator,
        now: Micros,
    ) -> None:
        traffic.catch_up(store, now)
        self._store, self._settings, self._traffic, self._now = store, settings, traffic, now
        self._status = reports.box_status(store, home)
        self._gpus = gpu_views.list_gpus(store, settings.gpus, now)
        self._pool_ids: dict[str, int] = dict(store.execute("SELECT name, id FROM pools"))
        self._running: Counter[int] = Counter()
        self._queued: Counter[int] = Counter()
        for pool, dispatched, count in store.execute(_OPEN):
            (self._running if dispatched else self._queued)[pool] = count
        self._today = tenant_lines.spent_today(store, now)
        self._pulse = Pulse(
            at=to_datetime(now),
            operator=operator.name,
            role=operator.role,
            mode="simulated" if self._gpus.source == "simulated" else self._status.mode,
            currency=box_currency(store),
            tokens_a_second=traffic.tokens_a_second(steps=1)[0],
            running=self._running.total(),
            queued=self._queued.total(),
            revenue_today_nano=sum(self._today.values()),
            troubles=find_troubles(
                live_desks(store, home),
                self._status.pools,
                self._gpus,
                in_maintenance=maintenance.is_closed(store),
                now=now,
            ),
        )

    def pulse(self) -> Snapshot:
        return Snapshot(pulse=self._pulse)

    def overview(self) -> OverviewSnapshot:
        return OverviewSnapshot(
            pulse=self._pulse,
            gpus=self._gpus,
            pools=self._pool_lines(),
            engines=self._status.engines,
            step_seconds=STEP // SECOND,
            tokens_a_second=self._traffic.tokens_a_second(),
            tenants=tenant_lines.busiest(self._store, self._traffic, self._today, _TENANTS_SHOWN),
            events=self._events("TRUE"),
        )

    def pools(self, name: str | None) -> PoolsSnapshot:
        """With the detail of the named pool, or else of the first."""
        pools = self._status.pools
        chosen = next((pool for pool in pools if pool.name == name), pools[0] if pools else None)
        detail = self._pool_detail(chosen) if chosen else None
        return PoolsSnapshot(pulse=self._pulse, pools=self._pool_lines(), detail=detail)

    def tenants(self, name: str | None) -> TenantsSnapshot:
        store, traffic, now = self._store, self._traffic, self._now
        return TenantsSnapshot(
            pulse=self._pulse,
            tenants=tenant_lines.tenant_lines(store, traffic, self._settings.limits, now),
            detail=tenant_lines.tenant_detail(store, traffic, name, now) if name else None,
        )

    def gpus(self) -> GpusSnapshot:
        events = self._events("subject LIKE 'gpu%'")
        return GpusSnapshot(pulse=self._pulse, gpus=self._gpus, events=events)

    def _pool_lines(self) -> list[PoolLine]:
        hit_rates, _ = self._traffic.hit_rates()
        lines = []
        for pool in self._status.pools:
            number = self._pool_ids[pool.name]
            ready = [e for e in self._status.engines if e.pool == pool.name and e.state == "ready"]
            kv_uses = [engine.kv_use for engine in ready if engine.kv_use is not None]
            lines.append(
                PoolLine(
                    pool=pool,
                    running=self._running[number],
                    queued=self._queued[number],
                    slots=sum(engine.slots or 0 for engine in ready),
                    kv_use=fmean(kv_uses) if kv_uses else None,
                    hit_rate=hit_rates.get(number),
                    tokens_a_second=self._traffic.tokens_a_second(number, steps=1)[0],
                )
            )
        return lines

    def _pool_detail(self, pool: PoolView) -> PoolDetail:
        _, hit_rates = self._traffic.hit_rates()
        first_token, per_token = self._traffic.latencies(self._pool_ids[pool.name])
        latest = rollouts.show_all(self._store, self._now)
        return PoolDetail(
            name=pool.name,
            engines=[
                EngineLine(engine=engine, hit_rate=hit_rates.get(engine.id))
                for engine in self._status.engines
                if engine.pool == pool.name
            ],
            step_seconds=STEP // SECOND,
            first_token=first_token,
            per_token=per_token,
            events=self._events(_ABOUT_POOL, pool.name),
            rollout=next((rollout for rollout in latest if rollout.model == pool.model), None),
        )

    def _events(self, condition: str, *values: str) -> list[EventView]:
        sql = f"""SELECT * FROM events
            WHERE id > (SELECT max(id) FROM events) - {_EVENTS_SEARCHED} AND ({condition})
            ORDER BY id DESC LIMIT {_EVENTS_SHOWN}"""
        return dated_rows(self._store, EventView, sql, values)

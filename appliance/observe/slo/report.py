"""Everything that `tokenbooth slo` shows."""

from appliance.clock import DAY, MINUTE, SECOND, Micros, to_datetime
from appliance.host.settings import Settings
from appliance.isolation.health import engine_health, salt_sample
from appliance.observe.recent_requests import seqs_between
from appliance.observe.slo import downtime, tallies
from appliance.observe.slo.burn import scaled
from appliance.observe.slo.downtime import IsAlive
from appliance.observe.slo.follower import IS_LIVE_TRAFFIC
from appliance.observe.slo.standing import pool_names, standing
from appliance.observe.slo.tallies import Series
from appliance.observe.slo.tally import Tally
from appliance.observe.slo.views import EngineIndicators, PoolIndicators, SloReport, TenantAborts
from appliance.store.database import Store

_RECENT = 5 * MINUTE
_FRESH = 5 * SECOND
_MOST_REQUESTS_READ = 10_000


def report(store: Store, settings: Settings, is_alive: IsAlive, now: Micros) -> SloReport:
    span = scaled(_RECENT, settings.slo.speed_up, least=30 * SECOND)
    since = tallies.floor(now - span, tallies.SLICE)
    seconds = (now - since) / SECOND
    names, recent = pool_names(store), tallies.tallies_since(store, since, now)
    period = tallies.counts_since(store, now - settings.slo.period_days * DAY, now)
    isolation, is_healthy = isolation_in_words(store, settings, now)
    return SloReport(
        at=to_datetime(now),
        period_days=settings.slo.period_days,
        speed_up=settings.slo.speed_up,
        slos=standing(store, settings.slo, settings.alerts, now),
        recent_seconds=span // SECOND,
        recent=[
            PoolIndicators(pool=names[pool_id], tier=tier, indicators=tally.indicators(seconds))
            for (pool_id, tier), tally in sorted(recent.items())
            if tier and pool_id in names
        ],
        engines=_engines(store, recent, seconds, now),
        aborts=_aborts(store, since, now),
        settlement_lag_seconds=round(downtime.settlement_lag(store, is_alive, now) / SECOND, 1),
        isolation=isolation,
        isolation_healthy=is_healthy,
        gateway_down_seconds=round(sum(counts.down_us for counts in period.values()) / SECOND),
    )


def isolation_in_words(store: Store, settings: Settings, now: Micros) -> tuple[str, bool | None]:
    engines = [e for e in engine_health(store, settings.isolation, now) if e.watched]
    salts = salt_sample(store)
    leaked = "SELECT count(*) FROM engines WHERE leaked_at IS NOT NULL AND ended_at IS NULL"
    if store.value(leaked) or (salts and salts.result == "leak"):
        return "the canary found a leak", False
    if stale := sum(engine.stale for engine in engines):
        return f"the canary is stale on {stale} of {len(engines)} engines", False
    if not (passed := sum(engine.passed_at is not None for engine in engines)):
        return "no canary has passed yet", None
    return f"the canary passed on {passed} of {len(engines)} engines", True


def _engines(
    store: Store, recent: dict[Series, Tally], seconds: float, now: Micros
) -> list[EngineIndicators]:
    rows = store.execute(
        """SELECT pools.id, name, sum(waiting), max(kv_use) FROM pools
           LEFT JOIN engines ON pool_id = pools.id AND ended_at IS NULL
           LEFT JOIN engine_load ON engine_id = engines.id AND seen_at > ?
           WHERE enabled GROUP BY pools.id""",
        [now - _FRESH],
    )
    return [
        EngineIndicators(
            pool=name,
            waiting=waiting,
            kv_use=kv_use,
            preemptions_per_minute=None
            if kv_use is None
            else recent.get(Series(pool_id, ""), Tally()).preemptions * 60 / seconds,
        )
        for pool_id, name, waiting, kv_use in rows
    ]


def _aborts(store: Store, since: Micros, now: Micros) -> list[TenantAborts]:
    seqs = seqs_between(store, since, now)[-_MOST_REQUESTS_READ:]
    return store.rows(
        TenantAborts,
        f"""SELECT name AS tenant, requests, aborted, 1.0 * aborted / requests AS abort_rate FROM (
                SELECT tenant_id, count(*) AS requests, sum(outcome = 'client_left') AS aborted
                FROM requests WHERE seq >= ? AND seq < ? AND {IS_LIVE_TRAFFIC} GROUP BY tenant_id
            ) JOIN tenants ON id = tenant_id WHERE aborted ORDER BY aborted DESC LIMIT 10""",
        [seqs.start, seqs.stop],
    )

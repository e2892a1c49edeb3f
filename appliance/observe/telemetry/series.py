"""The box's own series. Counters are the all-time tallies, so they agree with the bill and
survive restarts. No label names a tenant or a key."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from appliance.admission.load import PoolLoad
from appliance.billing.money import NANO
from appliance.clock import SECOND, Micros
from appliance.fleet import maintenance
from appliance.fleet.gpu_faults import strains
from appliance.fleet.gpu_views import GpuView, list_gpus
from appliance.host.home import Home
from appliance.host.settings import Settings
from appliance.isolation.health import engine_health
from appliance.observe.alerts import book
from appliance.observe.alerts.checks import is_gateway_up
from appliance.observe.alerts.degraded import with_degraded
from appliance.observe.slo import downtime, tallies
from appliance.observe.slo.downtime import IsAlive
from appliance.observe.slo.objectives import InForce, target_of
from appliance.observe.slo.standing import NO_POOL_NAME, pool_names, standing
from appliance.observe.slo.tallies import NO_POOL
from appliance.observe.slo.tally import SLIS, Tally
from appliance.store.database import Store

Samples = Mapping[tuple[str, ...], float | None]

# Each is one of the stored histograms' bounds, so its count is exact.
BUCKET_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250, 1000)
_RESULTS = ("served", "failed", "shed", "aborted", "rejected")
_HISTOGRAMS = {
    "first_token": "Time from a request's arrival to its first token.",
    "per_token": "A request's mean time between output tokens.",
    "queue_wait": "Time spent waiting for a slot.",
    "duration": "Time from a served request's arrival to its end.",
}


class Scrape(NamedTuple):
    store: Store
    home: Home
    settings: Settings
    is_alive: IsAlive
    now: Micros


def pool_labels(store: Store) -> dict[int, str]:
    """A dedicated pool is named after its tenant, so here it goes by its number."""
    rows = store.execute(
        """SELECT pools.id, iif(tenant_id IS NULL, pools.name, models.name || ':pool-' || pools.id)
           FROM pools JOIN models ON models.id = model_id"""
    )
    return dict(rows) | {NO_POOL: NO_POOL_NAME}


def gauge(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    family = GaugeMetricFamily(f"tokenbooth_{name}", meaning, labels=labels.split())
    return _filled(family, samples)


def _counter(name: str, meaning: str, labels: str, samples: Samples) -> Metric:
    family = CounterMetricFamily(f"tokenbooth_{name}", meaning, labels=labels.split())
    return _filled(family, samples)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, samples: Samples) -> Metric:
    """What is unknown has no sample."""
    for labels, value in samples.items():
        if value is not None:
            family.add_metric(labels, value)
    return family


def families(scrape: Scrape) -> list[Metric]:
    pools = pool_labels(scrape.store)
    return [
        *_traffic(scrape.store, pools),
        *_budgets(scrape, pools),
        *_fleet(scrape, pools),
        *_gpus(scrape),
        *_box(scrape),
    ]


def _traffic(store: Store, pools: dict[int, str]) -> Iterator[Metric]:
    every, in_force = tallies.all_time(store), InForce(store)
    known = {(pools[s.pool_id], s.tier): s for s in every if s.tier and s.pool_id in pools}
    sums = {labels: every[series] for labels, series in known.items()}

    def by(names: Iterable[str], field: str = "{}") -> Samples:
        return {(*k, n): getattr(t, field.format(n)) for k, t in sums.items() for n in names}

    yield _counter("requests", "Requests by how they ended.", "pool tier result", by(_RESULTS))
    good: Samples = {labels: tally.good for labels, tally in sums.items()}
    yield _counter("good_requests", "Served within both latency objectives.", "pool tier", good)
    tokens = by(("prompt", "cached", "output"), "{}_tokens")
    yield _counter(
        "tokens", "Tokens charged for. Prompt includes cached.", "pool tier kind", tokens
    )
    revenue: Samples = {labels: tally.cost_nano / NANO for labels, tally in sums.items()}
    yield _counter("revenue", "Charges, in the box's currency.", "pool tier", revenue)
    events = {(*labels, sli): tally.events(sli) for labels, tally in sums.items() for sli in SLIS}
    of_sli = "pool tier sli"
    totals: Samples = {labels: each.total for labels, each in events.items()}
    yield _counter("slo_events", "Requests that an SLI judged.", of_sli, totals)
    bad: Samples = {labels: each.bad for labels, each in events.items()}
    yield _counter("slo_bad_events", "Requests that missed the objective.", of_sli, bad)
    targets: Samples = {
        (*labels, sli): target_of(in_force[series], sli)
        for labels, series in known.items()
        for sli in SLIS
    }
    yield gauge("slo_target", "The share of requests that must meet it.", of_sli, targets)
    for name, meaning in _HISTOGRAMS.items():
        yield _histogram(name, meaning, sums)
    preempted: Samples = {
        (label,): every.get(tallies.Series(pool_id, ""), Tally()).preemptions
        for pool_id, label in pools.items()
        if pool_id != NO_POOL
    }
    yield _counter("preemptions", "Requests that engines preempted.", "pool", preempted)
    down = sum(tally.down_us for tally in every.values()) / SECOND
    yield _counter("gateway_down_seconds", "Time down or in maintenance.", "", {(): down})


def _histogram(name: str, meaning: str, sums: Mapping[tuple[str, str], Tally]) -> Metric:
    family = HistogramMetricFamily(f"tokenbooth_{name}_seconds", meaning, labels=["pool", "tier"])
    for labels, tally in sums.items():
        counts = getattr(tally, name)
        buckets = [(str(float(le)), counts.up_to(round(le * SECOND))) for le in BUCKET_SECONDS]
        family.add_metric(labels, [*buckets, ("+Inf", counts.size)], counts.sum_us / SECOND)
    return family


def _budgets(scrape: Scrape, pools: dict[int, str]) -> Iterator[Metric]:
    store, settings = scrape.store, scrape.settings
    label_of = {name: pools[pool_id] for pool_id, name in pool_names(store).items()}
    slos = standing(store, settings.slo, settings.alerts, scrape.now)
    left: Samples = {(label_of[slo.pool], slo.tier, slo.sli): slo.budget_left for slo in slos}
    meaning = "What is left of the period's error budget."
    yield gauge("slo_budget_left_ratio", meaning, "pool tier sli", left)


def _fleet(scrape: Scrape, pools: dict[int, str]) -> Iterator[Metric]:
    store = scrape.store
    engines = store.execute(
        "SELECT pool_id, state, count(*) FROM engines WHERE ended_at IS NULL GROUP BY 1, 2"
    )
    statuses = store.execute(
        "SELECT id, failed FROM pools LEFT JOIN pool_status ON pool_id = id WHERE enabled"
    ).fetchall()
    by_state: dict[tuple[str, ...], float] = {(pools[id_], "ready"): 0 for id_, _ in statuses}
    by_state |= {(pools[pool_id], state): count for pool_id, state, count in engines}
    yield gauge("engines", "Live engines.", "pool state", by_state)
    failed: Samples = {(pools[pool_id],): has_failed for pool_id, has_failed in statuses}
    yield gauge("pool_failed", "1 when it has given up starting engines.", "pool", failed)
    loads = [
        (pools[pool_id], msgspec.json.decode(load, type=PoolLoad))
        for desk, pool_id, load in store.execute("SELECT desk, pool_id, load FROM desk_pools")
        if pool_id in pools and scrape.is_alive(desk)
    ]
    open_requests = Counter[tuple[str, ...]]()
    for pool, load in loads:
        open_requests.update({(pool, "running"): load.running, (pool, "waiting"): load.waiting})
    yield gauge("open_requests", "Requests at the gateway now.", "pool state", open_requests)
    slots: Samples = {(pool,): load.slots for pool, load in loads}
    yield gauge("slots", "How many requests the ready engines take at once.", "pool", slots)
    canaries = [e for e in engine_health(store, scrape.settings.isolation, scrape.now) if e.watched]
    meaning = "Engines that have passed no canary in time."
    yield gauge("canary_stale_engines", meaning, "", {(): sum(e.stale for e in canaries)})
    leaks = store.value("SELECT count(*) FROM engines WHERE leaked_at IS NOT NULL")
    yield _counter("canary_leaks", "Engines on which the canary found a leak.", "", {(): leaks})


def _gpus(scrape: Scrape) -> Iterator[Metric]:
    listed = list_gpus(scrape.store, scrape.settings.gpus, scrape.now).gpus
    gpus: dict[tuple[str, ...], GpuView] = {(gpu.uuid,): gpu for gpu in listed}
    readings: dict[str, tuple[str, Callable[[GpuView], float | None]]] = {
        "fault": ("1 while it is faulty or missing.", _has_fault),
        "throttled": ("1 while heat or its hardware slows it.", _is_throttled),
        "temperature_celsius": ("Its temperature.", lambda gpu: gpu.reading.celsius),
        "power_watts": ("Its power draw.", lambda gpu: gpu.reading.watts),
        "memory_used_bytes": ("Its memory in use.", lambda gpu: gpu.reading.used_bytes),
    }
    for name, (meaning, read) in readings.items():
        yield gauge(f"gpu_{name}", meaning, "gpu", {key: read(gpu) for key, gpu in gpus.items()})


def _has_fault(gpu: GpuView) -> bool | None:
    if gpu.standing == "missing":
        return True
    return None if gpu.health == "unknown" else gpu.health == "fault"


def _is_throttled(gpu: GpuView) -> bool | None:
    return None if gpu.health == "unknown" else bool(strains(gpu.reading))


def _box(scrape: Scrape) -> Iterator[Metric]:
    store, home, _, is_alive, now = scrape
    alerts = with_degraded(home, book.list_alerts(store, now, resolved=False, limit=10_000))
    firing = Counter[tuple[str, ...]]((alert.name, alert.urgency) for alert in alerts)
    yield gauge("alerts_firing", "The box's own alerts.", "name urgency", firing)
    total, _, free = shutil.disk_usage(home.root)
    plain = {
        "gateway_up": ("1 while a gateway runs.", is_gateway_up(store, is_alive)),
        "maintenance": ("1 during maintenance.", maintenance.is_closed(store)),
        "settlement_lag_seconds": (
            "Time since the gateway last committed.",
            downtime.settlement_lag(store, is_alive, now) / SECOND,
        ),
        "disk_free_bytes": ("Free space on the store's disk.", free),
        "disk_size_bytes": ("The size of the store's disk.", total),
    }
    for name, (meaning, value) in plain.items():
        yield gauge(name, meaning, "", {(): value})

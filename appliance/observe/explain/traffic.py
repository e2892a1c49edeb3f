"""What a pool's requests were like in a stretch of time."""

from collections import defaultdict

from appliance.clock import MINUTE, SECOND, Micros
from appliance.observe.explain.evidence import Arm, Load, Phases, Span, Stretch
from appliance.observe.recent_requests import seqs_between
from appliance.observe.slo import tallies
from appliance.observe.slo.follower import IS_LIVE_TRAFFIC
from appliance.observe.slo.tallies import NO_POOL
from appliance.observe.slo.tally import SHED_CODES, Tally
from appliance.store.database import Store

# Of a longer stretch, evenly spread runs of records are read.
_MOST_READ, _RUNS = 100_000, 20
_TENANTS = f"""
    SELECT tenant_id, count(*), total(prompt_tokens - cached_tokens + completion_tokens),
        total(queue_us), count(queue_us),
        total(first_token_us - queue_us), count(first_token_us - queue_us)
    FROM requests WHERE seq >= ? AND seq < ? AND pool_id = ? AND {IS_LIVE_TRAFFIC}
    GROUP BY tenant_id"""
_SHED = f"""
    SELECT tenant_id, total(count) FROM refusals WHERE minute_at >= ? AND minute_at < ?
    AND pool_id = ? AND code IN {SHED_CODES} GROUP BY tenant_id"""
_SAMPLED = f"""
    SELECT tenant_id, avg(at BETWEEN ? AND ?) FROM recent_refusals WHERE at >= ? AND at < ?
    AND pool_id = ? AND code IN {SHED_CODES} GROUP BY tenant_id"""
_OPEN = f"""
    SELECT tenant_id, count(*) FROM open_requests WHERE admitted_at BETWEEN ? AND ?
    AND pool_id = ? AND {IS_LIVE_TRAFFIC} GROUP BY tenant_id"""


def summed(store: Store, pool_id: int, span: Span, now: Micros) -> Tally:
    """The pool's tiers and engines together, with the gateway's downtime."""
    step, total = tallies.finest_step(span[0], now), Tally()
    for _, series, tally in tallies.read(store, step, tallies.floor(span[0], step), span[1]):
        if series.pool_id == pool_id or series == (NO_POOL, ""):
            total.add(tally)
    return total


def arm_of(tally: Tally) -> Arm:
    judged = tally.served + tally.failed + tally.shed
    return Arm(judged, judged - tally.good)


def stretch(store: Store, pool_id: int, span: Span, now: Micros) -> Stretch:
    tally, (since, until) = summed(store, pool_id, span, now), span
    oldest = store.value("SELECT admitted_at FROM requests ORDER BY seq LIMIT 1")
    seconds = max(0, until - max(since, oldest or since)) / SECOND
    if seconds < 1 or oldest is None:
        return Stretch(tally=tally)
    asked: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
    times = [0.0] * 4
    seqs = seqs_between(store, since, until)
    runs = _sample(seqs)
    scale = len(seqs) / max(1, sum(map(len, runs)))
    for run in runs:
        for tenant, requests, tokens, *sums in store.execute(
            _TENANTS, [run.start, run.stop, pool_id]
        ):
            asked[tenant][0] += requests * scale
            asked[tenant][1] += tokens * scale
            times = [total + more for total, more in zip(times, sums, strict=True)]
    for tenant, waiting in store.execute(_OPEN, [since, until, pool_id]):
        asked[tenant][0] += waiting
    shed = _shed_by_tenant(store, pool_id, span)
    unrecorded = min(tally.shed, all_shed := sum(shed.values()))
    for tenant, count in shed.items():
        asked[tenant][0] += unrecorded * count / all_shed
    names = dict(store.execute("SELECT id, name FROM tenants"))
    return Stretch(
        tally=tally,
        seconds=seconds,
        phases=Phases(
            queue=_mean(times[0], times[1]),
            prefill=_mean(times[2], times[3]),
            per_token=_mean(tally.per_token.sum_us, tally.decodes),
        ),
        tenants={
            names.get(tenant, f"#{tenant}"): Load(requests / seconds, tokens / seconds)
            for tenant, (requests, tokens) in asked.items()
            if requests
        },
    )


def _shed_by_tenant(store: Store, pool_id: int, span: Span) -> dict[int, float]:
    """Refusals are counted by the minute. Their samples say how many fell in the span itself, so
    that a flood which ended earlier in its first minute is not taken for part of it."""
    minutes = tallies.floor(span[0], MINUTE), tallies.floor(span[1] - 1, MINUTE) + MINUTE
    within = dict(store.execute(_SAMPLED, [*span, *minutes, pool_id]))
    return {
        tenant: count * part
        for tenant, count in store.execute(_SHED, [*minutes, pool_id])
        if (part := within.get(tenant, 1))
    }


def _sample(seqs: range) -> list[range]:
    if len(seqs) <= _MOST_READ:
        return [seqs]
    starts = range(0, len(seqs), len(seqs) // _RUNS)[:_RUNS]
    return [seqs[start : start + _MOST_READ // _RUNS] for start in starts]


def _mean(total_us: float, count: float) -> float | None:
    return total_us / count / SECOND if count else None

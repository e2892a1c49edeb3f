"""Who asked a pool for how much, counted when a request came and not when it ended.

A full pool serves its tenants fairly, so what has been served hides the one that floods it. That
one's requests are waiting, or were shed.
"""

from collections import Counter

from appliance.clock import MINUTE, SECOND, Micros
from appliance.observe.explain.evidence import Asked, Load, Span
from appliance.observe.explain.traffic import sampled_rows
from appliance.observe.recent_requests import seqs_between
from appliance.observe.slo.follower import IS_LIVE_TRAFFIC
from appliance.observe.slo.tallies import SLICE, floor
from appliance.observe.slo.tally import SHED_CODES
from appliance.store.database import Store

# A request that waited this long found the pool full.
_A_WAIT = SECOND // 4
# How long after it came a request's record is looked for.
_LASTS = 2 * MINUTE
_OURS = f"pool_id = :pool AND {IS_LIVE_TRAFFIC} AND admitted_at BETWEEN :since AND :until"
_SETTLED = f"FROM requests WHERE seq >= :start AND seq < :stop AND {_OURS}"
_WAITING = f"FROM open_requests WHERE {_OURS} AND engine_id IS NULL AND admitted_at < :long_ago"
_BY_TENANT = f"""
    SELECT tenant_id, count(*), total(prompt_tokens > 0),
        total(prompt_tokens - cached_tokens + completion_tokens) {_SETTLED} GROUP BY tenant_id"""
_OPEN = f"SELECT tenant_id, count(*) FROM open_requests WHERE {_OURS} GROUP BY tenant_id"
_SHED = f"""
    SELECT minute_at, tenant_id, total(count) FROM refusals WHERE minute_at BETWEEN ? AND ?
    AND pool_id = ? AND code IN {SHED_CODES} GROUP BY minute_at, tenant_id"""
_SAMPLED = f"""
    SELECT at - at % {MINUTE}, tenant_id, avg(at BETWEEN ? AND ?) FROM recent_refusals
    WHERE pool_id = ? AND code IN {SHED_CODES} GROUP BY 1, 2"""


def onset(store: Store, pool_id: int, trouble: Span, now: Micros) -> Micros:
    """When the load came that shows in the trouble: with the first request that had to wait."""
    # Tallies run a little behind.
    latest = trouble[0] - SLICE
    terms = {"pool": pool_id, "since": trouble[0] - _LASTS, "until": latest}
    seqs = seqs_between(store, trouble[0], min(trouble[1], trouble[0] + _LASTS))
    waited = f"""SELECT min(admitted_at) {_SETTLED}
                 AND (queue_us >= {_A_WAIT} OR engine_id IS NULL AND duration_us >= {_A_WAIT})"""
    times = [at for _, (at,) in sampled_rows(store, waited, seqs, terms)]
    times.append(store.value(f"SELECT min(admitted_at) {_WAITING}", terms | {"long_ago": now}))
    return min((at for at in times if at), default=latest)


def asked(store: Store, pool_id: int, span: Span, now: Micros) -> Asked:
    oldest = store.value("SELECT admitted_at FROM requests ORDER BY seq LIMIT 1")
    since, until = span
    seconds = (until - max(since, oldest or since)) / SECOND
    if seconds < 1 or oldest is None:
        return Asked()
    terms = {"pool": pool_id, "since": since, "until": until}
    shed = _shed(store, pool_id, span, now)
    requests, served, tokens = Counter(shed), Counter[int](), Counter[int]()
    # In one view of the store, or a request that ends meanwhile is counted twice or never.
    with store.read():
        seqs = seqs_between(store, since, until + _LASTS)
        for scale, (tenant, *sums) in sampled_rows(store, _BY_TENANT, seqs, terms):
            for counter, more in zip((requests, served, tokens), sums, strict=True):
                counter[tenant] += more * scale
        requests.update(dict(store.execute(_OPEN, terms).fetchall()))
        waiting = store.value(f"SELECT count(*) {_WAITING}", terms | {"long_ago": now - _A_WAIT})
    names = dict(store.execute("SELECT id, name FROM tenants"))
    usual_size = tokens.total() / max(1, served.total())

    def load(tenant: int) -> Load:
        # What has not been served is taken to be like what has.
        size = tokens[tenant] / served[tenant] if served[tenant] else usual_size
        return Load(requests[tenant] / seconds, requests[tenant] * size / seconds)

    return Asked(
        seconds=seconds,
        tenants={names.get(tenant, f"#{tenant}"): load(tenant) for tenant in +requests},
        waiting=waiting,
        shed=shed.total(),
    )


def _shed(store: Store, pool_id: int, span: Span, now: Micros) -> Counter[int]:
    """Refusals are counted by the minute. Their samples say how many fell in the span itself, so
    that a flood which ended earlier in its first minute is not taken for part of it."""
    since, until = span
    within = {(at, tenant): part for at, tenant, part in store.execute(_SAMPLED, [*span, pool_id])}
    shed = Counter[int]()
    for at, tenant, count in store.execute(_SHED, [floor(since, MINUTE), until, pool_id]):
        end = max(at + 1, min(at + MINUTE, now))
        by_time = max(0, min(end, until) - max(at, since)) / (end - at)
        shed[tenant] += round(count * within.get((at, tenant), by_time))
    return shed

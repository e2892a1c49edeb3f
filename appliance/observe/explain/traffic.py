"""How a pool's requests fared in a stretch of time."""

from collections.abc import Iterator, Mapping
from typing import Any

from appliance.clock import SECOND, Micros
from appliance.observe.explain.evidence import Arm, Phases, Span, Stretch
from appliance.observe.recent_requests import seqs_between
from appliance.observe.slo import tallies
from appliance.observe.slo.follower import IS_LIVE_TRAFFIC
from appliance.observe.slo.tallies import NO_POOL
from appliance.observe.slo.tally import Tally
from appliance.store.database import Store

# Of a longer stretch, evenly spread runs of records are read.
_MOST_READ, _RUNS = 100_000, 20
_TIMES = f"""
    SELECT total(queue_us), count(queue_us),
        total(first_token_us - queue_us), count(first_token_us - queue_us)
    FROM requests WHERE seq >= :start AND seq < :stop AND pool_id = :pool AND {IS_LIVE_TRAFFIC}"""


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
    tally, times = summed(store, pool_id, span, now), [0.0] * 4
    for _, sums in sampled_rows(store, _TIMES, seqs_between(store, *span), {"pool": pool_id}):
        times = [total + more for total, more in zip(times, sums, strict=True)]
    phases = Phases(
        queue=_mean(times[0], times[1]),
        prefill=_mean(times[2], times[3]),
        per_token=_mean(tally.per_token.sum_us, tally.decodes),
    )
    return Stretch(tally=tally, seconds=(span[1] - span[0]) / SECOND, phases=phases)


def sampled_rows(
    store: Store, query: str, seqs: range, terms: Mapping[str, int]
) -> Iterator[tuple[float, Any]]:
    """Each with how many records one of the sample stands for. The query has `start` and `stop`."""
    runs, scale = [seqs], 1.0
    if len(seqs) > _MOST_READ:
        starts = range(0, len(seqs), len(seqs) // _RUNS)[:_RUNS]
        runs = [seqs[start : start + _MOST_READ // _RUNS] for start in starts]
        scale = len(seqs) / _MOST_READ
    for run in runs:
        for row in store.execute(query, {**terms, "start": run.start, "stop": run.stop}):
            yield scale, row


def _mean(total_us: float, count: float) -> float | None:
    return total_us / count / SECOND if count else None

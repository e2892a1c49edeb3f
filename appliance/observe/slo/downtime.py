"""When the gateway was not serving. It leaves no records then, which must not pass for health."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from appliance.clock import DAY, HOUR, MINUTE, SECOND, Micros
from appliance.observe.slo import tallies
from appliance.observe.slo.tallies import Series
from appliance.store.database import Store

Span = tuple[Micros, Micros]
IsAlive = Callable[[str], bool]

# A desk reports once a second.
_HANDOVER = 2 * SECOND
STALLED = 10 * SECOND


class Outage(Struct, frozen=True):
    since: Micros
    until: Micros
    # Requests a second before it began: pool, tier and rate.
    rates: list[tuple[int, str, float]]

    def lost(self, start: Micros, end: Micros) -> Iterator[tuple[Series, int]]:
        """Rounded from the outage's start, so that it adds up alike however it is cut."""
        for pool_id, tier, rate in self.rates:
            before, after = (
                math.ceil(round(rate * (at - self.since) / SECOND, 6)) for at in (start, end)
            )
            yield Series(pool_id, tier), after - before


def gaps(served: Iterable[Span], start: Micros, end: Micros) -> Iterator[Span]:
    """What `served` leaves uncovered from `start` to `end`."""
    for first, last in [*sorted(served), (end, end)]:
        if start < min(first, end):
            yield start, min(first, end)
        start = max(start, last)


def served_spans(store: Store, is_alive: IsAlive, now: Micros) -> list[Span]:
    ended = store.execute("SELECT started_at, seen_at FROM ended_desks")
    spans = [(started_at, seen_at + _HANDOVER) for started_at, seen_at in ended]
    for desk, started_at, seen_at in store.execute("SELECT id, started_at, seen_at FROM desks"):
        if not is_alive(desk):
            spans.append((started_at, seen_at + _HANDOVER))
        else:
            # A silent desk may have served through an outage of the store, so it is taken for
            # stalled only in the moment at which we can write and it does not.
            spans.append((started_at, now if now - seen_at < STALLED else now - _HANDOVER))
    return spans


def begin_outage(store: Store, since: Micros, now: Micros) -> Outage:
    """Traffic is presumed to go on as in the hour before, or failing that the day before."""
    pools = {pool_id for (pool_id,) in store.execute("SELECT id FROM pools WHERE enabled")}
    rates: dict[Series, float] = {}
    # Once the box has had traffic, quiet time counts too: a last minute's burst is not its rate.
    first_hour = store.value("SELECT min(at) FROM slo_tallies WHERE step = ?", [HOUR])
    in_use_from = since if first_hour is None else min(since, first_hour + HOUR)
    for look_back in (DAY, HOUR):
        step = max(tallies.finest_step(since - look_back, now), MINUTE if look_back < DAY else HOUR)
        requests: Counter[Series] = Counter()
        first, down = max(in_use_from, since - look_back), Counter[Micros]()
        for at, series, tally in tallies.read(store, step, since - look_back, since):
            down[at] += tally.down_us
            if series.pool_id in pools and tally.requests:
                requests[series] += tally.requests
                first = min(first, at)
        up = since - first - sum(span for at, span in down.items() if at >= first)
        seconds = max(up, MINUTE) / SECOND
        rates |= {series: count / seconds for series, count in requests.items()}
    return Outage(since, since, [(*series, rate) for series, rate in rates.items()])


def settlement_lag(store: Store, is_alive: IsAlive, now: Micros) -> Micros:
    """Since the last commit of a desk that lives, or that has left requests open."""
    reported = dict(store.execute("SELECT id, seen_at FROM desks"))
    waiting = [seen_at for desk, seen_at in reported.items() if is_alive(desk)]
    open_rows = store.execute("SELECT desk, min(admitted_at) FROM open_requests GROUP BY desk")
    waiting += [reported.get(desk, admitted_at) for desk, admitted_at in open_rows]
    return max(0, now - min(waiting, default=now))

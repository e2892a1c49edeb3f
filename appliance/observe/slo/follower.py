"""Turns new records into tallies, each exactly once: the bookmark is committed with the sums."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from msgspec import Struct, structs

from appliance.clock import HOUR, MINUTE, SECOND, Micros
from appliance.observe import bookmarks
from appliance.observe.slo import downtime, tallies
from appliance.observe.slo.downtime import IsAlive, Outage
from appliance.observe.slo.objectives import InForce
from appliance.observe.slo.tallies import NO_POOL, SLICE, Series, floor
from appliance.observe.slo.tally import SHED_CODES, Record, Tally
from appliance.protocol.errors import KINDS
from appliance.store.database import Store

# Batches, and the box's own requests, are left out.
IS_LIVE_TRAFFIC = "tenant_id != 0 AND batch_id IS NULL"
KV_FULL = 0.9

_READER = "slo"
# Of one transaction, so that it stays short.
_MOST_RECORDS, _MOST_SLICES = 10_000, 64
# A desk can still add to the refusals of a minute for this long.
_LATE = 2 * MINUTE
_FRESH = 5 * SECOND
# Maintenance is counted by the time that it lasts.
_OUR_FAULT = [code for code, kind in KINDS.items() if kind.status >= 500 and code != "maintenance"]
_REFUSALS = f"""
    SELECT minute_at, tenant_id, pool_id, code, count, coalesce(tier, 'shared')
    FROM refusals LEFT JOIN tenants ON id = tenant_id
    WHERE minute_at >= ? AND minute_at < ? AND tenant_id != 0
        AND code IN {tuple({*_OUR_FAULT, *SHED_CODES})}"""


class Place(Struct, kw_only=True):
    seq: int = 0
    # Refusals are counts that grow. Earlier minutes are done; these are the counts taken since.
    refusals_from: Micros = 0
    refusals: dict[str, int] = {}
    preemptions: dict[int, int] = {}
    # The gateway's time is accounted for up to here. None until a desk has been seen.
    watched_until: Micros | None = None
    outage: Outage | None = None


class _Batch:
    def __init__(self, store: Store, now: Micros) -> None:
        self.store, self.now = store, now
        self.place = bookmarks.load(store, _READER, Place) or Place()
        self.slices: defaultdict[tuple[Micros, Series], Tally] = defaultdict(Tally)
        self.is_behind = False
        self._objectives = InForce(store)

    def tally_at(self, at: Micros, series: Series) -> Tally:
        step = SLICE if at > self.now - 10 * MINUTE else tallies.finest_step(at, self.now)
        return self.slices[floor(at, step), series]

    def take(self, record: Record) -> None:
        series = Series(record.pool_id, record.tier)
        self.tally_at(record.settled_at, series).take(record, self._objectives[series])

    def take_requests(self) -> None:
        rows = self.store.execute(
            f"""SELECT seq, {IS_LIVE_TRAFFIC}, {", ".join(Record._fields)} FROM requests
                WHERE seq > ? ORDER BY seq""",
            [self.place.seq],
        )
        for taken, (seq, counts, *columns) in enumerate(rows):
            if taken >= _MOST_RECORDS or len(self.slices) >= _MOST_SLICES:
                self.is_behind = True
                break
            self.place.seq = seq
            if counts:
                self.take(Record(*columns))
        rows.close()

    def take_refusals(self) -> None:
        place, now = self.place, self.now
        # After a clock that ran ahead, the minutes from now on are new to us.
        start = min(place.refusals_from, floor(now, MINUTE))
        ends = "SELECT (SELECT min(minute_at) FROM refusals WHERE minute_at >= ?), max(minute_at)"
        [(first, last)] = self.store.execute(f"{ends} FROM refusals", [start])
        if first is None:
            return
        end = min(first + HOUR, now + MINUTE)
        done = max(start, min(end, min(last, now) - _LATE))
        self.is_behind |= done == end
        taken = {}
        for minute, tenant_id, pool_id, code, count, tier in self.store.execute(
            _REFUSALS, [start, end]
        ):
            key = f"{minute} {tenant_id} {pool_id} {code}"
            if minute >= done:
                taken[key] = count
            if (more := count - place.refusals.get(key, 0)) > 0:
                tally = self.tally_at(min(now, minute + MINUTE - 1), Series(pool_id, tier))
                if code in SHED_CODES:
                    tally.shed += more
                else:
                    tally.failed += more
        place.refusals_from, place.refusals = done, taken

    def take_engines(self, elapsed: Micros) -> None:
        rows = self.store.execute(
            """SELECT id, pool_id, total, kv_use >= ? AND seen_at > ? FROM engine_load
               JOIN engines ON id = engine_id JOIN engine_preemptions USING (engine_id)""",
            [KV_FULL, self.now - _FRESH],
        ).fetchall()
        for engine_id, pool_id, total, is_full in rows:
            if (more := total - self.place.preemptions.get(engine_id, 0)) > 0:
                self.tally_at(self.now, Series(pool_id, "")).preemptions += more
            if is_full:
                self.tally_at(self.now, Series(pool_id, "")).kv_full_us = elapsed
        self.place.preemptions = {engine_id: total for engine_id, _, total, _ in rows if total}

    def take_downtime(self, is_alive: IsAlive) -> None:
        place, now = self.place, self.now
        served = downtime.served_spans(self.store, is_alive, now)
        if place.watched_until is None and not served:
            return
        closed_at = self.store.value("SELECT maintenance_at FROM box") or now
        served = [(first, min(last, closed_at)) for first, last in served if first < closed_at]
        start = max(min(place.watched_until or now, now), now - tallies.KEPT[HOUR])
        for first, last in downtime.gaps(served, start, now):
            if place.outage is None or place.outage.until != first:
                place.outage = downtime.begin_outage(self.store, first, now)
            while first < last:
                if len(self.slices) >= _MOST_SLICES:
                    place.watched_until, self.is_behind = first, True
                    return
                step = tallies.finest_step(first, now)
                end = min(last, floor(first, step) + step)
                self._take_gap(place.outage, first, end, planned=first >= closed_at)
                place.outage, first = structs.replace(place.outage, until=end), end
        place.watched_until = now

    def _take_gap(self, outage: Outage, start: Micros, end: Micros, *, planned: bool) -> None:
        self.tally_at(start, Series(NO_POOL, "")).down_us += end - start
        for series, count in outage.lost(start, end):
            if count and planned:
                self.tally_at(start, series).planned += count
            elif count:
                self.tally_at(start, series).lost += count


def follow(store: Store, is_alive: IsAlive, now: Micros, elapsed: Micros = 0) -> bool:
    """One transaction's worth. True when more is waiting. `elapsed` is since the last call."""
    with store.read():
        batch = _Batch(store, now)
        before = structs.replace(batch.place)
        batch.take_requests()
        if not batch.is_behind:
            batch.take_refusals()
        if not batch.is_behind:
            batch.take_engines(elapsed)
            batch.take_downtime(is_alive)
        rows = tallies.rows_with(store, batch.slices, now)
    until = batch.place.watched_until
    is_recent = until is None or abs(until - (before.watched_until or 0)) < MINUTE
    if not rows and is_recent and structs.replace(before, watched_until=until) == batch.place:
        return False
    with store.write():
        tallies.put(store, rows)
        bookmarks.save(store, _READER, batch.place)
        tallies.prune(store, now)
        store.execute("DELETE FROM ended_desks WHERE seen_at < ?", [(until or 0) - MINUTE])
    return batch.is_behind


def add_history(store: Store, records: Iterable[Record], now: Micros) -> None:
    """For generated history that is not in `requests`. Call it before the controller starts.

    Rows that are in `requests` need nothing: the controller tallies them when it starts.
    """
    remaining = iter(records)
    while some := list(islice(remaining, 100_000)):
        with store.write():
            batch = _Batch(store, now)
            for record in some:
                batch.take(record)
            tallies.put(store, tallies.rows_with(store, batch.slices, now))

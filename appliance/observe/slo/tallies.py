"""The stored tallies. Each is kept at several steps, so a window of any length is a few rows."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import msgspec

from appliance.clock import DAY, HOUR, MINUTE, SECOND, Micros
from appliance.observe.slo.histogram import Histogram
from appliance.observe.slo.tally import COUNT_NAMES, Counts, Tally, counts_of
from appliance.store.database import Store

SLICE = 5 * SECOND
ALL_TIME = 0
# How long the rows of each step are kept, finest first.
KEPT: dict[Micros, Micros] = {SLICE: 30 * MINUTE, MINUTE: 4 * DAY, HOUR: 92 * DAY, DAY: 800 * DAY}
NO_POOL = 0

_COLUMNS = ", ".join(COUNT_NAMES)
_SUMS = ", ".join(f"sum({name})" for name in COUNT_NAMES)
_PUT = f"""REPLACE INTO slo_tallies (step, at, pool_id, tier, {_COLUMNS}, histograms)
    VALUES ({", ".join("?" * (len(COUNT_NAMES) + 5))})"""
_RANGE = "FROM slo_tallies WHERE step = ? AND at >= ? AND at < ?"
_PRUNED_AT_ONCE = 200
_histograms = msgspec.json.Decoder(list[Histogram])


class Series(NamedTuple):
    pool_id: int
    # '' for what belongs to no tier: the engines' figures, and the gateway's downtime.
    tier: str


Slices = Mapping[tuple[Micros, Series], Tally]
Row = tuple[object, ...]


def floor(at: Micros, step: Micros) -> Micros:
    return at - at % step


def finest_step(at: Micros, now: Micros) -> Micros:
    """The finest of which rows are still kept at that time."""
    return next((step for step, kept in KEPT.items() if floor(at, step) >= now - kept), DAY)


def rows_with(store: Store, slices: Slices, now: Micros) -> list[Row]:
    """The stored rows with these added. Nobody else may write tallies before `put`."""
    sums: defaultdict[tuple[Micros, Micros, Series], Tally] = defaultdict(Tally)
    for (at, series), tally in slices.items():
        sums[ALL_TIME, 0, series].add(tally)
        for step, kept in KEPT.items():
            if floor(at, step) >= now - kept:
                sums[step, floor(at, step), series].add(tally)
    query = f"SELECT {_COLUMNS}, histograms FROM slo_tallies WHERE (step, at, pool_id, tier) = "
    rows: list[Row] = []
    for (step, at, series), tally in sums.items():
        for *counts, histograms in store.execute(query + "(?, ?, ?, ?)", [step, at, *series]):
            tally.add(_tally(counts, histograms))
        rows.append((step, at, *series, *counts_of(tally), msgspec.json.encode(tally.histograms)))
    return rows


def put(store: Store, rows: list[Row]) -> None:
    """Inside a transaction."""
    store.connection.executemany(_PUT, rows)


def prune(store: Store, now: Micros) -> None:
    """A few rows a call, so that a clock that is wrong for a moment costs little."""
    for step, kept in KEPT.items():
        store.execute(
            f"""DELETE FROM slo_tallies WHERE (step, at, pool_id, tier) IN
                (SELECT step, at, pool_id, tier {_RANGE} LIMIT {_PRUNED_AT_ONCE})""",
            [step, 0, now - kept - step],
        )


def counts_since(store: Store, since: Micros, now: Micros) -> dict[Series, Counts]:
    """From the start of the finest row that holds `since`."""
    ranges = list(_cover(since, now))
    rows = " UNION ALL ".join(f"SELECT pool_id, tier, {_COLUMNS} {_RANGE}" for _ in ranges)
    found = store.execute(
        f"SELECT pool_id, tier, {_SUMS} FROM ({rows}) GROUP BY pool_id, tier",
        [bound for each in ranges for bound in each],
    )
    return {Series(pool_id, tier): Counts(*counts) for pool_id, tier, *counts in found}


def tallies_since(store: Store, since: Micros, now: Micros) -> dict[Series, Tally]:
    sums: defaultdict[Series, Tally] = defaultdict(Tally)
    for step, start, end in _cover(since, now):
        for _, series, tally in read(store, step, start, end):
            sums[series].add(tally)
    return dict(sums)


def all_time(store: Store) -> dict[Series, Tally]:
    return {series: tally for _, series, tally in read(store, ALL_TIME, 0, 1)}


def read(
    store: Store, step: Micros, start: Micros, end: Micros, pool_id: int | None = None
) -> Iterator[tuple[Micros, Series, Tally]]:
    """Oldest first."""
    found = store.execute(
        f"""SELECT at, pool_id, tier, {_COLUMNS}, histograms {_RANGE}
            AND pool_id = coalesce(?, pool_id) ORDER BY at""",
        [step, start, end, pool_id],
    )
    for at, pool, tier, *counts, histograms in found:
        yield at, Series(pool, tier), _tally(counts, histograms)


def _tally(counts: list[int], histograms: bytes) -> Tally:
    return Tally(*counts, *_histograms.decode(histograms))  # type: ignore[arg-type]


def _cover(since: Micros, now: Micros) -> Iterator[tuple[Micros, Micros, Micros]]:
    """Fine rows up to the next whole minute, minutes up to the next hour, and so on."""
    finest = finest_step(since, now)
    start = floor(since, finest)
    for step, coarser in pairwise(step for step in KEPT if step >= finest):
        end = -floor(-start, coarser)
        yield step, start, end
        start = end
    # Not beyond today, where only a wrong clock can have written.
    yield DAY, start, floor(now, DAY) + DAY

"""One drill, from the box's start to the verdicts."""

import asyncio
import contextlib
import math
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import uvloop

from appliance.fleet.engine_rows import IS_LIVE
from bench.drill import box_verdicts, verdicts
from bench.drill.errands import Errands
from bench.drill.ledgers import read_duckdb, read_store
from bench.drill.load import Load
from bench.drill.schedule import FULL_SECONDS, KINDS, LANES, Timetable, run_lane, top_up_the_poor
from bench.drill.shapes import Shape
from bench.drill.stage import WORKERS, Stage
from bench.drill.verdicts import Verdict
from bench.drill.watch import Watch

# In a full drill. One of another length is held to its share.
_LEAST_FAULTS, _LEAST_SERVED = 100, 100_000
_PACE_MARGIN = 1.08
_PROGRESS_SECONDS = 30
_RECOVERY_SECONDS, _STOP_SECONDS = 120, 90
_SHORT_POOLS = """SELECT name FROM pools WHERE enabled AND min_replicas >
    (SELECT count(*) FROM engines WHERE pool_id = pools.id AND state = 'ready')"""


class Outcome(NamedTuple):
    verdicts: list[Verdict]
    logged_errors: Counter[str]


class Course:
    def __init__(self, stage: Stage, shapes: Iterator[Shape], seconds: float, seed: int) -> None:
        self.watch = Watch(stage)
        self._stage, self._box, self._books = stage, stage.box, stage.books
        self._shapes, self._seconds, self._seed = shapes, seconds, seed
        self._least_served = math.ceil(_LEAST_SERVED * seconds / FULL_SECONDS)
        self._least_faults = math.ceil(_LEAST_FAULTS * seconds / FULL_SECONDS)

    def run(self) -> Outcome:
        """However it ends, the box is stopped."""
        try:
            self._stage.start()
            paths = self._box.http.get("/openapi.json").json()["paths"]
            routes = [f"{method.upper()} {path}" for path in paths for method in paths[path]]
            times = Timetable(time.monotonic(), self._seconds)
            recovery = uvloop.run(self._strain(times))
            strays = self._stop_and_count()
        finally:
            self._stage.stopping.set()
            if hasattr(self._box, "process"):
                with contextlib.suppress(AssertionError):
                    self._box.stop()
        self.watch.search_everything()
        found = [*self._judge_books(), *self._judge_box(times, routes), strays, recovery]
        return Outcome(found, self.watch.logged_errors())

    async def _strain(self, times: Timetable) -> Verdict:
        stage, loop = self._stage, asyncio.get_running_loop()
        load = Load(stage, self._shapes, self._seed)
        errands = Errands(stage, load, self._seed)
        with ThreadPoolExecutor(len(LANES) + 2) as threads:
            try:
                beside = [
                    loop.run_in_executor(threads, self.watch.run, times),
                    loop.run_in_executor(threads, top_up_the_poor, stage, times),
                    *(
                        loop.run_in_executor(threads, run_lane, stage, lane, times, self._seed)
                        for lane in LANES
                    ),
                ]
                load.spawn(errands.visit_accounts())
                load.spawn(errands.run_batches(cancelling=False))
                load.spawn(errands.run_batches(cancelling=True))
                load.spawn(self._tell_progress(times, load))
                await load.run(times.seconds, round(_PACE_MARGIN * self._least_served))
                errands.is_over = True
                await load.finish()
                for result in await asyncio.gather(*beside, return_exceptions=True):
                    if result is not None:
                        self._books.surprises.append(f"A part of the drill failed: {result!r}")
            except BaseException:
                stage.stopping.set()
                raise
        with contextlib.suppress(TimeoutError):
            stage.wait_for(lambda: not self._box.query(_SHORT_POOLS), "pools", _RECOVERY_SECONDS)
        # The gateway takes a moment to see an engine that has just become ready.
        await asyncio.sleep(1)
        short = [pool["name"] for pool in self._box.query(_SHORT_POOLS)]
        return box_verdicts.box_recovers(short, await load.unserved_models())

    async def _tell_progress(self, times: Timetable, load: Load) -> None:
        told_at, told_faults = 0.0, 0
        while times.elapsed < times.seconds:
            await asyncio.sleep(2)
            # New connections spread over the workers, and idle ones do not pass for a leak.
            load.client.close()
            if (at := times.elapsed) - told_at >= _PROGRESS_SECONDS:
                books = self._books
                news = books.faults[told_faults:]
                told_at, told_faults = at, told_faults + len(news)
                kinds = " ".join(note.kind + "?" * (not note.applied) for note in news)
                print(
                    f"{at // 60:2.0f}:{at % 60:02.0f}  {books.served:,} served of "
                    f"{len(books.requests):,}, {len(books.surprises)} surprises, "
                    f"{told_faults} faults: {kinds}",
                    flush=True,
                )

    def _stop_and_count(self) -> Verdict:
        def count(left: dict[int, str]) -> Verdict:
            return box_verdicts.no_stray_process(running, WORKERS, pids, left)

        # An engine may be on its way in or out.
        deadline = time.monotonic() + 30
        while True:
            pids = [
                row["pid"] for row in self._box.query(f"SELECT pid FROM engines WHERE {IS_LIVE}")
            ]
            running = self._stage.processes()
            if not count({}).findings or time.monotonic() > deadline:
                break
            time.sleep(1)
        self._box.process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired, TimeoutError):
            self._box.process.wait(_STOP_SECONDS)
            self._stage.wait_for(lambda: not self._stage.processes(), "processes to end", 5)
        return count(self._stage.processes())

    def _judge_books(self) -> list[Verdict]:
        """Against DuckDB's records, since the store prunes its own when the clock leaps."""
        books, stored, duckdb = self._books, read_store(self._box.home), read_duckdb(self._box.home)
        return [
            verdicts.ledger_is_exact(books.credit_nano, duckdb.records, stored),
            verdicts.duckdb_equals_ledger(duckdb, stored.ledger),
            verdicts.billed_once_as_seen(books.requests, duckdb.records),
            verdicts.clean_streams_are_whole(books.requests),
            verdicts.caches_are_private(books.requests, duckdb.records, books.rotations),
            verdicts.errors_have_causes(books.requests, books.surprises),
        ]

    def _judge_box(self, times: Timetable, routes: list[str]) -> list[Verdict]:
        books, watch, span = self._books, self.watch, (times.long_lives, times.seconds)
        search = watch.search
        return [
            box_verdicts.enough_faults(books.faults, KINDS, self._least_faults),
            box_verdicts.enough_requests(books.served, self._least_served, books.routes, routes),
            box_verdicts.no_marker_on_disk(search.traces, watch.unsearched, search.bytes_read),
            box_verdicts.memory_is_flat(watch.samples, span),
            box_verdicts.descriptors_are_flat(watch.samples, span),
            box_verdicts.wal_is_flat(watch.wal_sizes),
        ]

"""Keeps unfinished batches running and expired files going, in one worker of the box."""

import asyncio
import logging
import math
import time

from appliance import clock
from appliance.batches.housekeeping import tidy
from appliance.gateway.batches.feeder import GatewayStopping
from appliance.gateway.batches.run import BatchRun
from appliance.gateway.worker import Worker
from appliance.store.database import Store

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5
_TIDY_SECONDS = 60.0
_AFTER_FAILURE_SECONDS = 10.0
_RUNNING_A_TENANT = 4
# Batches that only have to be ended get places of their own.
_MOST_ENDING = 4
# Every tenant's first batch comes before any tenant's second.
_DUE = f"""
    SELECT id, ending, turn FROM (
        SELECT id, seq, stop_code IS NOT NULL OR expires_at <= ? AS ending,
            row_number() OVER (PARTITION BY tenant_id ORDER BY seq) AS turn
        FROM batches WHERE ended_at IS NULL
    ) WHERE ending OR turn <= {_RUNNING_A_TENANT} ORDER BY ending DESC, turn, seq"""


class Runner:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._rules = worker.settings.batches
        self._runs: dict[str, asyncio.Task[None]] = {}
        self._tidied_at = -math.inf

    async def run(self) -> None:
        try:
            while True:
                due = await asyncio.to_thread(self._look)
                self._start(due)
                await asyncio.sleep(_ROUND_SECONDS if due or self._rules.enabled else _TIDY_SECONDS)
        except asyncio.CancelledError:
            for run in self._runs.values():
                run.cancel()
            await asyncio.gather(*self._runs.values(), return_exceptions=True)
            raise

    def _look(self) -> list[tuple[str, bool, int]]:
        try:
            with Store(self._worker.home.store) as store:
                if time.monotonic() - self._tidied_at >= _TIDY_SECONDS:
                    self._tidied_at = time.monotonic()
                    tidy(store, self._worker.home.batch_files, self._rules, clock.now())
                return store.execute(_DUE, [clock.now()]).fetchall()
        except Exception:
            # What runs goes on meanwhile.
            log.exception("The batches could not be looked at.")
            time.sleep(_ROUND_SECONDS)
            return []

    def _start(self, due: list[tuple[str, bool, int]]) -> None:
        self._runs = {batch_id: run for batch_id, run in self._runs.items() if not run.done()}
        for batch_id, ending, turn in due:
            if batch_id not in self._runs and len(self._runs) < self._places(ending, turn):
                self._runs[batch_id] = asyncio.create_task(self._run_one(batch_id))

    def _places(self, ending: bool, turn: int) -> int:
        """A batch keeps its place for hours, so half are left for tenants that have none."""
        most = self._rules.max_running
        return most + _MOST_ENDING if ending else most if turn == 1 else math.ceil(most / 2)

    async def _run_one(self, batch_id: str) -> None:
        try:
            await BatchRun(self._worker, batch_id, self._lines_each).run()
        except* GatewayStopping:
            pass
        except* Exception as failures:
            cause: BaseException = failures
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            log.error("Batch %s was interrupted, and will go on.", batch_id, exc_info=cause)
            if not self._worker.retiring.is_set():
                await asyncio.sleep(_AFTER_FAILURE_SECONDS)

    def _lines_each(self) -> int:
        return max(1, self._rules.max_open_lines // len(self._runs))

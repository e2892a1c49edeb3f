"""Scrapes a serving engine once a second, and raises when the watchdog finds it stalled."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NoReturn

from appliance import clock
from appliance.fleet.diagnosis import EngineFault
from appliance.fleet.engine_client import EngineClient, Metrics, NoAnswer
from appliance.fleet.watchdog import Watchdog

_SCRAPE_SECONDS = 1.0
_SCRAPE_DEADLINE = 2.0
_FRESH_SECONDS = 5.0
# An idle engine's core is checked this often, so that a tenant is seldom the first to find it hung.
_IDLE_CHECK_SECONDS = 10.0
_CORE_DEADLINE = 3


class EngineMonitor:
    def __init__(self, client: EngineClient, has_open_requests: Callable[[], bool]) -> None:
        self._client = client
        self._has_open_requests = has_open_requests
        self._metrics: Metrics | None = None
        self._scraped_at = 0.0
        self._core_in_doubt = False
        self.seen_at: clock.Micros = 0

    @property
    def metrics(self) -> Metrics | None:
        """None when there is no fresh scrape."""
        return self._metrics if time.monotonic() - self._scraped_at < _FRESH_SECONDS else None

    async def watch(self, limit_seconds: float, step_allowance: Callable[[], float]) -> NoReturn:
        watchdog = Watchdog(limit_seconds, step_allowance, time.monotonic())
        helpers = {"idle": asyncio.create_task(self._check_while_idle())}
        try:
            while True:
                metrics = await self._scrape()
                has_work = self._core_in_doubt or self._has_open_requests()
                verdict = watchdog.look(time.monotonic(), metrics, has_work=has_work)
                if verdict == "stalled":
                    symptom = "had work and made no progress" if metrics else "did not answer"
                    raise EngineFault(f"it {symptom} for {watchdog.quiet_seconds:.0f} s")
                if verdict == "probe" and ("probe" not in helpers or helpers["probe"].done()):
                    helpers["probe"] = asyncio.create_task(self._probe(watchdog))
                await asyncio.sleep(clock.seconds_to_beat(_SCRAPE_SECONDS))
        finally:
            for task in helpers.values():
                task.cancel()

    async def _scrape(self) -> Metrics | None:
        try:
            self._metrics = await self._client.metrics(_SCRAPE_DEADLINE)
        except NoAnswer:
            return None
        self._scraped_at, self.seen_at = time.monotonic(), clock.now()
        return self._metrics

    async def _probe(self, watchdog: Watchdog) -> None:
        with contextlib.suppress(NoAnswer):
            await self._client.generate("1, 2, 3,", 1)
            self._core_in_doubt = False
            watchdog.note_progress()

    async def _check_while_idle(self) -> None:
        while True:
            before = self._metrics
            await asyncio.sleep(_IDLE_CHECK_SECONDS)
            if before is not None and before != self._metrics:
                self._core_in_doubt = False
                continue
            try:
                await self._client.check_core(_CORE_DEADLINE)
            except NoAnswer:
                self._core_in_doubt = True

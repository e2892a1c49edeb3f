"""Runs operators' SQL in processes of its own, so that no query can harm or starve the box."""

import asyncio
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import msgspec

from appliance.analytics.query_process import OUTCOME, RESULT, Order, Outcome, too_large
from appliance.analytics.remote import Query, QueryResult
from appliance.analytics.tuning import UsageSettings
from appliance.errors import Invalid, Unavailable
from appliance.host.home import Home

_WAIT_FOR_A_TURN_SECONDS = 10.0
# For the process to start. The query's own time is kept by an alarm in it.
_START_SECONDS = 20.0
_PASSED_ON = ("PYTHONPATH", "LD_LIBRARY_PATH")


class Sandbox:
    def __init__(self, home: Home, settings: UsageSettings) -> None:
        self._home, self._settings = home, settings
        self._turns = asyncio.Semaphore(settings.queries_at_once)
        self._scratch = home.run / "queries"
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def run(self, query: Query) -> QueryResult:
        try:
            await asyncio.wait_for(self._turns.acquire(), _WAIT_FOR_A_TURN_SECONDS)
        except TimeoutError:
            raise Unavailable(
                f"The box runs {self._settings.queries_at_once} queries at once "
                "(usage.queries_at_once), and is busy with others. Try again."
            ) from None
        try:
            self._scratch.mkdir(mode=0o700, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
                order = Order(str(self._home.usage), folder, self._settings, query)
                return self._answer(Path(folder), await self._run_process(order))
        finally:
            self._turns.release()

    async def _run_process(self, order: Order) -> int | None:
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "appliance.analytics.query_process"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.DEVNULL,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        )
        try:
            seconds = self._settings.query_seconds + _START_SECONDS
            await asyncio.wait_for(process.communicate(msgspec.json.encode(order)), seconds)
        except TimeoutError:
            return -signal.SIGALRM
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        return process.returncode

    def _answer(self, folder: Path, status: int | None) -> QueryResult:
        settings = self._settings
        if status == -signal.SIGALRM:
            raise Invalid(
                f"The query was stopped after {settings.query_seconds:g} s (usage.query_seconds). "
                "Ask for less: a filter on `day` helps most."
            )
        if status == -signal.SIGXFSZ:
            raise too_large(settings)
        if status != 0:
            raise Invalid(
                f"The query's process ended with status {status}, most likely for want of memory "
                "(usage.query_memory_mib). Ask for less."
            )
        outcome = msgspec.json.decode((folder / OUTCOME).read_bytes(), type=Outcome)
        if outcome.error is not None:
            raise (Invalid if outcome.is_the_querys else Unavailable)(outcome.error)
        return QueryResult(outcome.columns, (folder / RESULT).read_bytes())

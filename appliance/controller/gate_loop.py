"""Runs the gates that operators order, and ends those that nobody is running."""

import asyncio
import contextlib
import logging
from functools import partial
from typing import NoReturn

from appliance import clock
from appliance.controller.backend import Backend
from appliance.errors import StoreUnavailable
from appliance.fleet import maintenance
from appliance.registry.gate import runs
from appliance.registry.gate.examiner import Examiner
from appliance.store.database import Store
from appliance.tenants.audit import BOX, Act

log = logging.getLogger(__name__)

_ROUND_SECONDS = 0.5
_STOPPED = "The controller stopped, so run the gate again."
_BROKE = "The controller had an internal error, and its log has the place."


async def run_gates(backend: Backend) -> NoReturn:
    tasks: dict[int, asyncio.Task[None]] = {}
    try:
        while True:
            with contextlib.suppress(StoreUnavailable):
                await _one_round(backend, tasks)
            await asyncio.sleep(_ROUND_SECONDS)
    finally:
        for run_id, task in tasks.items():
            task.cancel()
            # Failing that, the next controller does it.
            with contextlib.suppress(StoreUnavailable):
                await backend.write(partial(_interrupt, run_id, _STOPPED))


async def _one_round(backend: Backend, tasks: dict[int, asyncio.Task[None]]) -> None:
    unfinished = {run.id: run for run in await backend.read(runs.unfinished)}
    for run_id in tasks.keys() - unfinished.keys():
        tasks.pop(run_id).cancel()
    for run in unfinished.values():
        task = tasks.get(run.id)
        if task is None and run.state == "queued":
            if not await backend.read(maintenance.is_closed):
                tasks[run.id] = asyncio.create_task(_examine(backend, run))
        elif task is None or task.done():
            await backend.write(partial(_interrupt, run.id, _BROKE if task else _STOPPED))


async def _examine(backend: Backend, run: runs.Run) -> None:
    try:
        await Examiner(backend, run, backend.settings.engines).examine()
    except Exception:
        log.exception("run %d of the gate could not go on", run.id)


def _interrupt(run_id: int, why: str, store: Store) -> None:
    runs.stop(store, Act(BOX, clock.now()), run_id, "interrupted", why)

"""What a new controller does with the engines that earlier ones left."""

import asyncio
from collections.abc import Iterable
from functools import partial

from appliance import clock
from appliance.fleet.engine import Engine, Surroundings, engine_event
from appliance.fleet.engine_rows import EngineRow, live_engines
from appliance.fleet.launcher import Launcher
from appliance.fleet.pool_rows import pool_by_id
from appliance.observe.events import Event


async def adopt(around: Surroundings) -> list[Engine]:
    """An engine for each live row. One whose process has gone finds that out for itself."""
    with around.store.read():
        found = [(row, pool_by_id(around.store, row.pool_id)) for row in live_engines(around.store)]
    await _end_orphans(around, [row for row, _ in found])
    engines = [Engine(row, pool, around) for row, pool in found]
    for engine in engines:
        row = engine.row
        if engine.process.is_running():
            message = f"Adopted by a new controller while {row.state}."
            around.writer.tell(engine_event(row.id, engine.pool, "info", "engine_adopted", message))
        elif engine.process.exit_status is None:
            engine.abort("it was gone when the controller started")
    return engines


async def _end_orphans(around: Surroundings, rows: Iterable[EngineRow]) -> None:
    orphans = sorted(set(around.launcher.addresses()) - {row.address for row in rows})
    ended = await asyncio.gather(
        *(asyncio.to_thread(partial(_end, around.launcher, address)) for address in orphans)
    )
    for pid in filter(None, ended):
        message = f"Ended process group {pid}, which this box had started and no longer lists."
        around.writer.tell(Event(clock.now(), "warning", "engine_orphan", "engines", message))


def _end(launcher: Launcher, address: str) -> int | None:
    """Its pid, if it still ran."""
    process = launcher.find(address)
    pid = process.pid if process.is_running() else None
    process.end(0)
    return pid

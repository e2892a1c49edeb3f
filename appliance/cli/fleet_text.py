"""Pools, engines and events as a person reads them."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from appliance.cli.common import cell, table
from appliance.cli.durations import age_text

if TYPE_CHECKING:
    from appliance.fleet.overview import EngineView, PoolView
    from appliance.fleet.reports import EventView

# A frozen controller delays a report by this long, and it is then read from the store.
REPORT_SECONDS = 5


def pool_table(pools: Sequence[PoolView]) -> str:
    if not pools:
        return "No pools. `tokenbooth up` makes them."
    rows = [
        (p.name, p.device, p.ready, p.target, p.min_replicas, p.max_replicas, pool_state(p))
        for p in pools
    ]
    lines = [table(["POOL", "DEVICE", ">READY", ">TARGET", ">MIN", ">MAX", "STATE"], rows)]
    return "\n".join(lines + [cell(f"{p.name}: {p.trouble}") for p in pools if p.trouble])


def pool_state(pool: PoolView) -> str:
    counts = {"starting": pool.starting, "draining": pool.draining, "to replace": pool.outdated}
    notes = [f"{count} {what}" for what, count in counts.items() if count]
    if pool.failed:
        notes.insert(0, "failed")
    elif pool.ready:
        notes.insert(0, "serving")
    elif pool.max_replicas == 0:
        notes.insert(0, "off")
    elif pool.wanted == 0 and not pool.trouble:
        notes.insert(0, "asleep until a request comes")
    return ", ".join(notes) or "no engine"


def engine_table(engines: Sequence[EngineView]) -> str:
    if not engines:
        return "No engines."
    headings = [">ENGINE", "POOL", "GPUS", "STATE", ">FOR", ">PID", ">RUN", ">WAIT", ">KV", ""]
    rows = [
        (
            engine.id,
            engine.pool,
            ",".join("?" if index is None else str(index) for index in engine.gpu_indexes) or None,
            engine.state,
            age_text((datetime.now(UTC) - engine.since) // timedelta(seconds=1)),
            engine.pid,
            engine.running,
            engine.waiting,
            None if engine.kv_use is None else f"{engine.kv_use:.0%}",
            engine.detail or ("to be replaced" if engine.outdated else ""),
        )
        for engine in engines
    ]
    return table(headings, rows)


def event_line(event: EventView) -> str:
    return cell(
        f"{event.at:%Y-%m-%dT%H:%M:%SZ}  {event.severity:<7}  {event.subject}: {event.message}"
    )

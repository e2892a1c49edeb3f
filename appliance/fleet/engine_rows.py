"""An engine's states, the moves between them, and its row in the store."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec

from appliance.clock import Micros
from appliance.fleet.pool_rows import Pool, as_json
from appliance.store.database import Params, Store

State = Literal["starting", "warming", "ready", "draining", "stopped", "failed"]

# An engine that never got a request has nothing to drain, and one that was ready always drains.
NEXT_STATES: dict[State, set[State]] = {
    "starting": {"warming", "stopped", "failed"},
    "warming": {"ready", "stopped", "failed"},
    "ready": {"draining", "failed"},
    "draining": {"stopped", "failed"},
    "stopped": set(),
    "failed": set(),
}
IS_LIVE = "state IN ('starting', 'warming', 'ready', 'draining')"


class EngineRow(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    pool_id: int
    state: State
    address: str | None
    gpus: tuple[str, ...]
    pid: int | None
    generation: int
    detail: str | None
    step_seconds: float | None
    draining_revision: int | None
    created_at: Micros
    ready_at: Micros | None
    draining_at: Micros | None


def live_engines(store: Store) -> list[EngineRow]:
    return _read(store, f"WHERE {IS_LIVE} ORDER BY id")


def add_engine(
    store: Store, pool: Pool, gpus: Sequence[str], new_address: Callable[[int], str], now: Micros
) -> EngineRow:
    with store.write():
        engine_id = store.insert(
            "engines",
            pool_id=pool.id,
            state="starting",
            gpus=as_json(gpus),
            generation=pool.generation,
            created_at=now,
        )
        store.update("engines", engine_id, address=new_address(engine_id))
        return _one(store, engine_id)


def move_engine(
    store: Store, engine_id: int, state: State, now: Micros, **columns: object
) -> EngineRow:
    with store.write():
        present = _one(store, engine_id).state
        if state not in NEXT_STATES[present]:
            raise ValueError(f"an engine cannot go from {present} to {state}")
        store.update("engines", engine_id, state=state, **columns)
        if state == "ready":
            store.update("engines", engine_id, ready_at=now)
        elif state == "draining":
            store.update("engines", engine_id, draining_at=now, draining_revision=store.revision())
        elif not NEXT_STATES[state]:
            store.update("engines", engine_id, ended_at=now)
            store.execute("DELETE FROM engine_load WHERE engine_id = ?", [engine_id])
        return _one(store, engine_id)


def note_all_stopped(store: Store, now: Micros, why: str) -> None:
    """For when no engine's process is left."""
    with store.write():
        for row in live_engines(store):
            if row.state == "ready":
                move_engine(store, row.id, "draining", now)
            move_engine(store, row.id, "stopped", now, detail=why)
        store.execute("DELETE FROM pool_status")


def _one(store: Store, engine_id: int) -> EngineRow:
    [row] = _read(store, "WHERE id = ?", [engine_id])
    return row


def _read(store: Store, clause: str, params: Params = ()) -> list[EngineRow]:
    rows = store.rows(dict[str, Any], f"SELECT * FROM engines {clause}", params)
    decoded = [row | {"gpus": msgspec.json.decode(row["gpus"])} for row in rows]
    return msgspec.convert(decoded, list[EngineRow])

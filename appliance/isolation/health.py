"""What the canary has found. The gateway writes it, and staleness is judged by whoever reads it."""

from datetime import datetime
from typing import Any, Literal

import msgspec
from msgspec import Struct

from appliance import clock
from appliance.clock import Micros
from appliance.isolation.hits import Result
from appliance.isolation.tuning import IsolationSettings
from appliance.observe import events
from appliance.store.database import Store

# What an engine showed before it was ready.
Proof = Literal["proved", "no_cache", "inconclusive", "leak"]

# In the place of an engine's id, for the sample of groups' salts.
SALTS = 0

_ENGINES = """
    SELECT e.id AS engine_id, p.name AS pool, proof, proof_detail, result, c.detail, checked_at,
        passed_at, ready_at, json_extract(manifest, '$.task') IS NOT 'embedding' AS watched
    FROM engines e JOIN pools p ON p.id = pool_id JOIN models m ON m.id = model_id
    LEFT JOIN canary_results c ON c.engine_id = e.id
    WHERE e.state = 'ready' AND p.enabled AND m.state IN ('live', 'deprecated') ORDER BY e.id"""


class EngineHealth(Struct, frozen=True, kw_only=True):
    engine_id: int
    pool: str
    # None on an engine that an earlier release started.
    proof: Proof | None
    proof_detail: str | None
    # False on an embedding engine, whose answers give no count of cached tokens.
    watched: bool
    # None until its first canary.
    result: Result | None
    detail: str | None
    checked_at: datetime | None
    passed_at: datetime | None
    # It has passed no canary for too long, whether or not any has run.
    stale: bool

    @property
    def subject(self) -> str:
        return f"engine {self.engine_id} ({self.pool})"


class SaltSample(Struct, frozen=True, kw_only=True):
    result: Result
    detail: str
    checked_at: datetime


class Health(Struct, frozen=True, kw_only=True):
    canary_seconds: float
    engines: list[EngineHealth]
    salts: SaltSample | None


def engine_health(store: Store, settings: IsolationSettings, now: Micros) -> list[EngineHealth]:
    """Of each ready engine that tenants can reach. In maintenance no canary is due."""
    with store.read():
        rows = store.rows(dict[str, Any], _ENGINES)
        serving = store.value("SELECT maintenance_at IS NULL FROM box")
    for row in rows:
        age = (now - (row["passed_at"] or row["ready_at"] or 0)) / clock.SECOND
        row["stale"] = bool(serving and row["watched"] and age > settings.stale_after_seconds)
        for name in ("checked_at", "passed_at"):
            row[name] = row[name] and clock.to_datetime(row[name])
    return msgspec.convert(rows, list[EngineHealth], strict=False)


def salt_sample(store: Store) -> SaltSample | None:
    sql = "SELECT result, detail, checked_at FROM canary_results WHERE engine_id = ?"
    for result, detail, at in store.execute(sql, [SALTS]).fetchall():
        return SaltSample(result=result, detail=detail, checked_at=clock.to_datetime(at))
    return None


def health(store: Store, settings: IsolationSettings, now: Micros) -> Health:
    return Health(
        canary_seconds=settings.canary_seconds,
        engines=engine_health(store, settings, now),
        salts=salt_sample(store),
    )


def record_result(store: Store, engine_id: int, result: Result, detail: str, now: Micros) -> None:
    """A leak takes the engine out of rotation in this same commit, with no controller."""
    with store.write():
        last = store.value("SELECT result FROM canary_results WHERE engine_id = ?", [engine_id])
        # An engine that has leaked is never trusted again.
        if last == "leak" and engine_id != SALTS:
            return
        store.execute(
            """INSERT INTO canary_results VALUES (?1, ?2, ?3, ?4, iif(?2 = 'passed', ?4, NULL))
               ON CONFLICT DO UPDATE SET result = ?2, detail = ?3, checked_at = ?4,
                   passed_at = iif(?2 = 'passed', ?4, passed_at)""",
            [engine_id, result, detail, now],
        )
        if result == "leak" and last != "leak":
            _raise_alarm(store, engine_id, detail, now)


def has_leaked(store: Store, engine_id: int) -> bool:
    return store.value("SELECT leaked_at FROM engines WHERE id = ?", [engine_id]) is not None


def _raise_alarm(store: Store, engine_id: int, detail: str, now: Micros) -> None:
    subject, sequel = "gateway", "Stop the box: its groups may be sharing a cache."
    if engine_id != SALTS:
        store.update("engines", engine_id, leaked_at=now)
        sql = "SELECT name FROM pools WHERE id = (SELECT pool_id FROM engines WHERE id = ?)"
        subject = f"engine {engine_id} ({store.value(sql, [engine_id])})"
        sequel = "The engine is out of rotation, and will be replaced."
    events.record(store, events.Event(now, "alert", "canary_failed", subject, f"{detail} {sequel}"))

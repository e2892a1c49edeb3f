"""What the fleet has found out, written for the gateway and for operators in one transaction."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct

from appliance.clock import Micros
from appliance.fleet.engine_rows import IS_LIVE
from appliance.store.database import Store


class PoolStatus(Struct, frozen=True, kw_only=True):
    pool_id: int
    generation: int
    wanted: int
    target: int
    trouble: str | None
    failed: bool


class Load(NamedTuple):
    seen_at: Micros
    running: int
    waiting: int
    kv_use: float
    preemptions: int


class Findings(Struct, frozen=True, kw_only=True):
    """By pool id or engine id. Each holds only what differs from the store."""

    statuses: Mapping[int, PoolStatus]
    # Columns of `pools`. A write there makes every gateway process reload its catalog.
    pool_columns: Mapping[int, Mapping[str, object]]
    # The pid and the progress of engines that are not ready yet.
    starts: Mapping[int, tuple[int | None, str]]
    loads: Mapping[int, Load]

    def __bool__(self) -> bool:
        return bool(self.statuses or self.pool_columns or self.starts or self.loads)


def read_statuses(store: Store) -> dict[int, PoolStatus]:
    return {
        status.pool_id: status for status in store.rows(PoolStatus, "SELECT * FROM pool_status")
    }


def write_findings(store: Store, findings: Findings) -> None:
    for s in findings.statuses.values():
        store.execute(
            "INSERT OR REPLACE INTO pool_status VALUES (?, ?, ?, ?, ?, ?)",
            [s.pool_id, s.generation, s.wanted, s.target, s.trouble, s.failed],
        )
    for pool_id, columns in findings.pool_columns.items():
        store.update("pools", pool_id, **columns)
    # An engine may have moved on since these were gathered.
    for engine_id, (pid, progress) in findings.starts.items():
        store.execute(
            "UPDATE engines SET pid = coalesce(?, pid), detail = ? "
            "WHERE id = ? AND state IN ('starting', 'warming')",
            [pid, progress, engine_id],
        )
    for engine_id, load in findings.loads.items():
        store.execute(
            "INSERT OR REPLACE INTO engine_load "
            f"SELECT id, ?, ?, ?, ? FROM engines WHERE id = ? AND {IS_LIVE}",
            [load.seen_at, load.running, load.waiting, load.kv_use, engine_id],
        )
        store.execute(
            "INSERT OR REPLACE INTO engine_preemptions "
            "SELECT engine_id, ? FROM engine_load WHERE engine_id = ?",
            [load.preemptions, engine_id],
        )

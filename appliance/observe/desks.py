"""What the gateway's desks have reported, for whoever must wait on them."""

import msgspec

from appliance.clock import Micros
from appliance.host.home import Home
from appliance.host.locks import is_held
from appliance.store.database import Store


class DeskReport(msgspec.Struct, frozen=True):
    id: str
    pid: int
    gateway_pid: int
    url: str
    started_at: Micros
    seen_at: Micros
    applied_revision: int


def desk_lock_name(desk_id: str) -> str:
    return f"desk-{desk_id}"


def is_alive(home: Home, desk_id: str) -> bool:
    """By its lock alone: a timeout would take a stall or a clock step for a death."""
    return is_held(home.lock(desk_lock_name(desk_id)))


def live_desks(store: Store, home: Home) -> list[DeskReport]:
    """Oldest first."""
    reports = store.rows(DeskReport, "SELECT * FROM desks ORDER BY started_at")
    return [report for report in reports if is_alive(home, report.id)]


def is_applied(store: Store, home: Home, revision: int) -> bool:
    return all(desk.applied_revision >= revision for desk in live_desks(store, home))


def is_drained(store: Store, home: Home, engine_id: int, draining_revision: int) -> bool:
    with store.read():
        busy = store.execute("SELECT desk FROM desk_engines WHERE engine_id = ?", [engine_id])
        busy_desks = {desk for (desk,) in busy}
        desks = live_desks(store, home)
    return all(
        desk.applied_revision >= draining_revision and desk.id not in busy_desks for desk in desks
    ) and not _has_unreported_desk(home, desks)


def _has_unreported_desk(home: Home, reported: list[DeskReport]) -> bool:
    """One that started while the store failed has served on grace, and has no row yet."""
    locks = set(home.run.glob(home.lock(desk_lock_name("*")).name))
    return any(map(is_held, locks - {home.lock(desk_lock_name(desk.id)) for desk in reported}))

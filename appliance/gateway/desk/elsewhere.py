"""What other live desks have open, which counts against our slots and caps during a restart."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from appliance.billing.charges import THE_BOX
from appliance.gateway.desk.moment import Moment
from appliance.store.database import Store

_LOOK_SECONDS = 0.25


@dataclass(frozen=True)
class OpenElsewhere:
    # Tenants by their integer id, keys by their text id.
    streams: Counter[int | str] = field(default_factory=Counter)
    by_engine: Counter[int] = field(default_factory=Counter)


class OtherDesks:
    def __init__(self, store: Store, own_id: str, is_alive: Callable[[str], bool]) -> None:
        self._store = store
        self._own_id = own_id
        self._is_alive = is_alive
        self._others: list[str] = []
        self._due = -math.inf
        self._version: int | None = None

    def recount(self, now: Moment, *, admitting: bool) -> OpenElsewhere | None:
        """None when it cannot have changed. Before an admission it is exact, since a client that
        has seen its stream end may send the next at once."""
        before = self._others
        if now.seconds >= self._due:
            self._due = now.seconds + _LOOK_SECONDS
            found = self._store.execute("SELECT id FROM desks WHERE id != ?", [self._own_id])
            self._others = [desk for (desk,) in found.fetchall() if self._is_alive(desk)]
        elif not admitting:
            return None
        if not self._others:
            return OpenElsewhere() if before else None
        version = self._store.value("PRAGMA data_version")
        if version == self._version and self._others == before:
            return None
        counts = self._count()
        self._version = version
        return counts

    def _count(self) -> OpenElsewhere:
        counts = OpenElsewhere()
        rows = self._store.execute(
            f"""SELECT tenant_id, key_id, batch_id IS NULL, engine_id, count(*) FROM open_requests
                WHERE desk IN ({", ".join("?" * len(self._others))}) GROUP BY 1, 2, 3, 4""",
            self._others,
        )
        for tenant_id, key_id, is_live, engine_id, count in rows.fetchall():
            if is_live and tenant_id != THE_BOX:
                counts.streams.update({tenant_id: count, key_id: count})
            if engine_id is not None:
                counts.by_engine[engine_id] += count
        return counts

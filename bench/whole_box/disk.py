"""The store: real SQLite in memory, with outages put between it and the product.

No transaction spans a wait, so all processes can share one connection and parse the schema once.
"""

import sqlite3
from collections.abc import Callable
from typing import Any, Literal

from bench.whole_box.world import World

Outage = Literal["locked", "full", "unreadable"]

_CODES = {
    "locked": sqlite3.SQLITE_BUSY,
    "full": sqlite3.SQLITE_FULL,
    "unreadable": sqlite3.SQLITE_IOERR,
}
_WRITES = ("BEGIN IMMEDIATE", "INSERT", "UPDATE", "DELETE", "REPLACE")
# The desk tries a failed store again only a few times a second.
_RETRY_SECONDS = 0.5


class Disk:
    """Stands in for every `sqlite3.Connection` that the product opens."""

    def __init__(self, world: World, image: bytes) -> None:
        self._world = world
        # The checker's way in, which never fails.
        self.raw = sqlite3.connect(":memory:", isolation_level=None, cached_statements=512)
        self.raw.deserialize(image)
        self.raw.execute("PRAGMA foreign_keys = ON")
        self.outage: Outage | None = None
        self.after_commit: list[Callable[[], None]] = []
        self._outages: list[list[float]] = []
        self._changes_at_begin = 0

    def fail(self, outage: Outage) -> None:
        if self.outage is None:
            self._outages.append([self._world.now, float("inf")])
        self.outage = outage

    def mend(self) -> None:
        if self.outage is not None:
            self.outage, self._outages[-1][1] = None, self._world.now

    def worked(self, since: float, until: float) -> bool:
        return all(until < began or since > end + _RETRY_SECONDS for began, end in self._outages)

    def connect(self, *_: object, **__: object) -> "Disk":
        return self

    @property
    def in_transaction(self) -> bool:
        return self.raw.in_transaction

    def execute(self, sql: str, params: Any = ()) -> sqlite3.Cursor:
        raw = self.raw
        if self.outage or self._world.is_killing:
            self._refuse(sql)
        if sql.startswith("PRAGMA"):
            # On one connection `data_version` would never change, and the rest tune a file.
            return raw.execute("SELECT ?", [raw.total_changes if "data_version" in sql else 0])
        if not raw.in_transaction:
            self._changes_at_begin = raw.total_changes
        cursor = raw.execute(sql, params)
        if not raw.in_transaction and raw.total_changes != self._changes_at_begin:
            for look in self.after_commit:
                look()
        return cursor

    def executemany(self, sql: str, rows: Any) -> sqlite3.Cursor:
        return self.raw.executemany(sql, rows)

    def cursor(self) -> sqlite3.Cursor:
        """Only used inside a transaction, whose start and commit can fail."""
        return self.raw.cursor()

    def rollback(self) -> None:
        self.raw.rollback()

    def close(self) -> None:
        """It stays open for the others."""

    def _refuse(self, sql: str) -> None:
        outage, raw = "unreadable" if self._world.is_killing else self.outage, self.raw
        writes = not raw.in_transaction and sql.lstrip().startswith(_WRITES)
        if outage == "locked":
            refused = writes
        elif outage == "full":
            grows = sql == "COMMIT" and raw.total_changes != self._changes_at_begin
            refused = grows or (writes and not sql.startswith("BEGIN"))
        else:
            refused = not sql.startswith("PRAGMA")
        if refused:
            error = sqlite3.OperationalError(f"the simulated store is {outage}")
            error.sqlite_errorcode = _CODES[str(outage)]
            raise error

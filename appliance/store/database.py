"""A connection to `control.db`, with explicit transactions and typed rows."""

import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import msgspec

from appliance import __version__
from appliance.errors import Conflict, NotFound, StoreUnavailable

Row = TypeVar("Row")
Params = Sequence[object] | Mapping[str, object]

_FAULTS = {
    sqlite3.SQLITE_BUSY: "is locked by another process",
    sqlite3.SQLITE_LOCKED: "is locked by another process",
    sqlite3.SQLITE_PROTOCOL: "is locked by another process",
    sqlite3.SQLITE_FULL: "cannot grow, because its disk is full",
    sqlite3.SQLITE_IOERR: "had an I/O error; check the disk and its free space",
    sqlite3.SQLITE_READONLY: "is read-only; check its permissions and its filesystem",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened; check its permissions and the free disk space",
    sqlite3.SQLITE_CORRUPT: "is damaged; restore a backup",
    sqlite3.SQLITE_NOTADB: "is not a Tokenbooth store; restore a backup",
}


@contextmanager
def store_faults() -> Iterator[None]:
    """Turns the failures that are the store's, and not the query's, into `StoreUnavailable`."""
    try:
        yield
    except sqlite3.Error as error:
        _raise_if_the_stores(error)
        raise


def _raise_if_the_stores(error: BaseException | None) -> None:
    if cause := _FAULTS.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
        raise StoreUnavailable(f"The store {cause}.") from error


class _Transaction:
    """A class, since the desk makes one for each commit, and generators cost it far more."""

    __slots__ = ("_begin", "_is_own", "_store")

    def __init__(self, store: "Store", begin: str) -> None:
        self._store, self._begin = store, begin

    def __enter__(self) -> None:
        self._is_own = not self._store.connection.in_transaction
        if self._is_own:
            self._store.execute(self._begin)

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._is_own:
            return
        if error is not None:
            self._roll_back()
            _raise_if_the_stores(error)
            return
        try:
            self._store.execute("COMMIT")
        except BaseException:
            self._roll_back()
            raise

    def _roll_back(self) -> None:
        with store_faults():
            self._store.connection.rollback()


class Store:
    """One connection, for one thread at a time. `migrations.migrate` makes the file."""

    def __init__(self, path: Path, *, wait: float = 2.0) -> None:
        if not path.exists():
            raise NotFound(f"There is no store at {path}. Run `tokenbooth up` to make one.")
        with store_faults():
            self.connection = sqlite3.connect(
                path, timeout=wait, isolation_level=None, check_same_thread=False
            )
            try:
                refuse_newer_store(self.connection)
                self.connection.execute("PRAGMA synchronous = FULL")
                self.connection.execute("PRAGMA foreign_keys = ON")
                self.connection.execute("PRAGMA journal_size_limit = 67108864")
            except BaseException:
                self.connection.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.connection.close()

    def write(self) -> AbstractContextManager[None]:
        """Takes the write lock, which the desk needs too: keep the block under 10 ms.

        Inside another `write` it joins that transaction.
        """
        return _Transaction(self, "BEGIN IMMEDIATE")

    def read(self) -> AbstractContextManager[None]:
        """Every query in the block sees the same moment."""
        return _Transaction(self, "BEGIN")

    def execute(self, sql: str, params: Params = ()) -> sqlite3.Cursor:
        try:
            return self.connection.execute(sql, params)
        except sqlite3.Error as error:
            _raise_if_the_stores(error)
            raise

    def value(self, sql: str, params: Params = ()) -> Any:
        """The first column of the first row, or None."""
        try:
            rows = self.connection.execute(sql, params).fetchall()
        except sqlite3.Error as error:
            _raise_if_the_stores(error)
            raise
        return rows[0][0] if rows else None

    def rows(self, shape: type[Row], sql: str, params: Params = ()) -> list[Row]:
        """Columns fill the fields of the same name. 0 and 1 fill a bool."""
        with store_faults():
            cursor = self.connection.execute(sql, params)
            names = [column[0] for column in cursor.description]
            found = cursor.fetchall()
        return [
            msgspec.convert(dict(zip(names, row, strict=True)), shape, strict=False)
            for row in found
        ]

    def row(self, shape: type[Row], sql: str, params: Params = ()) -> Row | None:
        return next(iter(self.rows(shape, sql, params)), None)

    def insert(self, table: str, **columns: object) -> int:
        """Returns the new rowid. `table` and the column names never come from a user."""
        names, marks = ", ".join(columns), ", ".join(f":{name}" for name in columns)
        cursor = self.execute(f"INSERT INTO {table} ({names}) VALUES ({marks})", columns)
        return cursor.lastrowid or 0

    def update(self, table: str, row_id: int | str, /, **columns: object) -> None:
        if columns:
            changes = ", ".join(f"{name} = ?" for name in columns)
            self.execute(f"UPDATE {table} SET {changes} WHERE id = ?", [*columns.values(), row_id])

    def revision(self) -> int:
        """Raised, by triggers, with every change that the gateway must notice."""
        return int(self.value("SELECT revision FROM box"))


def refuse_newer_store(connection: sqlite3.Connection) -> None:
    if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'box'").fetchall():
        return
    [(oldest,)] = connection.execute("SELECT oldest_release FROM box").fetchall()
    if _release_order(oldest) > _release_order(__version__):
        raise Conflict(
            f"This store needs Tokenbooth {oldest} or later, and this is {__version__}. "
            "It was left untouched: upgrade Tokenbooth."
        )


def _release_order(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]

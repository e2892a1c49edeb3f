"""Makes the store, and brings it up to the numbered files in `state/`."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from appliance.errors import Unavailable
from appliance.shipped import shipped_folder
from appliance.store.database import refuse_newer_store, store_faults

if TYPE_CHECKING:
    from sqlite_utils import Database, Migrations

_STRICT_TABLES_SINCE = (3, 37)


def migration_files() -> list[Path]:
    return sorted(shipped_folder("state").glob("[0-9]*.sql"))


def migrate(path: Path) -> None:
    """Each file is one transaction, so an interrupted run resumes where it stopped."""
    if sqlite3.sqlite_version_info < _STRICT_TABLES_SINCE:
        raise Unavailable(
            f"This Python has SQLite {sqlite3.sqlite_version}; use one with 3.37 or later."
        )
    # It imports both wherever they are installed, which takes half a second and stays in memory.
    with _as_if_not_installed("numpy", "pandas"):
        from sqlite_utils import Database, Migrations
    migrations = Migrations("control")
    for file in migration_files():
        _register(migrations, file)
    if not path.exists():
        path.touch(mode=0o600)
    with store_faults(), closing(sqlite3.connect(path, timeout=10)) as connection:
        refuse_newer_store(connection)
        connection.execute("PRAGMA journal_mode = WAL")
        migrations.apply(Database(connection, execute_plugins=False))


def _register(migrations: "Migrations", file: Path) -> None:
    @migrations(name=file.stem)
    def apply(database: "Database") -> None:
        database.executescript(file.read_text(encoding="utf-8"))


@contextmanager
def _as_if_not_installed(*packages: str) -> Iterator[None]:
    hidden = [name for name in packages if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            sys.modules.pop(name, None)

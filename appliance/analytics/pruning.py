"""Deletes old rows from the store once the usage folder is seen to hold them, and ends history."""

import time
from collections.abc import Sequence

from appliance.analytics import duck
from appliance.analytics.export import writing
from appliance.analytics.parquet_file import ParquetFile
from appliance.analytics.sources import CREDITS, LOGS, REFUSALS, REQUESTS, Source
from appliance.analytics.tuning import UsageSettings
from appliance.analytics.writing import Writer
from appliance.clock import DAY, Micros, day_of
from appliance.errors import Conflict
from appliance.host.home import Home
from appliance.host.locks import is_held
from appliance.store.database import Store

# Events, samples and counts of refusals are small, and operators look back at them.
SMALL_ROWS_DAYS = 35
_PRUNED = [source for source in LOGS if source is not CREDITS]
_CHECKED_ROWS = 10_000
_ROWS_A_WRITE = 200
# Lets the desk have the write lock.
_PAUSE_SECONDS = 0.004
_ROUND_SECONDS = 1.5
_STILL_NEEDED = """(
    coalesce(r.batch_id IN (SELECT id FROM batches WHERE ended_at IS NULL), 0)
    OR r.seq > coalesce((SELECT min(step_seq) FROM rollouts WHERE state = 'running'), r.seq)
)"""


def prune(home: Home, store: Store, settings: UsageSettings, now: Micros) -> bool:
    """A round's worth, right after an export that caught up. Says whether nothing is left."""
    # A backup takes the folder and then the store, and no row may fall between the two.
    if is_held(home.lock("backup")):
        return False
    # A clock that has leapt ahead must not end history.
    believed = min(now, store.value("SELECT believed_at FROM box") or 0)
    deadline = time.monotonic() + _ROUND_SECONDS
    small_from = day_of(now - max(settings.store_days, SMALL_ROWS_DAYS) * DAY)
    with writing(home, now) as writer:
        for source in _PRUNED:
            own = source in (REQUESTS, REFUSALS)
            kept_from = day_of(now - settings.store_days * DAY) if own else small_from
            while _prune_some(writer, store, source, kept_from):
                if time.monotonic() > deadline:
                    return False
        if not _prune_refusal_counts(store, small_from, deadline):
            return False
        if settings.history_days and believed:
            kept_from = day_of(believed - settings.history_days * DAY)
            return _end_history(writer, store, kept_from, deadline)
    return True


def _prune_some(writer: Writer, store: Store, source: Source, kept_from: str) -> bool:
    seq, day = source.value("seq"), source.value("day")
    # The newest row stays, for whoever asks where the table has got to.
    exported = writer.progress.seqs.get(source.name, 0) - 1
    spared = _STILL_NEEDED if source is REQUESTS else "0"
    # Only the table's head is looked at, so a round with nothing to do costs nothing.
    head = f"WHERE {seq} <= {exported} AND NOT {spared} ORDER BY {seq} LIMIT {_CHECKED_ROWS}"
    oldest = f"SELECT min(day) FROM (SELECT {day} AS day FROM {source.table} r {head})"
    if (store.value(oldest) or kept_from) >= kept_from:
        return False
    rows = store.execute(f"{source.select(seq, day)} {head}").fetchall()
    rows = [row for row in rows if row[1] < kept_from]
    history_from = store.value("SELECT history_from FROM box")
    _require_exported(writer, source, [row for row in rows if row[1] >= history_from])
    if source is REQUESTS:
        with store.write():
            store.execute(
                """UPDATE box SET records_from = max(records_from, ?),
                       archived_seq = max(archived_seq, ?)""",
                [kept_from, rows[-1][0]],
            )
    for start in range(0, len(rows), _ROWS_A_WRITE):
        numbers = ", ".join(str(row[0]) for row in rows[start : start + _ROWS_A_WRITE])
        with store.write():
            store.execute(f"DELETE FROM {source.table} WHERE rowid IN ({numbers})")
            if source is REQUESTS:
                store.execute(f"DELETE FROM scores WHERE request_seq IN ({numbers})")
        time.sleep(_PAUSE_SECONDS)
    return True


def _require_exported(writer: Writer, source: Source, rows: Sequence[tuple[int, str, str]]) -> None:
    """Reads the files back, and compares every stored column of every row."""
    if not rows:
        return
    days = sorted({day for _, day, _ in rows})
    files = [file for day in days for file in writer.folder.parts(source.name, day)]
    lacking = len(rows)
    if files:
        columns = ", ".join(f'"{column.name}"' for column in source.columns if column.stored_as)
        [(lacking,)] = writer.db.execute(
            f"""SELECT count(*) FROM (
                    SELECT {columns} FROM ({writer.query_of(source, [row[2] for row in rows])})
                    EXCEPT SELECT {columns} FROM {duck.scan(files)}
                    WHERE seq BETWEEN {rows[0][0]} AND {rows[-1][0]})"""
        ).fetchall()
    if lacking:
        span = days[0] if len(days) == 1 else f"{days[0]} to {days[-1]}"
        raise Conflict(
            f"The usage folder lacks {lacking:,} rows of {source.name} of {span}, so they stay in "
            "the store. Put those days' files back from a backup."
        )


def _prune_refusal_counts(store: Store, kept_from: str, deadline: float) -> bool:
    """What is exported is their rises, so these need no check."""
    old = f"""SELECT minute_at, tenant_id, pool_id, code FROM refusals
              WHERE minute_at < strftime('%s', ?) * 1000000 LIMIT {_ROWS_A_WRITE}"""
    while store.value(old, [kept_from]) is not None:
        if time.monotonic() > deadline:
            return False
        with store.write():
            store.execute(
                f"DELETE FROM refusals WHERE (minute_at, tenant_id, pool_id, code) IN ({old})",
                [kept_from],
            )
        time.sleep(_PAUSE_SECONDS)
    return True


def _end_history(writer: Writer, store: Store, kept_from: str, deadline: float) -> bool:
    """Files are emptied and not removed, since a reader may have listed them."""
    if store.value("SELECT history_from FROM box") < kept_from:
        with store.write():
            store.execute("UPDATE box SET history_from = ?", [kept_from])
    for source in _PRUNED:
        mark = f"{source.name} emptied"
        for day in writer.folder.days(source.name):
            if not writer.progress.marks.get(mark, "") < day < kept_from:
                continue
            if time.monotonic() > deadline:
                return False
            for file in writer.folder.parts(source.name, day):
                if ParquetFile.read(file).rows:
                    writer.replace(file, source, [])
                writer.progress.loose[writer.folder.name(file)] = writer.now
            writer.progress.marks[mark] = day
    return True

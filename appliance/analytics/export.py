"""Brings the usage folder up to the store, exactly once whenever it is interrupted."""

import hashlib
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

import msgspec

from appliance import clock
from appliance.analytics.folder import NO_DAY, Progress, UsageFolder, share
from appliance.analytics.parquet_file import GRACE
from appliance.analytics.sources import CHARGES, LOGS, REQUESTS, TABLES, Source
from appliance.analytics.writing import Writer
from appliance.host.home import Home
from appliance.host.locks import Lock
from appliance.observe import events
from appliance.shipped import shipped_folder
from appliance.store.database import Store

log = logging.getLogger(__name__)

_BATCH_ROWS = 20_000
_PACKING_SECONDS = 1.0
_LAST_SECONDS = 60.0


@contextmanager
def writing(home: Home, now: clock.Micros) -> Iterator[Writer]:
    """Takes the export's lock. The progress is saved unless the block fails."""
    home.prepare()
    folder = UsageFolder(home.usage)
    with Lock.wait(home.lock("export")):
        progress = folder.read_progress()
        before = msgspec.json.encode(progress)
        with closing(Writer(folder, home.run / "export", progress, now)) as writer:
            yield writer
        if (after := msgspec.json.encode(writer.progress)) != before:
            folder.publish(folder.progress, {0: after})


def export(home: Home, store: Store, now: clock.Micros) -> bool:
    """One batch of each source. Says whether that was all."""
    with writing(home, now) as writer:
        if not _is_of_this_store(writer.progress, store):
            _set_aside(writer, store)
        caught_up = True
        # Small tables first, so that a reader of a request also finds its tenant and its price.
        for source, mark_query in TABLES.items():
            _export_table(writer, store, source, mark_query)
        for source in LOGS:
            caught_up &= _export_log(writer, store, source)
        _write_views(writer.folder)
    return caught_up


def export_all(home: Home) -> None:
    """Until nothing is left. It is safe beside a running controller."""
    with Store(home.store) as store:
        while not export(home, store, clock.now()):
            pass


def export_last(home: Home) -> None:
    """For a box that has stopped. What fails or is left, the next start exports."""
    deadline = time.monotonic() + _LAST_SECONDS
    try:
        with Store(home.store) as store:
            while not export(home, store, clock.now()) and time.monotonic() < deadline:
                pass
    except Exception as error:
        log.warning("The last records are not in the usage folder yet: %s", error)


def compact(home: Home, now: clock.Micros) -> None:
    """Takes each file that has rested for `GRACE` a step on, for as long as a round allows."""
    deadline = time.monotonic() + _PACKING_SECONDS
    with writing(home, now) as writer:
        for name, changed_at in list(writer.progress.loose.items()):
            if not (path := writer.folder.root / name).exists():
                del writer.progress.loose[name]
            elif now - changed_at >= GRACE and time.monotonic() < deadline:
                writer.pack(path)


def _export_log(writer: Writer, store: Store, source: Source) -> bool:
    progress, seq, touched = writer.progress, source.value("seq"), set[str]()
    if source.name not in progress.seqs:
        writer.replace(writer.folder.part(source.name, NO_DAY), source, [])
        if source is REQUESTS:
            touched = {NO_DAY, *(day for (day,) in store.execute("SELECT day FROM totals"))}
    rows = store.execute(
        f"{source.select(source.value('day'), seq)} WHERE {seq} > ? ORDER BY {seq} LIMIT ?",
        [progress.seqs.setdefault(source.name, 0), _BATCH_ROWS],
    ).fetchall()
    by_day = defaultdict(list)
    for day, number, line in rows:
        by_day[day].append((number, line))
    for day, of_day in by_day.items():
        writer.append(source, day, of_day)
    if rows:
        progress.seqs[source.name] = rows[-1][1]
    if source is REQUESTS:
        for day in sorted(touched | by_day.keys()):
            _export_charges(writer, store, day)
        if rows:
            progress.last_request_id = msgspec.json.decode(rows[-1][2])["request_id"]
    return len(rows) < _BATCH_ROWS


def _export_charges(writer: Writer, store: Store, day: str) -> None:
    # By tenant, since that is how the totals are ordered.
    query = f"""{CHARGES.select()} WHERE r.tenant_id IN (SELECT id FROM tenants) AND r.day = ?
                GROUP BY r.tenant_id, r.model"""
    lines = [line for (line,) in store.execute(query, [day]).fetchall()]
    _replace_if_new(writer, CHARGES, lines, day)


def _export_table(writer: Writer, store: Store, source: Source, mark_query: str) -> None:
    mark = str(store.execute(mark_query).fetchall())
    if writer.progress.marks.get(source.name) != mark:
        lines = [line for (line,) in store.execute(source.select()).fetchall()]
        _replace_if_new(writer, source, lines)
        writer.progress.marks[source.name] = mark


def _replace_if_new(writer: Writer, source: Source, lines: list[str], day: str = "") -> None:
    path = writer.folder.part(source.name, day) if day else writer.folder.whole(source.name)
    digest = hashlib.sha256("\n".join([day, *lines]).encode()).hexdigest()[:16]
    key = f"{source.name} digest"
    if writer.progress.marks.get(key) != digest or not path.exists():
        writer.replace(path, source, lines)
        writer.progress.marks[key] = digest


def _write_views(folder: UsageFolder) -> None:
    """Last, so that a folder which has them has a file for each."""
    views = (shipped_folder("state") / "views.sql").read_bytes()
    if not folder.views.exists() or folder.views.read_bytes() != views:
        folder.publish(folder.views, {0: views})


def _is_of_this_store(progress: Progress, store: Store) -> bool:
    """Not if the store was exchanged by hand: its rows would be taken for ones already there."""
    if not (seq := progress.seqs.get(REQUESTS.name)):
        return True
    found = store.value("SELECT id FROM requests WHERE seq = ?", [seq])
    if found is None:
        return bool(seq <= store.value("SELECT archived_seq FROM box"))
    return bool(found == progress.last_request_id)


def _set_aside(writer: Writer, store: Store) -> None:
    root = writer.folder.root.resolve()
    aside = root.with_name(f"replaced-usage-{clock.to_datetime(writer.now):%Y%m%dT%H%M%SZ}")
    root.rename(aside)
    root.mkdir()
    share(root, aside.stat().st_gid)
    writer.progress = Progress()
    message = f"The usage folder was of another store, and is now {aside}. A new one is begun."
    events.record(store, events.Event(writer.now, "warning", "usage_set_aside", "usage", message))

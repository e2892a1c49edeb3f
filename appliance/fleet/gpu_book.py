"""The watch's view of the store. A change holds at once, and is written when the store allows."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from appliance.clock import Micros
from appliance.errors import StoreUnavailable
from appliance.fleet.gpu_facts import Gpu
from appliance.fleet.gpu_faults import Hold
from appliance.fleet.gpu_health import Telemetry
from appliance.fleet.gpu_standing import Cause, Record, load_records, save_record
from appliance.fleet.pool_rows import as_json
from appliance.observe import events
from appliance.observe.events import Event
from appliance.store.database import Store

_MOST_WAITING_EVENTS = 200


class KnownGpu(Struct, frozen=True):
    gpu: Gpu
    missing_at: Micros | None
    telemetry: Telemetry


class Snapshot(Struct, frozen=True):
    source: str
    trouble: str | None
    released: bool
    gpus: Sequence[KnownGpu]


class Change(Struct, frozen=True):
    """A hold with its cause, or else a passed check. Its event is written if it changes a thing."""

    uuid: str
    hold: tuple[Hold, Cause] | None
    event: Event

    def applied_to(self, record: Record) -> Record:
        return record.held(*self.hold) if self.hold else record.proven()


class Batch(Struct, frozen=True):
    snapshot: Snapshot | None
    changes: Sequence[Change]
    events: Sequence[Event]


class GpuBook:
    def __init__(self, records: dict[str, Record]) -> None:
        self._records = records
        self._changes: list[Change] = []
        # So many of the first changes may be in the store by now, and undone there since.
        self._sent = 0
        self._events: deque[Event] = deque(maxlen=_MOST_WAITING_EVENTS)

    def record(self, uuid: str) -> Record:
        return self._records.get(uuid, Record())

    def change(self, change: Change) -> None:
        """Kept even if it changes nothing here: an operator may have just uncordoned the GPU."""
        if not any(_same(change, waiting) for waiting in self._changes[self._sent :]):
            self._changes.append(change)
        self._apply([change])

    def tell(self, event: Event) -> None:
        self._events.append(event)

    @property
    def has_news(self) -> bool:
        return bool(self._changes or self._events)

    def batch(self, snapshot: Snapshot | None) -> Batch:
        self._sent = len(self._changes)
        return Batch(snapshot, tuple(self._changes), tuple(self._events))

    def not_written(self) -> None:
        """Drops the repeats, which would pile up through an outage."""
        waiting, self._changes, self._sent = self._changes, [], 0
        for change in waiting:
            self.change(change)

    def written(self, batch: Batch, records: dict[str, Record]) -> None:
        self._changes, self._sent = self._changes[len(batch.changes) :], 0
        self._events = deque(_without(self._events, batch.events), _MOST_WAITING_EVENTS)
        self._records = records
        self._apply(self._changes)

    def _apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self._records[change.uuid] = change.applied_to(self.record(change.uuid))


def _same(one: Change, other: Change) -> bool:
    def identity(change: Change) -> object:
        return change.uuid, change.hold and (change.hold[0], change.hold[1].key)

    return identity(one) == identity(other)


class BookWriter:
    """A connection of its own, used off the event loop, since a write can wait on a lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._store: Store | None = None
        self._in_use = threading.Lock()
        self._written = Batch(None, (), ())
        self._is_closed = False

    def write(self, batch: Batch) -> tuple[dict[str, Record], Micros]:
        """Returns what operators may have changed: the records, and when a release ends."""
        with self._in_use:
            if self._is_closed:
                raise StoreUnavailable("The GPU watch has stopped.")
            store = self._open()
            until = release_until(store)
            records = _write(store, batch)
            self._written = batch
            return records, until

    def close(self, rest: Batch | None) -> None:
        """Waits for a write under way, then tries once to write what that one left."""
        with self._in_use, contextlib.suppress(StoreUnavailable):
            self._is_closed = True
            with self._open() as store:
                if rest:
                    # A cordon that is written again would undo an uncordon that came between.
                    left = [each for each in rest.changes if each not in self._written.changes]
                    untold = _without(rest.events, self._written.events)
                    _write(store, Batch(rest.snapshot, left, untold))

    def _open(self) -> Store:
        self._store = self._store or Store(self._path, wait=0.5)
        return self._store


def release_until(store: Store) -> Micros:
    return int(store.value("SELECT release_until FROM gpu_source"))


def _without(waiting: Iterable[Event], told: Iterable[Event]) -> list[Event]:
    done = set(told)
    return [event for event in waiting if event not in done]


def _write(store: Store, batch: Batch) -> dict[str, Record]:
    if batch.snapshot is None:
        return load_records(store)
    with store.write():
        _save_snapshot(store, batch.snapshot)
        records = load_records(store)
        told = list(batch.events)
        for change in batch.changes:
            before = records.get(change.uuid)
            if before is not None and (after := change.applied_to(before)) != before:
                records[change.uuid] = after
                save_record(store, change.uuid, after)
                told.append(change.event)
        for event in sorted(told, key=lambda event: event.at):
            events.record(store, event)
    return records


def _save_snapshot(store: Store, snapshot: Snapshot) -> None:
    store.execute(
        "UPDATE gpu_source SET name = ?, trouble = ?, released = ?",
        [snapshot.source, snapshot.trouble, snapshot.released],
    )
    listed = as_json([known.gpu.uuid for known in snapshot.gpus])
    store.execute(
        "DELETE FROM gpus WHERE simulated AND uuid NOT IN (SELECT value FROM json_each(?))",
        [listed],
    )
    for known in snapshot.gpus:
        gpu = known.gpu
        store.execute(
            """INSERT INTO gpus (uuid, simulated, gpu, missing_at, telemetry)
            VALUES (?, ?, ?, ?, ?) ON CONFLICT (uuid) DO UPDATE SET
            gpu = excluded.gpu, missing_at = excluded.missing_at, telemetry = excluded.telemetry""",
            [gpu.uuid, gpu.simulated, as_json(gpu), known.missing_at, as_json(known.telemetry)],
        )


def load_known(store: Store, *, simulated: bool) -> list[KnownGpu]:
    """A home that is simulated for a while keeps its real GPUs' cordons, out of sight."""
    with store.read():
        rows = store.execute(
            "SELECT gpu, missing_at, telemetry FROM gpus WHERE simulated = ?", [simulated]
        ).fetchall()
    decode = msgspec.json.decode
    known = [KnownGpu(decode(g, type=Gpu), at, decode(t, type=Telemetry)) for g, at, t in rows]
    return sorted(known, key=lambda k: (k.missing_at is not None, k.gpu.index))

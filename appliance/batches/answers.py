"""One running batch's answers, in a database of its own, so that the desk never waits for them.

An answer is `kept` before its request is settled, and `answered` once that is known to have been
charged. A line with neither runs again. A `failed` line has its own error, a `skipped` one its
batch's.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from appliance.batches.records import Progress
from appliance.batches.sealing import FileKey
from appliance.host.private_files import sync
from appliance.protocol.errors import Fault
from appliance.store.database import Store

State = Literal["kept", "answered", "failed", "skipped"]

# Apart, so that settling a line does not write its answer again.
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE IF NOT EXISTS lines (
        number INTEGER PRIMARY KEY, state TEXT NOT NULL, request_id TEXT, bytes INTEGER NOT NULL,
        charged BLOB
    );
    CREATE TABLE IF NOT EXISTS results (number INTEGER PRIMARY KEY, sealed BLOB NOT NULL);"""


class Charged(Struct, frozen=True, gc=False):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano: int
    reasoning_tokens: int | None = None


class Result(Struct, frozen=True, kw_only=True, gc=False):
    """A line's answer or its fault. One that was never sent as a request has no `request_id`."""

    number: int
    custom_id: str | None
    request_id: str | None = None
    body: bytes = b""
    headers: dict[str, str] = {}
    fault: Fault | None = None


class Answers:
    """For one thread. Changes belong inside `store.write()`."""

    def __init__(self, folder: Path, key: FileKey) -> None:
        folder.mkdir(mode=0o700, exist_ok=True)
        sync(folder.parent)
        (path := folder / "answers.db").touch(mode=0o600)
        self._name = folder.name
        self._key = key
        self.store = Store(path)
        self.store.connection.executescript(_SCHEMA)
        self.progress = Progress()
        self.done: set[int] = set()
        known = "SELECT number, bytes, charged FROM lines WHERE state != 'kept'"
        for number, size, charged in self.store.execute(known):
            self._count(number, size, _charged(charged))

    def put(self, result: Result, state: State) -> None:
        if result.number in self.done:
            return
        sealed = self._key.seal(f"{self._name}|{result.number}", msgspec.msgpack.encode(result))
        row = [result.number, state, result.request_id, len(sealed)]
        self.store.execute("REPLACE INTO lines VALUES (?, ?, ?, ?, NULL)", row)
        self.store.execute("REPLACE INTO results VALUES (?, ?)", [result.number, sealed])
        if state != "kept":
            self._count(result.number, len(sealed), None)

    def settle(self, number: int, charged: Charged) -> None:
        size = self.store.value(
            "UPDATE lines SET state = 'answered', charged = ? WHERE number = ? RETURNING bytes",
            [msgspec.msgpack.encode(charged), number],
        )
        self._count(number, size, charged)

    def drop(self, number: int) -> None:
        self.store.execute("DELETE FROM lines WHERE number = ?", [number])

    def doubtful(self) -> list[tuple[int, str]]:
        """The lines that are only kept, with their requests."""
        kept = "SELECT number, request_id FROM lines WHERE state = 'kept'"
        return self.store.execute(kept).fetchall()

    def any_skipped(self) -> bool:
        return bool(self.store.value("SELECT 1 FROM lines WHERE state = 'skipped' LIMIT 1"))

    def results(self, *states: State) -> Iterator[tuple[Result, Charged | None]]:
        """In the order of the input."""
        for number, charged, sealed in self.store.execute(
            f"""SELECT number, charged, sealed FROM lines JOIN results USING (number)
                WHERE state IN ({", ".join("?" * len(states))}) ORDER BY lines.number""",
            states,
        ):
            plain = self._key.unseal(f"{self._name}|{number}", sealed)
            yield msgspec.msgpack.decode(plain, type=Result), _charged(charged)

    def _count(self, number: int, size: int, charged: Charged | None) -> None:
        progress = self.progress
        self.done.add(number)
        progress.answer_bytes += size
        if charged is None:
            progress.failed += 1
            return
        progress.completed += 1
        progress.prompt_tokens += charged.prompt_tokens
        progress.cached_tokens += charged.cached_tokens
        progress.completion_tokens += charged.completion_tokens
        progress.reasoning_tokens += charged.reasoning_tokens or 0
        progress.cost_nano += charged.cost_nano


def _charged(stored: bytes | None) -> Charged | None:
    return None if stored is None else msgspec.msgpack.decode(stored, type=Charged)

"""Everything that one batch does on disk, from the check of its input to its result files.

It is for one thread. Long work is a generator of short steps, and any of it can be done again
after a crash.
"""

import hashlib
import shutil
from collections.abc import Container, Generator, Iterator
from contextlib import closing, suppress
from itertools import islice
from math import inf
from pathlib import Path

import msgspec
from msgspec import structs

from appliance import clock
from appliance.batches import files
from appliance.batches.answers import Answers, Charged, Result, State
from appliance.batches.lines import Line, Text, TooManyLines, model_named, read_line, split_lines
from appliance.batches.records import EXPIRED, Batch, Progress, Stop, find_batch, result_file_ids
from appliance.batches.results import line_error, result_line
from appliance.batches.sealing import PIECE_BYTES, FileKey, Unreadable
from appliance.batches.tuning import BatchSettings
from appliance.protocol.errors import Fault
from appliance.store.database import Store

UNREADABLE = Stop(
    "file_unreadable", "The server can no longer read this batch's files. Upload the input again."
)
_EMPTY = Stop("empty_file", "The input file has no lines.")
_ALL_BAD = Stop("no_valid_line", "No line of the input file is a request. See their errors.")
_ERRORS_SHOWN = 100
# Blank lines cost nothing, and still take time to pass over.
_WITH_BLANK_LINES = 10


class Course:
    def __init__(
        self, store: Store, folder: Path, key: FileKey, batch: Batch, rules: BatchSettings
    ) -> None:
        self._store = store
        self._folder = folder
        self._key = key
        self._rules = rules
        self._published: Progress | None = None
        self._desks_seen: set[tuple[str, int]] | None = None
        self.batch = batch
        self.answers = Answers(folder / batch.id, key)

    def check(self, longest: int, models: Container[str]) -> Iterator[None]:
        """Counts the lines, and gives each that is no request its error."""
        # Its error file alone could be thousands of times the size of its input.
        if self._stop_if_over_quota():
            return
        try:
            yield from self._check(longest, models)
        except TooManyLines:
            message = f"The input file has more than {self._rules.max_lines:,} lines. Split it."
            self.stop(Stop("too_many_lines", message))

    def _check(self, longest: int, models: Container[str]) -> Iterator[None]:
        total, named, most = 0, set(), self._rules.max_lines
        first_use: dict[bytes, int] = {}
        for texts in self._texts(longest, most * _WITH_BLANK_LINES):
            if (total := total + len(texts)) > most:
                raise TooManyLines
            with self.answers.store.write():
                for number, text in texts:
                    line = read_line(number, text, self.batch.endpoint)
                    if fault := line.fault or _repetition(line, first_use):
                        self._fail(line, fault, "failed")
                    else:
                        named.add(name if (name := model_named(line)) in models else None)
            yield
        self._change(total=total, model=named.pop() if len(named) == 1 else None)
        if self.answers.progress.failed == total:
            self.stop(_ALL_BAD if total else _EMPTY)
        else:
            self._change("validating", status="in_progress", in_progress_at=clock.now())

    def lines_to_run(self, longest: int) -> Iterator[list[Line]]:
        done, endpoint = self.answers.done, self.batch.endpoint
        for texts in self._texts(longest):
            yield [read_line(*text, endpoint) for text in texts if text[0] not in done]

    def resolve_doubts(self) -> bool:
        """A kept answer counts if its request was charged. False until that is known of all."""
        if not (doubtful := self.answers.doubtful()):
            return True
        store = self._store
        with store.read(), self.answers.store.write():
            # While the store fails, a desk knows of requests that have no row at all. It writes
            # them with its next report, and a dead desk's rows are settled as it is removed.
            desks = set(store.execute("SELECT id, seen_at FROM desks").fetchall())
            if self._desks_seen is None:
                self._desks_seen = desks
            is_open = "SELECT 1 FROM open_requests WHERE id = ?"
            if desks & self._desks_seen or any(store.value(is_open, [r]) for _, r in doubtful):
                return False
            completed = "SELECT * FROM requests WHERE id = ? AND outcome = 'completed'"
            for number, request_id in doubtful:
                if charged := store.row(Charged, completed, [request_id]):
                    self.answers.settle(number, charged)
                else:
                    self.answers.drop(number)
        self._desks_seen = None
        return True

    def publish(self) -> bool:
        """Writes its progress and reads its row again. Says whether the disk has room for more."""
        now, progress, rules = clock.now(), self.answers.progress, self._rules
        if progress != self._published:
            self._change(**structs.asdict(progress))
            self._published = structs.replace(progress)
            self._stop_if_over_quota()
        self._read_row()
        if now >= self.batch.expires_at:
            self.stop(EXPIRED)
        return files.disk_has_room(self._folder, rules)

    def _stop_if_over_quota(self) -> bool:
        used = files.used_bytes(self._store, self.batch.tenant_id, clock.now())
        if over := used > self._rules.quota_bytes:
            fault = files.over_quota(self._rules).fault
            self.stop(Stop(fault.code, fault.message))
        return over

    def stop(self, stop: Stop) -> None:
        """The first reason stands."""
        with self._store.write():
            self._read_row()
            if self.batch.stop is None:
                self._change(stop_code=stop.code, stop_message=stop.message)

    def end(self, longest: int) -> Iterator[None]:
        """Call it when no line is open or in doubt."""
        self._change("in_progress", status="finalizing", finalizing_at=clock.now())
        written: list[files.File | None] = [None, None]
        if self.batch.total:
            yield from self._skip_the_rest(longest)
            output_id, error_id = result_file_ids(self.batch.id)
            if self.answers.progress.completed:
                written[0] = yield from self._write(output_id, "output", "answered")
            if self.answers.progress.failed:
                written[1] = yield from self._write(error_id, "error", "failed", "skipped")
        self._close_row(*written)
        shutil.rmtree(self._folder / self.batch.id)

    def _skip_the_rest(self, longest: int) -> Iterator[None]:
        if (stop := self.batch.stop) is None:
            return
        with suppress(Unreadable):
            for lines in self.lines_to_run(longest):
                with self.answers.store.write():
                    for line in lines:
                        self._fail(line, Fault(stop.code, f"Not run. {stop.message}"), "skipped")
                yield

    def _write(self, file_id: str, kind: str, *states: State) -> Generator[None, None, files.File]:
        batch, rested_at = self.batch, 0
        with closing(self._key.write(self._folder / file_id)) as writer:
            for result, charged in self.answers.results(*states):
                writer.write(result_line(batch.id, result, charged))
                if writer.size - rested_at >= PIECE_BYTES:
                    rested_at = writer.size
                    yield
            writer.finish()
        now = clock.now()
        return files.File(
            id=file_id,
            purpose="batch_output",
            bytes=writer.size,
            sealed_name=self._key.seal(f"{file_id}|name", f"{batch.id}_{kind}.jsonl".encode()),
            created_at=now,
            expires_at=files.expiry(self._rules, now, batch.output_seconds),
        )

    def _close_row(self, output: files.File | None, errors: files.File | None) -> None:
        first = islice(self.answers.results("failed"), _ERRORS_SHOWN)
        shown = [line_error(result.number, result.fault) for result, _ in first if result.fault]
        progress = self.answers.progress if self.batch.total else Progress()
        whole = len(self.answers.done) == self.batch.total and not self.answers.any_skipped()
        with self._store.write():
            self._read_row()
            batch, status = self.batch, "failed"
            if batch.cancelling_at is not None:
                status = "cancelled"
            elif whole and batch.in_progress_at is not None:
                status = "completed"
                self._change(stop_code=None, stop_message=None)
            elif batch.stop == EXPIRED:
                status = "expired"
            for file in filter(None, (output, errors)):
                files.keep_file(self._store, batch.tenant_id, file)
            self._change(
                status=status,
                ended_at=clock.now(),
                output_file_id=output.id if output else None,
                error_file_id=errors.id if errors else None,
                sealed_errors=self._key.seal(f"{batch.id}|errors", msgspec.json.encode(shown)),
                **structs.asdict(progress),
            )

    def _texts(self, longest: int, most: float = inf) -> Iterator[list[Text]]:
        return split_lines(self._key.read(self._folder / self.batch.input_file_id), longest, most)

    def _fail(self, line: Line, fault: Fault, state: State) -> None:
        self.answers.put(Result(number=line.number, custom_id=line.custom_id, fault=fault), state)

    def _change(self, only_if_status: str | None = None, /, **columns: object) -> None:
        with self._store.write():
            self._read_row()
            if only_if_status in (None, self.batch.status):
                self._store.update("batches", self.batch.id, **columns)
                self._read_row()

    def _read_row(self) -> None:
        self.batch = find_batch(self._store, self.batch.id) or self.batch


def end_unreadable(store: Store, batch_id: str) -> None:
    store.execute(
        """UPDATE batches SET status = 'failed', ended_at = ?, stop_code = ?, stop_message = ?
           WHERE id = ?""",
        [clock.now(), *UNREADABLE, batch_id],
    )


def _repetition(line: Line, first_use: dict[bytes, int]) -> Fault | None:
    digest = hashlib.blake2b((line.custom_id or "").encode(), digest_size=16).digest()
    if (first := first_use.setdefault(digest, line.number)) == line.number:
        return None
    return Fault(
        "invalid_value", f"Line {first} has this 'custom_id' too. Change one.", "custom_id"
    )

"""Sends one batch's lines on the request's way, each until it is answered or has failed."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from appliance.batches.answers import Answers, Result
from appliance.batches.course import UNREADABLE
from appliance.batches.lines import Line
from appliance.batches.records import Batch, Stop
from appliance.batches.sealing import Unreadable
from appliance.errors import StoreUnavailable
from appliance.gateway.access import Holder
from appliance.gateway.batches.line_dialect import LineDialect
from appliance.gateway.batches.scribe import Scribe
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.errands import CapturedReply, Errand
from appliance.gateway.worker import Worker
from appliance.protocol.errors import Fault, api_error

_OPEN_BYTES = 8 * 2**20
_MOST_FAILURES = 5
_SETBACK_SECONDS = 1.0
# Between the starts of lines, whose prompts are counted on the loop that relays live streams.
_START_SECONDS = 0.001
# What a live client would be told in headers.
_TOLD = (b"x-max-tokens", b"x-ignored-fields", b"x-model-version", b"x-simulated", b"sunset")


class GatewayStopping(Exception):
    """Whoever takes the batch up next finds out what became of its open lines."""


class Feeder:
    def __init__(
        self,
        worker: Worker,
        scribe: Scribe,
        answers: Answers,
        batch: Batch,
        dialect: Callable[[], Dialect],
    ) -> None:
        self._worker = worker
        self._scribe = scribe
        self._answers = answers
        self._batch = batch
        self._dialect = dialect
        self._open_lines = self._open_bytes = self._window = self._retries_earned = 0
        self._replies: set[CapturedReply] = set()
        self._changed, self._may_retry = asyncio.Event(), asyncio.Event()
        self._retry_turn = asyncio.Lock()
        self._halted = False
        self.stop: Stop | None = None

    def allow(self, open_lines: int) -> None:
        self._window = open_lines
        self._changed.set()

    def wind_down(self, stop: Stop, *, abort: bool = False) -> None:
        """Starts nothing more. Lines that are aborted cost nothing."""
        self.stop = self.stop or stop
        self._halt()
        for reply in self._replies if abort else ():
            reply.leave()

    async def feed(self, pieces: Iterator[list[Line]]) -> None:
        """Returns when no line is open."""
        async with asyncio.TaskGroup() as group:
            try:
                while not self._halted and (lines := await self._next(pieces)) is not None:
                    for line in lines:
                        await self._until(lambda: self._halted or self._has_room())
                        if self._halted:
                            break
                        self._open_lines += 1
                        self._open_bytes += len(line.body)
                        group.create_task(self._see_through(line))
                        await asyncio.sleep(_START_SECONDS)
                await self._until(lambda: not self._open_lines)
            finally:
                # A request takes a cancellation for its own ending, and does not pass it on.
                self._halt()

    async def _next(self, pieces: Iterator[list[Line]]) -> list[Line] | None:
        try:
            return await self._scribe.call(lambda: next(pieces, None))
        except Unreadable:
            self.wind_down(UNREADABLE)
            return None

    def _has_room(self) -> bool:
        return self._open_lines < self._window and self._open_bytes < _OPEN_BYTES

    def _halt(self) -> None:
        self._halted = True
        self._changed.set()
        self._may_retry.set()

    async def _until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            self._changed.clear()
            await self._changed.wait()

    async def _see_through(self, line: Line) -> None:
        failures = 0
        while not self._halted and (failure := await self._attempt(line)):
            fault = failure.fault
            assert fault is not None
            if fault.code == "gateway_restarting":
                raise GatewayStopping
            self._scribe.raise_if_broken()
            if fault.code in ("gave_way", "client_left"):
                continue
            if fault.status in (401, 402) or fault.code == "tenant_suspended":
                self.wind_down(Stop(fault.code, fault.message))
            elif fault.status in (429, 503) or (
                fault.status >= 500 and (failures := failures + 1) < _MOST_FAILURES
            ):
                await self._wait_for_retry()
            else:
                await self._commit(partial(self._answers.put, failure, "failed"))
                break
        self._open_lines -= 1
        self._open_bytes -= len(line.body)
        self._changed.set()

    async def _attempt(self, line: Line) -> Result | None:
        """None when it was answered."""
        reply, catalog = CapturedReply(line.body), self._worker.catalog

        def result(body: bytes = b"", fault: Fault | None = None) -> Result:
            return Result(
                number=line.number,
                custom_id=line.custom_id,
                request_id=reply.request_id,
                body=body,
                headers={n.decode(): v.decode() for n, v in reply.headers if n.startswith(_TOLD)},
                fault=fault,
            )

        async def keep(body: bytes) -> None:
            try:
                await self._commit(partial(self._answers.put, result(body), "kept"))
            except StoreUnavailable:
                raise api_error("store_unavailable", "The answer could not be kept.") from None

        key = catalog.keys[self._batch.key_id]
        # A batch would otherwise push the tenant's live Responses out of the gateway's memory.
        holder = Holder(key, replace(catalog.tenants[key.tenant_id], remember_responses=False))
        dialect = LineDialect(self._dialect(), keep)
        self._replies.add(reply)
        try:
            await self._worker.serve_as(holder, dialect, reply, Errand(batch_id=self._batch.id))
        finally:
            self._replies.remove(reply)
        if dialect.charged is None:
            return result(fault=dialect.fault)
        # Two for one, so that a batch that was held up is soon back at full width.
        self._retries_earned = min(self._retries_earned + 2, self._open_lines)
        self._may_retry.set()
        await self._commit(partial(self._answers.settle, line.number, dialect.charged))
        return None

    async def _wait_for_retry(self) -> None:
        """While nothing is answered, one line a second finds out whether the trouble is over."""
        async with self._retry_turn:
            if not (self._retries_earned or self._halted):
                self._may_retry.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(_SETBACK_SECONDS):
                        await self._may_retry.wait()
            self._retries_earned = max(0, self._retries_earned - 1)

    async def _commit(self, change: Callable[[], None]) -> None:
        await self._scribe.commit(self._answers.store, change)

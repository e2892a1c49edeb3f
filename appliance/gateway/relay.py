"""Carries one engine's stream to the client, or folds it, and meters it on the way."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from appliance.admission.scheduler import Failure
from appliance.billing.charges import Charge
from appliance.billing.money import format_amount
from appliance.gateway.dialects.base import Dialect, Opening, Whole
from appliance.gateway.engine_client import ConnectionCut, EngineConnection
from appliance.gateway.order import Order
from appliance.gateway.reply import Reply, is_sent
from appliance.gateway.text_run import TextRun
from appliance.protocol import chunks
from appliance.protocol.embeddings import read_embedded
from appliance.protocol.errors import Fault, api_error
from appliance.protocol.folding import Folder
from appliance.protocol.merging import has_output, join_text, take_ending
from appliance.protocol.meter import Meter
from appliance.protocol.requests import Request
from appliance.protocol.usage import Billed


class EngineFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure: Failure = failure


class Relay:
    def __init__(
        self, order: Order, dialect: Dialect, reply: Reply, on_first_token: Callable[[], None]
    ) -> None:
        request = self._request = order.request
        self._dialect = dialect
        self._reply = reply
        self.on_first_token: Callable[[], None] | None = on_first_token
        self.meter = Meter(request.prompt_count, request.n)
        model, now = order.target.public_name, int(time.time())
        dialect.begin(Opening(reply.request_id, model, now, order.prompt_tokens, self.meter.counts))
        tools = request.passed.get("tools", ()) if order.target.rollout_id is not None else ()
        self._judged_tools = {tool["function"]["name"] for tool in tools} if tools else None
        folds = self._judged_tools or not request.stream
        self._folder = Folder(request.endpoint) if folds else None
        self._may_be_plain = not (folds or request.n > 1 or request.logprobs_a_token)
        # In the midst of a chat's text, where the next frames are likely to be more of it.
        self.is_plain = False
        self._run: TextRun | None = None
        self._connection: EngineConnection | None = None
        self._whole: Whole | None = None
        self._last_choices: list[chunks.AnyChoice] = []
        self._reader = chunks.ChunkReader(request.endpoint)
        # What `_pass_on` leaves to the request's task: something to wait for, and an error.
        self._in_flight: Callable[[], Awaitable[object]] | None = None
        self._raised: Exception | None = None
        # Output tokens that have been handed to the client's connection.
        self.delivered = 0
        self.first_token_at: float | None = None
        self.heard_at = self.said_at = 0.0
        self.sending = self.keep_alive_due = self.joins_frames = False

    async def carry(self, connection: EngineConnection) -> None:
        """Returns at the end of a whole answer, whose last frame waits for `conclude`."""
        self._connection = connection
        try:
            await self._follow(connection)
        except (ConnectionCut, chunks.BrokenStream):
            raise EngineFailed("crashed") from None
        finally:
            if self._run is not None:
                connection.leave_shortcut()
            self._connection = self._run = None
        if self._whole is not None:
            await self._dialect.keep(self._whole, self.meter.counts())

    async def conclude(self, charge: Charge) -> None:
        """The usage that a client sees is what the desk charged for."""
        billed = Billed(
            prompt_tokens=charge.prompt_tokens,
            cached_tokens=charge.cached_tokens,
            completion_tokens=charge.completion_tokens,
            reasoning_tokens=self.meter.reasoning_tokens,
            cost_nano=charge.cost_nano,
            cost=msgspec.Raw(format_amount(charge.cost_nano)),
            stop_string=self._reader.stop_string,
        )
        if self._request.stream:
            frames = self._dialect.frames(self._last_choices)
            await self._end(frames + self._dialect.last_frames(billed))
        else:
            await self._reply.json(200, self._dialect.whole(self._whole or [], billed))

    async def fail(self, fault: Fault) -> None:
        await self._dialect.fail(self._reply, fault, partial=self.delivered > 0)

    def calls_are_valid(self) -> bool | None:
        if self._folder is None or self._judged_tools is None:
            return None
        return self._folder.calls_are_valid(self._judged_tools)

    async def _follow(self, connection: EngineConnection) -> None:
        """Most frames never wake this task: the connection hands them to `_pass_on` itself."""
        reader, self._raised = self._reader, None
        reader.reset()
        connection.listener = self._pass_on
        while True:
            if self._in_flight is not None:
                wait, self._in_flight = self._in_flight, None
                await wait()
            if self._raised is not None:
                raise self._raised
            if reader.done:
                break
            if connection.status > 200:
                body = await connection.read_all()
                raise self._error(connection.status, chunks.error_in_body(body))
            if data := connection.take():
                self._pass_on(data)
            elif connection.complete:
                raise chunks.BrokenStream
            elif self.keep_alive_due:
                await self._say(self._dialect.keep_alive)
            else:
                await connection.change()
        if not self.meter.finished:
            raise chunks.BrokenStream
        if self._folder is not None and not self._request.stream:
            self._whole = self._folder.choices()

    def _pass_on(self, data: bytes) -> bool:
        """False when the request's task must take over."""
        try:
            self._take(self._reader.feed(data))
        except Exception as error:
            self._raised = error
            return False
        return self._in_flight is None and not self._reader.done

    def catch_up(self) -> None:
        """Before the meter, `delivered` or the times are read, while frames may still come."""
        if self._run is not None:
            self._run.catch_up()

    def note_text(self, prompt_tokens: int, output: int, at: float, frames: bytes | None) -> None:
        self.meter.note_plain(prompt_tokens, output)
        self.heard_at = at
        if frames is None:
            self.said_at, self.delivered, self.keep_alive_due = at, output, False
            return
        try:
            self._send(frames, output)
        except Exception as error:
            self._raised = error
        if self._in_flight is not None or self._raised is not None:
            self._wake()

    def give_up(self, error: Exception) -> None:
        self._raised = error
        self._wake()

    def _wake(self) -> None:
        assert self._connection is not None
        self._connection.wake()

    def _take(self, batch: list[chunks.AnyChunk]) -> None:
        meter, folder, stream = self.meter, self._folder, self._request.stream
        choices: list[chunks.AnyChoice] = []
        output, error, self.heard_at = self.delivered, None, time.monotonic()
        if len(batch) > 1 and (self.joins_frames or not stream):
            batch = join_text(batch)
        for chunk in batch:
            if (error := chunk.error) is not None:
                break
            meter.note(chunk)
            if folder is not None:
                folder.add(chunk)
            if not (stream and chunk.choices):
                continue
            if not meter.finished:
                choices += chunk.choices
                output = meter.output
            elif output and not (self.joins_frames and any(map(has_output, chunk.choices))):
                self._last_choices += chunk.choices
            else:
                # The ending waits for the desk. A first token, or one that has waited, does not.
                self._last_choices += [take_ending(choice) for choice in chunk.choices]
                choices += chunk.choices
                output = meter.output
        if self.on_first_token is not None and meter.output:
            self.first_token_at = self.heard_at
            self.on_first_token()
            self.on_first_token = None
        if self._may_be_plain:
            self.is_plain = output > 0 and not meter.finished and _ends_in_text(choices)
            if self.is_plain and self._run is None and (connection := self._connection):
                self._run = TextRun(self, connection, self._dialect, self._reply.direct)
                connection.shortcut = self._run
        # Frames that hold no output are not worth giving up a real status for.
        if choices and (error is None or output):
            self._deliver(choices, output)
        if error is not None:
            raise self._error(error.code, error)

    def _deliver(self, choices: list[chunks.AnyChoice], output: int) -> None:
        self._send(self._dialect.frames(choices), output)

    def _send(self, frames: bytes, output: int) -> None:
        if frames:
            self.keep_alive_due, self.said_at = False, self.heard_at
            if not is_sent(sending := self._reply.stream(frames)):
                self.sending, self._in_flight = True, partial(self._land, sending, output)
                return
        self.delivered = output

    async def _land(self, sending: Awaitable[None], output: int) -> None:
        await sending
        self.sending, self.delivered = False, output

    async def _say(self, frames: bytes) -> None:
        self.sending, self.keep_alive_due, self.said_at = True, False, time.monotonic()
        await self._reply.stream(frames)
        self.sending = False

    async def _end(self, frames: bytes) -> None:
        await self._reply.stream(frames, last=True)

    def _error(self, status: int | str | None, error: chunks.EngineError) -> Exception:
        if status in (400, 413, 422) and not self.meter.output:
            return _refusal(self._request, error.param)
        return EngineFailed("busy" if status in (429, 503) else "crashed")


class EmbeddingRelay(Relay):
    """An engine answers embeddings in one piece."""

    async def _follow(self, connection: EngineConnection) -> None:
        body = await connection.read_all()
        if connection.status != 200:
            raise self._error(connection.status, chunks.error_in_body(body))
        embedded = read_embedded(body, self._request.prompt_count)
        self.first_token_at = self.heard_at = time.monotonic()
        self.meter.note(chunks.Chunk(usage=chunks.Usage(embedded.usage.prompt_tokens, 0)))
        self._whole = embedded.data


def _ends_in_text(choices: list[chunks.AnyChoice]) -> bool:
    return any(type(last) is chunks.ChatChoice and last.delta.content for last in choices[-1:])


def _refusal(request: Request, param: str | None) -> Exception:
    """The engine's own words can quote the request, so ours point at the likely field."""
    if param in ("input_tokens", "input_text"):
        message = "This model's maximum context length is exceeded; prompt is too long."
        return api_error("context_length_exceeded", message, request.prompt_field)
    suspects = (param, "dimensions", "response_format", "tools", "logit_bias")
    field = next((name for name in suspects if name in request.passed), None)
    hint = f" Check '{field}'." if field else " Check its images." if request.images else ""
    return api_error("engine_refused", f"The model's engine refused this request.{hint}", field)

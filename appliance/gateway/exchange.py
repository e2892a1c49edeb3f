"""One request from the desk to its end. Whatever happens, it leaves through `run`."""

import asyncio
import logging
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from appliance import clock
from appliance.admission.scheduler import Failure
from appliance.billing.charges import Charge, Ending, Outcome
from appliance.gateway import messages
from appliance.gateway.bodies import BodyRoom
from appliance.gateway.deadlines import NO_FIRST_TOKEN, STALLED, Deadlines
from appliance.gateway.desk_client import DeskClient
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.engine_client import EngineConnection, Engines
from appliance.gateway.errands import Errand
from appliance.gateway.gathering import Gatherer
from appliance.gateway.headers import limit_headers
from appliance.gateway.order import Order
from appliance.gateway.pacing import Pace
from appliance.gateway.padded_relay import PaddedRelay
from appliance.gateway.relay import EmbeddingRelay, EngineFailed, Relay
from appliance.gateway.reply import Reply
from appliance.gateway.tally import Line, Tally
from appliance.host.settings import Settings
from appliance.protocol import errors
from appliance.protocol.errors import ApiError, Fault
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.meter import Counts

log = logging.getLogger(__name__)

_OUTCOMES: dict[str, Outcome] = {
    "client_left": "client_left",
    "client_too_slow": "client_left",
    "engine_refused": "refused",
    "context_length_exceeded": "refused",
    "engine_failed": "engine_failed",
    "first_token_timeout": "deadline",
    "engine_stalled": "deadline",
    "deadline_exceeded": "deadline",
}
# The desk holds work back from an engine that has much to read, so it hears at once of these.
_LONG_PROMPT = 1024
_SILENT_SECONDS = 0.2
_TRACEPARENT = re.compile(rb"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_NO_ERRAND = Errand()


class Post(NamedTuple):
    """What all of a worker's exchanges share."""

    desk: DeskClient
    engines: Engines
    gatherer: Gatherer
    bodies: BodyRoom
    tally: Tally
    settings: Settings


class Exchange:
    def __init__(
        self,
        order: Order,
        dialect: Dialect,
        reply: Reply,
        post: Post,
        started: float,
        total_seconds: float,
        errand: Errand | None = None,
        on_dispatch: Callable[[], None] | None = None,
    ) -> None:
        self.id = reply.request_id
        self._order = order
        self._path = dialect.path
        self._reply = reply
        self._post = post
        self._desk = post.desk
        self._engines = post.engines
        self._started = started
        self._errand = errand or _NO_ERRAND
        self._on_dispatch = on_dispatch
        self._relay = self._choose_relay(dialect)
        self._connection: EngineConnection | None = None
        self._deadlines = Deadlines(
            post.settings.deadlines, order, self._relay, reply, started, total_seconds
        )
        self._at_desk = self._reached_engine = self._cancelled_outside = False
        self._failure: Failure | None = None
        self._interruption: Fault | None = None
        self._task: asyncio.Task[object] | None = None
        self._reported = Counts()
        self._paced, self._paced_at, self._interval = 0, 0.0, 1
        self._sequences = order.request.prompt_count * order.request.n
        # No deadline can pass before this.
        self.check_at = 0.0

    async def run(self) -> None:
        self._reply.watch(self._client_left)
        try:
            fault = await self._try_to_answer()
            finish = self._finish(fault)
            # Only the mark of a stream's end is left, and no token waits with that.
            gathers = fault is None and self._relay.joins_frames and self._order.request.stream
            patience = self._post.gatherer.window / 2 if gathers else 0
            charge = await self._desk.finish(finish, patience) if self._at_desk else None
            if fault is None and charge is not None:
                self._log(finish.ending, charge)
                await self._relay.conclude(charge)
            else:
                fault = fault or errors.GATEWAY_RESTARTING
                self._log(self._finish(fault).ending, charge or Charge())
                await self._relay.fail(fault)
        finally:
            self._reply.stop_watching()
            # It refers back to us, and the collector seldom runs.
            self._relay.on_first_token = None
        if self._cancelled_outside:
            raise asyncio.CancelledError

    def interrupt(self, fault: Fault) -> None:
        """Ends the request wherever it waits. Once it is settling, it is left to finish."""
        if self._task is not None and self._interruption is None:
            self._interruption = fault
            self._task.cancel()

    def progress(self) -> Counts | None:
        """The counts, if they have changed since they were last asked for."""
        if self._task is None or not self._relay.meter.begun:
            return None
        self._relay.catch_up()
        counts, last = self._relay.meter.counts(), self._reported
        self._reported = counts
        return None if counts == last else counts

    def add_to(self, pace: Pace, now: float, *, anew: bool) -> None:
        """What it has made since it last started `anew`, or since its first token."""
        relay, connection = self._relay, self._connection
        if connection is not None and relay.first_token_at is not None:
            relay.catch_up()
            output = relay.meter.output
            # A frame that is on its way would make a short span look slow.
            silent = anew and now - relay.heard_at > _SILENT_SECONDS
            until = now if silent else max(relay.heard_at, self._paced_at)
            made, seconds = output - self._paced, until - self._paced_at
            pace.add(connection.address, self._sequences, made, seconds)
            if anew:
                self._paced, self._paced_at = output, until

    def follow_window(self) -> None:
        """The first token is never held back."""
        connection, gatherer = self._connection, self._post.gatherer
        if connection is None or self._relay.first_token_at is None:
            return
        if not gatherer.window:
            connection.leave_lane()
        elif connection.lane is None:
            connection.gather_in(gatherer.lane(self._interval))
        self._relay.joins_frames = connection.lane is not None

    def check_deadlines(self, now: float) -> None:
        self._relay.catch_up()
        self.check_at = self._deadlines.check(now, self._connection, self._engines, self.interrupt)

    def _choose_relay(self, dialect: Dialect) -> Relay:
        order, request = self._order, self._order.request
        parts = order, dialect, self._reply, self._first_token_came
        if request.endpoint is Endpoint.EMBED:
            return EmbeddingRelay(*parts)
        padded = order.holder.tenant.padded if request.padded is None else request.padded
        if padded and request.stream:
            return PaddedRelay(*parts, self._post.settings.padding)
        return Relay(*parts)

    def _first_token_came(self) -> None:
        """It will not be retried now."""
        self._order.request.forget_prompt()
        self._post.bodies.release(self.id)
        self.follow_window()
        meter = self._relay.meter
        self._paced, self._paced_at = meter.output, self._relay.heard_at
        if self._order.prompt_tokens >= _LONG_PROMPT and not meter.finished:
            self._desk.send(messages.Report([(self.id, meter.counts())]))

    def _client_left(self) -> None:
        self.interrupt(errors.CLIENT_LEFT)

    async def _try_to_answer(self) -> Fault | None:
        task = self._task = asyncio.current_task()
        try:
            await self._answer()
        except ApiError as error:
            return error.fault
        except asyncio.CancelledError:
            assert task is not None
            self._cancelled_outside = self._interruption is None or task.uncancel() > 0
            return self._interruption or errors.GATEWAY_RESTARTING
        except Exception:
            log.exception("Request %s failed.", self.id)
            return errors.INTERNAL_ERROR
        finally:
            self._task = None
        return None

    async def _answer(self) -> None:
        self._at_desk = True
        verdict = await self._desk.ask(self._admission())
        self._reply.headers += limit_headers(verdict.allowance)
        if isinstance(verdict, messages.Dispatched):
            self._say_if_lowered(verdict)
            if self._on_dispatch is not None:
                self._on_dispatch()
                self._on_dispatch = None
        while isinstance(verdict, messages.Dispatched):
            try:
                await self._carry_from(verdict)
                return
            except EngineFailed as failed:
                if self._relay.meter.begun or self._errand.engine_id is not None:
                    self._failure = failed.failure
                    raise ApiError(errors.ENGINE_FAILED) from None
                retry = messages.Retry(self.id, failed.failure)
            self._reached_engine = False
            verdict = await self._desk.ask(retry)
        self._at_desk = False
        raise ApiError(verdict.fault)

    async def _carry_from(self, dispatched: messages.Dispatched) -> None:
        request = self._order.request
        # An engine's tool parsers are safest with one token at a time.
        if request.endpoint is not Endpoint.EMBED and "tools" not in request.passed:
            self._interval = self._post.gatherer.interval(dispatched.address)
        body = request.for_engine(
            model=self._order.target.engine_name,
            max_tokens=dispatched.max_tokens,
            salt=self._order.salt,
            priority=dispatched.priority,
            interval=self._interval,
        )
        try:
            connection = await self._engines.connect(dispatched.address)
        except OSError:
            raise EngineFailed("unreachable") from None
        self._connection, self._deadlines.dispatched_at = connection, time.monotonic()
        try:
            connection.send(b"POST", request.endpoint.value, body)
            self._reached_engine = True
            del body
            await self._relay.carry(connection)
        finally:
            self._connection = None
            self._engines.release(connection)

    def _admission(self) -> messages.Admit:
        order, request, target = self._order, self._order.request, self._order.target
        trace = self._reply.sent_headers.get(b"traceparent")
        return messages.Admit(
            id=self.id,
            key_id=order.holder.key.id,
            model_id=target.version.id,
            arm=target.arm,
            rollout_id=target.rollout_id,
            adapter_id=target.adapter.id if target.adapter else None,
            endpoint=self._path,
            streamed=request.stream,
            prompt_tokens=order.prompt_tokens,
            sequences=self._sequences,
            max_tokens=order.max_tokens,
            prefix=order.prefix,
            fingerprint=order.fingerprint,
            seconds_left=self._deadlines.ends_at - time.monotonic(),
            batch_id=self._errand.batch_id,
            engine_id=self._errand.engine_id,
            traceparent=trace.decode() if trace and _TRACEPARENT.fullmatch(trace) else None,
        )

    def _say_if_lowered(self, dispatched: messages.Dispatched) -> None:
        if cause := dispatched.lowered_by or self._order.lowered_by:
            self._reply.headers += [
                (b"x-max-tokens", b"%d" % dispatched.max_tokens),
                (b"x-max-tokens-lowered-by", cause.encode()),
            ]

    def _finish(self, fault: Fault | None) -> messages.Finish:
        relay = self._relay
        outcome = "completed" if fault is None else _OUTCOMES.get(fault.code, "cut")
        # Otherwise a short timeout would warm the cache, and keep an engine busy, for nothing.
        if fault is not None and self._deadlines.is_clients_own(fault):
            outcome = "client_left"
        # When the ending is our doing, only what was delivered is charged.
        output = None if outcome in ("completed", "client_left") else relay.delivered
        first = relay.first_token_at
        ending = Ending(
            outcome,
            status=fault.status if fault else 200,
            error_code=fault.code if fault else None,
            finish_reason=None if fault else relay.meter.finish_reason,
            first_token_us=None if first is None else _micros(first - self._started),
            tool_calls_valid=None if fault else relay.calls_are_valid(),
            duration_us=_micros(time.monotonic() - self._started),
        )
        counts = relay.meter.counts(output) if self._reached_engine else None
        failure = "crashed" if fault in (STALLED, NO_FIRST_TOKEN) else self._failure
        return messages.Finish(self.id, ending, counts, failure)

    def _log(self, ending: Ending, charge: Charge) -> None:
        holder = self._order.holder
        self._post.tally.log(
            Line(
                request_id=self.id,
                endpoint=self._path,
                status=ending.status,
                error_code=ending.error_code,
                tenant=holder.tenant.name,
                key_id=holder.key.id,
                model=self._order.target.public_name,
                prompt_tokens=charge.prompt_tokens,
                cached_tokens=charge.cached_tokens,
                completion_tokens=charge.completion_tokens,
                cost_nano=charge.cost_nano,
                first_token_us=ending.first_token_us,
                duration_us=ending.duration_us,
            )
        )


def _micros(seconds: float) -> int:
    return round(seconds * clock.SECOND)

"""When a request has taken too long, and when its client must hear that it still runs."""

import asyncio
import math
import time
from collections.abc import Callable

from appliance.gateway.engine_client import EngineConnection, Engines
from appliance.gateway.order import Order
from appliance.gateway.relay import Relay
from appliance.gateway.reply import Reply
from appliance.host.settings import DeadlineSettings
from appliance.protocol.errors import Fault

NO_FIRST_TOKEN = Fault("first_token_timeout", "The engine gave no first token in time.")
STALLED = Fault("engine_stalled", "The engine stopped making progress. Try again.")
_TOO_SLOW = Fault("client_too_slow", "The client stopped reading, so the answer was ended.")
_LONGEST_LOOK_SECONDS = 5.0

End = Callable[[Fault], None]


class Deadlines:
    """Of one request. Its worker's timer calls `check`."""

    def __init__(
        self,
        settings: DeadlineSettings,
        order: Order,
        relay: Relay,
        reply: Reply,
        started: float,
        total_seconds: float,
    ) -> None:
        self._settings = settings
        self._order = order
        self._relay = relay
        self._reply = reply
        self._total_seconds = total_seconds
        self._looking = False
        self.ends_at = started + total_seconds
        self.dispatched_at = 0.0

    def is_clients_own(self, fault: Fault) -> bool:
        shortened = self._total_seconds < self._settings.total_seconds
        return shortened and fault.code == "deadline_exceeded"

    def check(
        self, now: float, connection: EngineConnection | None, engines: Engines, end: End
    ) -> float:
        """Gives the time before which it need not be called again."""
        relay, settings = self._relay, self._settings
        if now > self.ends_at:
            message = f"The request's deadline of {self._total_seconds:g} s has passed."
            end(Fault("deadline_exceeded", message))
        elif relay.sending:
            relay.heard_at = now
            if now - relay.said_at > settings.slow_client_seconds:
                end(_TOO_SLOW)
        elif connection is not None:
            if not relay.meter.begun:
                allowance = self._order.prompt_tokens * settings.first_token_seconds_per_1000_tokens
                if now - self.dispatched_at > settings.first_token_seconds + allowance / 1000:
                    end(NO_FIRST_TOKEN)
            elif now - relay.heard_at > settings.silence_seconds and not self._looking:
                self._look_into_silence(connection, engines, end)
            if self._order.request.stream and now >= self._keep_alive_time():
                relay.keep_alive_due = True
                connection.wake()
            elif relay.meter.begun and (self._reply.begun or not self._order.request.stream):
                return min(
                    self.ends_at,
                    relay.heard_at + settings.silence_seconds,
                    now + settings.slow_client_seconds,
                    self._keep_alive_time() if self._order.request.stream else math.inf,
                )
        return now

    def _keep_alive_time(self) -> float:
        """The status line is held back a while, so that an engine's refusal is a real status."""
        if self._reply.begun:
            return self._relay.said_at + self._settings.keep_alive_seconds
        return self.dispatched_at + self._settings.status_line_seconds

    def _look_into_silence(self, connection: EngineConnection, engines: Engines, end: End) -> None:
        """A tool parser can hold output back for long, so ask the engine whether it is working."""
        heard_at, self._looking = self._relay.heard_at, True

        def looked(look: asyncio.Task[bool]) -> None:
            self._looking = False
            self._relay.catch_up()
            if look.cancelled() or look.result() or self._relay.heard_at != heard_at:
                self._relay.heard_at = time.monotonic()
            else:
                end(STALLED)

        seconds = min(self._settings.silence_seconds / 2, _LONGEST_LOOK_SECONDS)
        engines.is_progressing(connection.address, seconds).add_done_callback(looked)

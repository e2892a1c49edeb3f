"""A relay that, from the first token on, sends one block of one size on every beat."""

import asyncio
import base64
import os
import time
from collections.abc import Callable

from appliance.billing.charges import Charge
from appliance.gateway.dialects.base import Dialect
from appliance.gateway.engine_client import EngineConnection
from appliance.gateway.order import Order
from appliance.gateway.relay import Relay
from appliance.gateway.reply import Reply
from appliance.host.settings import PaddingSettings
from appliance.protocol import padding
from appliance.protocol.chunks import AnyChoice, empty_choice
from appliance.protocol.errors import Fault
from appliance.protocol.merging import merge

# Beyond this the engine's socket is left unread, as for a slow client.
_MOST_WAITING = 256


def _noise(length: int) -> bytes:
    return base64.urlsafe_b64encode(os.urandom(length))[:length]


class PaddedRelay(Relay):
    def __init__(
        self,
        order: Order,
        dialect: Dialect,
        reply: Reply,
        on_first_token: Callable[[], None],
        settings: PaddingSettings,
    ) -> None:
        super().__init__(order, dialect, reply, on_first_token)
        self._may_be_plain = False
        self._size, self._cadence = settings.frame_bytes, settings.cadence_ms / 1000
        self._waiting: list[AnyChoice] = []
        # Events that are worded and not yet sent, and the output up to each of these two.
        self._backlog = b""
        self._waiting_output = self._backlog_output = 0
        self._pacer: asyncio.Task[None] | None = None
        self._has_room = asyncio.Event()
        self._stopping = False

    async def conclude(self, charge: Charge) -> None:
        self._last_choices = merge([*self._waiting, *self._last_choices])
        await super().conclude(charge)

    async def fail(self, fault: Fault) -> None:
        """The error must follow all that may have been charged, and must not split an event."""
        if self._reply.begun:
            await self._finish_pacing()
            await self._reply.stream(self._backlog + self._padded(merge(self._waiting)))
        await super().fail(fault)

    async def _follow(self, connection: EngineConnection) -> None:
        # After an engine that failed before its first token, this runs again.
        self._stopping = False
        try:
            await super()._follow(connection)
        finally:
            self._stopping = True
            # A send that is cancelled loses its block, so one that is under way is left to end.
            if self._pacer is not None and not self.sending:
                self._pacer.cancel()

    async def _finish_pacing(self) -> None:
        if self._pacer is not None:
            await asyncio.wait([self._pacer])
            # Its traceback refers back to us, and the collector seldom runs.
            self._pacer = None

    def _deliver(self, choices: list[AnyChoice], output: int) -> None:
        self._waiting += choices
        self._waiting_output = output
        if self._pacer is None:
            self._pacer = asyncio.create_task(self._pace())
        if len(self._waiting) > _MOST_WAITING:
            self._has_room.clear()
            self._in_flight = self._has_room.wait

    async def _pace(self) -> None:
        while not self._stopping:
            began = time.monotonic()
            if not self._backlog:
                self._word_next()
            block, self._backlog = self._backlog[: self._size], self._backlog[self._size :]
            await self._say(block)
            if not self._backlog:
                self.delivered = self._backlog_output
            if len(self._waiting) > _MOST_WAITING:
                # The engine is not silent: we are not listening.
                self.heard_at = began
            if not self._stopping:
                await asyncio.sleep(self._cadence - (time.monotonic() - began) % self._cadence)

    def _word_next(self) -> None:
        choices, self._waiting = merge(self._waiting), []
        self._has_room.set()
        if not choices and (index := self.meter.unfinished_choice()) is not None:
            choices = [empty_choice(self._request.endpoint, index)]
        self._backlog = self._padded(choices) or padding.comment(self._size, _noise)
        self._backlog_output = self._waiting_output

    def _padded(self, choices: list[AnyChoice]) -> bytes:
        return padding.pad_events(self._dialect.frames(choices), self._size, _noise)

    async def _end(self, frames: bytes) -> None:
        """What is left goes at once, in whole blocks. Its size says only how long the answer is."""
        await self._finish_pacing()
        await super()._end(self._backlog + padding.pad_events(frames, self._size, _noise))

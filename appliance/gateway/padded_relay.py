"""A relay that, from the first token on, sends one block of one size on every beat."""

import asyncio
import base64
import os
from collections.abc import Callable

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
        self._size, self._cadence = settings.frame_bytes, settings.cadence_ms / 1000
        self._waiting: list[AnyChoice] = []
        # Events that are worded and not yet sent, and the output up to each of these two.
        self._backlog = b""
        self._waiting_output = self._backlog_output = 0
        self._pacer: asyncio.Task[None] | None = None

    async def fail(self, fault: Fault) -> None:
        # The error must not land in the middle of an event.
        if self._backlog:
            await self._reply.stream(self._backlog)
        await super().fail(fault)

    async def _follow(self, connection: EngineConnection) -> None:
        try:
            await super()._follow(connection)
        finally:
            if self._pacer is not None:
                self._pacer.cancel()
        self.sending = False
        self._last_choices = merge([*self._waiting, *self._last_choices])

    def _deliver(self, choices: list[AnyChoice], output: int) -> None:
        self._waiting += choices
        self._waiting_output = output
        if self._pacer is None:
            self._pacer = asyncio.create_task(self._pace())

    async def _pace(self) -> None:
        clock = asyncio.get_running_loop().time
        while True:
            began = clock()
            if not self._backlog:
                self._word_next()
            block, self._backlog = self._backlog[: self._size], self._backlog[self._size :]
            await self._say(block)
            if not self._backlog:
                self.delivered = self._backlog_output
            await asyncio.sleep(self._cadence - (clock() - began) % self._cadence)

    def _word_next(self) -> None:
        choices, self._waiting = merge(self._waiting), []
        if not choices and (index := self.meter.unfinished_choice()) is not None:
            choices = [empty_choice(self._request.endpoint, index)]
        frames = padding.pad_events(self._dialect.frames(choices), self._size, _noise)
        self._backlog = frames or padding.comment(self._size, _noise)
        self._backlog_output = self._waiting_output

    async def _end(self, frames: bytes) -> None:
        """What is left goes at once, in whole blocks. Its size says only how long the answer is."""
        rest, self._backlog = self._backlog, b""
        await super()._end(rest + padding.pad_events(frames, self._size, _noise))

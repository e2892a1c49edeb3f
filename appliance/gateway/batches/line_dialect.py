"""Runs any dialect as a line of a batch: its answer is kept before it is charged, and not sent."""

from collections.abc import Awaitable, Callable, Sequence

import msgspec

from appliance.batches.answers import Charged
from appliance.gateway.dialects.base import Dialect, Intake, Opening, Whole
from appliance.gateway.reply import Reply
from appliance.protocol.chunks import AnyChoice
from appliance.protocol.errors import INTERNAL_ERROR, Fault, api_error
from appliance.protocol.meter import Counts
from appliance.protocol.requests import Request
from appliance.protocol.usage import Billed

# The output file shows what was charged in its place.
_NOT_YET_BILLED = Billed(
    prompt_tokens=0,
    cached_tokens=0,
    completion_tokens=0,
    reasoning_tokens=None,
    cost_nano=0,
    cost=msgspec.Raw("0"),
)


class LineDialect(Dialect):
    def __init__(self, spoken: Dialect, keep: Callable[[bytes], Awaitable[None]]) -> None:
        self.path = spoken.path
        self._spoken = spoken
        self._keep = keep
        self.charged: Charged | None = None
        # Where it was not charged.
        self.fault = INTERNAL_ERROR

    async def read(self, intake: Intake) -> Request:
        request = await self._spoken.read(intake)
        if request.stream:
            message = "A line of a batch cannot stream. Leave 'stream' out."
            raise api_error("invalid_value", message, "stream")
        return request

    def begin(self, opening: Opening) -> None:
        self._spoken.begin(opening)

    async def keep(self, whole: Whole, counts: Counts) -> None:
        await self._keep(self._spoken.whole(whole, _NOT_YET_BILLED))

    def whole(self, whole: Whole, billed: Billed) -> bytes:
        self.charged = msgspec.convert(billed, Charged, from_attributes=True)
        return b""

    async def fail(self, reply: Reply, fault: Fault, *, partial: bool = False) -> None:
        self.fault = fault

    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        """None, since `read` refuses a line that streams."""
        return b""

    def last_frames(self, billed: Billed) -> bytes:
        return b""

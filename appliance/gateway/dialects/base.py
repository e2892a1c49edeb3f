"""What a route supplies to the one way that every request takes. One object serves one request."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from appliance.gateway.access import Holder
from appliance.gateway.reply import Reply
from appliance.protocol.chunks import AnyChoice
from appliance.protocol.envelope import KEEP_ALIVE
from appliance.protocol.errors import Fault
from appliance.protocol.fields import FieldRules
from appliance.protocol.meter import Counts
from appliance.protocol.requests import Request
from appliance.protocol.usage import Billed

Result = TypeVar("Result")
# The choices of a non-streaming answer, or the `data` of embeddings.
Whole = list[Any]

# Work on a larger body would hold up other streams.
LARGEST_INLINE = 16 * 1024


class Intake(Struct, frozen=True, gc=False):
    holder: Holder
    # Inflated, and without a byte-order mark.
    body: bytes
    rules: FieldRules

    async def work(self, job: Callable[[], Result]) -> Result:
        return await asyncio.to_thread(job) if len(self.body) > LARGEST_INLINE else job()


class Opening(Struct, frozen=True, gc=False):
    request_id: str
    model: str
    # Seconds since 1970.
    created: int
    # Our own count.
    prompt_tokens: int
    # The engine's, so far.
    counts: Callable[[], Counts] = Counts


class Dialect(ABC):
    """Called in this order: `read`, `begin`, `frames` many times if the request streams, `keep`,
    and then `last_frames` or `whole`. `fail` can come at any point, and is the last call."""

    # The `endpoint` of the request's record.
    path: str
    # Where its clients look for the request's id, if not in `X-Request-Id`.
    id_header: bytes | None = None
    keep_alive = KEEP_ALIVE

    @abstractmethod
    async def read(self, intake: Intake) -> Request:
        """Raises `ApiError`. Keep neither the body nor the request: a stream can last an hour."""

    @abstractmethod
    def begin(self, opening: Opening) -> None: ...

    @abstractmethod
    def frames(self, choices: Sequence[AnyChoice]) -> bytes:
        """Whole events, each of whose data is one JSON object. It may be empty."""

    def text_template(self) -> bytes | None:
        """`frames` for more text of a chat's only choice, with `%b` for that text in JSON. None
        where they differ in more than the text."""
        return None

    async def keep(self, whole: Whole, counts: Counts) -> None:  # noqa: B027
        """Before the request is settled, when it was folded. If this raises, it is not charged."""

    @abstractmethod
    def last_frames(self, billed: Billed) -> bytes: ...

    @abstractmethod
    def whole(self, whole: Whole, billed: Billed) -> bytes: ...

    async def fail(self, reply: Reply, fault: Fault, *, partial: bool = False) -> None:
        await reply.fail(fault, partial=partial)

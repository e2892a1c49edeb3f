"""What the drill's clients saw, and what the box says. Times are on the monotonic clock."""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct, field

Ending = Literal[
    # With its terminal event, or its whole body.
    "whole",
    # With an error status, or an error event.
    "error",
    # The connection was refused or broke.
    "cut",
    # The client hung up on purpose.
    "left",
    # The client ran out of patience.
    "hung",
    # A 200 whose HTTP message ended properly, with neither a terminal event nor an error.
    "silent",
]


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    cost_nano: int


class Seen(Struct, kw_only=True, gc=False):
    """One inference request, or one line of a batch."""

    route: str
    model: str
    tenant: str
    # Its trust group, as the tenant's terms define it, and the end user where they split it.
    group: str = ""
    user: str = ""
    # Prompts share their first cache block when they have the same topic, and only then.
    topic: int | None = None
    streamed: bool = False
    max_tokens: int = 0
    sent_at: float = 0.0
    ended_at: float = 0.0
    # Empty where no header came.
    request_id: str = ""
    ending: Ending = "cut"
    code: str = ""
    # Counted from the text that arrived.
    tokens: int = 0
    # None where the client was not told.
    usage: Usage | None = None
    batch_id: str | None = None


class Rotation(NamedTuple):
    group: str
    asked_at: float
    confirmed_at: float


class FaultNote(NamedTuple):
    # Seconds into the drill.
    at: float
    kind: str
    applied: bool
    detail: str


class ClientBooks(Struct):
    requests: list[Seen] = []
    # Of those, the live ones that were answered whole.
    served: int = 0
    credit_nano: Counter[str] = field(default_factory=Counter)
    rotations: list[Rotation] = []
    faults: list[FaultNote] = []
    # Successes, by "METHOD /path" as the OpenAPI document writes it.
    routes: Counter[str] = field(default_factory=Counter)
    # What no fault excuses.
    surprises: list[str] = []


class Record(NamedTuple):
    """A settled request, as the box has it."""

    request_id: str
    tenant: str
    endpoint: str
    engine_id: int | None
    batch_id: str | None
    outcome: str
    usage: Usage


class Account(NamedTuple):
    balance_nano: int
    arrears_nano: int
    held_nano: int


class Sample(NamedTuple):
    at: float
    kind: str
    pid: int
    # Anonymous memory, in RAM or swap: mapped files come and go with the page cache.
    memory_bytes: int
    descriptors: int

"""What the scheduler is told, what it decides, and what it keeps of a request in between."""

from collections.abc import Container
from typing import Literal

from msgspec import Struct

Tier = Literal["shared", "reserved", "dedicated", "batch"]
# Connection refused; connection lost, a 5xx or a stall; the engine's own 503.
Failure = Literal["unreachable", "crashed", "busy"]
ShedReason = Literal["saturated", "cold", "queue_deadline", "no_retry", "poison"]

# An engine runs the lowest number first, and preempts the highest first.
PRIORITY: dict[Tier, int] = {"dedicated": 0, "reserved": 0, "shared": 1, "batch": 2}

# An answer's length is unknown, and `max_tokens` says little about it. Until a sequence has
# written more, it counts for this many tokens, in fair shares and in KV space alike.
ASSUMED_OUTPUT_TOKENS = 256


class Job(Struct, frozen=True):
    id: str
    tenant_id: int
    tier: Tier
    weight: float
    trust_group: str
    prompt_tokens: int
    # The most that it may write, over all its sequences.
    output_tokens: int
    # The engine slots that it takes, which may be more than one engine has.
    sequences: int
    # From `prefix_hashes`.
    prefix: bytes
    # A keyed digest of the body.
    fingerprint: bytes
    # The latest moment at which it may be dispatched.
    deadline: float
    # The only engines that will do, which may change while it waits. None: any.
    engines: Container[int] | None = None
    # Otherwise it is refused when no engine is open to it now.
    may_queue: bool = True
    # A line of a batch: it runs in spare capacity only, and is no demand. See `spare`.
    gives_way: bool = False


class EngineInfo(Struct, frozen=True):
    id: int
    slots: int
    kv_tokens: int


class Dispatch(Struct, frozen=True):
    job_id: str
    engine_id: int
    priority: int


class Shed(Struct, frozen=True):
    """The job is refused, and the scheduler has forgotten it."""

    job_id: str
    reason: ShedReason
    retry_after: float | None


class Quarantined(Struct, frozen=True):
    """One of this tenant's requests killed these engines, and is refused from now on."""

    tenant_id: int
    engines: tuple[int, ...]


class Abort(Struct, frozen=True):
    """This line must end now, since live work has been given its room. It is finished as usual."""

    job_id: str


Decision = Dispatch | Shed | Quarantined | Abort


class Ticket:
    """A job's state, from its arrival to its end."""

    __slots__ = (
        "begun",
        "charged",
        "crashed",
        "dispatched_at",
        "engine_id",
        "job",
        "output_tokens",
        "queued",
        "tried",
    )

    def __init__(self, job: Job) -> None:
        self.job = job
        # The assumed output, or the real one once that is more.
        self.output_tokens = min(job.output_tokens, ASSUMED_OUTPUT_TOKENS * job.sequences)
        self.queued = True
        # Work within a reservation is not counted against a fair share.
        self.charged = False
        self.engine_id: int | None = None
        self.dispatched_at = 0.0
        self.begun = False
        self.tried: tuple[int, ...] = ()
        self.crashed = False

    @property
    def kv_tokens(self) -> int:
        return self.job.prompt_tokens + self.output_tokens

"""What the records say about a stretch of trouble, and about the calm before it."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct, field

from appliance.clock import Micros
from appliance.observe.slo.tally import Tally

Span = tuple[Micros, Micros]


class Load(NamedTuple):
    """What a tenant asked for in a second, whether it was served, is waiting or was shed."""

    requests: float = 0.0
    tokens: float = 0.0


class Phases(NamedTuple):
    """Means in seconds, where any request got that far."""

    queue: float | None = None
    prefill: float | None = None
    per_token: float | None = None


class Arm(NamedTuple):
    """Requests that a version took, and those that failed, were shed or were slow."""

    requests: int = 0
    bad: int = 0

    @property
    def bad_share(self) -> float:
        return self.bad / self.requests if self.requests else 0.0


class Stretch(Struct, kw_only=True):
    tally: Tally = field(default_factory=Tally)
    seconds: float = 0.0
    phases: Phases = Phases()


class Asked(Struct, kw_only=True):
    """The requests that came in a stretch. It has no seconds where there are no records of it."""

    seconds: float = 0.0
    tenants: dict[str, Load] = {}
    # Those that are still waiting for a slot, and those that were refused a place in the queue.
    waiting: int = 0
    shed: int = 0

    @property
    def rate(self) -> float:
        return sum(load.requests for load in self.tenants.values())

    @property
    def requests(self) -> float:
        return self.seconds * self.rate


class RolloutFacts(Struct, frozen=True, kw_only=True):
    model: str
    version: str
    state: str
    note: str
    started_at: Micros
    challenger: Arm
    # Meanwhile, or where it has had no requests since, before.
    champion: Arm
    # The pool under examination runs the new version, or has lent it GPUs.
    is_challengers_pool: bool
    has_lent: bool


class Change(Struct, frozen=True, kw_only=True):
    at: Micros
    text: str
    # It touches the pool's engines, as a new size does and a new price does not.
    bears_on_pool: bool


class Mishap(Struct, frozen=True, kw_only=True):
    kind: Literal["gpu_fault", "gpu_throttled", "engine", "gateway"]
    # None where it is so now.
    at: Micros | None
    text: str
    # On a GPU that the pool's engines had in that time.
    bears_on_pool: bool = True


class Evidence(Struct, kw_only=True):
    pool: str
    since: Micros
    until: Micros
    during: Stretch
    before: Stretch
    # From the load's onset: to the end of the trouble, and to the end of its first seconds.
    asked: Asked
    asked_at_first: Asked
    asked_before: Asked
    rollouts: list[RolloutFacts] = []
    changes: list[Change] = []
    mishaps: list[Mishap] = []
    # False without a fresh reading of each of the pool's GPUs.
    sees_gpus: bool = True
    kv_use: float | None = None
    first_token_limit: float = 1.0
    per_token_limit: float = 0.05


def troubled_span(
    steps: Mapping[Micros, bool], step: Micros, began_by: Micros, calm: Micros
) -> Span | None:
    """The last run of bad steps that had begun by then. A `calm` that long ends a run."""
    runs = list(_runs(sorted(at for at, is_bad in steps.items() if is_bad), step, calm))
    return next((run for run in reversed(runs) if run[0] <= began_by), None)


def calm_span(bad_steps: Iterable[Micros], step: Micros, wanted: Span, lead: Micros) -> Span:
    """The latest stretch that is free of earlier trouble and of its `lead`, if it is at least a
    quarter as long as the one wanted. Otherwise one incident would be compared with another."""
    length, until = wanted[1] - wanted[0], wanted[1]
    for at in sorted(bad_steps, reverse=True):
        if until - (at + step) >= length // 4:
            return max(at + step, until - length), until
        until = min(until, at - lead)
    return until - length, until


def _runs(starts: list[Micros], step: Micros, calm: Micros) -> Iterable[Span]:
    first = 0
    for place, at in enumerate(starts):
        if place + 1 == len(starts) or starts[place + 1] - (at + step) >= calm:
            yield starts[first], at + step
            first = place + 1

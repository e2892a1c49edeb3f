"""What `prove` writes. It is for customers' eyes, so it names no tenant and no amount of money."""

from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct

from appliance.isolation.health import Proof
from appliance.isolation.hits import Result
from appliance.isolation.runs import Series
from appliance.isolation.timing import Outcome
from appliance.isolation.traces import Trace

NOT_CLAIMED = (
    "Prompt privacy. Tenants of a shared pool share one process and its GPU's memory, so a flaw in "
    "the engine could expose one to another. A dedicated pool is the answer to that.",
    "That load is hidden. A tenant can tell from its own latency, or from the eviction of its own "
    "prefixes, that others are busy, though not what they send.",
    "That traffic says nothing. Unless padding is on, the sizes and timing of packets can reveal a "
    "stream's topic to someone on the network. With it, they still reveal its length.",
    "Protection from the provider. Whoever is root on this server can read memory, and holds the "
    "key that signed this report. The signature shows origin and integrity, not honesty: this is "
    "neither an audit nor a hardware attestation.",
    "That nothing is ever kept. Batch files are stored, encrypted, at a tenant's request, and "
    "Responses are held in memory for a time. The search covers the places listed, not memory, "
    "swap, a proxy's logs or other machines.",
    "Anything about another moment, or about engines that were not ready. Between reports, the "
    "canary repeats the check of counts.",
)


class Software(Struct, frozen=True, kw_only=True):
    tokenbooth: str
    # Over the names and contents of the package's Python files.
    source_sha256: str
    python: str


class Capacity(Struct, frozen=True, kw_only=True):
    """Requests at once on one engine, within these times at p95."""

    concurrency: int
    first_token_ms: float
    token_ms: float
    prompt_tokens: int
    output_tokens: int
    measured_at: datetime


class Model(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    engine: str
    source: str | None
    files: dict[str, str]
    # None unless it has passed the gate on this box.
    capacity: Capacity | None


class Timing(Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    fresh: Series
    same: Series
    cross: Series
    # Each against `fresh`. None without samples.
    same_auc: float | None
    cross_auc: float | None


class Engine(Struct, frozen=True, kw_only=True):
    id: int
    model: str
    hardware: str
    dedicated: bool
    slots: int | None
    kv_tokens: int | None
    proof: Proof | None
    canary: Result | None
    canary_at: datetime | None
    outcome: Outcome
    summary: str
    # None on an embedding engine.
    timing: Timing | None


class NoContent(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    summary: str
    # The requests that carried the markers, and the status of each.
    requests: dict[str, int]
    sought: list[str]
    searched: list[str]
    gaps: list[str]
    traces: list[Trace]


class Ledger(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    summary: str


class Attainment(Struct, frozen=True, kw_only=True):
    model: str
    tier: str
    indicator: str
    objective: str
    target: float
    requests: int
    attainment: float | None


class Report(Struct, frozen=True, kw_only=True):
    format: int = 1
    made_at: datetime
    simulated: bool
    outcome: Outcome
    software: Software
    models: list[Model]
    engines: list[Engine]
    canary_seconds: float
    no_content: NoContent
    ledger: Ledger
    slo_period_days: int
    slos: list[Attainment]
    not_claimed: tuple[str, ...] = NOT_CLAIMED


def worst(outcomes: Iterable[Outcome]) -> Outcome:
    order: list[Outcome] = ["passed", "inconclusive", "failed"]
    return max(outcomes, key=order.index)

"""What a run of the gate has found."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from appliance.fleet.golden import Step

# A flagged check passes, with something that the operator should know.
Outcome = Literal["passed", "flagged", "failed", "not_applicable", "not_run"]
State = Literal["queued", "running", "passed", "failed", "interrupted", "overridden"]

# The fix for a check that the engine fails, whatever the model.
OTHER_ENGINE = "Add the model again with an --engine-version that passes the gate."


class Verdict(Struct, frozen=True):
    outcome: Outcome
    # What was seen. It never quotes the engine.
    summary: str
    fix: str | None = None


class Finding(Struct, frozen=True, kw_only=True):
    check: str
    outcome: Outcome
    summary: str
    fix: str | None


class Workload(Struct, frozen=True, kw_only=True):
    """The SLO, and the requests that it is measured with."""

    first_token_ms: float
    token_ms: float
    prompt_tokens: int
    output_tokens: int


class Level(Struct, frozen=True, kw_only=True):
    concurrency: int
    # At p95.
    first_token_ms: float
    token_ms: float
    within_slo: bool


class Formula(Struct, frozen=True, kw_only=True):
    # Sequences as long as the sweep's, up to `max_sequences`; and of the whole context.
    concurrency: int
    full_contexts: int
    kv_tokens: int


class Capacity(Struct, frozen=True, kw_only=True):
    workload: Workload
    levels: tuple[Level, ...]
    measured: int
    # The engine's own figure.
    kv_tokens: int
    # None where it does not apply.
    formula: Formula | None


class Results(Struct, kw_only=True):
    checks: list[Finding] = []
    capacity: Capacity | None = None
    golden: list[Step] | None = None


class Report(Results, kw_only=True):
    id: int
    model: str
    version: str
    simulated: bool
    state: State
    # What it is doing, or how it ended.
    note: str
    started_by: str
    started_at: datetime
    ended_at: datetime | None

    @property
    def label(self) -> str:
        return f"{self.model}@{self.version}"

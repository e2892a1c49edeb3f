"""What the admin API says about service levels. None means unknown: nothing was measured."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Sli = Literal["availability", "first_token", "per_token"]
SloState = Literal["ok", "ticket", "page", "unknown"]


class Objectives(Struct, frozen=True, kw_only=True):
    """What is in force for one pool and tier. Targets are shares, from 0 to 1."""

    first_token_seconds: float
    # Added to it for each 1,000 uncached prompt tokens beyond the first 2,000.
    prefill_seconds_per_1k: float
    per_token_seconds: float
    latency_target: float
    availability_target: float


class ObjectiveTerms(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """For one pool, one tier, both, or with neither the whole box. None leaves a term as it is."""

    pool: str | None = None
    tier: str | None = None
    first_token_seconds: float | None = None
    prefill_seconds_per_1k: float | None = None
    per_token_seconds: float | None = None
    latency_target: float | None = None
    availability_target: float | None = None
    # First forget what was set for this pool and tier.
    reset: bool = False


class ObjectiveList(Struct, frozen=True, kw_only=True):
    defaults: Objectives
    # Least specific first. A later one wins, term by term.
    overrides: list[ObjectiveTerms]


class Burn(Struct, frozen=True, kw_only=True):
    """At a rate of 1 the budget lasts exactly the period."""

    # 5m, 30m, 1h, 2h, 6h, 1d, 3d. `seconds` is less where the windows are scaled.
    window: str
    seconds: int
    bad: int
    total: int
    rate: float | None


class Slo(Struct, frozen=True, kw_only=True):
    """One objective of one pool and tier, over the period."""

    pool: str
    tier: str
    sli: Sli
    # In words: `99% within 1 s`.
    objective: str
    target: float
    bad: int
    total: int
    attainment: float | None
    # 1 when untouched, and below 0 when overspent.
    budget_left: float | None
    burns: list[Burn]
    state: SloState


class Percentiles(Struct, frozen=True, kw_only=True):
    """In seconds."""

    p50: float
    p95: float
    p99: float


class Indicators(Struct, frozen=True, kw_only=True):
    """What was measured over some stretch of time. Rates are shares, from 0 to 1."""

    # Admitted or shed.
    requests: int
    # What counts against availability: failed, shed, and presumed lost with the gateway down.
    unavailable: int
    shed: int
    availability: float | None
    shed_rate: float | None
    abort_rate: float | None
    # Of the requests that count for availability, those that also met both latency objectives.
    goodput: float | None
    prefix_hit_rate: float | None
    first_token: Percentiles | None
    per_token: Percentiles | None
    queue_wait: Percentiles | None
    prompt_tokens_per_second: float
    output_tokens_per_second: float


class PoolIndicators(Struct, frozen=True, kw_only=True):
    pool: str
    tier: str
    indicators: Indicators


class EngineIndicators(Struct, frozen=True, kw_only=True):
    """A pool's engines, by their own latest figures."""

    pool: str
    waiting: int | None
    # Of the fullest engine.
    kv_use: float | None
    preemptions_per_minute: float | None


class TenantAborts(Struct, frozen=True, kw_only=True):
    tenant: str
    requests: int
    aborted: int
    abort_rate: float


class SloReport(Struct, frozen=True, kw_only=True):
    at: datetime
    period_days: int
    # Every alert window is divided by it. Other than 1 it is a drill, and a screen should say so.
    speed_up: float
    slos: list[Slo]
    # What `recent` and `aborts` cover.
    recent_seconds: int
    recent: list[PoolIndicators]
    engines: list[EngineIndicators]
    # The tenants that abort most, at most ten.
    aborts: list[TenantAborts]
    # How long the books have been waiting for a request that they should have by now.
    settlement_lag_seconds: float
    # What the canary says, in a few words, and whether that is good.
    isolation: str
    isolation_healthy: bool | None
    # In the period.
    gateway_down_seconds: int
    # Where Prometheus can scrape this box.
    metrics_url: str | None = None


class Point(Struct, frozen=True, kw_only=True):
    """One step of a history, beginning at `at`."""

    at: datetime
    indicators: Indicators
    # The burn rate of each SLI in this step alone. One with no requests is left out.
    burn: dict[Sli, float]


class History(Struct, frozen=True, kw_only=True):
    pool: str
    # None where the pool's tiers are added up.
    tier: str | None
    step_seconds: int
    # Oldest first, one for every step.
    points: list[Point]

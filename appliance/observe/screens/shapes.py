"""One snapshot for each screen. None always means unknown, or that there is none."""

from datetime import datetime

from msgspec import Struct

from appliance.admission.limits import Limits
from appliance.billing.running import RunningRequest
from appliance.fleet.gpu_views import GpuList
from appliance.fleet.overview import EngineView, PoolView
from appliance.fleet.reports import EventView, Mode
from appliance.observe.screens.traffic import Latency
from appliance.registry.rollouts.views import RolloutView
from appliance.tenants.keys import KeyState
from appliance.tenants.operators import Role


class _Shape(Struct, frozen=True, kw_only=True):
    pass


class Trouble(_Shape, frozen=True, kw_only=True):
    """Something that is wrong now, whether or not an alert has fired for it yet."""

    grave: bool
    # As in events: `gpu 3`, `pool sim-chat`, `gateway`.
    subject: str
    text: str
    pool: str | None = None
    # The UUID, by which alerts name a GPU.
    gpu: str | None = None


class Pulse(_Shape, frozen=True, kw_only=True):
    """What heads every screen."""

    at: datetime
    operator: str
    role: Role
    mode: Mode | None
    currency: str
    # Output tokens.
    tokens_a_second: float | None
    running: int
    queued: int
    # Charges for the requests of this UTC day, before refunds and without fees.
    revenue_today_nano: int
    troubles: list[Trouble]


class PoolLine(_Shape, frozen=True, kw_only=True):
    pool: PoolView
    running: int
    queued: int
    # Of its ready engines.
    slots: int
    kv_use: float | None
    # Over the last minute.
    hit_rate: float | None
    tokens_a_second: float | None


class EngineLine(_Shape, frozen=True, kw_only=True):
    engine: EngineView
    hit_rate: float | None


class TenantUse(_Shape, frozen=True, kw_only=True):
    name: str
    # In the last minute. Tokens are the prompts' and the output's.
    requests: int
    tokens: int
    # Running or queued.
    streams: int
    today_nano: int


class TenantLine(TenantUse, frozen=True, kw_only=True):
    state: str
    tier: str
    limits: Limits
    balance_nano: int
    arrears_nano: int
    # Until balance and credit line are spent, at the last week's pace. None if it spent nothing.
    days_left: float | None
    # In the last hour.
    refused: int


class KeyLine(_Shape, frozen=True, kw_only=True):
    id: str
    name: str | None
    scopes: tuple[str, ...]
    state: KeyState
    # The day is known for ever, and the time while its request is among the latest records.
    last_used_day: str | None
    last_used_at: datetime | None


class TenantDetail(_Shape, frozen=True, kw_only=True):
    name: str
    held_nano: int
    credit_line_nano: int
    budget_nano: int | None
    month_spent_nano: int
    # By error code, in the last hour, most first.
    refusals: dict[str, int]
    keys: list[KeyLine]
    requests: list[RunningRequest]


class PoolDetail(_Shape, frozen=True, kw_only=True):
    name: str
    engines: list[EngineLine]
    # Series of `step_seconds`, oldest first.
    step_seconds: int
    first_token: Latency
    per_token: Latency
    # About the pool and its engines, newest first.
    events: list[EventView]
    # The latest of its model.
    rollout: RolloutView | None


class Snapshot(_Shape, frozen=True, kw_only=True):
    pulse: Pulse


class OverviewSnapshot(Snapshot, frozen=True, kw_only=True):
    gpus: GpuList
    pools: list[PoolLine]
    engines: list[EngineView]
    step_seconds: int
    tokens_a_second: list[float | None]
    # The busiest now, then those who spent most today.
    tenants: list[TenantUse]
    # Newest first.
    events: list[EventView]


class PoolsSnapshot(Snapshot, frozen=True, kw_only=True):
    pools: list[PoolLine]
    detail: PoolDetail | None


class TenantsSnapshot(Snapshot, frozen=True, kw_only=True):
    tenants: list[TenantLine]
    detail: TenantDetail | None


class GpusSnapshot(Snapshot, frozen=True, kw_only=True):
    gpus: GpuList
    # Newest first.
    events: list[EventView]

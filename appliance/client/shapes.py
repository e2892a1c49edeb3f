"""The shapes and errors of the admin API, for those who import the client alone."""

from appliance.billing.credit import TopUp
from appliance.billing.money import format_amount, parse_amount
from appliance.billing.running import RunningRequest
from appliance.errors import Forbidden, Invalid, TokenboothError
from appliance.fleet.gpu_facts import Reading
from appliance.fleet.gpu_views import GpuList, GpuView
from appliance.fleet.overview import EngineView, PoolView
from appliance.fleet.pool_orders import PoolChange, Restart
from appliance.fleet.reports import EventView
from appliance.observe.alerts.views import Alert, SilenceTerms
from appliance.observe.explain.views import Explanation
from appliance.observe.screens.shapes import (
    EngineLine,
    GpusSnapshot,
    KeyLine,
    OverviewSnapshot,
    PoolDetail,
    PoolLine,
    PoolsSnapshot,
    Pulse,
    Snapshot,
    TenantDetail,
    TenantLine,
    TenantsSnapshot,
    TenantUse,
)
from appliance.observe.screens.traffic import Latency
from appliance.observe.slo.views import History, Percentiles, Slo, SloReport
from appliance.registry.rollouts.orders import Abort, Move
from appliance.registry.rollouts.verdicts import figure
from appliance.registry.rollouts.views import RolloutView
from appliance.tenants.standing import Resume, Stop

__all__ = [
    "Abort",
    "Alert",
    "EngineLine",
    "EngineView",
    "EventView",
    "Explanation",
    "Forbidden",
    "GpuList",
    "GpuView",
    "GpusSnapshot",
    "History",
    "Invalid",
    "KeyLine",
    "Latency",
    "Move",
    "OverviewSnapshot",
    "Percentiles",
    "PoolChange",
    "PoolDetail",
    "PoolLine",
    "PoolView",
    "PoolsSnapshot",
    "Pulse",
    "Reading",
    "Restart",
    "Resume",
    "RolloutView",
    "RunningRequest",
    "SilenceTerms",
    "Slo",
    "SloReport",
    "Snapshot",
    "Stop",
    "TenantDetail",
    "TenantLine",
    "TenantUse",
    "TenantsSnapshot",
    "TokenboothError",
    "TopUp",
    "figure",
    "format_amount",
    "parse_amount",
]

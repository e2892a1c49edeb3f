"""The settings file, `settings.toml` in the home folder. Every setting has a default."""

from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta, Struct, json, structs

from appliance.admission.limits import Limits
from appliance.admission.tuning import QueueSettings
from appliance.analytics.tuning import UsageSettings
from appliance.batches.tuning import BatchSettings
from appliance.billing.money import LARGEST_AMOUNT, NANO
from appliance.billing.tuning import BillingSettings
from appliance.fleet.gpu_tuning import GpuSettings
from appliance.fleet.scaling_tuning import ScalingSettings
from appliance.fleet.tuning import EngineSettings
from appliance.host.backup.tuning import BackupSettings
from appliance.host.home import Home
from appliance.host.locks import is_held
from appliance.host.network_tuning import NetworkSettings
from appliance.host.private_files import write_private
from appliance.host.response_tuning import ResponseSettings
from appliance.host.storefront_tuning import StorefrontSettings
from appliance.host.toml_files import read_toml
from appliance.isolation.tuning import IsolationSettings
from appliance.observe.alert_tuning import AlertSettings
from appliance.observe.slo_tuning import SloSettings
from appliance.observe.telemetry_tuning import TelemetrySettings
from appliance.registry.gate.tuning import GateSettings
from appliance.registry.rollouts.tuning import RolloutSettings

Seconds = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(gt=0)]

# In seconds. The wait for a worker cannot be longer than 2**31 ms.
_LONGEST_DRAIN = 2_000_000.0


class _Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class GatewaySettings(_Section, frozen=True, kw_only=True):
    port: Annotated[int, Meta(ge=1, le=65535)] = 8000
    # None: from the number of cores.
    # Each has a listening socket, and a restart hands all of them over in one message.
    workers: Annotated[int, Meta(gt=0, le=250)] | None = None
    max_body_bytes: Count = 16 * 2**20
    # More top-level request fields to accept and not forward.
    ignored_fields: tuple[str, ...] = ()
    # How long running requests get to finish when the box is stopped.
    drain_seconds: Seconds = 30.0
    # The longest that a busy worker gathers a stream's tokens before it sends them. 0: never.
    # An engine that slows down in mid-request can hold back up to three tokens for longer.
    window_ms: Annotated[int, Meta(ge=0, le=50)] = 50
    # For each worker, of the request bodies that it is reading or working on.
    max_bodies_bytes: Count = 512 * 2**20

    def __post_init__(self) -> None:
        structs.force_setattr(self, "drain_seconds", min(self.drain_seconds, _LONGEST_DRAIN))


class LogSettings(_Section, frozen=True, kw_only=True):
    level: Literal["debug", "info", "warning", "error"] = "info"
    # One line of JSON for each inference request.
    requests: bool = True


class PaddingSettings(_Section, frozen=True, kw_only=True):
    frame_bytes: Annotated[int, Meta(ge=512, le=16_384)] = 512
    cadence_ms: Annotated[int, Meta(ge=10, le=1000)] = 50


class DeadlineSettings(_Section, frozen=True, kw_only=True):
    body_seconds: Seconds = 30.0
    status_line_seconds: Seconds = 5.0
    keep_alive_seconds: Seconds = 10.0
    first_token_seconds: Seconds = 60.0
    first_token_seconds_per_1000_tokens: Annotated[float, Meta(ge=0)] = 2.0
    silence_seconds: Seconds = 30.0
    slow_client_seconds: Seconds = 30.0
    total_seconds: Seconds = 3600.0


class OutageSettings(_Section, frozen=True, kw_only=True):
    """How far admission goes on while the store cannot be written."""

    grace_seconds: Annotated[float, Meta(ge=0)] = 300.0
    # For each tenant, in currency units.
    grace_budget: Decimal = Decimal(1)

    def __post_init__(self) -> None:
        budget = self.grace_budget
        if not (
            budget.is_finite()
            and 0 <= budget <= LARGEST_AMOUNT // NANO
            and budget == round(budget, 9)
        ):
            raise ValueError("grace_budget must be an amount of 0 or more, like 1.00")


_TIER_DEFAULTS = {
    "shared": Limits(rpm=6_000, tpm=10_000_000, streams=256, max_n=8),
    "reserved": Limits(rpm=30_000, tpm=50_000_000, streams=1_024, max_n=16),
    "dedicated": Limits(max_n=128),
}


def with_defaults(limits: Limits, defaults: Limits) -> Limits:
    chosen = {name: cap for name, cap in structs.asdict(limits).items() if cap is not None}
    return structs.replace(defaults, **chosen)


class TierSettings(_Section, frozen=True, kw_only=True):
    """The limits of a tenant that has none of its own."""

    shared: Limits = Limits()
    reserved: Limits = Limits()
    dedicated: Limits = Limits()

    def of(self, tier: str) -> Limits:
        return with_defaults(getattr(self, tier), _TIER_DEFAULTS[tier])


class Settings(_Section, frozen=True, kw_only=True):
    gateway: GatewaySettings = GatewaySettings()
    deadlines: DeadlineSettings = DeadlineSettings()
    limits: TierSettings = TierSettings()
    queue: QueueSettings = QueueSettings()
    billing: BillingSettings = BillingSettings()
    outage: OutageSettings = OutageSettings()
    engines: EngineSettings = EngineSettings()
    scaling: ScalingSettings = ScalingSettings()
    gpus: GpuSettings = GpuSettings()
    gate: GateSettings = GateSettings()
    rollouts: RolloutSettings = RolloutSettings()
    logs: LogSettings = LogSettings()
    padding: PaddingSettings = PaddingSettings()
    isolation: IsolationSettings = IsolationSettings()
    batches: BatchSettings = BatchSettings()
    responses: ResponseSettings = ResponseSettings()
    storefront: StorefrontSettings = StorefrontSettings()
    usage: UsageSettings = UsageSettings()
    slo: SloSettings = SloSettings()
    alerts: AlertSettings = AlertSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    network: NetworkSettings = NetworkSettings()
    backups: BackupSettings = BackupSettings()


def load_settings(home: Home) -> Settings:
    return read_toml(home.settings, Settings) if home.settings.exists() else Settings()


def fix_settings(home: Home, settings: Settings) -> None:
    """For `running_settings`. Call it while holding the home's `up` lock."""
    write_private(home.run / "settings.json", json.encode(settings))


def running_settings(home: Home) -> Settings:
    """Those that `up` started with, so that a half-made edit cannot stop a child's restart."""
    if is_held(home.lock("up")):
        return json.decode((home.run / "settings.json").read_bytes(), type=Settings)
    return load_settings(home)

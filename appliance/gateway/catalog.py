"""The gateway's copy of the configuration. The desk reads it from the store and tells workers."""

from typing import Any, Literal

from msgspec import Struct

from appliance.admission.limits import Limits
from appliance.clock import Micros
from appliance.gateway.offer import Offer, OfferIndex
from appliance.host.settings import TierSettings, with_defaults
from appliance.protocol.errors import Fault


class _Limited(Struct, frozen=True, kw_only=True, gc=False):
    rpm: int | None
    tpm: int | None
    burst: int | None
    streams: int | None
    max_context: int | None
    max_n: int | None

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.__struct_fields__})


class TenantEntry(_Limited, frozen=True, kw_only=True):
    id: int
    name: str
    state: str
    tier: Literal["shared", "reserved", "dedicated"]
    weight: float
    budget_nano: int | None
    credit_line_nano: int
    always_usage: bool
    share_cache: bool = False
    cache_generation: int = 1
    split_cache: Literal["none", "user", "request"] = "none"
    padded: bool = False
    early_429: bool = False
    lenient: bool = False
    embed_token_ids: bool = False
    remember_responses: bool = True
    streams_cut_at: Micros | None


class KeyEntry(_Limited, frozen=True, kw_only=True):
    id: str
    tenant_id: int
    sha256: bytes
    scopes: str
    models: frozenset[str] | None
    trust_group: str
    generation: int
    spend_limit_nano: int | None
    spend_limit_monthly: bool
    expires_at: Micros | None
    revoked_at: Micros | None


def trust_group(tenant: TenantEntry, key: KeyEntry) -> tuple[str, int]:
    """With its generation."""
    if tenant.share_cache:
        return f"tenant-{tenant.id}", tenant.cache_generation
    return key.trust_group, key.generation


def _canary(number: int) -> tuple[TenantEntry, KeyEntry]:
    name = f"canary-{number}"
    unlimited: dict[str, Any] = dict.fromkeys(_Limited.__struct_fields__)
    tenant = TenantEntry(
        id=-number,
        name=name,
        state="active",
        tier="dedicated",
        weight=1,
        budget_nano=None,
        credit_line_nano=0,
        always_usage=True,
        streams_cut_at=None,
        **unlimited,
    )
    return tenant, KeyEntry(
        id=name,
        tenant_id=tenant.id,
        sha256=b"",
        scopes="inference",
        models=None,
        trust_group=name,
        generation=1,
        spend_limit_nano=None,
        spend_limit_monthly=False,
        expires_at=None,
        revoked_at=None,
        **unlimited,
    )


# The canary's two tenants. They are in no store, and no API key is theirs.
CANARIES = (_canary(1), _canary(2))


class CatalogUpdate(Struct, frozen=True, array_like=True, tag=True):
    """What changed up to a revision. `offer` is whole, or None when it did not change."""

    revision: int
    tenants: list[TenantEntry]
    keys: list[KeyEntry]
    offer: Offer | None


class Catalog:
    def __init__(self, tiers: TierSettings) -> None:
        self._tiers = tiers
        self.revision = 0
        self.tenants: dict[int, TenantEntry] = {}
        self.keys: dict[str, KeyEntry] = {}
        self.keys_by_digest: dict[bytes, KeyEntry] = {}
        # With the tier's defaults filled in.
        self.tenant_limits: dict[int, Limits] = {}
        self.key_limits: dict[str, Limits] = {}
        self.offer = OfferIndex(Offer())
        self.tenant_limits.update({tenant.id: Limits() for tenant, _ in CANARIES})

    def apply(self, update: CatalogUpdate) -> None:
        self.revision = update.revision
        for tenant in update.tenants:
            self.tenants[tenant.id] = tenant
            defaults = self._tiers.of(tenant.tier)
            self.tenant_limits[tenant.id] = with_defaults(tenant.limits, defaults)
        for key in update.keys:
            self.keys[key.id] = self.keys_by_digest[key.sha256] = key
            self.key_limits[key.id] = key.limits
        if update.offer is not None:
            self.offer = OfferIndex(update.offer)

    def whole(self) -> CatalogUpdate:
        return CatalogUpdate(
            self.revision, [*self.tenants.values()], [*self.keys.values()], self.offer.whole
        )

    def why_barred(self, key: KeyEntry, now: Micros) -> Fault | None:
        if key.revoked_at is not None:
            return Fault("key_revoked", "This API key has been revoked. Use another.")
        if key.expires_at is not None and key.expires_at <= now:
            return Fault("key_expired", "This API key has expired. Use another.")
        state = self.tenants[key.tenant_id].state
        return None if state == "active" else account_stopped(state)


def account_stopped(state: str) -> Fault:
    return Fault("tenant_suspended", f"This account is {state}. Contact the provider.")

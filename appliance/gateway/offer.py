"""What is on offer: models, their versions, and the pools and engines behind them."""

from collections import defaultdict

from msgspec import Struct

from appliance.billing.price import Price, PriceList
from appliance.clock import Micros
from appliance.registry.manifest import Manifest, Profile


class EngineEntry(Struct, frozen=True):
    id: int
    pool_id: int
    address: str
    slots: int
    kv_tokens: int


class PoolEntry(Struct, frozen=True, kw_only=True):
    id: int
    model_id: int
    tenant_id: int | None
    min_replicas: int
    can_grow: bool
    cold_start_seconds: float | None
    profile: Profile
    # The ready ones.
    engines: list[EngineEntry]
    reservations: dict[int, int]
    shortest_context: int | None

    @property
    def context_length(self) -> int:
        """What every engine takes, also while a rolling restart changes it."""
        return min(
            self.profile.context_length, self.shortest_context or self.profile.context_length
        )

    @property
    def can_serve(self) -> bool:
        """A pool that has scaled to zero can: a request wakes it."""
        return bool(self.engines) or (self.min_replicas == 0 and self.can_grow)


class VersionEntry(Struct, frozen=True, kw_only=True):
    id: int
    name: str
    version: str
    manifest: Manifest
    folder: str
    created_at: Micros
    sunset_at: Micros | None


class SplitEntry(Struct, frozen=True, kw_only=True):
    name: str
    rollout_id: int
    challenger_id: int
    share: float
    shadow_share: float
    allowed_tenant_ids: frozenset[int]


class ModelEntry(Struct, frozen=True, kw_only=True):
    name: str
    model_id: int
    disabled: bool
    tiers: frozenset[str] | None
    tenant_ids: frozenset[int] | None

    def is_for(self, tenant_id: int, tier: str) -> bool:
        if self.tiers is None and self.tenant_ids is None:
            return True
        return tier in (self.tiers or ()) or tenant_id in (self.tenant_ids or ())


class AdapterEntry(Struct, frozen=True, kw_only=True):
    id: int
    tenant_id: int
    name: str
    model_id: int
    created_at: Micros
    # The ready ones that hold it.
    engines: frozenset[int]


class Offer(Struct, frozen=True, kw_only=True):
    """Only versions that are live or deprecated, and only their enabled pools."""

    models: tuple[ModelEntry, ...] = ()
    versions: tuple[VersionEntry, ...] = ()
    pools: tuple[PoolEntry, ...] = ()
    prices: tuple[Price, ...] = ()
    splits: tuple[SplitEntry, ...] = ()
    adapters: tuple[AdapterEntry, ...] = ()
    # Alias and name.
    aliases: tuple[tuple[str, str], ...] = ()
    # Tenant, name and version.
    pins: tuple[tuple[int, str, int], ...] = ()
    in_maintenance: bool = False


class OfferIndex:
    def __init__(self, offer: Offer) -> None:
        self.whole = offer
        self.models = {model.name: model for model in offer.models}
        self.versions = {version.id: version for version in offer.versions}
        self.prices = PriceList(offer.prices)
        self.splits = {split.name: split for split in offer.splits}
        self.adapters = {(adapter.tenant_id, adapter.name): adapter for adapter in offer.adapters}
        self.aliases = dict(offer.aliases)
        self.pins = {(tenant_id, name): version for tenant_id, name, version in offer.pins}
        self._pools: dict[tuple[str, int | None], list[PoolEntry]] = defaultdict(list)
        for pool in offer.pools:
            self._pools[self.versions[pool.model_id].name, pool.tenant_id].append(pool)

    def pools_of(self, name: str, tenant_id: int, tier: str) -> list[PoolEntry]:
        """Of every version. A tenant's requests never leave its own pools, if it has any, and a
        dedicated tenant has no others."""
        own = self._pools.get((name, tenant_id), [])
        return own if own or tier == "dedicated" else self._pools.get((name, None), [])

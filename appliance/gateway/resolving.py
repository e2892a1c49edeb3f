"""From the name that a tenant asks for to the version that answers it."""

import hashlib
from collections.abc import Callable
from typing import Literal

from msgspec import Struct

from appliance.gateway.access import Holder
from appliance.gateway.offer import (
    AdapterEntry,
    ModelEntry,
    OfferIndex,
    PoolEntry,
    SplitEntry,
    VersionEntry,
)
from appliance.protocol.errors import api_error, quoted
from appliance.registry.adapters.names import engine_name

Arm = Literal["champion", "challenger", "pinned", "shadow", "canary"]


class Target(Struct, frozen=True, gc=False):
    version: VersionEntry
    # Those of this version that the tenant may use. Never empty.
    pools: list[PoolEntry]
    arm: Arm
    # Set where a rollout's own draw chose this arm.
    rollout_id: int | None = None
    adapter: AdapterEntry | None = None

    @property
    def public_name(self) -> str:
        return self.adapter.name if self.adapter else self.version.name

    @property
    def engine_name(self) -> str:
        return engine_name(self.adapter.id) if self.adapter else self.version.name

    @property
    def context_length(self) -> int:
        """What fits in any of the pools, since the desk may choose any."""
        return min(pool.context_length for pool in self.pools)

    @property
    def is_warm(self) -> bool:
        return any(pool.engines for pool in self.pools)


class Resolution(Struct, frozen=True, gc=False):
    model: ModelEntry
    # The first answers, unless the request is one that only a later one can serve.
    targets: list[Target]
    shadow: Target | None = None


def names_for(offer: OfferIndex, holder: Holder) -> list[str]:
    """Models, aliases and adapters."""
    own = {name for tenant_id, name in offer.adapters if tenant_id == holder.tenant.id}
    names = sorted({*offer.models, *offer.aliases, *own})
    return [name for name in names if _resolve(offer, holder, name, bytes)]


def resolve(
    offer: OfferIndex, holder: Holder, asked: str, conversation: Callable[[], bytes] = bytes
) -> Resolution:
    """What is not for the caller is refused in the same words as what does not exist."""
    if resolution := _resolve(offer, holder, asked, conversation):
        return resolution
    message = f"The model {quoted(asked)} does not exist. GET /v1/models lists those that do."
    raise api_error("model_not_found", message, "model")


def draw(rollout_id: int, tenant_id: int, conversation: bytes) -> float:
    """From 0 up to 1, and the same for a conversation's whole life: a larger share only adds."""
    digest = hashlib.sha256(b"%d|%d|%b" % (rollout_id, tenant_id, conversation)).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _resolve(
    offer: OfferIndex, holder: Holder, asked: str, conversation: Callable[[], bytes]
) -> Resolution | None:
    tenant, allowed = holder.tenant, holder.key.models
    adapter = offer.adapters.get((tenant.id, asked))
    name = offer.versions[adapter.model_id].name if adapter else offer.aliases.get(asked, asked)
    model = offer.models.get(name)
    if model is None or not model.is_for(tenant.id, tenant.tier):
        return None
    if allowed is not None and asked not in allowed and (adapter or name not in allowed):
        return None
    pools = offer.pools_of(name, tenant.id, tenant.tier)

    def target(version_id: int, arm: Arm, rollout_id: int | None = None) -> Target | None:
        own = [pool for pool in pools if pool.model_id == version_id]
        return Target(offer.versions[version_id], own, arm, rollout_id, adapter) if own else None

    fixed = adapter.model_id if adapter else offer.pins.get((tenant.id, name))
    dedicated = bool(pools) and pools[0].tenant_id is not None
    if dedicated and fixed is None:
        # It stays on the version of its own pools until it is given one of the champion's.
        versions = {pool.model_id for pool in pools}
        fixed = model.model_id if model.model_id in versions else max(versions)
    if fixed is None and (split := offer.splits.get(name)):
        place = draw(split.rollout_id, tenant.id, conversation())
        return _split(model, split, tenant.id, place, target)
    in_rollout = name in offer.splits and not dedicated
    is_champion = fixed is None or (fixed == model.model_id and not in_rollout)
    only = target(fixed or model.model_id, "champion" if is_champion else "pinned")
    return Resolution(model, [only]) if only else None


def _split(
    model: ModelEntry,
    split: SplitEntry,
    tenant_id: int,
    place: float,
    target: Callable[[int, Arm, int | None], Target | None],
) -> Resolution | None:
    invited = tenant_id in split.allowed_tenant_ids
    drawn_by = None if invited else split.rollout_id
    arms: list[tuple[int, Arm]] = [
        (model.model_id, "champion"),
        (split.challenger_id, "challenger"),
    ]
    if invited or place < split.share:
        arms.reverse()
    drawn, other = target(*arms[0], drawn_by), target(*arms[1], None)
    # Until the challenger has a share it takes nothing that it was not drawn for.
    if other and other.arm == "challenger" and not split.share:
        other = None
    targets = [each for each in (drawn, other) if each]
    if len(targets) == 2 and not targets[0].is_warm and targets[1].is_warm:
        targets.reverse()
    if not targets:
        return None
    shadow = None
    # From the other end, so that raising the share does not use the shadow's conversations up.
    if targets[0].arm == "champion" and place >= 1 - split.shadow_share:
        shadow = target(split.challenger_id, "shadow", split.rollout_id)
    return Resolution(model, targets, shadow if shadow and shadow.is_warm else None)

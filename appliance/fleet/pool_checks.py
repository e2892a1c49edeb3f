"""What a change to a pool must not break: its size, reservations, pins and adapters."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from appliance.errors import Conflict, Invalid
from appliance.fleet.gpu_book import load_known
from appliance.fleet.pool_rows import Pool, enabled_pools
from appliance.store.database import Store
from appliance.tenants.tenants import Tenant, get_tenant

_MOST_REPLICAS = 1024


def check_size(pool: Pool) -> None:
    least, most = pool.min_replicas, pool.max_replicas
    if not (0 <= least <= _MOST_REPLICAS and 0 <= most <= _MOST_REPLICAS):
        raise Invalid(f"A number of replicas must be from 0 to {_MOST_REPLICAS}.")
    if least > most:
        raise Invalid(
            f"The minimum ({least}) would be above the maximum ({most}). Give both --min and --max."
        )
    if above := [entry for entry in pool.schedule if entry.replicas > most]:
        raise Invalid(
            f"The scheduled minimum '{above[0]}' would be above the maximum ({most}). "
            "Raise the maximum, or change the schedule."
        )


def check_width(store: Store, pool: Pool) -> None:
    """A roll towards engines that can never be placed would drain the old ones for nothing."""
    known = load_known(store, simulated=pool.device == "simulated")
    gpus = [k.gpu for k in known if k.gpu.name == pool.gpu_class and k.missing_at is None]
    width, joined = pool.gpus_per_engine, Counter(gpu.domain for gpu in gpus)
    if not gpus or width <= max(joined.values()):
        return
    if width > len(gpus):
        raise Conflict(
            f"An engine would need {width} GPUs, and the box has {len(gpus)} of its class. "
            "Lower tensor_parallel or pipeline_parallel."
        )
    if not pool.profile.allow_pcie:
        raise Conflict(
            f"An engine would need {width} GPUs, and NVLink joins at most {max(joined.values())}. "
            "Use fewer, or add --profile allow_pcie=true."
        )


def check_reservations(before: Pool, after: Pool) -> None:
    def guaranteed(pool: Pool) -> int:
        return pool.min_replicas * pool.slots

    if guaranteed(after) < min(after.reserved_slots, guaranteed(before)):
        each = after.slots
        raise Conflict(
            f"Tenants have reserved {after.reserved_slots} slots of '{after.name}', which needs a "
            f"minimum of {math.ceil(after.reserved_slots / each)} replicas of {each} slots. "
            "Lower their reservations first."
        )


def check_adapters(store: Store, pool: Pool) -> None:
    # A tenant with pools of its own for the model never reaches a shared one.
    count, rank = store.execute(
        """SELECT count(*), max(rank) FROM adapters JOIN tenants ON tenants.id = tenant_id
           WHERE removed_at IS NULL AND model_id = :version AND iif(
               :tenant IS NULL,
               tier != 'dedicated' AND tenant_id NOT IN (
                   SELECT tenant_id FROM pools JOIN models ON models.id = model_id
                   WHERE enabled AND tenant_id IS NOT NULL AND models.name = :name),
               tenant_id = :tenant)""",
        {"version": pool.model_id, "tenant": pool.tenant_id, "name": pool.model},
    ).fetchall()[0]
    lora = pool.profile.lora
    if count and (lora is None or lora.max_rank < rank or lora.max_loaded < count):
        raise Conflict(
            f"The adapters in '{pool.name}' need lora, with a max_rank of at least {rank} and a "
            f"max_loaded of at least {count}. Remove them first: `tokenbooth adapter remove`."
        )


def check_versions(store: Store, tenant: Tenant, own: list[Pool]) -> None:
    """With pools of its own the tenant reaches no other, so they must run what it is bound to."""
    for tie in _ties(store, tenant, own[0].model):
        if all(pool.model_id != tie.version_id for pool in own):
            raise Conflict(
                f"{tie.told}, which a pool of {own[0].model}@{own[0].version} would cut it off "
                f"from. Run `tokenbooth {tie.undo}` first, or name that version's pool, from "
                "`tokenbooth pool list`."
            )


def check_what_is_left(store: Store, removed: Pool) -> None:
    """The pools that its tenant reaches without it must run what the tenant is bound to."""
    tenant = get_tenant(store, str(removed.tenant))
    others = [pool for pool in enabled_pools(store) if pool.model == removed.model]
    own = [pool for pool in others if pool.tenant_id == tenant.id]
    # A dedicated tenant's last pool takes the whole model from it, which can only be meant.
    if removed.tenant_closed or (tenant.tier == "dedicated" and not own):
        return
    reached = own or [pool for pool in others if pool.tenant_id is None]
    heirs = [pool for pool in reached if pool.model_id == removed.model_id]
    for tie in _ties(store, tenant, removed.model):
        if tie.version_id == removed.model_id and not heirs:
            raise Conflict(
                f"{tie.told}, and would reach no pool of it without '{removed.name}'. "
                f"Run `tokenbooth {tie.undo}` first."
            )
        if tie.version_id == removed.model_id and tie.by_adapter:
            for heir in heirs:
                check_adapters(store, heir)


class _Tie(NamedTuple):
    version_id: int
    by_adapter: bool
    told: str
    # The command that ends it.
    undo: str


def _ties(store: Store, tenant: Tenant, name: str) -> Iterator[_Tie]:
    bound = store.execute(
        """SELECT id, version, adapter FROM models JOIN (
               SELECT model_id, NULL AS adapter FROM version_pins WHERE tenant_id = ?1
               UNION ALL
               SELECT model_id, name FROM adapters WHERE tenant_id = ?1 AND removed_at IS NULL
           ) ON model_id = id WHERE name = ?2 AND state IN ('live', 'deprecated')""",
        [tenant.id, name],
    ).fetchall()
    for version_id, version, adapter in bound:
        how, undo = "is pinned to", f"rollout unpin {name} {tenant.name}"
        if adapter:
            how, undo = "has an adapter on", f"adapter remove {tenant.name} {adapter}"
        told = f"Tenant '{tenant.name}' {how} {name}@{version}"
        yield _Tie(version_id, bool(adapter), told, undo)

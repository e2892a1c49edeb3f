"""Operators' changes to pools. They only write the store; the fleet's loop carries them out."""

from typing import Any

import msgspec

from appliance.errors import Conflict, Invalid, NotFound, did_you_mean
from appliance.fleet import golden, pool_checks
from appliance.fleet.pool_orders import NewPool, PoolChange, Restart
from appliance.fleet.pool_rows import Pool, as_json, enabled_pools, pool_by_id, pool_named
from appliance.fleet.pools import free_name
from appliance.fleet.schedule import parse_scheduled_minimum
from appliance.registry.manifest import Profile
from appliance.registry.profile_changes import checked_profile
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.tenants import get_tenant, refuse_closed

_WEIGHTS = (0.001, 1000)
# These can change what the model answers, so they belong to a version.
_GATED_FIELDS = (
    "quantization",
    "kv_dtype",
    "remote_code",
    "images",
    "speculative",
    "tool_parser",
    "reasoning_parser",
)


def change_pool(store: Store, act: Act, name: str, change: PoolChange) -> Pool:
    with store.write():
        before = pool_named(store, name)
        after = _changed(before, change)
        pool_checks.check_size(after)
        pool_checks.check_reservations(before, after)
        if after.profile.lora != before.profile.lora:
            pool_checks.check_adapters(store, after)
        if (after.profile, after.slots) != (before.profile, before.slots):
            pool_checks.check_width(store, after)
            after = msgspec.structs.replace(
                after, generation=before.generation + 1, allow_downtime=change.allow_downtime
            )
        if after != before:
            store.update(
                "pools",
                before.id,
                min_replicas=after.min_replicas,
                max_replicas=after.max_replicas,
                sized_by_operator=after.sized_by_operator,
                weight=after.weight,
                schedule=as_json(after.schedule),
                profile=as_json(after.profile),
                profile_changes=as_json(after.profile_changes),
                generation=after.generation,
                allow_downtime=after.allow_downtime,
            )
        # A rollout that has borrowed from the pool gives back this size, not the earlier one.
        store.execute(
            """UPDATE pool_loans SET own_min = coalesce(?, own_min), own_max = coalesce(?, own_max)
               WHERE pool_id = ?""",
            [change.min_replicas, change.max_replicas, before.id],
        )
        audit.record(store, act, "pool.set", _subject(before), _terms(before), _terms(after))
        return after


def restart_pool(store: Store, act: Act, name: str, restart: Restart) -> Pool:
    with store.write():
        pool = pool_named(store, name)
        generation = pool.generation + 1
        store.update("pools", pool.id, generation=generation, allow_downtime=restart.allow_downtime)
        if restart.new_golden:
            golden.forget(store, pool)
        after = {"generation": generation} | msgspec.structs.asdict(restart)
        before = {"generation": pool.generation}
        audit.record(store, act, "pool.restart", _subject(pool), before, after)
        return pool


def add_pool(store: Store, act: Act, new: NewPool) -> Pool:
    """A pool that only one tenant reaches, starting out like the model's shared pool."""
    with store.write():
        tenant = get_tenant(store, new.tenant)
        refuse_closed(tenant)
        pools = enabled_pools(store)
        shared = _shared_pool(pools, new.model)
        own = [pool for pool in pools if (pool.model, pool.tenant_id) == (shared.model, tenant.id)]
        if taken := [pool for pool in own if pool.model_id == shared.model_id]:
            raise Conflict(
                f"Tenant '{tenant.name}' already has the pool '{taken[0].name}'. "
                "Change it with `tokenbooth pool set`."
            )
        pool_checks.check_versions(store, tenant, [shared, *own])
        most = max(1, new.min_replicas) if new.max_replicas is None else new.max_replicas
        sizes = {"min_replicas": new.min_replicas, "max_replicas": most}
        pool_checks.check_size(msgspec.structs.replace(shared, schedule=(), **sizes))
        name = f"{shared.model}{f'@{shared.version}' if own else ''}:{tenant.name}"
        free_name(store, name)
        pool_id = store.insert(
            "pools",
            name=name,
            model_id=shared.model_id,
            device=shared.device,
            gpu_class=shared.gpu_class,
            tenant_id=tenant.id,
            sized_by_operator=True,
            profile=as_json(shared.profile),
            profile_changes=as_json(shared.profile_changes),
            cold_start_seconds=shared.cold_start_seconds,
            created_at=act.at,
            **sizes,
        )
        pool = pool_by_id(store, pool_id)
        audit.record(store, act, "pool.add", _subject(pool), None, _terms(pool))
        return pool


def remove_pool(store: Store, act: Act, name: str) -> None:
    """Its engines drain. Unless it is on the dedicated tier, its tenant gets the shared pool."""
    with store.write():
        pool = pool_named(store, name)
        if pool.tenant_id is None:
            raise Conflict(
                f"Pool '{name}' is shared, and `tokenbooth up` decides which of those exist. "
                f"To stop its engines, run `tokenbooth pool scale {name} 0`."
            )
        store.update("pools", pool.id, enabled=False, can_grow=False, removed_at=act.at)
        pool_checks.check_what_is_left(store, pool)
        free_name(store, name)
        audit.record(store, act, "pool.remove", _subject(pool), _terms(pool), None)


def _changed(pool: Pool, change: PoolChange) -> Pool:
    fields: dict[str, Any] = {
        name: value
        for name in ("min_replicas", "max_replicas", "weight")
        if (value := getattr(change, name)) is not None
    }
    if fields.keys() & {"min_replicas", "max_replicas"}:
        fields["sized_by_operator"] = True
    if change.weight is not None and not _WEIGHTS[0] <= change.weight <= _WEIGHTS[1]:
        raise Invalid(f"A pool's weight must be from {_WEIGHTS[0]} to {_WEIGHTS[1]}.")
    if change.schedule is not None:
        fields["schedule"] = tuple(map(parse_scheduled_minimum, change.schedule))
    if change.profile:
        merged = pool.profile_changes | change.profile
        fields["profile_changes"] = {key: val for key, val in merged.items() if val is not None}
        fields["profile"] = _checked_profile(pool, merged)
    return msgspec.structs.replace(pool, **fields)


def _checked_profile(pool: Pool, changes: dict[str, Any]) -> Profile:
    profile = checked_profile(pool.manifest.profile, changes)
    for field in _GATED_FIELDS:
        if getattr(profile, field) not in (
            getattr(pool.manifest.profile, field),
            getattr(pool.profile, field),
        ):
            raise Invalid(
                f"{field} can change what the model answers, so it needs a new version: run "
                f"`tokenbooth model add {pool.model} --profile FIELD=VALUE`, then `model gate` "
                "and `rollout start`."
            )
    if pool.device == "cpu" and profile.gpu_count > 1:
        raise Invalid("A pool on the CPU cannot span GPUs. Leave its parallelism at 1.")
    return profile


def _shared_pool(pools: list[Pool], name: str) -> Pool:
    shared = [pool for pool in pools if pool.tenant_id is None]
    # A champion's pools have no version in their names, so the model's name means those.
    found = [p for p in shared if p.name == name] or [
        p for p in shared if p.model == name and not p.name.startswith(f"{name}@{p.version}")
    ]
    if not found:
        served = sorted({pool.model for pool in shared})
        hint = did_you_mean(name, served) or f" It serves: {', '.join(served) or 'nothing'}."
        raise NotFound(f"This box does not serve the model '{name}'.{hint}")
    if len(found) > 1:
        names = ", ".join(pool.name for pool in found)
        raise Invalid(f"'{name}' runs on several classes of GPU. Name one of: {names}.")
    return found[0]


def _subject(pool: Pool) -> str:
    return f"pool {pool.name}"


def _terms(pool: Pool) -> dict[str, object]:
    return {
        "min_replicas": pool.min_replicas,
        "max_replicas": pool.max_replicas,
        "weight": pool.weight,
        "schedule": [str(entry) for entry in pool.schedule],
        "profile_changes": pool.profile_changes,
    }

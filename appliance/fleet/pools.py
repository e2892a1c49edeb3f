"""Makes the pools that one `up` serves: one for each model and class of GPU."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec

from appliance.clock import Micros
from appliance.errors import Conflict
from appliance.fleet.gpus import Gpu
from appliance.fleet.pool_rows import Device, Pool, as_json, kept_pools
from appliance.registry.manifest import Manifest
from appliance.registry.profile_changes import changed_profile
from appliance.store.database import Store

# A simulated box keeps most of its GPUs free, so that there is autoscaling to see.
_SIMULATED_MINIMUM, _SIMULATED_MINIMUM_FROM_GPUS = 2, 4


@dataclass
class _Wish:
    model_id: int
    manifest: Manifest
    gpu_class: str | None
    min_replicas: int
    max_replicas: int
    name: str = ""


def declare_pools(
    store: Store, model_ids: Sequence[int], device: Device, gpus: Sequence[Gpu], now: Micros
) -> None:
    """`model_ids` are champions. Their other versions' pools run too, and no other model's do.

    What the operator has set is kept, and passes from a replaced version's pools to these.
    """
    with store.write():
        store.execute("REPLACE INTO served_on VALUES (1, ?, ?)", [device, as_json(gpus)])
        manifests = {model_id: _manifest(store, model_id) for model_id in model_ids}
        wishes = _wishes(manifests, device, gpus)
        kept = [pool for pool in kept_pools(store) if pool.device == device]
        served = [_declare(store, wish, kept, device, now) for wish in wishes]
        for pool in kept:
            if pool.id in served or not (wish := _wish_for(pool, wishes)):
                continue
            if not _is_heir(wish, pool):
                _follow_hardware(store, pool, gpus)
                served.append(pool.id)
            elif pool.tenant_id is not None:
                _renew(store, pool, wish)
                served.append(pool.id)
        store.execute(
            "UPDATE pools SET enabled = NOT enabled "
            "WHERE enabled != (id IN (SELECT value FROM json_each(?)))",
            [as_json(served)],
        )
        # A pool that had given up gets another try.
        store.execute("DELETE FROM pool_status")


def served_on(store: Store) -> tuple[Device, list[Gpu]]:
    for device, gpus in store.execute("SELECT device, gpus FROM served_on").fetchall():
        return device, msgspec.json.decode(gpus, type=list[Gpu])
    raise Conflict("This box has not run yet. Start it with `tokenbooth up`.")


def fitting_classes(manifest: Manifest, gpus: Sequence[Gpu]) -> list[str]:
    need = (manifest.min_gpu_gb or 0) * 10**9
    sizes = Counter(gpu.name for gpu in gpus if not gpu.mig and gpu.memory_bytes >= need)
    return [name for name, size in sizes.items() if size >= manifest.profile.gpu_count]


def class_suffix(gpu_class: str | None, classes: int) -> str:
    """What tells a version's pools apart, where it has several."""
    return f"@{_slug(gpu_class)}" if gpu_class and classes > 1 else ""


def free_name(store: Store, name: str, for_pool: int | None = None) -> None:
    """A pool that is no longer served keeps its row and gives up its name."""
    store.execute(
        "UPDATE pools SET name = name || '~' || id WHERE name = ? AND id IS NOT ?", [name, for_pool]
    )


def _wishes(manifests: dict[int, Manifest], device: Device, gpus: Sequence[Gpu]) -> list[_Wish]:
    if device == "cpu":
        return [_Wish(i, manifest, None, 1, 1, manifest.name) for i, manifest in manifests.items()]
    usable = [gpu for gpu in gpus if not gpu.mig]
    sizes = Counter(gpu.name for gpu in usable)
    wishes = []
    for model_id, manifest in manifests.items():
        classes, width = fitting_classes(manifest, usable), manifest.profile.gpu_count
        for name in classes:
            suffix = class_suffix(name, len(classes))
            wishes.append(
                _Wish(model_id, manifest, name, 0, sizes[name] // width, manifest.name + suffix)
            )
        if not classes:
            # The planner then says why it cannot be placed.
            wishes.append(_Wish(model_id, manifest, None, 1, 1, manifest.name))
    _share_out(wishes, sizes)
    if device == "simulated":
        most = _SIMULATED_MINIMUM if len(usable) >= _SIMULATED_MINIMUM_FROM_GPUS else 1
        for wish in wishes:
            wanted = 1 if wish.manifest.task == "embedding" else most
            wish.min_replicas = min(wish.min_replicas, wanted)
    return wishes


def _share_out(wishes: Sequence[_Wish], sizes: Mapping[str, int]) -> None:
    """Gives each engine in turn to the model with the fewest GPUs, until none is left."""
    free, held = Counter(sizes), Counter[int]()
    choices = Counter(wish.model_id for wish in wishes)
    rivals = Counter(wish.gpu_class for wish in wishes)

    def turn(wish: _Wish) -> tuple[int, ...]:
        """On a tie the harder model to place goes first, and onto the class that fewest want."""
        width = wish.manifest.profile.gpu_count
        return held[wish.model_id], choices[wish.model_id], -width, rivals[wish.gpu_class]

    while fitting := [
        w for w in wishes if w.gpu_class and free[w.gpu_class] >= w.manifest.profile.gpu_count
    ]:
        wish = min(fitting, key=turn)
        wish.min_replicas += 1
        free[str(wish.gpu_class)] -= wish.manifest.profile.gpu_count
        held[wish.model_id] += wish.manifest.profile.gpu_count


def _declare(store: Store, wish: _Wish, kept: Sequence[Pool], device: Device, now: Micros) -> int:
    shared = [p for p in kept if (p.gpu_class, p.tenant_id) == (wish.gpu_class, None)]
    inherited = [pool for pool in shared if _is_heir(wish, pool)]
    pool = min(inherited, key=lambda each: each.model_id != wish.model_id, default=None)
    free_name(store, wish.name, pool.id if pool else None)
    sizes = {"min_replicas": wish.min_replicas, "max_replicas": wish.max_replicas}
    if pool:
        _renew(store, pool, wish, name=wish.name, **({} if pool.sized_by_operator else sizes))
        return pool.id
    return store.insert(
        "pools",
        name=wish.name,
        model_id=wish.model_id,
        device=device,
        gpu_class=wish.gpu_class,
        profile=as_json(wish.manifest.profile),
        created_at=now,
        **sizes,
    )


def _renew(store: Store, pool: Pool, wish: _Wish, **columns: object) -> None:
    profile = changed_profile(wish.manifest.profile, pool.profile_changes)
    if (wish.model_id, profile) != (pool.model_id, pool.profile):
        columns |= {"model_id": wish.model_id, "profile": as_json(profile)}
        # Engines that an `up` left behind when it was killed must not go on serving the old one.
        columns |= {"generation": pool.generation + 1, "allow_downtime": True}
    if wish.gpu_class != pool.gpu_class:
        columns["gpu_class"] = wish.gpu_class
    if any(getattr(pool, name) != value for name, value in columns.items()):
        store.update("pools", pool.id, **columns)


def _is_heir(wish: _Wish, pool: Pool) -> bool:
    """Retiring closes a version's pools, so one that is left is of a version that `up` replaced."""
    replaced = pool.model == wish.manifest.name and pool.version_state == "retired"
    return replaced or pool.model_id == wish.model_id


def _follow_hardware(store: Store, pool: Pool, gpus: Sequence[Gpu]) -> None:
    """After a restore onto another box, the pool's class of GPU may not be there."""
    classes = fitting_classes(pool.manifest, gpus)
    if classes and pool.gpu_class not in classes:
        store.update("pools", pool.id, gpu_class=classes[0])


def _wish_for(pool: Pool, wishes: Sequence[_Wish]) -> _Wish | None:
    same_model = [wish for wish in wishes if wish.manifest.name == pool.model]
    return min(same_model, key=lambda wish: wish.gpu_class != pool.gpu_class, default=None)


def _manifest(store: Store, model_id: int) -> Manifest:
    text = store.value("SELECT manifest FROM models WHERE id = ?", [model_id])
    return msgspec.json.decode(text, type=Manifest)


def _slug(gpu_class: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", gpu_class.lower().removeprefix("nvidia")))

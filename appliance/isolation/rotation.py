"""Rotating a trust group's salt: its generation goes up, and what it cached is out of reach."""

from msgspec import Struct

from appliance.clock import HOUR, MINUTE
from appliance.errors import Conflict, Invalid
from appliance.observe import events
from appliance.store.database import Store
from appliance.tenants import audit
from appliance.tenants.audit import Act
from appliance.tenants.keys import get_key
from appliance.tenants.tenants import Tenant, get_tenant


class RotationOrder(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The group that one key uses, or every group of a tenant."""

    tenant: str | None = None
    key: str | None = None


class Rotation(Struct, frozen=True, kw_only=True):
    tenant: str
    # Each group's new generation.
    generations: dict[str, int]


def rotate(store: Store, act: Act, order: RotationOrder, per_hour: int) -> Rotation | Conflict:
    """Over the limit, the error is returned and not raised, so that its alert is committed."""
    if (order.tenant is None) == (order.key is None):
        raise Invalid("Name either a tenant or a key whose salt is to be rotated.")
    with store.write():
        key = None if order.key is None else get_key(store, order.key)
        tenant = get_tenant(store, key.tenant if key else order.tenant or "")
        if refusal := _take_turn(store, act, tenant, per_hour):
            return refusal
        if key is None:
            # Also the kind that is not in use, which a change of `share_cache` would bring back.
            live = "SELECT trust_group FROM keys WHERE tenant_id = ? AND revoked_at IS NULL"
            now = _raise_shared(store, tenant) | _raise_groups(store, live, tenant.id)
        elif tenant.share_cache:
            now = _raise_shared(store, tenant)
        else:
            now = _raise_groups(store, "?", key.trust_group)
        before = {group: generation - 1 for group, generation in now.items()}
        audit.record(store, act, "salt.rotate", tenant.subject, before, now)
        return Rotation(tenant=tenant.name, generations=now)


def _raise_shared(store: Store, tenant: Tenant) -> dict[str, int]:
    sql = """UPDATE tenants SET cache_generation = cache_generation + 1 WHERE id = ?
             RETURNING 'tenant-' || id, cache_generation"""
    return dict(store.execute(sql, [tenant.id]))


def _raise_groups(store: Store, which: str, value: object) -> dict[str, int]:
    sql = f"""UPDATE trust_groups SET generation = generation + 1 WHERE id IN ({which})
              RETURNING id, generation"""
    return dict(store.execute(sql, [value]))


def _take_turn(store: Store, act: Act, tenant: Tenant, per_hour: int) -> Conflict | None:
    # Rows from the future would otherwise outlast a clock that has been put right.
    expired = "DELETE FROM salt_rotations WHERE at NOT BETWEEN ? AND ?"
    store.execute(expired, [act.at - HOUR + 1, act.at + MINUTE])
    [(done, alerted, oldest)] = store.execute(
        """SELECT total(NOT refused), total(refused), min(at) FILTER (WHERE NOT refused)
           FROM salt_rotations WHERE tenant_id = ?""",
        [tenant.id],
    )
    if done < per_hour:
        store.insert("salt_rotations", tenant_id=tenant.id, at=act.at, refused=False)
        return None
    if not alerted:
        store.insert("salt_rotations", tenant_id=tenant.id, at=act.at, refused=True)
        message = (
            f"Operator {act.operator} asked for more than {per_hour} rotations of its salts in "
            "an hour. Each empties its cache and raises its bill. See `tokenbooth audit`."
        )
        events.record(
            store, events.Event(act.at, "alert", "rotation_abuse", tenant.subject, message)
        )
    return Conflict(
        f"The salts of tenant '{tenant.name}' have been rotated {done:.0f} times in an hour. Try "
        f"again in {-((act.at - oldest - HOUR) // MINUTE)} minutes, or raise rotations_per_hour "
        "under [isolation] in the settings."
    )

"""Reads what has changed of the configuration."""

from typing import Any, TypeVar

import msgspec

from appliance.billing.price import approved_prices
from appliance.gateway.catalog import CatalogUpdate, KeyEntry, TenantEntry
from appliance.gateway.offer import (
    AdapterEntry,
    ModelEntry,
    Offer,
    PoolEntry,
    SplitEntry,
    VersionEntry,
)
from appliance.store.database import Params, Store

Entry = TypeVar("Entry")

_REACHABLE = "(SELECT id FROM models WHERE state IN ('live', 'deprecated'))"
_IN_ROTATION = "state = 'ready' AND leaked_at IS NULL"
_KEYS = """SELECT keys.*, generation FROM keys JOIN trust_groups g ON g.id = trust_group
           WHERE revision > ?"""
_POOLS = f"""
    SELECT *,
        (SELECT json_group_array(json_object(
             'id', id, 'pool_id', pool_id, 'address', address,
             'slots', slots, 'kv_tokens', kv_tokens
         )) FROM engines WHERE pool_id = pools.id AND {_IN_ROTATION}) AS engines,
        (SELECT json_group_object(tenant_id, slots) FROM reservations WHERE pool_id = pools.id)
            AS reservations,
        (SELECT min(context_length) FROM engines WHERE pool_id = pools.id AND {_IN_ROTATION})
            AS shortest_context
    FROM pools WHERE enabled AND model_id IN {_REACHABLE}"""
_ADAPTERS = f"""
    SELECT *,
        (SELECT json_group_array(engine_id) FROM engines JOIN engine_adapters ON engine_id = id
         WHERE adapter_id = adapters.id AND {_IN_ROTATION}) AS engines
    FROM adapters WHERE removed_at IS NULL AND model_id IN {_REACHABLE}"""
_JSON_COLUMNS = frozenset(
    {"models", "manifest", "profile", "engines", "reservations"}
    | {"tiers", "tenant_ids", "allowed_tenant_ids"}
)


def read_update(store: Store, since: int) -> CatalogUpdate:
    with store.read():
        offer_changed = store.value("SELECT catalog_revision FROM box") > since
        return CatalogUpdate(
            store.revision(),
            store.rows(TenantEntry, "SELECT * FROM tenants WHERE revision > ?", [since]),
            [*_entries(store, KeyEntry, _KEYS, [since])],
            _read_offer(store) if offer_changed else None,
        )


def _read_offer(store: Store) -> Offer:
    return Offer(
        models=_entries(store, ModelEntry, "SELECT * FROM offers"),
        versions=_entries(store, VersionEntry, f"SELECT * FROM models WHERE id IN {_REACHABLE}"),
        pools=_entries(store, PoolEntry, _POOLS),
        prices=tuple(approved_prices(store)),
        splits=_entries(store, SplitEntry, "SELECT * FROM splits"),
        adapters=_entries(store, AdapterEntry, _ADAPTERS),
        aliases=tuple(store.execute("SELECT alias, name FROM aliases")),
        pins=tuple(store.execute("SELECT tenant_id, name, model_id FROM version_pins")),
        in_maintenance=store.value("SELECT maintenance_at FROM box") is not None,
    )


def _entries(store: Store, shape: type[Entry], sql: str, params: Params = ()) -> tuple[Entry, ...]:
    rows = store.rows(dict[str, Any], sql, params)
    for row in rows:
        for column in _JSON_COLUMNS & row.keys():
            row[column] = row[column] and msgspec.json.decode(row[column])
    return tuple(msgspec.convert(row, shape, strict=False) for row in rows)

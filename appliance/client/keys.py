"""Tenants' API keys."""

from appliance.client.connection import Connection, segment
from appliance.client.tenants import tenant_path
from appliance.tenants.keys import IssuedKey, Key, KeyChange, KeyTerms, LeakedKey, Replacement


def list_keys(connection: Connection, tenant: str | None = None) -> list[Key]:
    return connection.get("/keys", list[Key], tenant=tenant)


def add_key(connection: Connection, tenant: str, terms: KeyTerms | None = None) -> IssuedKey:
    return connection.post(f"{tenant_path(tenant)}/keys", IssuedKey, terms)


def change_key(connection: Connection, key_id: str, change: KeyChange) -> Key:
    return connection.patch(f"/keys/{segment(key_id)}", Key, change)


def replace_key(connection: Connection, key_id: str, order: Replacement) -> IssuedKey:
    return connection.post(f"/keys/{segment(key_id)}/replace", IssuedKey, order)


def revoke_key(connection: Connection, key_id: str) -> Key:
    return connection.post(f"/keys/{segment(key_id)}/revoke", Key)


def revoke_leaked_key(connection: Connection, key: str) -> Key:
    return connection.post("/leaked-keys", Key, LeakedKey(key))

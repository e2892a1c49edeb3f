"""Tenants' API keys."""

from litestar import get, patch, post
from litestar.params import FromPath, FromQuery, JSONBody

from appliance.controller.access import ADMIN, READ, Caller
from appliance.tenants import keys
from appliance.tenants.keys import IssuedKey, Key, KeyChange, KeyTerms, LeakedKey, Replacement


@get("/keys", opt=READ)
async def list_keys(call: Caller, tenant: FromQuery[str | None] = None) -> list[Key]:
    return await call.read(lambda store: keys.list_keys(store, tenant))


@post("/tenants/{name:str}/keys", opt=ADMIN)
async def add_key(
    call: Caller, name: FromPath[str], data: JSONBody[KeyTerms | None] = None
) -> IssuedKey:
    return await call.write(lambda store, act: keys.add_key(store, act, name, data or KeyTerms()))


@patch("/keys/{key_id:str}", opt=ADMIN)
async def change_key(call: Caller, key_id: FromPath[str], data: JSONBody[KeyChange]) -> Key:
    return await call.write(lambda store, act: keys.change_key(store, act, key_id, data))


@post("/keys/{key_id:str}/revoke", opt=ADMIN, status_code=200)
async def revoke_key(call: Caller, key_id: FromPath[str]) -> Key:
    return await call.write(lambda store, act: keys.revoke_key(store, act, key_id))


@post("/keys/{key_id:str}/replace", opt=ADMIN)
async def replace_key(
    call: Caller, key_id: FromPath[str], data: JSONBody[Replacement | None] = None
) -> IssuedKey:
    order = data or Replacement()
    return await call.write(lambda store, act: keys.replace_key(store, act, key_id, order))


@post("/leaked-keys", opt=ADMIN, status_code=200)
async def revoke_leaked_key(call: Caller, data: JSONBody[LeakedKey]) -> Key:
    return await call.write(lambda store, act: keys.revoke_leaked_key(store, act, data))


ROUTES = [list_keys, add_key, change_key, replace_key, revoke_key, revoke_leaked_key]

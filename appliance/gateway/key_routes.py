"""A tenant's management of its own keys."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

import msgspec
from litestar import Response, delete, get, post
from litestar.params import FromPath
from msgspec import Meta, Struct

from appliance import clock
from appliance.billing.money import parse_amount
from appliance.errors import Invalid
from appliance.gateway.access import Holder
from appliance.gateway.account_routes import pool_of
from appliance.gateway.account_shapes import Body, key_body
from appliance.gateway.responses import AnyRequest, body_of, holder_of, respond
from appliance.protocol import json_text
from appliance.protocol.errors import api_error
from appliance.store.database import Store
from appliance.tenants import made_keys
from appliance.tenants.audit import Act
from appliance.tenants.keys import KeyTerms, Scope

_MOST_BODY_BYTES = 4096


class NewKey(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str | None = None
    scopes: tuple[Scope, ...] = ("inference",)
    models: tuple[str, ...] | None = None
    expires_at: Annotated[datetime, Meta(tz=True)] | None = None
    # The spend limit, in currency units or exactly.
    limit: Decimal | None = None
    limit_nano: int | None = None
    limit_reset: Literal["monthly"] | None = None
    rpm: int | None = None
    tpm: int | None = None
    burst: int | None = None
    streams: int | None = None
    max_context: int | None = None
    max_n: int | None = None


_NEW_KEY = msgspec.json.Decoder(NewKey)


@get("/v1/keys")
async def list_keys(request: AnyRequest) -> Response[bytes]:
    tenant_id, after = _manager(request).tenant.id, request.query_params.get("after")

    def page(store: Store) -> Body:
        found, more = made_keys.page_of_keys(store, tenant_id, after)
        return {"data": [key_body(key) for key in found], "has_more": more}

    return respond(request, await pool_of(request).read(tenant_id, page))


@post("/v1/keys")
async def make_key(request: AnyRequest) -> Response[bytes]:
    holder = _manager(request)
    terms = _terms(await small_body(request))
    made, in_force = await pool_of(request).write(
        holder.tenant.id,
        lambda store: made_keys.make_key(store, _act(holder), holder.key.id, terms),
    )
    response = respond(
        request, {"data": key_body(made), "key": made.key, "in_force": in_force}, 201
    )
    response.headers["cache-control"] = "no-store"
    return response


@delete("/v1/keys/{key_id:str}", status_code=200)
async def revoke_key(request: AnyRequest, key_id: FromPath[str]) -> Response[bytes]:
    holder = _manager(request)
    revoked, in_force = await pool_of(request).write(
        holder.tenant.id,
        lambda store: made_keys.revoke_own_key(store, _act(holder), holder.key.id, key_id),
    )
    return respond(request, {"data": key_body(revoked), "in_force": in_force})


def _manager(request: AnyRequest) -> Holder:
    holder = holder_of(request)
    holder.require("manage")
    return holder


def _act(holder: Holder) -> Act:
    # No operator's name holds a space.
    return Act(f"key {holder.key.id}", clock.now())


async def small_body(request: AnyRequest) -> bytes:
    return await body_of(request, _MOST_BODY_BYTES)


def _terms(body: bytes) -> KeyTerms:
    try:
        fields = msgspec.structs.asdict(json_text.decode(_NEW_KEY, body or b"{}"))
        limit, limit_nano = fields.pop("limit"), fields.pop("limit_nano")
        if limit is not None and limit_nano is not None:
            raise Invalid("Give limit or limit_nano, not both.")
        if limit is not None and not (limit.is_finite() and abs(limit.adjusted()) < 30):
            raise Invalid("The limit is not an amount. Give one like 5.00.")
        monthly = fields.pop("limit_reset") is not None
        spend_limit = limit_nano if limit is None else parse_amount(limit)
    except (msgspec.ValidationError, Invalid) as error:
        raise api_error("invalid_value", f"{str(error)[:200].rstrip('.')}.") from None
    except json_text.NOT_JSON as error:
        raise json_text.not_json(body, error) from None
    return KeyTerms(**fields, spend_limit_nano=spend_limit, spend_limit_monthly=monthly)


ROUTES = [list_keys, make_key, revoke_key]

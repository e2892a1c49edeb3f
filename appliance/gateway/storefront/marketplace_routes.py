"""The routes that OpenRouter and Hugging Face call on a provider."""

import math
from typing import Annotated

import msgspec
from litestar import Response, get, post
from msgspec import Meta, Struct, structs

from appliance import clock
from appliance.admission.limits import Limits
from appliance.billing.request_records import bare_request_id
from appliance.gateway.account_routes import only_key_of, pool_of
from appliance.gateway.responses import AnyRequest, body_of, holder_of, respond, worker_of
from appliance.gateway.storefront.dollars import Dollars
from appliance.gateway.storefront.listings import listings_for, public_listings
from appliance.gateway.storefront.openrouter import model_entry
from appliance.protocol import json_text
from appliance.protocol.errors import api_error
from appliance.store.database import Store

MOST_IDS = 10_000
_MOST_BODY_BYTES = 2**20
# The ids lead the join, so that each is one look-up in the index.
_SETTLED = """
    SELECT asked.key, cost_nano, admitted_at FROM json_each(?) AS asked
    CROSS JOIN requests ON requests.id = asked.value
    WHERE tenant_id = ? AND key_id = coalesce(?, key_id)"""


class BillingQuestion(Struct, frozen=True, rename="camel"):
    request_ids: Annotated[list[str], Meta(max_length=MOST_IDS)]


class Cost(Struct, frozen=True, rename="camel"):
    request_id: str
    cost_nano_usd: int


class BillingAnswer(Struct, frozen=True):
    requests: list[Cost]


@get("/v1/openrouter/models")
async def openrouter_models(request: AnyRequest) -> Response[bytes]:
    worker = worker_of(request)
    catalog, told = worker.catalog, worker.settings.storefront
    if told.page and not {"authorization", "x-api-key"} & set(request.headers):
        listings, limits = public_listings(catalog), Limits()
    else:
        holder = holder_of(request)
        listings = listings_for(catalog, holder)
        limits = _tighter(catalog.tenant_limits[holder.tenant.id], holder.key.limits)
    usd = Dollars(worker.settings).required_rate(clock.now())
    entries = [
        model_entry(listing, listing.price, usd, limits, told)
        for listing in listings
        if listing.price and listing.name == listing.target.version.name
    ]
    return respond(request, {"data": entries})


@post("/v1/huggingface/billing", status_code=200)
async def huggingface_billing(request: AnyRequest) -> Response[bytes]:
    holder, dollars = holder_of(request), Dollars(worker_of(request).settings)
    dollars.required_rate(clock.now())
    body = await body_of(request, _MOST_BODY_BYTES)

    def costs(store: Store) -> msgspec.Raw:
        asked = [*dict.fromkeys(_question(body).request_ids)]
        ids = msgspec.json.encode([bare_request_id(each) for each in asked]).decode()
        rows = store.execute(_SETTLED, [ids, holder.tenant.id, only_key_of(holder)]).fetchall()
        found = [
            Cost(asked[place], math.ceil(cost * rate))
            for place, cost, admitted_at in rows
            if (rate := dollars.rate(admitted_at))
        ]
        return msgspec.Raw(msgspec.json.encode(BillingAnswer(found)))

    return respond(request, await pool_of(request).read(holder.tenant.id, costs))


def _question(body: bytes) -> BillingQuestion:
    try:
        return msgspec.json.decode(body, type=BillingQuestion)
    except msgspec.ValidationError:
        message = f"Send 'requestIds', a list of at most {MOST_IDS:,} values of Inference-Id."
        raise api_error("invalid_value", message, "requestIds") from None
    except json_text.NOT_JSON as error:
        raise json_text.not_json(body, error) from None


def _tighter(one: Limits, other: Limits) -> Limits:
    pairs = zip(structs.astuple(one), structs.astuple(other), strict=True)
    caps = (min(filter(None, pair), default=None) for pair in pairs)
    return Limits(**dict(zip(Limits.__struct_fields__, caps, strict=True)))


ROUTES = [openrouter_models, huggingface_billing]

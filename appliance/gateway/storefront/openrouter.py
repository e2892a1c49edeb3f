"""The listing that OpenRouter reads from a provider, in its schema 2.4."""

from decimal import Decimal

from appliance import clock
from appliance.admission.limits import Limits
from appliance.billing.money import NANO
from appliance.billing.price import MILLION, Price
from appliance.gateway.account_shapes import Body
from appliance.gateway.storefront.dollars import plain
from appliance.gateway.storefront.listings import Listing
from appliance.host.storefront_tuning import StorefrontSettings
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.schemas import field_schema

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed", "top_logprobs"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
_FLAGS = {
    "tools": ("tools", "tool_choice"),
    "schemas": ("structured_outputs", "response_format"),
    "reasoning": ("reasoning",),
}
# Only those of vLLM's methods that fix the width of a weight.
_QUANTIZATIONS = {
    "awq": "int4",
    "awq_marlin": "int4",
    "fp8": "fp8",
    "modelopt_fp4": "nvfp4",
    "mxfp4": "mxfp4",
}
_EXACT_IN_JSON = 2**53 - 1


def model_entry(
    listing: Listing, price: Price, usd: Decimal, limits: Limits, told: StorefrontSettings
) -> Body:
    version, pools = listing.target.version, listing.target.pools
    manifest = version.manifest

    def line(kind: str, nano: int) -> Body:
        return {"type": kind, "unit": "token", "cost_usd": plain(nano * usd / NANO / MILLION)}

    text_in: Body = {
        "type": "text",
        "supported_inputs": {"max_context_length": _tokens(listing.context_length)},
        "pricing": [line("prompt", price.input_nano)]
        + [line("cached_prompt", price.cached_nano)] * (not listing.embeds),
    }
    if limits.tpm:
        text_in["capacity"] = [_a_minute("prompt", "token", limits.tpm)]
    image_in = {
        "type": "image",
        "supported_inputs": {"sources": {"type": "enum", "values": ["base64"]}},
    }
    output: Body = {"type": "embeddings", "supported_parameters": {}}
    if not listing.embeds:
        output = {
            "type": "text",
            "streaming": True,
            "max_length": _tokens(listing.max_output_tokens),
            "supported_parameters": _parameters(listing),
            "pricing": [line("completion", price.output_nano)],
        }
    entry: Body = {
        "schema_version": "2.4",
        "id": listing.name,
        "name": f"{told.name}: {listing.name.rpartition('/')[2]}",
        "created": listing.created,
        "quantization": _QUANTIZATIONS.get(pools[0].profile.quantization or ""),
        "input_modalities": [text_in, *[image_in] * bool(manifest.profile.images)],
        "output_modalities": [output],
        "capacity": _capacity(listing, limits),
        # A pool that may sleep would fail the first request, which counts as downtime.
        "is_ready": not listing.disabled and any(pool.min_replicas for pool in pools),
    }
    if manifest.engine == "simulator":
        entry["description"] = "Simulated: its answers are made up."
    if manifest.source.repo:
        entry["hugging_face_id"] = manifest.source.repo
    if version.sunset_at is not None:
        entry["deprecation_date"] = f"{clock.to_datetime(version.sunset_at):%Y-%m-%dT%H}:00:00Z"
    if told.country_code:
        entry["datacenters"] = [{"country_code": told.country_code}]
    if told.zero_data_retention:
        entry["compliance"] = {"zdr": True}
    return entry


def _parameters(listing: Listing) -> Body:
    flags = ["logprobs"]
    for capability in listing.target.version.manifest.capabilities:
        flags += _FLAGS[capability]
    stops = field_schema(Endpoint.CHAT, "stop")["anyOf"]
    most = listing.max_output_tokens
    return {
        **{name: _bounds(name) for name in _SAMPLING},
        "max_tokens": {"type": "integer", "min": 1, "max": most, "unit": "token"},
        "stop": {"type": "array", "max_items": max(way.get("maxItems", 0) for way in stops)},
        **{name: {"type": "boolean"} for name in flags},
    }


def _bounds(name: str) -> Body:
    schema = field_schema(Endpoint.CHAT, name)
    # An open bound cannot be said, and whatever is listed must be accepted.
    least = schema["minimum"] if "minimum" in schema else schema["exclusiveMinimum"] + 0.0001
    return {
        "type": "integer" if schema["type"] == "integer" else "range",
        "min": max(least, -_EXACT_IN_JSON),
        "max": min(schema["maximum"], _EXACT_IN_JSON),
    }


def _capacity(listing: Listing, limits: Limits) -> list[Body]:
    slots = sum(engine.slots for pool in listing.target.pools for engine in pool.engines)
    at_once = min(slots, limits.streams or slots)
    lines: list[Body] = [{"type": "concurrency", "unit": "request", "value": at_once}] * bool(slots)
    return lines + ([_a_minute("request", "request", limits.rpm)] if limits.rpm else [])


def _a_minute(kind: str, unit: str, value: int) -> Body:
    return {"type": kind, "unit": unit, "per": "minute", "value": value}


def _tokens(count: int) -> Body:
    return {"value": count, "unit": "token"}

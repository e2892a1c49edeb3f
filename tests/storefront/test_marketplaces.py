"""What OpenRouter and Hugging Face read from a provider."""

import uuid
from contextlib import ExitStack
from datetime import datetime
from decimal import Decimal

import pytest

from appliance import clock
from appliance.billing.tuning import BillingSettings
from appliance.errors import Invalid
from appliance.gateway.storefront.dollars import Dollars
from appliance.host.settings import Settings, load_settings
from appliance.host.storefront_tuning import StorefrontSettings
from appliance.protocol.errors import ApiError
from tests.support.box import events
from tests.support.waiting import wait_for

BILLING, LISTING = "/v1/huggingface/billing", "/v1/openrouter/models"
# OpenRouter refuses a model that has any other key.
ALLOWED_KEYS = {
    *("schema_version", "id", "name", "hugging_face_id", "created", "quantization", "capacity"),
    *("input_modalities", "output_modalities", "is_ready", "datacenters", "compliance"),
    *("description", "deprecation_date"),
}


def by_id(answer):
    return {entry["id"]: entry for entry in answer.json()["data"]}


def prices(entry):
    sides = (*entry["input_modalities"], *entry["output_modalities"])
    return {line["type"]: line["cost_usd"] for side in sides for line in side.get("pricing", ())}


def costs(tenant, ids):
    found = tenant.post(BILLING, {"requestIds": ids}).json()["requests"]
    return {each["requestId"]: each["costNanoUsd"] for each in found}


def test_openrouter_reads_prices_for_one_token_as_strings(box):
    chat, embed = by_id(box.http.get(LISTING)).values()
    assert set(chat) | set(embed) <= ALLOWED_KEYS
    assert (chat["schema_version"], chat["id"], chat["is_ready"]) == ("2.4", "sim-chat", True)
    assert prices(chat) == {
        "prompt": "0.0000014",
        "cached_prompt": "0.00000026",
        "completion": "0.0000044",
    }
    assert chat["input_modalities"][0]["supported_inputs"]["max_context_length"]["value"] == 32_768
    assert prices(embed) == {"prompt": "0.00000002"}
    assert embed["output_modalities"] == [{"type": "embeddings", "supported_parameters": {}}]


def test_every_listed_bound_is_accepted(box):
    tenant = box.tenant()
    listed = by_id(tenant.get(LISTING))["sim-chat"]["output_modalities"][0]["supported_parameters"]
    assert {"tools", "structured_outputs", "reasoning"} <= set(listed)
    for end in ("min", "max"):
        fields = {name: about[end] for name, about in listed.items() if end in about}
        answer = tenant.chat(logprobs=True, **fields)
        assert answer.status_code == 200, answer.text


def test_a_marketplace_sees_its_own_price_and_limits(box):
    tenant = box.tenant(rpm=90, streams=7, max_context=4000, key={"rpm": 60})
    box.admin("POST", "/prices", {"model": "sim-chat", "tenant": tenant.name, "input_nano": 10**9})
    entry = by_id(tenant.get(LISTING))["sim-chat"]
    assert prices(entry)["prompt"] == "0.000001"
    assert {line["type"]: line["value"] for line in entry["capacity"]} == {
        "concurrency": 7,
        "request": 60,
    }
    card = by_id(tenant.get("/v1/models"))["sim-chat"]
    assert (card["pricing"], card["context_length"]) == ({"input": 1, "output": 4.4}, 4000)
    assert by_id(box.http.get("/v1/catalog"))["sim-chat"]["pricing"]["input"] == 1.4
    assert box.http.get(LISTING, headers={"authorization": "Bearer no"}).status_code == 401


@pytest.mark.parametrize("audience", ["tiers", "tenants"])
def test_a_model_that_is_not_for_everyone_is_not_public(box, audience):
    tenant = box.tenant()
    to = {audience: ["shared" if audience == "tiers" else tenant.name]}
    box.admin("POST", "/model/limit", {"model": "sim-embed", "to": to})
    try:
        for path in (LISTING, "/v1/catalog"):
            assert "sim-embed" not in by_id(box.http.get(path))
        assert "sim-embed" in by_id(tenant.get(LISTING))
    finally:
        box.admin("POST", "/model/limit", {"model": "sim-embed", "to": {}})


def test_hugging_face_gets_the_cost_of_its_own_settled_requests_alone(box):
    tenant, stranger = box.tenant(), box.tenant(key={"scopes": ["inference", "manage"]})
    whole = tenant.chat()
    with tenant.stream() as streamed:
        assert [*events(streamed)][-1] == "[DONE]"
    settled = [answer.headers["inference-id"] for answer in (whole, streamed)]
    assert [uuid.UUID(each).version for each in settled] == [7, 7]
    expected = {record["id"]: record["cost_nano"] for record in tenant.records()}
    assert expected[settled[0]] == whole.json()["usage"]["cost_nano"] > 0

    box.inject(pause_after_tokens=2)
    with tenant.stream(max_tokens=50) as running:
        asked = [*settled, settled[0], running.headers["inference-id"], "", "'\u0000"]
        asked += [str(uuid.UUID(int=number)) for number in range(10_000 - len(asked))]
        assert costs(tenant, asked) == expected
    assert costs(stranger, settled) == costs(tenant.another_key(), settled) == {}
    assert box.http.post(BILLING, json={"requestIds": settled}).status_code == 401


@pytest.mark.parametrize("body", [{}, {"requestIds": [1]}, {"requestIds": ["a"] * 10_001}, []])
def test_a_bad_billing_question_says_what_to_send(box, body):
    answer = box.tenant().post(BILLING, body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "requestIds")


def test_a_full_pool_is_an_early_429_for_a_marketplace(box):
    market, filler = box.tenant(early_429=True), box.tenant(max_n=128)
    assert market.chat().status_code == 200
    box.inject(pause_after_tokens=1)
    with ExitStack() as held:
        for engine in box.engines():
            held.enter_context(filler.stream(n=engine["slots"], max_tokens=50))
        refused = market.chat()
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "pool_busy")
    assert refused.headers["retry-after"]
    box.inject(pause_after_tokens=None)
    wait_for(lambda: market.chat().is_success, "room in the pool")


def in_euros(**rates):
    told = StorefrontSettings(usd_rates={day: Decimal(rate) for day, rate in rates.items()})
    return Dollars(Settings(billing=BillingSettings(currency="EUR"), storefront=told))


def test_a_new_rate_leaves_earlier_days_alone():
    dollars = in_euros(**{"2031-02-01": "1.2", "2031-01-01": "1.1"})
    moments = ("2030-12-31T23:59:59Z", "2031-01-31T23:59:59Z", "2031-02-01T00:00:00Z")
    rates = [dollars.rate(clock.from_datetime(datetime.fromisoformat(at))) for at in moments]
    assert rates == [None, Decimal("1.1"), Decimal("1.2")]


def test_euros_are_never_passed_off_as_dollars():
    with pytest.raises(ApiError) as refusal:
        in_euros().required_rate(clock.now())
    assert "usd_rates" in refusal.value.fault.message


@pytest.mark.parametrize(
    "line",
    [
        'cors_origins = ["https://app.example.com/"]',
        'cors_origins = ["app.example.com"]',
        'cors_origins = ["https://app.example.com:443"]',
        "usd_rates = { today = 1.1 }",
        "usd_rates = { 2031-01-01 = 0 }",
        "usd_rates = 1.1",
        'country_code = "Germany"',
    ],
)
def test_a_bad_setting_is_named(home, line):
    home.settings.write_text(f"[storefront]\n{line}\n")
    with pytest.raises(Invalid, match=line.split()[0]):
        load_settings(home)

"""A box in euros, with CORS on, its page off, and a model that takes images."""

import base64
import math
from decimal import Decimal

import pytest

from tests.support.box import events

pytestmark = pytest.mark.slow

SITE = {"origin": "https://app.example.com"}
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "x-a,x-b"}


def image(size, start=b"\x89PNG"):
    url = f"data:image/png;base64,{base64.b64encode(start.ljust(size, b'.')).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def asking(*images):
    return [{"type": "text", "text": "What is this?"}, *images]


def test_images_are_billed_by_the_engines_count_and_not_by_the_hold(abroad):
    tenant = abroad.tenant()
    plain = tenant.chat(asking()).json()["usage"]["prompt_tokens"]
    usage = tenant.chat(asking(image(640), image(64))).json()["usage"]
    assert usage["prompt_tokens"] == plain + 26 + 17 == tenant.records()[-1]["prompt_tokens"]
    assert "images" in tenant.get("/v1/models/sim-vision").json()["capabilities"]
    abroad.assert_books_balance()


def test_an_image_is_held_for_at_its_worst(abroad):
    tenant = abroad.tenant(credit="0.001")
    assert tenant.chat(asking(image(64))).status_code == 402
    assert tenant.chat(asking()).status_code == 200


def test_bad_images_are_refused_at_no_charge(abroad):
    tenant = abroad.tenant()
    linked = {"type": "image_url", "image_url": {"url": f"{abroad.url}/page/icon.svg"}}
    for images, words in (
        ([linked], "data: URL"),
        ([image(64)] * 9, "at most 8 images"),
        ([image(64, b"text")], "Check its images"),
    ):
        answer = tenant.chat(asking(*images))
        assert (answer.status_code, words in answer.text) == (400, True), answer.text
    assert not any(record["cost_nano"] for record in tenant.records())


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/keys/any"])
def test_a_preflight_needs_no_key(abroad, path):
    answer = abroad.http.options(path, headers=SITE | PREFLIGHT)
    assert answer.status_code == 204
    assert answer.headers["access-control-allow-origin"] == SITE["origin"]
    assert answer.headers["access-control-allow-headers"] == "x-a,x-b"
    assert answer.headers["x-request-id"]
    assert "access-control-allow-credentials" not in answer.headers


def test_streams_errors_and_plain_routes_expose_their_headers(abroad):
    tenant = abroad.tenant()
    with tenant.stream(headers=SITE) as stream:
        assert [*events(stream)][-1] == "[DONE]"
    assert "x-ratelimit-remaining-tokens" in stream.headers["access-control-expose-headers"]
    others = [abroad.http.get(path, headers=SITE) for path in ("/v1/models", "/nothing", "/")]
    for answer in (stream, *others):
        assert answer.headers["access-control-allow-origin"] == SITE["origin"]
        assert answer.headers["vary"] == "Origin"
        assert "x-request-id" in answer.headers["access-control-expose-headers"]


@pytest.mark.parametrize("origin", ["https://app.example.com.test", "null", "*"])
def test_another_site_is_allowed_nothing(abroad, origin):
    preflight = abroad.http.options("/v1/models", headers=PREFLIGHT | {"origin": origin})
    for answer in (preflight, abroad.tenant().chat(headers={"origin": origin})):
        assert not [name for name in answer.headers if name.startswith("access-control")]


def test_with_the_page_off_nothing_is_public(abroad):
    assert abroad.http.head("/").status_code == 200
    assert "html" not in abroad.http.get("/").headers["content-type"]
    paths = ("/v1/catalog", "/page/main.js", "/page/index.html", "/v1/openrouter/models")
    assert [abroad.http.get(path).status_code for path in paths] == [404, 404, 404, 401]


def test_marketplaces_are_told_dollars_at_the_rate_in_force(abroad):
    tenant = abroad.tenant()
    card = tenant.get("/v1/models/sim-vision").json()
    assert (card["price"]["currency"], card["price"]["input"]) == ("EUR", 1.4)
    assert card["pricing"] == {"input": 1.54, "output": 4.84}
    [entry] = tenant.get("/v1/openrouter/models").json()["data"]
    assert entry["input_modalities"][0]["pricing"][0]["cost_usd"] == "0.00000154"
    assert [each["type"] for each in entry["input_modalities"]] == ["text", "image"]
    assert (entry["name"], entry["compliance"]) == ("Kiosk: sim-vision", {"zdr": True})
    assert entry["datacenters"] == [{"country_code": "DE"}]
    answer = tenant.chat()
    asked = {"requestIds": [answer.headers["inference-id"]]}
    [cost] = tenant.post("/v1/huggingface/billing", asked).json()["requests"]
    assert cost["costNanoUsd"] == math.ceil(answer.json()["usage"]["cost_nano"] * Decimal("1.1"))

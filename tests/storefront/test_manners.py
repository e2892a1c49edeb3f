"""What a client gets away with, and what it is told when it does not."""

import codecs
import gzip
import json

import pytest

from tests.support.waiting import wait_for

CHAT = "/v1/chat/completions"
GZIP = {"content-encoding": "gzip"}


def send(tenant, content, headers=None, path=CHAT):
    return tenant.box.http.post(path, content=content, headers=tenant.headers | (headers or {}))


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/huggingface/billing"])
def test_gzip_a_byte_order_mark_and_any_content_type_are_taken(box, path):
    tenant = box.tenant()
    body = json.dumps({"requestIds": []} if "billing" in path else tenant.body()).encode()
    marked = codecs.BOM_UTF8 + body
    form = {"content-type": "application/x-www-form-urlencoded"}
    for content, headers in ((body, {}), (marked, form), (gzip.compress(marked), GZIP)):
        answer = send(tenant, content, headers, path)
        assert answer.status_code == 200, answer.text


def test_gzip_is_bounded_after_inflation_and_must_be_whole(box):
    tenant = box.tenant()
    packed = gzip.compress(json.dumps(tenant.body()).encode())
    assert send(tenant, gzip.compress(b" " * 17 * 2**20), GZIP).status_code == 413
    assert send(tenant, packed[:-9], GZIP).json()["error"]["code"] == "invalid_json"
    assert "gzip" in send(tenant, packed, {"content-encoding": "br"}).json()["error"]["message"]


def test_a_lenient_tenant_has_unknown_fields_dropped_and_named(box):
    tenant = box.tenant(lenient=True)
    box.inject(record_requests=True)
    answer = tenant.chat(mirostat=2, num_ctx=4096)
    assert (answer.status_code, answer.headers["x-ignored-fields"]) == (200, "mirostat, num_ctx")
    assert [request for request in box.received() if "mirostat" in request.body] == []
    assert tenant.chat(cacheSalt="mine").json()["error"]["code"] == "reserved_field"


def test_status_shows_the_most_refused_fields(box):
    tenant = box.tenant()
    for name in ["often_sent"] * 40 + ["\x1b[31mred"] * 40:
        assert tenant.chat(**{name: 1}).status_code == 400

    def counted():
        found = box.admin("GET", "/status")["unknown_fields"]
        return {field["name"]: field["refusals"] for field in found}.get("often_sent") == 40

    wait_for(counted, "the desk to write its counts")
    text = box.run("status").stdout
    assert ["often_sent", "40"] in [line.split()[:2] for line in text.splitlines()]
    assert "ignored_fields" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("method", "path", "words"),
    [
        ("POST", "/chat/completions", "lacks /v1"),
        ("GET", "/models", "lacks /v1"),
        ("POST", "/v1/v1/messages", "/v1 twice"),
        ("GET", "/v1/v1/models/lab/chat", "/v1 twice"),
        ("POST", "/api/v1/embeddings", "too long a path"),
        ("POST", "/v1/chat/completions/chat/completions", "too long a path"),
        ("GET", "/v1/messages/batches", "Use /v1/files and /v1/batches"),
        ("GET", "/v1/responses/resp_1", "previous_response_id"),
        ("GET", "/v1", "This is the base URL"),
        ("POST", "/v1/audio/speech", "/openapi.json lists"),
    ],
)
def test_a_wrong_base_url_is_diagnosed(box, method, path, words):
    answer = box.http.request(method, path)
    assert answer.status_code == 404
    assert words in answer.json()["error"]["message"]


def test_a_closing_slash_does_no_harm(box):
    tenant = box.tenant()
    assert tenant.post(f"{CHAT}/", tenant.body()).status_code == 200
    assert tenant.post("/v1//chat/completions", tenant.body()).status_code == 200


@pytest.mark.parametrize("path", [CHAT, "/v1/models", "/v1/keys", "/health/live", "/", "/nothing"])
def test_options_has_an_id_and_cors_is_off_until_asked_for(box, path):
    asked = {"origin": "https://app.example.com", "access-control-request-method": "POST"}
    answer = box.http.options(path, headers=asked)
    assert answer.headers["x-request-id"]
    assert "access-control-allow-origin" not in answer.headers


def test_claude_codes_probe_is_answered(box):
    answer = box.http.head("/")
    assert (answer.status_code, answer.content) == (200, b"")

"""Keys, limits and bad requests, against two workers."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest

from appliance.protocol import field_policy
from appliance.tenants.salts import cache_salt
from tests.support.box import events
from tests.support.waiting import wait_for
from tests.support.watching import raw_request


def error(response):
    body = response.json()["error"]
    assert set(body) == {"message", "type", "param", "code", "request_id", "retryable"}
    assert body["request_id"] == response.headers["x-request-id"]
    return response.status_code, body["code"]


def test_keys_that_do_not_work(box):
    tenant = box.tenant()
    assert error(box.http.post("/v1/chat/completions")) == (401, "invalid_api_key")
    assert error(box.http.get("/v1/models")) == (401, "invalid_api_key")
    assert error(tenant.chat(headers={"authorization": "Bearer no"})) == (401, "invalid_api_key")
    assert error(tenant.another_key(scopes=["manage"]).chat()) == (403, "missing_scope")
    assert box.http.get("/v1/models", headers={"x-api-key": tenant.key}).is_success

    revoked = tenant.another_key()
    assert revoked.chat().is_success
    box.admin("POST", f"/keys/{revoked.key_id}/revoke")
    assert error(revoked.chat()) == (401, "key_revoked")

    box.admin("POST", f"/tenants/{tenant.name}/suspend", {})
    assert error(tenant.chat()) == (403, "tenant_suspended")


@pytest.mark.slow
def test_a_key_expires(box):
    owner = box.tenant()
    soon = datetime.now(UTC) + timedelta(seconds=3)
    tenant = owner.another_key(expires_at=soon.isoformat())
    wait_for(lambda: tenant.get("/v1/models").is_error, "the key to expire")
    assert datetime.now(UTC) >= soon
    assert error(tenant.chat()) == (401, "key_expired")


def test_bad_requests(box):
    tenant = box.tenant(max_n=2)
    assert error(tenant.chat(model="other")) == (404, "model_not_found")
    assert error(tenant.get("/v1/nothing")) == (404, "not_found")
    assert error(tenant.get("/v1/chat/completions")) == (405, "method_not_allowed")
    assert error(tenant.post("/v1/models", {})) == (405, "method_not_allowed")
    assert error(tenant.chat(n=3)) == (400, "invalid_value")
    assert error(tenant.chat("word " * 40_000)) == (400, "context_length_exceeded")
    assert error(tenant.chat(chat_template_kwargs={"other": 1})) == (400, "unsupported_feature")
    assert error(tenant.chat(headers={"x-request-timeout": "nan"})) == (400, "invalid_value")
    many = tenant.chat(n=2, max_tokens=30_000, logprobs=True, top_logprobs=20)
    assert "23809 or less" in many.json()["error"]["message"]
    assert error(tenant.chat("word " * 300_000)) == (400, "context_length_exceeded")
    assert box.http.head("/health/ready").status_code == 200
    echoed = {"model": box.model, "prompt": [300] * 2049, "echo": True, "logprobs": 1}
    assert tenant.post("/v1/completions", echoed).json()["error"]["param"] == "echo"
    beyond = {"model": box.model, "prompt": [10**8]}
    assert error(tenant.post("/v1/completions", beyond)) == (400, "invalid_value")
    for name in field_policy.RESERVED:
        assert error(tenant.chat(**{name.upper(): 1})) == (400, "reserved_field")
    with raw_request(tenant, b"", length=10**9) as client:
        assert client.recv(12) == b"HTTP/1.1 413"
    assert tenant.records() == []


def test_the_engine_gets_the_key_s_salt_and_nothing_of_the_client_s_headers(box):
    tenant = box.tenant()
    box.inject(record_requests=True)
    headers = {"x-vllm-priority": "-5", "x-request-id": "theirs"}
    response = tenant.chat("A marked prompt.", headers, user="someone")
    assert response.headers["x-client-request-id"] == "theirs" != response.headers["x-request-id"]
    assert response.headers["x-simulated"] == "true"
    [seen] = [request for request in box.received() if "A marked" in json.dumps(request.body)]
    assert set(seen.headers) == {"host", "content-type", "content-length"}
    assert "user" not in seen.body
    [key] = box.query("SELECT trust_group FROM keys WHERE id = ?", tenant.key_id)
    secret = box.home.master_secret.read_bytes()
    assert seen.body["cache_salt"] == cache_salt(secret, key["trust_group"], 1)


def test_a_lowered_max_tokens_is_reported(box):
    def lowered(response):
        return response.headers.get("x-max-tokens"), response.headers.get("x-max-tokens-lowered-by")

    plain = box.tenant().chat()
    prompt = plain.json()["usage"]["prompt_tokens"]
    assert lowered(plain) == (None, None)
    assert lowered(box.tenant(max_context=prompt + 3).chat()) == ("3", "context")
    poor = box.tenant(f"0.{prompt * 1400 + 2 * 4400 + 1:09d}")
    short = poor.chat()
    assert lowered(short) == ("2", "balance")
    assert short.json()["usage"]["completion_tokens"] == 2
    assert error(poor.chat()) == (402, "insufficient_balance")
    box.admin("POST", f"/tenants/{poor.name}/top-ups", {"amount_nano": 10**9})
    assert poor.chat().is_success


def test_the_request_limit_is_exact_across_keys_and_workers(box):
    tenant = box.tenant(rpm=3)
    keys = [tenant, tenant.another_key()] * 15
    with ThreadPoolExecutor(30) as threads:
        responses = list(threads.map(lambda key: key.chat(), keys))
    served = [response for response in responses if response.is_success]
    assert sorted(r.headers["x-ratelimit-remaining-requests"] for r in served)[0] == "0"
    assert len(served) == 3
    for refused in (response for response in responses if response.is_error):
        assert error(refused) == (429, "rpm_limit")
        assert "3 requests a minute" in refused.text
        assert 1 <= int(refused.headers["retry-after"]) <= 20
        assert refused.headers["x-ratelimit-limit-requests"] == "3"
    # The body is never sent, so this answer did not wait for it.
    with raw_request(tenant, b"", length=100) as client:
        assert client.recv(12) == b"HTTP/1.1 429"
    counted = (
        "SELECT sum(count) AS n FROM refusals JOIN tenants t ON t.id = tenant_id WHERE name = ?"
    )
    wait_for(lambda: box.query(counted, tenant.name) == [{"n": 28}], "refusals to be counted")
    assert len(tenant.records()) == 3


def test_a_proxy_gets_to_send_its_whole_body_before_an_early_refusal(box):
    body = b" " * 8_000_000
    with socket.create_connection(("127.0.0.1", box.port)) as proxy:
        head = b"POST /v1/completions HTTP/1.1\r\nhost: box\r\nx-forwarded-for: 127.0.0.1\r\n"
        proxy.sendall(head + b"content-length: %d\r\n\r\n" % len(body) + body)
        assert proxy.recv(12) == b"HTTP/1.1 401"


def test_a_client_that_saw_its_end_has_its_stream_slot_back(box):
    tenant = box.tenant(streams=2)
    for _ in range(3):
        box.inject(pause_after_tokens=2)
        with ExitStack() as stack:
            streams = [stack.enter_context(tenant.stream()) for _ in range(2)]
            assert [stream.status_code for stream in streams] == [200, 200]
            assert {error(tenant.chat()) for _ in range(4)} == {(429, "streams_limit")}
            box.inject(pause_after_tokens=None)
            assert [*events(streams[0])][-1] == "[DONE]"
            assert tenant.chat().is_success
            assert [*events(streams[1])][-1] == "[DONE]"


@pytest.mark.slow
def test_200_streams_against_a_balance_for_20(box):
    box.inject(tokens_per_second=100)
    each = box.tenant().chat(max_tokens=50).json()["usage"]["cost_nano"]
    tenant = box.tenant(f"0.{20 * each:09d}")

    def run(_):
        with tenant.stream(max_tokens=50, stream_options={"include_usage": True}) as response:
            if response.is_error:
                return response.status_code, 0
            *_, closing, last = events(response)
            assert last == "[DONE]"
            return 200, closing["usage"]["cost_nano"]

    with ThreadPoolExecutor(200) as threads:
        statuses, costs = zip(*threads.map(run, range(200)), strict=True)
    assert statuses.count(200) == 20
    assert set(statuses) <= {200, 402, 429}
    account = tenant.account()
    assert (account["arrears_nano"], account["held_nano"]) == (0, 0)
    assert account["balance_nano"] == 20 * each - sum(costs) >= 0
    assert sum(record["cost_nano"] for record in tenant.records()) == sum(costs)

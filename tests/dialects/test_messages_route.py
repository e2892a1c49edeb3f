"""/v1/messages on a box."""

import json

from tests.support.dialects import CITY, anthropic_of, named_events, replayed_message

PATH = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello."}]


def ask(tenant, path=PATH, **fields):
    body = {"model": tenant.box.model, "max_tokens": 2048, "messages": HELLO, **fields}
    return tenant.box.http.post(f"{path}?beta=true", json=body, headers={"x-api-key": tenant.key})


def test_thinking_is_shown_when_asked_for_in_both_modes(box):
    tenant, fields = box.tenant(), {"thinking": {"type": "adaptive"}, "temperature": 0}
    whole = ask(tenant, **fields).json()
    streamed = replayed_message(named_events(ask(tenant, stream=True, **fields).text))
    assert [block["type"] for block in whole["content"]] == ["thinking", "text"]
    assert streamed["content"] == whole["content"]
    assert whole["usage"]["output_tokens_details"] == {"thinking_tokens": 24}
    assert [block["type"] for block in ask(tenant).json()["content"]] == ["text"]


def test_a_stream_tells_its_cache_reads_at_its_start_and_its_end(box):
    tenant = box.tenant()
    ask(tenant, system="river " * 60, max_tokens=1)
    start, *_, delta, _ = named_events(ask(tenant, system="river " * 60, stream=True).text)
    first, last = start["message"]["usage"], delta["usage"]
    assert first["cache_read_input_tokens"] == last["cache_read_input_tokens"] > 0
    assert first["input_tokens"] == last["input_tokens"]


def test_structured_output(box):
    config = {"format": {"type": "json_schema", "schema": CITY}}
    [block] = ask(box.tenant(), output_config=config).json()["content"]
    assert list(json.loads(block["text"])) == ["city"]


def test_errors_have_anthropic_s_shape_and_the_words_that_start_a_compaction(box):
    answer = ask(box.tenant(max_context=2), stream=True)
    body = answer.json()
    assert (answer.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error"
    assert "prompt is too long" in body["error"]["message"]
    assert body["request_id"] == answer.headers["request-id"]
    for path in (PATH, f"{PATH}/count_tokens"):
        assert box.http.post(path, json={}).json()["error"]["type"] == "authentication_error"
        assert (box.http.get(path).status_code, box.http.get(path).json()["type"]) == (405, "error")


def test_counting_is_free_and_also_counts_what_is_too_long_to_serve(box):
    tenant = box.tenant("0", max_context=8)
    long = [{"role": "user", "content": "river " * 100}]
    assert (
        anthropic_of(tenant).messages.count_tokens(model=box.model, messages=long).input_tokens
        > 100
    )
    assert tenant.records() == []
    assert ask(tenant, f"{PATH}/count_tokens", model="other").status_code == 404


def test_user_id_splits_the_cache_of_a_tenant_that_is_set_so(box):
    tenant = box.tenant(split_cache="user")

    def cached(user):
        answer = ask(tenant, system="river " * 60, max_tokens=1, metadata={"user_id": user})
        return answer.json()["usage"]["cache_read_input_tokens"] > 0

    assert [cached(user) for user in ("ann", "ann", "bob")] == [False, True, False]


def test_a_padded_stream_is_whole_blocks_that_the_library_reads(box):
    tenant = box.tenant(padded=True)
    answer = ask(tenant, stream=True, max_tokens=30, temperature=0)
    assert {(len(frame) + 2) % 512 for frame in answer.content.split(b"\n\n")[:-1]} == {0}
    fields = {"model": box.model, "messages": HELLO, "extra_body": {"temperature": 0}}
    with anthropic_of(tenant).messages.stream(max_tokens=30, **fields) as stream:
        assert (
            stream.get_final_text()
            == replayed_message(named_events(answer.text))["content"][0]["text"]
        )

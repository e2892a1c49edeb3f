"""What a body cannot smuggle to an engine, and where it is too large."""

import json
import tracemalloc

import pytest

from appliance.protocol import field_policy
from appliance.protocol.errors import ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.requests import parse_request

HI = {"role": "user", "content": "hi"}
CHAT = {"model": "m", "messages": [HI]}
PIXEL = "data:image/png;base64,AAAA"


def parse(body, lenient=False):
    raw = body if isinstance(body, bytes) else json.dumps(CHAT | body).encode()
    return parse_request(Endpoint.CHAT, raw, FieldRules(lenient=lenient))


def refusal(body, lenient=False):
    with pytest.raises(ApiError) as raised:
        parse(body, lenient)
    return raised.value.fault


def for_engine(body):
    return parse(body).for_engine(model="m", max_tokens=1, salt="ours", priority=1)


def tool(**function):
    return {"type": "function", "function": {"name": "f", **function}}


def image(url):
    return {"messages": [{**HI, "content": [{"type": "image_url", "image_url": {"url": url}}]}]}


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", ["cache_salt", "CacheSalt", "kv-transfer-params", "Priority"])
def test_a_reserved_name_is_refused_at_any_depth(name, lenient):
    for body in (
        {name: 1},
        {"extra_body": {name: 1}},
        {"extra_body": [{"a": {name: None}}]},
        {"messages": [{**HI, name: 1}]},
        {"messages": [{**HI, "content": [{"type": "text", "text": "", name: 1}]}]},
        {"stream_options": {name: 1}},
        {"chat_template_kwargs": {name: 1}},
        {"tools": [tool(**{name: 1})]},
        {"response_format": {"type": "text", name: 1}},
    ):
        assert refusal(body, lenient).code == "reserved_field", body


def test_a_schema_or_a_label_may_use_the_same_words():
    schema = {"type": "object", "properties": {"priority": {}, "cache_salt": {}}}
    format_ = {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}
    labels = {"priority": "high", "session_id": "a"}
    body = {"tools": [tool(parameters=schema)], "response_format": format_, "metadata": labels}
    assert json.loads(for_engine(body))["tools"][0]["function"]["parameters"] == schema
    assert refusal({"metadata": {"cache_salt": "x"}}).code == "reserved_field"


def test_the_engine_reads_each_key_once_with_the_value_that_was_checked():
    twice = b"""{"model":"a","model":"m","n":999,"n":1,"tools":[{"type":"function","function":
        {"name":"f","parameters":{"a":1,"a":2}}}],"messages":[{"role":"user","content":
        [{"type":"image_url","image_url":{"url":"http://localhost/"}}],"content":"hi"}]}"""
    sent = for_engine(twice)

    def once(pairs):
        assert len(dict(pairs)) == len(pairs)
        return dict(pairs)

    assert json.loads(sent, object_pairs_hook=once)["messages"] == [HI]
    assert b"localhost" not in sent
    assert (
        refusal(
            rb'{"model":"m","messages":[],"cache\u005fsalt":"x"}'.replace(
                b"[]", json.dumps([HI]).encode()
            )
        ).code
        == "reserved_field"
    )


@pytest.mark.parametrize(
    "url",
    [
        "http://localhost/a.png",
        "file:///a.png",
        f" {PIXEL}",
        "data:text/html;base64,AA",
        "DATA:,",
        "",
    ],
)
def test_an_image_is_only_ever_inline(url):
    assert refusal(image(url)).code == "unsupported_feature"
    assert parse(image(PIXEL)).images == 1


@pytest.mark.parametrize(
    ("field", "make", "most"),
    [
        ("messages", lambda n: [HI] * n, field_policy.MAX_ITEMS["messages"]),
        ("tools", lambda n: [tool()] * n, field_policy.MAX_ITEMS["tools"]),
        ("tools", lambda n: [tool(description="x" * n * 2**12)], 2**10 - 1),
        (
            "response_format",
            lambda n: {"type": "json_object", "value": {"a": "x" * n * 2**10}},
            511,
        ),
        ("stop", lambda n: ["x"] * n, 64),
        ("logit_bias", lambda n: dict.fromkeys(map(str, range(n)), 1), 1024),
        ("metadata", lambda n: json.loads("[" * n + "]" * n), field_policy.MAX_DEPTH),
    ],
)
def test_each_limit_is_where_the_manual_says(field, make, most):
    parse({field: make(most)})
    assert refusal({field: make(most + 1)}).param == field


def test_a_lenient_tenant_has_unknown_fields_dropped_and_named():
    request = parse({"foo": 1, "bar": None}, lenient=True)
    assert request.dropped == ["foo"]
    assert b"foo" not in request.for_engine(model="m", max_tokens=1, salt="s", priority=1)


def test_no_two_ways_of_naming_an_end_user_give_the_same_one():
    ways = [
        *({name: "a"} for name in ("user", "safety_identifier", "prompt_cache_key")),
        {"user": "a", "safety_identifier": "a"},
        {"user": 'a","a'},
        {"user": 1},
    ]
    assert len({parse(way).end_user for way in ways}) == len(ways)
    assert parse({"user": "a", "prompt_cache_key": "b"}).end_user == parse({"user": "a"}).end_user


def test_an_end_user_that_is_not_text_is_no_crash():
    """Found by fuzzing."""
    assert parse(json.dumps(CHAT).encode()[:-1] + b',"user":"\xff"}').end_user


def test_a_tools_own_annotations_are_no_reserved_field():
    part = {"type": "text", "text": "hi", "annotations": {"priority": 1}}
    assert b"annotations" not in for_engine({"messages": [{**HI, "content": [part]}]})


def test_what_the_spec_allows_is_put_in_words_that_vllm_takes():
    allowed = {"mode": "required", "tools": [tool()]}
    body = {
        "messages": [HI, {"role": "assistant", "content": "Well", "prefix": True}],
        "top_p": 0,
        "stop": ["", "x"],
        "modalities": ["text"],
        "verbosity": "low",
        "reasoning": {"effort": "high", "max_tokens": 9},
        "tools": [tool(), tool(name="g")],
        "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        "response_format": {"type": "json_schema", "json_schema": {"name": "s"}},
    }
    request = parse(body)
    assert request.dropped == ["verbosity", "reasoning.max_tokens", "messages[].prefix"]
    assert request.passed == {
        "messages": [HI, {"role": "assistant", "content": "Well"}],
        "top_p": 1e-6,
        "stop": ["x"],
        "reasoning_effort": "high",
        "tools": [tool()],
        "tool_choice": "required",
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": {"type": "object"}},
        },
    }


def test_an_image_is_cached_under_a_name_of_its_group():
    def name(salt, url=PIXEL):
        sent = parse(image(url)).for_engine(model="m", max_tokens=1, salt=salt, priority=1)
        return json.loads(sent)["messages"][0]["content"][0]["uuid"]

    assert name("a") == name("a")
    assert len({name("a"), name("b"), name("a", PIXEL + "AAAA")}) == 3


def test_a_field_of_countless_values_is_not_unpacked():
    body = json.dumps(CHAT | {"metadata": [[]] * 200_000}).encode()
    tracemalloc.start()
    parse(body)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * len(body)

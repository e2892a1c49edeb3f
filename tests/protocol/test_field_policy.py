import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from appliance.protocol import field_policy
from appliance.protocol.errors import ApiError
from appliance.protocol.field_policy import Endpoint
from appliance.protocol.fields import FieldRules
from appliance.protocol.requests import parse_request
from appliance.tenants.salts import cache_salt
from tests.support.shared_data import shared

CHAT = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}
TEXT = {"model": "m", "prompt": "hi"}
DEEP = b'{"tools":[{"function":{"parameters":{"a":' + b"[" * 100_000
NESTED = json.loads("[" * 70 + "]" * 70)
TOOL = {"type": "function", "function": {"name": "f"}}


def parse(body, endpoint=Endpoint.CHAT, ignored=()):
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    return parse_request(endpoint, raw, FieldRules(ignored))


def rebuilt(body, endpoint=Endpoint.CHAT):
    return json.loads(
        parse(body, endpoint).for_engine(model="m", max_tokens=7, salt="ab", priority=3)
    )


def refusal(body, endpoint=Endpoint.CHAT, ignored=()):
    with pytest.raises(ApiError) as raised:
        parse(body, endpoint, ignored)
    assert raised.value.fault.status == 400
    return raised.value.fault


def test_the_salt_vectors():
    secret = bytes(range(32))
    assert [cache_salt(secret, "tg-example", generation) for generation in (1, 2)] == [
        "2d08156e031b453fddf70ea76e1e5444a1c517405fcb7a12473eb36eb9ea3140",
        "06227ad6e0d7257c66129839bb50e147fcbc2dbe5e4462bf032c80fb9e1510d5",
    ]


def test_the_engine_gets_a_rebuilt_request():
    sent = {"stream": False, "stream_options": {"include_usage": False}, "user": "u", "seed": None}
    assert rebuilt({**CHAT, **sent, "top_k": 5, "max_completion_tokens": 99}) == {
        **CHAT,
        "top_k": 5,
        "n": 1,
        "max_tokens": 7,
        "stream": True,
        "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        "cache_salt": "ab",
        "priority": 3,
    }


@pytest.mark.parametrize("name", sorted(field_policy.RESERVED))
def test_a_reserved_field_is_refused_in_any_casing(name):
    camel = name.title().replace("_", "")
    for spelling in (name, name.upper(), name.title(), camel, name.replace("_", "-")):
        for endpoint, body in ((Endpoint.CHAT, CHAT), (Endpoint.TEXT, TEXT)):
            for value in (1, None):
                fault = refusal({**body, spelling: value}, endpoint, ignored=[spelling])
                assert (fault.code, fault.param) == ("reserved_field", spelling)
        assert refusal({**CHAT, "chat_template_kwargs": {spelling: "x"}}).code == "reserved_field"


def test_a_schema_may_have_a_property_with_a_reserved_name():
    parameters = {"properties": {"priority": {"default": None}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert rebuilt({**CHAT, "tools": tools})["tools"] == tools


def test_an_unknown_field_is_named_with_the_nearest_valid_one():
    fault = refusal({**CHAT, "temprature": 1})
    assert fault.message == "Unknown field 'temprature'. Did you mean 'temperature'?"
    assert "temprature" not in parse({**CHAT, "temprature": 1}, ignored=["temprature"]).passed
    assert "audio" not in parse({**CHAT, "audio": None}).passed


def test_what_libraries_echo_in_messages_is_dropped():
    function = {"name": "f", "arguments": "{}"}
    call = {"id": "1", "index": 0, "function": {**function, "parsed_arguments": {}}}
    echoed = {
        "role": "assistant",
        "content": None,
        "audio": None,
        "parsed": 1,
        "tool_calls": [call],
    }
    thought = {"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": []}
    assert rebuilt({**CHAT, "messages": [echoed, thought]})["messages"] == [
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "assistant", "content": "a", "reasoning": "r"},
    ]


def test_a_schema_sent_as_a_value_is_not_lost():
    body = {**CHAT, "response_format": {"type": "json_object", "value": {"type": "object"}}}
    assert rebuilt(body)["response_format"]["json_schema"]["schema"] == {"type": "object"}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"best_of": 2}, "best_of"),
        ({"n": 0}, "n"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": "SECRET"}, "max_tokens"),
        ({"temperature": 3}, "temperature"),
        ({"model": None}, "model"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "SECRET", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0]"),
        ({"messages": [{"role": "user", "content": [{"type": "SECRET"}]}]}, None),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, None),
        ({"messages": [{"role": "a - at `$SECRET", "content": "x"}]}, "messages[0].role"),
        ({"tool_choice": "SECRET"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [TOOL], "tool_choice": {**TOOL, "function": {"name": "SECRET"}}}, "tool_choice"),
        ({"logit_bias": {"SECRET": 1}}, None),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 2, "temperature": 0}, "n"),
        ({"messages": [{}] * 16_385}, "messages"),
        ({"response_format": {"type": "json_object", "value": {"a": NESTED}}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
    ],
)
def test_a_bad_value_is_named_and_never_quoted(fields, param):
    fault = refusal({**CHAT, **fields})
    assert "SECRET" not in fault.message + fault.param
    assert fault.param == param or (param is None and fault.param.startswith(next(iter(fields))))


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"{", b"\xff", b'{"model":"\xff"}', b'{"model":"\\ud800"}', b'{"n":1e999}', DEEP],
    ids=range(8),
)
def test_a_broken_body_is_a_400(body):
    assert refusal(body).code in ("invalid_json", "invalid_value")


@pytest.mark.parametrize(
    ("prompt", "prompts"),
    [("a", ["a"]), (["a", "b"], ["a", "b"]), ([1, 2], [[1, 2]]), ([[1], [2]], [[1], [2]])],
)
def test_the_forms_of_a_prompt(prompt, prompts):
    request = parse({**TEXT, "prompt": prompt}, Endpoint.TEXT)
    assert (request.prompts, request.max_tokens) == (prompts, 16)


@pytest.mark.parametrize("prompt", ["", [], [""], [[]], ["a", 1], [-1], ["a"] * 257])
def test_prompts_that_are_refused(prompt):
    assert refusal({**TEXT, "prompt": prompt}, Endpoint.TEXT).param.startswith("prompt")


def test_a_flood_of_fields_is_refused():
    assert refusal({**CHAT, **dict.fromkeys(map(str, range(127)))}).code == "invalid_json"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["type", "role", "content", "function"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@given(
    st.dictionaries(st.sampled_from(sorted(field_policy.TYPED[Endpoint.CHAT])), JSON, max_size=3)
)
def test_any_values_give_a_400_or_only_listed_fields(fields):
    try:
        sent = rebuilt({**CHAT, **fields})
    except ApiError as error:
        assert error.fault.status == 400  # noqa: PT017
    else:
        assert set(sent) <= {*field_policy.TYPED[Endpoint.CHAT], "cache_salt", "priority"}


def test_what_real_clients_send_is_accepted():
    captured = map(json.loads, shared("client-requests.jsonl").read_text().splitlines())
    paths = {endpoint.value for endpoint in Endpoint}
    ours = [request for request in captured if request["path"] in paths]
    assert ours
    refused = []
    for request in ours:
        try:
            parse(request["body"], Endpoint(request["path"]))
        except ApiError as error:
            refused.append(error.fault.message)
    assert [message for message in refused if "takes text only" not in message] == []

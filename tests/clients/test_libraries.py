"""OpenAI's Python and JS libraries and Anthropic's, as published, on each route that they speak."""

import json
import uuid

import pytest

from appliance.protocol import field_policy
from tests.support.watching import only_record, wait_until_running

MODES = pytest.mark.parametrize("mode", ["whole", "helper"])
OPENAI_CHAT = pytest.mark.parametrize("client", ["openai-chat", "js-chat"], indirect=True)


def sent_on(client, tenant, prompt=None, **fields):
    """The engine's request that a call made."""
    mark = uuid.uuid4().hex
    tenant.box.inject(record_requests=True)
    client.answer(tenant, prompt(mark) if prompt else mark, **fields)
    [seen] = [seen.body for seen in tenant.box.received() if mark in json.dumps(seen.body)]
    return seen


def refusal(outcome):
    assert (outcome.raised, outcome.status) == ("BadRequestError", 400)
    return outcome.code


def test_both_modes_give_one_answer_and_are_billed_as_they_say(box, client):
    tenant = box.tenant(always_usage=True)
    whole, streamed = (client.answer(tenant, mode=m, temperature=0) for m in ("whole", "helper"))
    assert client.route.text(whole) == client.route.text(streamed) != ""
    for answer, record in zip((whole, streamed), tenant.records(), strict=True):
        usage = answer["usage"]
        assert (record["endpoint"], record["outcome"]) == (client.route.path, "completed")
        assert (
            usage.get("output_tokens", usage.get("completion_tokens"))
            == record["completion_tokens"]
        )
    assert whole["usage"]["cost_nano"] == tenant.records()[0]["cost_nano"] > 0


@MODES
def test_parallel_calls_and_the_second_turn(box, client, mode):
    tenant, route = box.tenant(), client.route
    tools = [route.tool(name) for name in ("weather", "unused", "clock")]
    history = [{"role": "user", "content": "The weather and the clock, please."}]
    first = client.answer(tenant, history, mode, tools=tools)
    calls = route.calls(first)
    assert [(name, list(arguments)) for _, name, arguments in calls] == [
        ("weather", ["city"]),
        ("clock", ["city"]),
    ]

    def second(mark):
        return history + route.answered(first, mark)

    _, assistant, *results = sent_on(client, tenant, second, mode=mode, tools=tools)["messages"]
    assert [
        (call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        for call in assistant["tool_calls"]
    ] == calls
    assert [result["tool_call_id"] for result in results] == [call_id for call_id, *_ in calls]


@MODES
def test_a_forced_call(box, client, mode):
    route = client.route
    tools = [route.tool("weather"), route.tool("clock")]
    answer = client.answer(box.tenant(), mode=mode, tools=tools, tool_choice=route.forcing("clock"))
    assert [name for _, name, _ in route.calls(answer)] == ["clock"]
    assert answer.get("stop_reason", "tool_use") == "tool_use"


def test_a_client_that_leaves_frees_the_engine_and_pays_for_what_was_made(box, client):
    box.inject(pause_after_tokens=3)
    tenant = box.tenant()
    assert len(client.answer(tenant, mode="leave")) == 1
    record = only_record(tenant)
    assert (record["outcome"], record["completion_tokens"] <= 3) == ("client_left", True)
    assert record["cost_nano"] > 0
    wait_until_running(box, 0)


@pytest.mark.parametrize("mode", ["events", "helper"])
def test_a_failure_in_mid_stream_raises(box, client, mode):
    box.inject(tokens_per_second=200, error_after_tokens=5)
    outcome = client.ask(box.tenant(), mode=mode)
    # Three failures in a row would have the engine suspected.
    box.inject(error_after_tokens=None)
    client.answer(box.tenant(), **{client.route.cap: 1})
    assert outcome.raised in ("APIError", "APIStatusError")
    assert outcome.code == "engine_failed"


def test_sampling_fields_are_validated_and_passed(box, client):
    tenant = box.tenant()
    fields = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "min_p": 0.1, "repetition_penalty": 1.1}
    assert fields.items() <= sent_on(client, tenant, **fields).items()
    outcome = client.ask(tenant, temperature=9)
    assert (refusal(outcome), "'temperature'" in outcome.message) == ("invalid_value", True)


def test_the_output_cap_is_lowered_aloud(box, client):
    headers = client.ask(box.tenant(max_context=40)).headers
    assert headers["x-max-tokens-lowered-by"] == "context"
    assert 0 < int(headers["x-max-tokens"]) < 40


@OPENAI_CHAT
def test_n_is_capped_and_best_of_refused(box, client):
    tenant = box.tenant(max_n=2)
    assert len(client.answer(tenant, n=2)["choices"]) == 2
    assert refusal(client.ask(tenant, n=3)) == "invalid_value"
    assert refusal(client.ask(tenant, best_of=2)) == "unsupported_feature"
    assert sent_on(client, tenant, max_tokens=9, max_completion_tokens=5)["max_tokens"] == 5


def test_the_engine_gets_our_stream_options_whatever_the_client_sent(box, client):
    options = {"include_usage": False, "continuous_usage_stats": False}
    seen = sent_on(client, box.tenant(), mode="events", stream_options=options)
    assert seen["stream_options"] == {"include_usage": True, "continuous_usage_stats": True}


@OPENAI_CHAT
@pytest.mark.parametrize("asked", [False, True])
def test_usage_is_streamed_only_when_asked(box, client, asked):
    chunks = client.answer(box.tenant(), mode="events", stream_options={"include_usage": asked})
    assert sum(bool(chunk.get("usage")) for chunk in chunks) == asked


def test_only_the_manifest_s_template_options_are_taken(box, client):
    tenant, listed = box.tenant(), {"enable_thinking": False}
    assert sent_on(client, tenant, chat_template_kwargs=listed)["chat_template_kwargs"] == listed
    assert refusal(client.ask(tenant, chat_template_kwargs={"other": 1})) == "unsupported_feature"


def test_harmless_fields_nulls_and_unknown_keys_of_messages_go_nowhere(box, client):
    harmless = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    nulls = dict.fromkeys(["seed", "top_p", "tool_choice", "never_heard_of"])

    def history(mark):
        return [{"role": "user", "content": mark, "annotations": [1], "name": None}]

    seen = sent_on(client, box.tenant(), history, **harmless, **nulls, keep_alive="5m")
    assert not seen.keys() & {*harmless, *nulls, "keep_alive"}
    assert list(seen["messages"][0]) == ["role", "content"]


def test_reserved_fields_are_refused_even_for_a_lenient_tenant(box, client):
    tenant = box.tenant(lenient=True)
    for name in [*field_policy.RESERVED, "cacheSalt"]:
        assert refusal(client.ask(tenant, **{name: "x"})) == "reserved_field"
    nested = [{"role": "user", "content": "Hello.", "cache_salt": "x"}]
    assert refusal(client.ask(tenant, nested)) == "reserved_field"
    assert tenant.records() == []


def test_an_unknown_field_is_refused_with_a_hint_or_dropped_and_named(box, client):
    outcome = client.ask(box.tenant(), temperatur=1)
    assert (refusal(outcome), "temperature" in outcome.message) == ("unknown_field", True)
    lenient = client.ask(box.tenant(lenient=True), temperatur=1)
    assert lenient.headers["x-ignored-fields"] == "temperatur"


def test_refusals_of_a_real_box_raise_what_the_library_documents(box, client):
    def raised(tenant, **fields):
        outcome = client.ask(tenant, mode="events", **fields)
        return outcome.raised, outcome.status, outcome.code

    tenant, limited = box.tenant(), box.tenant(rpm=1)
    assert raised(tenant, model="other") == ("NotFoundError", 404, "model_not_found")
    assert raised(box.tenant(max_context=2)) == ("BadRequestError", 400, "context_length_exceeded")
    assert raised(box.tenant("0"))[1:] == (402, "insufficient_balance")
    unscoped = tenant.another_key(scopes=["manage"])
    assert raised(unscoped) == ("PermissionDeniedError", 403, "missing_scope")
    client.answer(limited)
    assert raised(limited) == ("RateLimitError", 429, "rpm_limit")
    box.admin("POST", f"/keys/{tenant.key_id}/revoke")
    assert raised(tenant) == ("AuthenticationError", 401, "key_revoked")


def test_completions_and_embeddings_from_js(box, js):
    def answer(route, **body):
        return js.call(box.url, tenant.key, route, body, "whole").answer

    tenant = box.tenant()
    texts = answer("completions", model=box.model, prompt=["One", "Two"], max_tokens=3)
    assert [choice["index"] for choice in texts["choices"]] == [0, 1]
    # The library asks for base64, and decodes it.
    decoded = answer("embeddings", model="sim-embed", input="gull")
    floats = answer("embeddings", model="sim-embed", input="gull", encoding_format="float")
    assert decoded["data"][0]["embedding"] == pytest.approx(
        floats["data"][0]["embedding"], abs=1e-6
    )
